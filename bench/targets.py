"""The project's targets on a CPU, each worked out from the results."""

import itertools

import numpy as np

from . import frontier as lm
from . import tables
from .architectures import LONG, OPAQUE
from .contest import PLAIN, best_peer
from .fisher import GPT2, TEN_CLASSES
from .kronecker import BARE, LLAMA_7B
from .layers import TRAINING
from .measuring import FIXED
from .peers import LOOP
from .records import grouped, load, timings
from .runner import OURS
from .ten_permutations import REPLAY

#: The most time that the sampled Fisher may take, in plain gradient passes.
PASSES = {
    **dict.fromkeys(["TransformerEncoder", "T5", "Whisper"], 1.5),
    **dict.fromkeys(["Mixtral", "Qwen3-MoE", "transposed convolutions"], 2),
    **dict.fromkeys(["GRU", "LSTM"], 2.5),
    **dict.fromkeys(["Gaussian policy, 64 wide", "Gaussian policy, 256 wide"], 3),
}


def _row(name, value, relation, bound, unit="×"):
    met = round(value, 2) >= bound if relation == "≥" else round(value, 2) <= bound
    digits = 0 if value > 150 or isinstance(value, int) else 2
    return name, f"{relation} {bound:g}{unit}", f"{value:.{digits}f}{unit}", met


def _ratio(case, a, b=OURS):
    return case[a]["seconds"] / case[b]["seconds"]


def _faster(cases, key, **bounds):
    """A row for each peer, whose keyword is its name in letters alone."""
    for word, bound in bounds.items():
        peer = next(name for name in cases[key] if word == "".join(filter(str.isalnum, name)))
        yield _row(
            f"`{key[0]}`, {key[1]}: speed against {peer}", _ratio(cases[key], peer), "≥", bound
        )


def _core(cases):
    flat = cases["pre_update", "5e7"]
    yield from _faster(cases, ("pre_update", "5e7"), NumPyinplace=5, torchcompile=1)
    memory = min(_ratio(flat, name) for name in flat if name.startswith("memory"))
    yield _row("`pre_update`, 5e7: share of the memory's speed", 100 * memory, "≥", 90, "%")
    yield from _faster(cases, ("pre_update", "1e3"), NumPy=1)
    yield from _faster(cases, ("penalty", "5e7"), NumPy=3)
    batch = "compute_fisher", "32 × 4,000,000"
    yield from _faster(cases, batch, NumPy=3, einsum=1, torchcompile=1)
    start = cases["import", "a new process"]
    extra = start[OURS]["seconds"] - start["NumPy alone"]["seconds"]
    yield _row("`import gpu_ewc` on top of NumPy", 1e3 * extra, "≤", 100, " ms")
    for name, bound in ("600 tensors", 1.15), ("5e7 bfloat16", 1):
        # The cases are timed minutes apart, so each is taken relative to the memory at the time.
        a, b = cases["pre_update", name], flat
        speeds = [x[OURS]["seconds"] * x["memory: a += b"]["gb_per_s"] for x in (a, b)]
        yield _row(
            f"`pre_update`, {name}: time against flat float32", speeds[0] / speeds[1], "≤", bound
        )
    for model in "ResNet-50", "GPT-2", "Llama 135M bfloat16":
        yield from _faster(cases, ("pre_update", model), foreach=1.8, autograd=5)
    steps = [
        c[OURS] for (o, _), c in cases.items() if o in ("pre_update", "add_gradient", "penalty")
    ]
    scratch = max(record["peak_extra_bytes"] for record in steps) / 2**20
    yield _row("Scratch memory in a step, the largest", scratch, "≤", 8, " MiB")
    host = cases["host time", "300 tiny tensors"][OURS]["seconds"]
    yield _row("Host time of a 300-tensor step", 1e6 * host, "≤", 400, " µs")


def _fisher(cases):
    for (operation, name), case in cases.items():
        if operation != "exact Fisher" and name not in ("CNN", "ViT-Tiny"):
            time, bound = _ratio(case, OURS, PLAIN), 1.5 if "ResNet" in name else 1.2
            yield _row(f"`{operation}`, {name}: time against a plain gradient", time, "≤", bound)
    for name, case in {name: c for (o, name), c in cases.items() if o != "exact Fisher"}.items():
        allowed = case[PLAIN]["peak_extra_bytes"] + case[OURS]["fisher_bytes"]
        memory = case[OURS]["peak_extra_bytes"] / allowed
        yield _row(f"Fisher, {name}: memory against a plain gradient plus F", memory, "≤", 1.15)
    yield from _faster(cases, ("empirical Fisher", "MLP, batch 512"), persampleloop=10)
    bounds = {("empirical Fisher", GPT2): 2}
    for kind, bound in ("empirical", 1), ("exact", 2):
        bounds |= {(f"{kind} Fisher", name): bound for name in TEN_CLASSES}
    for (operation, name), bound in bounds.items():
        if peer := best_peer(case := cases[operation, name]):
            title = f"`{operation}`, {name}: speed against the best peer, {peer}"
            yield _row(title, _ratio(case, peer), "≥", bound)


def _layers(cases):
    for (operation, name), case in cases.items():
        title = f"`{operation}`, {name}:"
        if name == LONG:
            memory = case[OURS]["peak_extra_bytes"] / case[TRAINING]["peak_extra_bytes"]
            yield _row(f"{title} memory against a {TRAINING}", memory, "≤", 1.15)
        else:
            other, bound = (LOOP, 1.15) if name == OPAQUE else (PLAIN, PASSES[name])
            yield _row(f"{title} time against a {other}", _ratio(case, OURS, other), "≤", bound)
        peer = best_peer(case)
        yield _row(
            f"{title} time against the best peer, {peer}", _ratio(case, OURS, peer), "≤", 0.5
        )


def _optimizer(cases):
    bare = "fused AdamW, no EWC"
    for name in "5e7", "GPT-2":
        case = cases["AdamW step", name]
        for peer, bound in ("torch.compile pass", 0.5), ("autograd", 0.15):
            added = (_ratio(case, OURS, bare) - 1) / (_ratio(case, peer, bare) - 1)
            yield _row(f"`AdamW`, {name}: time added, against that of {peer}", added, "≤", bound)
        idle = _ratio(case, "gpu_ewc, before any task", bare)
        yield _row(f"`AdamW`, {name}: time before any task, against PyTorch's", idle, "≤", 1.05)
    whole = _ratio(cases["training step", "distilgpt2, 4 × 128 tokens"], OURS, bare)
    yield _row("A distilgpt2 training step, against one without EWC", whole, "≤", 1.02)


def _sweep(cases):
    bounds = {"consolidate": 2, "compute_fisher, list": 1, "compute_fisher, generator": 1}
    for (name, bound), size in itertools.product(bounds.items(), ["usual", "ten times usual"]):
        time = _ratio(cases[name, size], OURS, "plain loop")
        yield _row(f"`{name}`, {size}: time against a plain loop", time, "≤", bound)


def _mean(runs, key, **wanted):
    return np.mean([run[key] for run in runs if wanted.items() <= run.items()])


def _experiments():
    runs = load("split-mnist-cpu")["runs"]
    strength = max(run["strength"] for run in runs)
    yield _row("Split MNIST, accuracy", _mean(runs, "accuracy", strength=strength), "≥", 99.1, "%")
    runs = load("split-mnist-time-cpu")["runs"]
    time = _mean(runs, "seconds", strength=1e5) / _mean(runs, "seconds", strength=0)
    yield _row("Split MNIST, time against no EWC", time, "≤", 1.15)
    runs = [run for run in load("permuted-mnist-cpu")["runs"] if run["optimizer"] == "SGD"]
    broken = sum(not run["finite"] for run in runs)
    yield (
        "SGD runs, up to λ = 1e9, with non-finite weights",
        "0",
        f"{broken} of {len(runs)}",
        not broken,
    )


def _streams():
    for name, none, known, monitor in tables.streams():
        gain, title = tables.mean_of(monitor) - tables.mean_of(none), f"Stream with {name}"
        if name == "noisy labels":
            yield _row(f"{title}: drifts", max(len(x["drifts"]) for x in monitor), "≤", 0, "")
        if bound := {"noisy labels": 0.5, "restarts": 0.5, "recurring tasks": 1}.get(name):
            yield _row(f"{title}: points below no EWC", 0 - gain, "≤", bound, "")
        if name == "recurring tasks":
            gain = tables.mean_of(monitor, "absent") - tables.mean_of(none, "absent")
            yield _row(f"{title}: points above no EWC on absent tasks", gain, "≥", 0.01, "")
        if bound := {"a slow rotation": 50, "permutations": 100}.get(name):
            share = 100 * gain / (tables.mean_of(known) - tables.mean_of(none))
            yield _row(f"{title}: share of the gain from known boundaries", share, "≥", bound, "%")
    for (name,), runs in grouped(load("drift-cpu")["series"], "series").items():
        if runs[0]["change"] is None:
            most = max(len(run["drifts"]) for run in runs)
            yield _row(f"Steady loss with {name}: most drifts in a run", most, "≤", 1, "")
        else:
            found = sum(len(x["drifts"]) == 1 and x["drifts"][0] >= x["change"] for x in runs)
            bound = 19 if len(runs) == 20 else len(runs)
            yield _row(f"{name}: found in so many of {len(runs)} runs", found, "≥", bound, "")


def _kronecker(cases):
    for (operation, name), case in cases.items():
        for peer, bound in {PLAIN: 1.5, "curvlinops": 0.5, "kronfluence": 0.5}.items():
            if peer in case:
                title = f"`kronecker_fisher`, {name}: time against {peer}"
                yield _row(title, _ratio(case, OURS, peer), "≤", bound)
        if operation in ("LoRA step", "training step") and "tokens" in name:
            title = f"A Kronecker {operation}, {name}: time against no EWC"
            yield _row(title, _ratio(case, OURS, BARE), "≤", 1.05 if "LoRA" in operation else 1.08)
    size = 32 * cases["penalty", LLAMA_7B][OURS]["state_bytes"] / 1e6
    yield _row("Kronecker state under LoRA, for Llama 7B's shapes", size, "≤", 700, " MB")
    groups = grouped(load("ten-permutations-cpu")["runs"], "method")
    best = {name: tables.best_settings(runs, "accuracy")[1] for (name,), runs in groups.items()}
    for rival, bound in ("diagonal", 15), (REPLAY, 0):
        lead = best["kronecker"] - best[rival]
        yield _row(
            f"Ten permuted MNISTs: Kronecker's lead over {rival}", lead, "≥", bound, " points"
        )
    for setup, (rival, bound) in itertools.product(lm.SETUPS, [(lm.DIAGONAL, 0.5), (lm.REPLAY, 1)]):
        ratios = [x for x in tables.drift_ratios(setup, lm.KRONECKER, rival) if x is not None]
        title = f"{setup}: Kronecker's drift against {rival}"
        yield (
            _row(title, max(ratios), "≤", bound)
            if ratios
            else (title, f"≤ {bound}×", "no common range", False)
        )
    runs = load("frontier-cpu")["runs"]
    for exact in (run for run in runs if run["method"] == lm.EXACT):
        same = {key: exact[key] for key in ("setup", "seed", "value")}
        ratio = _mean(runs, "drift", method=lm.KRONECKER, **same) / exact["drift"]
        yield _row(f"{exact['setup']}: drift against exact top directions", ratio, "≤", 1.1)


def _budget(cases):
    outcomes, texts = dict(tables.budget_outcomes()), list(tables.language_budgets())
    kept, unseen, binding = (
        [x for each in outcomes.values() for x in each[key]]
        for key in ("kept", "unseen", "binding")
    )
    kept += [x["kept"] / x["value"] for x in texts]
    of_texts = [x["drift"] / x["value"] for x in texts]
    title = f"Under a budget, of {len(kept)} tasks: the"
    yield _row(f"{title} highest final drift on the kept samples", max(kept), "≤", 1.1)
    yield _row(f"{title} highest on unseen samples", max(unseen + of_texts), "≤", 1.5)
    yield _row(
        f"{title} lowest on unseen samples, where it binds", min(binding + of_texts), "≥", 0.5
    )
    for problem, x in outcomes.items():
        behind = x["best"] - x["score"]
        yield _row(f"{problem}: a budget behind the best λ", behind, "≤", 1.5, " points")
    excess = max(x["excess"] for x in texts if x["excess"] is not None)
    yield (
        "Language models: a budget's loss above a fixed λ's, at most",
        "≤ 0.02",
        f"{excess:.3f}",
        excess <= 0.02,
    )
    for (_, name), case in cases.items():
        yield _row(
            f"{name}: time under a budget against a fixed λ", _ratio(case, OURS, FIXED), "≤", 1.05
        )


def _jax(cases):
    for (operation, name), case in cases.items():
        (peer,) = case.keys() - {OURS}
        title, bound = (
            f"JAX {operation}, {name}: time against {peer}",
            1.05 if "step" in operation else 1,
        )
        yield _row(
            title.replace("against by hand", "against one by hand"),
            _ratio(case, OURS, peer),
            "≤",
            bound,
        )


def _sharded(cases):
    for (operation, name), case in cases.items():
        if PLAIN in case:
            title = f"{operation}, {name}: time against a plain gradient"
            yield _row(title, _ratio(case, OURS, PLAIN), "≤", 2)


def _timed(**suites):
    return lambda: (x for name, rows in suites.items() for x in rows(timings(f"{name}-cpu")))


#: Each gives rows of a name, a target, the measured figure, and whether the target is met.
GROUPS = {
    "step": _timed(core=_core, optimizer=_optimizer, sweep=_sweep),
    "fisher": _timed(fisher=_fisher, layers=_layers, sharded=_sharded),
    "kronecker": _timed(kronecker=_kronecker),
    "budget": _timed(measuring=_budget),
    "diagonal": _experiments,
    "stream": _streams,
    "jax": _timed(jax=_jax),
}

"""The project's targets on a CPU, each worked out from the results."""

import itertools

import numpy as np

from .architectures import LONG, OPAQUE
from .contest import PLAIN, best_peer
from .fisher import GPT2, TEN_CLASSES
from .layers import TRAINING
from .peers import LOOP
from .runner import OURS

#: The most time that the sampled Fisher may take, in plain gradient passes.
PASSES = {
    **dict.fromkeys(["TransformerEncoder", "T5", "Whisper"], 1.5),
    **dict.fromkeys(["Mixtral", "Qwen3-MoE", "transposed convolutions"], 2),
    **dict.fromkeys(["GRU", "LSTM"], 2.5),
    **dict.fromkeys(["Gaussian policy, 64 wide", "Gaussian policy, 256 wide"], 3),
}


def _row(name, value, relation, bound, unit="×"):
    met = round(value, 2) >= bound if relation == "≥" else round(value, 2) <= bound
    return name, f"{relation} {bound:g}{unit}", f"{value:.{0 if value > 150 else 2}f}{unit}", met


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


def _experiments(load):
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
    runs = load("drift-cpu")["runs"]
    none, found, known = (
        _mean(runs, "old", method=m) for m in ("none", "detector", "true boundaries")
    )
    share = 100 * (found - none) / (known - none)
    yield _row("`OnlineEWC`: share of the gain from true boundaries", share, "≥", 80, "%")
    results = load("frontier-cpu")
    for run in results["runs"]:
        if run["method"] in ("EWC", "EWC, lower rate", "LoRA with EWC"):
            baselines = (
                ["LoRA"] if "LoRA" in run["method"] else ["lower learning rate", "L2", "LoRA"]
            )
            rises = [_rise_at(run["new"], method, results) for method in baselines]
            if rises := [rise for rise in rises if rise is not None]:
                ratio = (run["old"] - results["start"]["old"]) / min(rises)
                name = f"{run['method']}, λ = {run['strength']:g}"
                yield _row(f"{name}: forgetting against the best baseline", ratio, "≤", 0.5)


def _rise_at(new_loss, method, results):
    """A method's forgetting at this new-text loss, interpolated, or None if out of its reach."""
    # Each method runs from no learning at all to, for L2, the unprotected run that it starts from.
    runs = [run for run in results["runs"] if run["method"] == method]
    runs += [results["start"], *results["runs"][: method == "L2"]]
    points = sorted((run["new"], run["old"] - results["start"]["old"]) for run in runs)
    # A run that another one beats on both texts is no part of the method's frontier.
    points = [p for i, p in enumerate(points) if all(p[1] < q[1] for q in points[:i])]
    return float(np.interp(new_loss, *zip(*points))) if new_loss >= points[0][0] else None


def rows(timings, load):
    """Name, target, measured figure, and whether it is met."""
    yield from _core(timings("core-cpu"))
    yield from _fisher(timings("fisher-cpu"))
    yield from _layers(timings("layers-cpu"))
    yield from _optimizer(timings("optimizer-cpu"))
    yield from _sweep(timings("sweep-cpu"))
    yield from _experiments(load)

"""Makes the tables and the charts in the README and the docs from `bench/results`.

A table goes between `<!-- table: NAME -->` and `<!-- end -->`.
"""

import re

from . import charts, tables, targets
from .contest import PLAIN, best_peer
from .fisher import GPT2, TEN_CLASSES
from .gpu import ROOT
from .kronecker import BARE
from .measuring import FIXED
from .peers import LOOP, PEERS
from .records import grouped, load, table, timings
from .runner import OURS, RESULTS


def duration(seconds):
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{float(f'{seconds * scale:.3g}'):g} {unit}"


def mebibytes(record):
    return "" if record["peak_extra_bytes"] is None else f"{record['peak_extra_bytes'] / 2**20:.0f}"


def timing_table(name, *operations):
    """Each peer's time as a multiple of ours, in bold where it is the faster one."""
    cases = {k: v for k, v in timings(name).items() if not operations or k[0] in operations}
    others = [*dict.fromkeys(peer for case in cases.values() for peer in case if peer != OURS)]
    rates, rows = any(case[OURS]["gb_per_s"] for case in cases.values()), []
    for (operation, workload), case in cases.items():
        ours = case[OURS]
        spread = (ours["quartiles"][1] - ours["quartiles"][0]) / 2 / ours["seconds"]
        ratios = {peer: record["seconds"] / ours["seconds"] for peer, record in case.items()}
        cells = {p: f"**{r:.2f}**" if round(r, 2) < 1 else f"{r:.2f}" for p, r in ratios.items()}
        row = [workload if len(operations) == 1 else f"`{operation}`, {workload}"]
        row += [f"{duration(ours['seconds'])} ± {spread:.0%}", mebibytes(ours)]
        row += [f"{ours['gb_per_s']:.0f}" if ours["gb_per_s"] else ""] * rates
        if len(others) > 9:  # Too many to have a column each.
            row.append(", ".join(f"{peer} {cells[peer]}" for peer in case if peer != OURS))
        else:
            row += [cells.get(peer, "") for peer in others]
        rows.append(row)
    columns = ["Beside"] if len(others) > 9 else others
    return table(["", "gpu_ewc", "Extra MiB", *["GB/s"] * rates, *columns], rows)


def kinds():
    """What each kind of Fisher costs with ten classes, in plain gradient passes."""
    cases, rows = timings("fisher-cpu"), []
    for kind in "exact", "sampled", "empirical":
        found = [cases[f"{kind} Fisher", name] for name in TEN_CLASSES]
        rows.append([kind, *(f"{c[OURS]['seconds'] / c[PLAIN]['seconds']:.1f}" for c in found)])
    return table(["Gradient passes, with ten classes", *TEN_CLASSES], rows)


def peers():
    """Each peer's trial on one batch: its time if it was right, and otherwise the reason."""
    rows = []
    for (operation, workload), case in (timings("fisher-cpu") | timings("layers-cpu")).items():
        if trials := case[OURS]["trials"]:
            outcomes = [trials.get(peer, "") for peer in PEERS]
            cells = [x if isinstance(x, str) else f"right, {duration(x)}" for x in outcomes]
            rows.append([f"`{operation}`, {workload}", *cells])
    return table(["On one batch", *PEERS], rows)


def machine(name):
    facts = load(name)["machine"]
    wanted = "python", "numpy", "numba", "torch", "transformers"
    versions = ", ".join(f"{key} {facts['versions'][key]}" for key in wanted)
    device = facts["gpu"] or f"{facts['cores']} cores of an {facts['cpu']}"
    return f"Measured on {facts['date']}, on {device}, with {versions}.\n"


def gpu():
    if not (RESULTS / "gpu.json").exists():
        return "There are no GPU results: `python -m bench gpu` has not run on a GPU.\n"
    stages = table(["Stage", "Outcome"], [[s["stage"], s["status"]] for s in load("gpu")["stages"]])
    return "\n".join([machine("gpu"), stages, timing_table("gpu")])


def host():
    (record,) = load("host-cuda")["records"]
    first, *later = record["waits"]
    squaring = f"Squaring one batch: {record['workload']}, in {record['launches']} launches of ours"
    rows = [
        ["Waits for the device in the first batch of a 16-layer Llama", "≤ 60", first],
        ["The same in a later batch", "≤ 10", max(later)],
        [squaring, "≤ 15 ms", duration(record["seconds"])],
    ]
    return table(["On the stand-ins", "Target", "Measured"], rows)


def headline():
    core, fisher = timings("core-cpu"), timings("fisher-cpu")
    jobs = {
        "Streaming step, 5e7 parameters": (core["pre_update", "5e7"], "torch.compile", "autograd"),
        "Streaming step, GPT-2's tensors": (
            core["pre_update", "GPT-2"],
            "torch.compile",
            "_foreach",
        ),
    }
    for job, case in [
        ("Empirical Fisher, distilgpt2, 128 sequences", fisher["empirical Fisher", GPT2]),
        ("Exact Fisher, CNN with ten classes, 1,024 images", fisher["exact Fisher", "CNN"]),
    ]:
        jobs[job] = case, *(name for name in (PLAIN, best_peer(case), LOOP) if name in case)
    rows = []
    for job, (case, *others) in jobs.items():
        times = [f"{name} {duration(case[name]['seconds'])}" for name in dict.fromkeys(others)]
        rows.append([job, duration(case[OURS]["seconds"]), ", ".join(times)])
    return table(["On two CPU cores", "gpu_ewc", "In the same run"], rows)


def costs():
    """What protection adds to the jobs that a user would run anyway."""
    kronecker, text = timings("kronecker-cpu"), "distilgpt2, 4 × 128 tokens"
    (lora,) = (x for (job, name), x in kronecker.items() if job == "LoRA step" and name == text)
    whole = kronecker["training step", "distilgpt2, 16 × 128 tokens"]
    (budget,) = (x for (_, name), x in timings("measuring-cpu").items() if "distilgpt2" in name)
    jobs = {
        "A training step with the diagonal, in our `AdamW`": timings("optimizer-cpu")[
            "training step", text
        ],
        "A training step with Kronecker curvature": whole,
        "A LoRA step with Kronecker curvature": lora,
        "LoRA steps under a budget": budget,
        "The sampled diagonal Fisher": timings("fisher-cpu")["sampled Fisher", text],
        "The Kronecker factors": next(
            x for (_, name), x in kronecker.items() if name == text and PLAIN in x
        ),
    }
    yardsticks = {
        BARE: "a step with no EWC",
        FIXED: "steps at a fixed λ",
        PLAIN: "a gradient pass over the data",
    }
    rows = []
    for job, case in jobs.items():
        other = next(name for name in case if name in yardsticks or name.endswith(BARE))
        ratio = case[OURS]["seconds"] / case[other]["seconds"]
        rows.append([job, f"{ratio:.2f} times {yardsticks.get(other, yardsticks[BARE])}"])
    return table(["On distilgpt2", "Takes"], rows)


def target_table(rows):
    return table(
        ["", "Target", "Measured", ""], [[*row, "" if met else "**missed**"] for *row, met in rows]
    )


TABLES = {
    "headline": headline,
    "costs": costs,
    **{
        f"{name}_targets": lambda rows=rows: target_table(rows())
        for name, rows in targets.GROUPS.items()
    },
    "machine": lambda: machine("core-cpu"),
    **{
        name: lambda name=name: timing_table("core-cpu", name)
        for name in ("pre_update", "add_gradient", "penalty", "compute_fisher")
    },
    "other": lambda: timing_table(
        "core-cpu", "gradient", "set_anchor", "consolidate", "import", "host time"
    ),
    **{
        name: lambda name=name: timing_table(f"{name}-cpu")
        for name in ("fisher", "kronecker", "measuring", "optimizer", "sweep", "jax", "sharded")
    },
    "layers": lambda: timing_table("layers-cpu", "sampled Fisher"),
    "kinds": kinds,
    "peers": peers,
    **{f.__name__: f for f in (gpu, host, *tables.TABLES)},
}


def filled(page):
    pattern = r"(<!-- table: (\w+) -->\n).*?(<!-- end -->)"
    return re.sub(
        pattern, lambda m: m[1] + TABLES[m[2]]() + m[3], page.read_text("utf-8"), flags=re.S
    )


def pages():
    return [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def main():
    for page in pages():
        page.write_text(filled(page), "utf-8")
    images = ROOT / "docs" / "images"
    charts.speed(timings("core-cpu")).savefig(images / "speed.png", dpi=100)
    runs = grouped(load("permuted-mnist-cpu")["runs"], "optimizer", "method", "strength")
    charts.strengths(runs).savefig(images / "permuted_mnist.png", dpi=100)
    texts, permutations = (load(f"{x}-cpu")["runs"] for x in ("frontier", "ten-permutations"))
    charts.frontier(texts).savefig(images / "frontier.png", dpi=100)
    charts.rivals(permutations, texts).savefig(images / "rivals.png", dpi=100)

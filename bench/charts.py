"""The docs' charts."""

from collections import defaultdict

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from . import frontier as lm
from .runner import OURS
from .tables import best_settings
from .ten_permutations import REPLAY
from .tradeoffs import points


def _panels(count, **options):
    figure = Figure(figsize=(max(7, 4.5 * count), 3.8), layout="constrained")
    return figure, figure.subplots(1, count, **options)


def speed(cases):
    figure, (flat, model) = _panels(2)
    sizes = sorted((w for o, w in cases if o == "pre_update" and w[-2] == "e"), key=float)
    for name in cases["pre_update", sizes[0]]:
        times = [cases["pre_update", size][name]["seconds"] / float(size) * 1e9 for size in sizes]
        flat.loglog(list(map(float, sizes)), times, "o-", label=name, lw=3 if name == OURS else 1)
    flat.set(title="Streaming step, one array", xlabel="parameters", ylabel="ns per parameter")
    flat.legend(flat.lines, [f" {line.get_label()}" for line in flat.lines], fontsize=8)
    case = {k: r["seconds"] * 1e3 for k, r in cases["pre_update", "GPT-2"].items() if ":" not in k}
    bars = model.barh(list(case), case.values(), color=["C0"] + ["0.7"] * len(case))
    model.bar_label(bars, fmt=" %.0f")
    model.set(title="Streaming step, GPT-2's tensors", xlabel="ms")
    model.margins(x=0.15), model.invert_yaxis()
    return figure


def strengths(groups):
    figure, panels = _panels(2, sharey=True)
    curves = defaultdict(dict)
    for (optimizer, method, strength), runs in groups.items():
        curves[optimizer, method][strength] = np.mean([run["accuracy"] for run in runs])
    for panel, name in zip(panels, ("SGD", "Adam")):
        for (optimizer, method), curve in curves.items():
            if optimizer == name and method == "none":
                panel.axhline(curve[0], color="0.5", linestyle="dashed", label="no EWC")
            elif optimizer == name:
                panel.semilogx(list(curve), list(curve.values()), "o-", label=method)
        panel.set(title=name, xlabel="λ")
    panels[0].set_ylabel("mean test accuracy (%)")
    panels[0].legend(fontsize=8)
    return figure


def frontier(runs):
    """Each line is the mean over the seeds, and each dot one run."""
    figure = Figure(figsize=(10, 7.5), layout="constrained")
    methods = lm.KRONECKER, lm.REPLAY, lm.DIAGONAL, lm.NONE, lm.SHRINK, lm.SPARSE_REPLAY, lm.BOTH
    for panel, setup in zip(figure.subplots(2, 2).flat, lm.SETUPS):
        for index, method in enumerate([*methods, lm.BUDGET]):
            if curves := [x for seed in lm.SEEDS if (x := points(runs, setup, seed, method))]:
                style = {"color": f"C{index}", "marker": "o" if len(curves[0]) > 1 else "D"}
                panel.plot(*np.mean(curves, 0).T, label=method, **style)
                panel.plot(*np.concatenate(curves).T, ".", color=f"C{index}", alpha=0.5)
        panel.set(title=setup, yscale="log", ylabel="drift on the old text (nats per token)")
        panel.set_xlabel("held-out loss on the new text")
        panel.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
        panel.yaxis.set_major_formatter("{x:g}"), panel.yaxis.set_minor_formatter("")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
    return figure


def rivals(permutations, runs):
    """For the README: each method's best on ten tasks, and a language model's trade-off."""
    figure, (bars, curves) = _panels(2)
    names = {"none": "no protection", "diagonal": "classic, diagonal EWC"}
    names |= {REPLAY: "replay of old data", "kronecker": "gpu_ewc's Kronecker EWC"}
    colours = "0.6", "C2", "C1", "C0"
    scores = [
        best_settings([x for x in permutations if x["method"] == m], "accuracy")[1] for m in names
    ]
    bars.bar_label(bars.barh(list(names.values()), scores, color=colours), fmt=" %.1f")
    bars.set(title="Ten permuted MNISTs", xlabel="final accuracy (%)", xlim=(0, 100))
    setup = next(iter(lm.SETUPS))
    for method, colour in zip((lm.NONE, lm.DIAGONAL, lm.REPLAY, lm.KRONECKER), colours):
        found = [x for seed in lm.SEEDS if (x := points(runs, setup, seed, method))]
        curves.plot(*np.mean(found, 0).T, "o-", color=colour)
    curves.set(title=f"{setup}: lower is better", xlabel="loss on the new text", ylim=0)
    curves.set_ylabel("drift on the old text (nats per token)")
    return figure

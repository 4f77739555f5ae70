"""The tables of the experiments on forgetting."""

from collections import defaultdict

import numpy as np

from . import frontier as lm
from . import tradeoffs
from .budget import BUDGET, WIDER
from .kronecker import BARE, METHODS
from .records import grouped, load, mean_and_error, table, timings
from .runner import OURS


def split_mnist():
    rows = [
        [
            f"exact Fisher, λ = {strength:g}" if strength else "no EWC",
            mean_and_error(runs, "accuracy"),
            "99.12 ± 0.16" if strength else "85.41 ± 0.88",
        ]
        for (strength,), runs in grouped(load("split-mnist-cpu")["runs"], "strength").items()
    ]
    return table(["", "Accuracy (%)", "Published"], rows)


def permuted_mnist():
    rows = defaultdict(list)
    for (_, method), runs in grouped(
        load("permuted-mnist-cpu")["runs"], "optimizer", "method"
    ).items():
        strength, mean = best_settings(runs, "accuracy")
        rows[method].append(f"{mean:.1f}" + f" at λ = {strength:g}" * bool(strength))
    return table(["Best accuracy (%)", "SGD", "Adam"], [[k, *cells] for k, cells in rows.items()])


def streams():
    """Each stream's runs with no EWC, with the best known boundaries and with the monitor."""
    for (name,), runs in grouped(load("drift-cpu")["runs"], "stream").items():
        methods = {method: x for (method,), x in grouped(runs, "method").items()}
        none, monitor = methods.pop("none"), methods.pop("monitor")
        yield name, none, max(methods.values(), key=mean_of, default=None), monitor


def mean_of(runs, key="accuracy"):
    return np.mean([run[key] for run in runs])


def drift():
    rows = []
    for name, *methods in streams():
        counts = _span([len(run["drifts"]) for run in methods[-1]], "g")
        rows.append([name, *(mean_and_error(x, "accuracy") if x else "" for x in methods), counts])
    return table(["Accuracy (%)", "No EWC", "Known boundaries", "`OnlineEWC`", "Drifts"], rows)


def best_settings(runs, key):
    """The strength with the highest mean, and that mean."""
    means = {x: np.mean([r[key] for r in rs]) for (x,), rs in grouped(runs, "strength").items()}
    return max(means.items(), key=lambda item: item[1])


def ten_permutations():
    groups = grouped(load("ten-permutations-cpu")["runs"], "method")
    best = {method: best_settings(runs, "accuracy") for (method,), runs in groups.items()}
    rows = [[method, f"{mean:.1f}", f"{x:g}" * bool(x)] for method, (x, mean) in best.items()]
    return table(["", "Mean final accuracy (%)", "Best λ, or weight of replay"], rows)


def budget_outcomes():
    """Each problem's scores, and the drifts at the ends of its tasks as shares of the budget."""
    for (problem,), runs in grouped(load("budget-cpu")["runs"], "problem").items():
        own = [run for run in runs if run["budget"] == BUDGET]
        strength, best = best_settings([run for run in runs if run["strength"]], "score")
        drifts = [drift for run in own for drift in run["drifts"]]
        yield (
            problem,
            {
                "none": np.mean([run["score"] for run in runs if run["strength"] == 0]),
                "strength": strength,
                "best": best,
                "score": np.mean([run["score"] for run in own]),
                "wider": np.mean([run["score"] for run in runs if run["budget"] == WIDER]),
                "kept": [x["kept"] / BUDGET for x in drifts],
                "unseen": [x["unseen"] / BUDGET for x in drifts],
                "binding": [x["unseen"] / BUDGET for x in drifts if x["free"] > BUDGET],
            },
        )


def _span(values, form=".2f"):
    found = [f"{x:{form}}" for x in sorted(x for x in values if x is not None)]
    return " to ".join(dict.fromkeys(found[:1] + found[-1:])) or "no common range"


def budget():
    rows = [
        [
            problem,
            f"{x['none']:.1f}",
            f"{x['best']:.1f} at λ = {x['strength']:g}",
            f"{x['score']:.1f}",
            _span(x["kept"]),
            _span(x["unseen"]),
            f"{x['wider']:.1f}",
        ]
        for problem, x in budget_outcomes()
    ]
    header = [
        "",
        "No EWC",
        "Best of the sweep",
        f"Budget {BUDGET}",
        "Kept drift",
        "Unseen drift",
        f"Budget {WIDER}",
    ]
    return table(header, rows)


def drift_ratios(setup, method, rival):
    """For each seed."""
    runs = load("frontier-cpu")["runs"]
    curves = (
        [tradeoffs.points(runs, setup, seed, x) for x in (method, rival)] for seed in lm.SEEDS
    )
    return [tradeoffs.drift_ratio(*pair) for pair in curves]


def rivals():
    others = lm.DIAGONAL, lm.NONE, lm.SHRINK, lm.REPLAY
    rows = [[x, *(_span(drift_ratios(x, lm.KRONECKER, y)) for y in others)] for x in lm.SETUPS]
    return table(["Kronecker's drift, as a share of that of", *others], rows)


def frontier():
    """The means over the seeds, with a row for each method and a column for each setup."""
    cells, case = defaultdict(list), timings("kronecker-cpu")["four LoRA steps", METHODS]
    for (method, setup, value), runs in sorted(
        grouped(load("frontier-cpu")["runs"], "method", "setup", "value").items()
    ):
        new, drift = (np.mean([run[key] for run in runs]) for key in ("new", "drift"))
        cells[method, setup].append(f"{value:g}: {new:.3f} / {drift:.3f}")
    names, rows = {lm.KRONECKER: OURS, lm.NONE: BARE}, []
    for method in dict.fromkeys(x for x, _ in lm.settings(lm.SETUPS[next(iter(lm.SETUPS))], 0)):
        record = case.get(names.get(method, method))
        time = f"{record['seconds'] / case[BARE]['seconds']:.2f}" if record else ""
        rows.append([method, time, *("<br>".join(cells[method, x]) for x in lm.SETUPS)])
    del rows[[row[0] for row in rows].index(lm.BUDGET)]
    return table(["Setting: new-text loss / drift", "Time", *lm.SETUPS], rows)


def language_budgets():
    """Each run under a budget, with how far its loss is above a fixed λ's at the same drift."""
    runs = load("frontier-cpu")["runs"]
    for run in (run for run in runs if run["method"] == lm.BUDGET):
        fixed = tradeoffs.points(runs, run["setup"], run["seed"], lm.KRONECKER)
        loss = tradeoffs.loss_at(fixed, run["drift"])
        yield run | {"excess": None if loss is None else run["new"] - loss}


def language_budget():
    rows = [
        [f"{x['setup']}, seed {x['seed']}", x["value"]]
        + [f"{x[key] / x['value']:.2f}" for key in ("kept", "drift")]
        + ["out of range" if x["excess"] is None else f"{x['excess']:+.3f}"]
        for x in sorted(language_budgets(), key=lambda x: (x["setup"], x["seed"]))
    ]
    return table(["", "Budget", "Kept drift", "Unseen drift", "Loss above a fixed λ's"], rows)


TABLES = split_mnist, permuted_mnist, drift, ten_permutations, budget
TABLES += rivals, frontier, language_budget

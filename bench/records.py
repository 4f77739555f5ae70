"""Reading `bench/results`."""

import json
from collections import defaultdict

import numpy as np

from .runner import RESULTS


def load(name):
    return json.loads((RESULTS / f"{name}.json").read_text())


def timings(name):
    """{(operation, workload): {contestant: record}}."""
    cases = defaultdict(dict)
    for record in load(name)["records"]:
        cases[record["operation"], record["workload"]][record["contestant"]] = record
    return dict(cases)


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "".join("| " + " | ".join(map(str, line)) + " |\n" for line in lines)


def mean_and_error(runs, key):
    values = [run[key] for run in runs]
    return f"{np.mean(values):.2f} ± {np.std(values, ddof=1) / len(values) ** 0.5:.2f}"


def grouped(runs, *keys):
    groups = defaultdict(list)
    for run in runs:
        groups[tuple(run[key] for key in keys)].append(run)
    return groups

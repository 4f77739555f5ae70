"""Comparisons of the frontier experiment's methods, only where both have been measured."""

import numpy as np

from .frontier import NONE, SHRINK


def points(runs, setup, seed, method):
    """Pairs of new-text loss and drift, in the order of the method's setting."""
    own = [run for run in runs if (run["setup"], run["seed"]) == (setup, seed)]
    found = [run for run in own if run["method"] == method]
    if method == SHRINK:
        found = [x for run in own if run["method"] == NONE for x in run["shrunk"]]
    return [(run["new"], run["drift"]) for run in sorted(found, key=lambda run: run["value"])]


def at_its_best(pairs):
    """Without the points that another beats on both counts, by rising loss."""
    pairs = sorted(pairs)
    return [pair for i, pair in enumerate(pairs) if all(pair[1] < other[1] for other in pairs[:i])]


def least_drift(pairs, losses):
    """At no more than each of these losses. Its logarithm is interpolated between points."""
    new, drifts = zip(*at_its_best(pairs))
    return np.exp(np.interp(losses, new, np.log(drifts)))


def drift_ratio(ours, theirs):
    """The geometric mean over the losses that both cover, or None if there are none."""
    if not (ours and theirs):
        return None
    (a, *_), (b, *_) = zip(*ours), zip(*theirs)
    low, high = max(min(a), min(b)), min(max(a), max(b))
    if low > high:
        return None
    losses = np.linspace(low, high, 21)
    return float(np.exp(np.log(least_drift(ours, losses) / least_drift(theirs, losses)).mean()))


def loss_at(pairs, drift):
    """The new-text loss at this drift, or None outside the range that was measured."""
    drifts, losses = zip(*sorted((np.log(x), new) for new, x in pairs))
    found = np.interp(np.log(drift), drifts, losses, np.nan, np.nan)
    return None if np.isnan(found) else float(found)

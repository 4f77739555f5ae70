"""Sets `diagonal_fisher` against a plain gradient pass, a plain loop and the best other peer."""

import dataclasses
import functools
import warnings

from gpu_ewc.torch import diagonal_fisher

from . import peers
from .peers import LOOP, Unable
from .runner import OURS, Case, timed

BATCHES = 8
PLAIN = "plain gradient"


def plain_gradient(task):
    for batch in task.batches:
        task.log_likelihood(task.model, batch).sum().backward()
        task.model.zero_grad()


def ours(task, kind):
    options = {"kind": kind, "distribution": task.distribution}
    if task.distribution and kind == "empirical":
        options = {"log_likelihood": task.log_likelihood}
    return diagonal_fisher(task.model, task.batches, progress=False, **options)


def _check(found, expected, tolerance):
    """Each parameter counts, however small. One whose Fisher is only rounding noise does not."""
    noise = 1e-9 * max(values.norm() for values in expected.values())
    for name, values in expected.items():
        if not (error := (found[name] - values).norm() / (values.norm() + noise)) <= tolerance:
            raise Unable(f"is {error:.0%} off on `{name}`")


def _reason(error):
    if isinstance(error, Unable):
        return str(error)
    sentence = str(error).split("\n")[0].split(". ")[0]
    return f"raises {type(error).__name__}: {sentence:.160}"


def try_out(candidates, task, kind, device):
    """The peers that agree with us on the task, fastest first, and what became of each peer.

    That is its seconds if it is right, and otherwise the reason in words.
    """
    expected, right, trials = ours(task, kind), {}, {}
    for name, prepare in candidates.items():
        try:
            add = prepare(task, kind)
            call = functools.partial(peers.mean_of, add, task)
            found, seconds = timed(call, device)
            _check(found, expected, 5e-2 if device == "cuda" else 1e-2)
            # A short first call may be mostly imports and caches.
            right[name], trials[name] = add, seconds if seconds > 3 else timed(call, device)[1]
        except Exception as error:
            if name == LOOP:  # The loop is the definition, so the fault is ours.
                raise
            trials[name] = _reason(error)
    return {name: right[name] for name in sorted(right, key=trials.get)}, trials


def best_peer(case):
    """The name of the fastest peer among a case's records, or None."""
    timed_peers = [name for name in case if name in peers.PEERS]
    return min(timed_peers, key=lambda name: case[name]["seconds"], default=None)


def contest(name, task, kind, device, candidates, rounds, yardstick=(PLAIN, plain_gradient)):
    """Every peer tries the first batch. The loop and the fastest right one then run them all."""
    warnings.filterwarnings("ignore", "There is a performance drop|Full backward hook")
    first = dataclasses.replace(task, batches=task.batches[:1])
    # Drawn labels cannot be compared, so the sampled kind is checked with the data's.
    checked = "empirical" if kind == "sampled" else kind
    right, trials = try_out(peers.installed(candidates), first, checked, device)
    label, plain = yardstick
    plain(first)
    contestants = {OURS: functools.partial(ours, task, kind), label: functools.partial(plain, task)}
    for peer in [LOOP, *list(right)[:1]]:
        if peer in right:
            contestants[peer] = functools.partial(peers.mean_of, right[peer], task)
    size = sum(4 * p.numel() for p in peers.trainable(task.model).values())
    return Case(
        f"{kind} Fisher",
        name,
        contestants,
        tolerance=2e-2 if device == "cuda" else 1e-3,
        yardsticks=(label,) if kind == checked else (OURS, label),
        rounds=rounds,
        long=rounds < 5,
        notes={"fisher_bytes": size, "batches": len(task.batches), "trials": trials},
    )

"""A small Permuted MNIST: every method across λ, under SGD and Adam."""

import functools
import itertools
import types

import torch
from torch.nn.functional import cross_entropy

from gpu_ewc.torch import EWC, OnlineEWC

from . import mnist
from .models import mlp

TASKS = 4
OPTIMIZERS = {
    "SGD": functools.partial(torch.optim.SGD, lr=0.1),
    "Adam": functools.partial(torch.optim.Adam, lr=1e-3, fused=True),
}
#: The powers of ten to try as λ. SGD also gets 1e9, to show that it stays finite.
METHODS = {
    "L2": range(-4, 1),
    "streaming, live": range(1, 6),
    "streaming, held": range(1, 6),
    "batch": range(5),
}


def run(path, steps, seed, optimizer, method, strength):
    x, y, x_test, y_test = mnist.load(path)
    torch.manual_seed(seed)
    model, orders = mlp(784, 100, 100, 10), mnist.permutations(TASKS, seed)
    optimizer = OPTIMIZERS[optimizer](model.parameters())
    if method.startswith("streaming"):  # The boundaries are known, so no detector is consulted.
        idle = types.SimpleNamespace(update=None, drift_detected=False)
        ewc = OnlineEWC(model, strength, hold_fisher="held" in method, detector=idle)
    else:
        ewc = EWC(model, strength, mode="replace" if method == "L2" else "online")
    ewc.attach(optimizer)
    for order in orders:
        for rows in torch.randint(len(x), (steps, 64)):
            optimizer.zero_grad()
            cross_entropy(model(x[rows][:, order]), y[rows]).backward()
            optimizer.step()
        if method == "batch":
            ewc.consolidate(x[:2048, order].split(512), kind="exact", progress=False)
        elif method == "L2":
            ewc.consolidate(fisher={n: torch.ones_like(p) for n, p in model.named_parameters()})
        elif method != "none":
            ewc.consolidate()
    accuracies = [mnist.accuracy(model, x_test[:, order], y_test) for order in orders]
    finite = all(bool(p.isfinite().all()) for p in model.parameters())
    return {"accuracy": sum(accuracies) / TASKS, "finite": finite}


def main(path, device, quick):
    jobs = []
    for seed, optimizer in itertools.product(range(2), OPTIMIZERS):
        settings = [("none", 0.0)]
        for method, powers in METHODS.items():
            settings += [(method, 10.0**n) for n in [*powers, *[9] * (optimizer == "SGD")]]
        jobs += [dict(seed=seed, optimizer=optimizer, method=m, strength=x) for m, x in settings]  # noqa: C408
    one = functools.partial(run, path, 2 if quick else 600)
    return {"runs": mnist.in_parallel(one, jobs[:25:6] if quick else jobs)}

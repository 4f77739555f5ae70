"""Ten permuted MNISTs on a small network: each curvature, and replay."""

import functools
import itertools

import torch
from torch.nn import functional

from gpu_ewc.torch import EWC

from . import mnist
from .models import mlp

TASKS, KEPT, BATCH = 10, 256, 64
REPLAY = f"replay of {KEPT} samples for each task"
#: The values of λ, or of the replayed loss's weight.
METHODS = {
    "none": [0],
    "diagonal": [1, 3, 10, 30, 100],
    "kronecker": [1, 3, 10, 30, 100],
    REPLAY: [0.1, 0.3, 1, 3],
}


def halved(images):
    return functional.avg_pool2d(images.view(-1, 1, 28, 28), 2).flatten(1)


def run(path, steps, seed, method, strength):
    x, y, x_test, y_test = mnist.load(path)
    torch.manual_seed(seed)
    x, x_test, model = halved(x), halved(x_test), mlp(196, 100, 100, 10)
    orders, kept = [torch.randperm(196) for _ in range(TASKS)], []
    optimizer, ewc = torch.optim.Adam(model.parameters(), 1e-3, fused=True), None
    if method in ("diagonal", "kronecker"):
        (ewc := EWC(model, strength, curvature=method)).attach(optimizer)
    for order in orders:
        old = [torch.cat(each) for each in zip(*kept)]
        for rows in torch.randint(len(x), (steps, BATCH)):
            loss = functional.cross_entropy(model(x[rows][:, order]), y[rows])
            if old:
                rows = torch.randint(len(old[0]), (BATCH,))
                loss = loss + strength * functional.cross_entropy(model(old[0][rows]), old[1][rows])
            optimizer.zero_grad(), loss.backward(), optimizer.step()
        rows = torch.randperm(len(x))[:2048]
        if ewc:
            ewc.consolidate(x[rows][:, order].split(512), progress=False)
        elif method == REPLAY:
            kept.append((x[rows[:KEPT]][:, order], y[rows[:KEPT]]))
    return {"accuracy": sum(mnist.accuracy(model, x_test[:, o], y_test) for o in orders) / TASKS}


def main(path, device, quick):
    settings = [(method, value) for method, values in METHODS.items() for value in values]
    jobs = [
        {"seed": seed, "method": method, "strength": value}
        for seed, (method, value) in itertools.product(range(2), settings)
    ]
    one = functools.partial(run, path, 2 if quick else 400)
    return {"runs": mnist.in_parallel(one, jobs[:15:4] if quick else jobs)}

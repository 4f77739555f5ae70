"""Split MNIST, as in van de Ven, "On the Computation of the Fisher Information in Continual
Learning" (2025): five two-class tasks with their own heads, and online EWC with decay 1.
"""

import functools
import time

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from gpu_ewc.torch import EWC

from . import mnist
from .models import mlp


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.task = mlp(784, 400, 400).append(nn.ReLU()), 0
        self.heads = nn.ModuleList(nn.Linear(400, 2) for _ in range(5))

    def forward(self, x):
        return self.heads[self.task](self.body(x))


def run(path, steps, seed, strength):
    def only(x, y, pair):
        chosen = torch.isin(y, pair)
        return x[chosen], (y[chosen] == pair[1]).long()

    data = mnist.load(path)
    torch.manual_seed(seed)
    tasks = [
        (only(*data[:2], pair), only(*data[2:], pair)) for pair in torch.randperm(10).view(5, 2)
    ]
    start, model = time.perf_counter(), Heads()
    ewc, optimizer = EWC(model, strength), torch.optim.Adam(model.parameters(), 1e-3, fused=True)
    ewc.attach(optimizer)
    for model.task, ((x, y), _) in enumerate(tasks):
        for rows in torch.randint(len(x), (steps, 128)):
            optimizer.zero_grad()
            cross_entropy(model(x[rows]), y[rows]).backward()
            optimizer.step()
        if strength:
            ewc.consolidate(zip(x.split(512), y.split(512)), kind="exact", progress=False)
    seconds, accuracies = time.perf_counter() - start, []
    for model.task, (_, test) in enumerate(tasks):
        accuracies.append(mnist.accuracy(model, *test))
    return {"accuracy": sum(accuracies) / 5, "seconds": seconds}


def main(path, device, quick):
    one = functools.partial(run, path, 2 if quick else 2000)
    tuning = [{"seed": s, "strength": x} for s in (100, 101) for x in (1e4, 1e5, 1e6)]
    tuning = mnist.in_parallel(one, tuning[: 1 if quick else None])
    strength = mnist.best(tuning, "strength")
    jobs = [{"seed": s, "strength": x} for s in range(1 if quick else 5) for x in (0, strength)]
    return {"tuning": tuning, "runs": mnist.in_parallel(one, jobs)}

"""`OnlineEWC` with its defaults on a stream of permuted MNISTs, against knowing the boundaries."""

import functools

import torch
from torch.nn.functional import cross_entropy

from gpu_ewc import DriftSignal
from gpu_ewc.torch import OnlineEWC

from . import mnist
from .models import mlp

METHODS = "detector", "true boundaries"


def run(path, lengths, seed, method, strength):
    x, y, x_test, y_test = mnist.load(path)
    torch.manual_seed(seed)
    model, orders = mlp(784, 100, 100, 10), mnist.permutations(len(lengths), seed)
    ewc, optimizer = OnlineEWC(model, strength), torch.optim.Adam(model.parameters(), fused=True)
    ewc.attach(optimizer)
    delays = []
    for task, (order, length) in enumerate(zip(orders, lengths)):
        if task and method == "true boundaries":
            ewc.consolidate()
        for step, rows in enumerate(torch.randint(len(x), (length, 64))):
            optimizer.zero_grad()
            loss = cross_entropy(model(x[rows][:, order]), y[rows])
            loss.backward()
            optimizer.step()
            if method == "detector" and ewc.update(loss) is DriftSignal.DRIFT:
                delays.append(step)
    accuracies = [mnist.accuracy(model, x_test[:, order], y_test) for order in orders]
    old = sum(accuracies[:-1]) / (len(lengths) - 1)
    return {"accuracy": sum(accuracies) / len(lengths), "old": old, "delays": delays}


def main(path, device, quick):
    one = functools.partial(run, path, [3, 3] if quick else [1010, 870, 1130, 990])
    strengths, seeds = ((1e3,), [0]) if quick else ((1e2, 1e3, 1e4, 1e5), range(5))
    tuning = [{"seed": 100, "method": m, "strength": x} for m in METHODS for x in strengths]
    tuning = mnist.in_parallel(one, tuning)
    chosen = {m: mnist.best([r for r in tuning if r["method"] == m], "strength") for m in METHODS}
    chosen["none"] = 0.0
    jobs = [{"seed": s, "method": m, "strength": x} for s in seeds for m, x in chosen.items()]
    return {"tuning": tuning, "runs": mnist.in_parallel(one, jobs)}

"""One run under a budget against a sweep of λ, and how well the budget is held."""

import copy
import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn, optim
from torch.distributions import Bernoulli, Categorical, Normal, kl_divergence

from gpu_ewc.torch import EWC

from . import mnist
from .models import mlp
from .ten_permutations import halved

BUDGET, WIDER, SEEN, UNSEEN = 0.02, 0.3, 2048, 4096
STRENGTHS = 0, 1, 10, 100, 1000


class Task(NamedTuple):
    x: torch.Tensor
    y: torch.Tensor
    x_test: torch.Tensor
    y_test: torch.Tensor
    distribution: Callable


def classes(model, x):
    return Categorical(logits=model(x), validate_args=False)


def changed(data, changes):
    x, y, x_test, y_test = data
    return [Task(change(x), y, change(x_test), y_test, classes) for change in changes]


def permuted(data):
    changes = [
        functools.partial(torch.index_select, dim=1, index=torch.randperm(196)) for _ in "abcd"
    ]
    return mlp(196, 100, 100, 10), changed(data, changes)


def split(data, network=lambda: mlp(196, 100, 100, 10)):
    def task(head, pair):
        def distribution(model, x):
            return Categorical(logits=model(x)[:, 2 * head : 2 * head + 2], validate_args=False)

        parts = [
            (x[rows := torch.isin(y, pair)], y[rows] == pair[1]) for x, y in (data[:2], data[2:])
        ]
        return Task(*(each for x, y in parts for each in (x, y.long())), distribution)

    return network(), list(map(task, range(5), torch.randperm(10).split(2)))


def cnn():
    def block(a, b):
        return nn.Conv2d(a, b, 3, 2, 1), nn.BatchNorm2d(b), nn.ReLU()

    image = nn.Unflatten(1, (1, 14, 14))
    return nn.Sequential(image, *block(1, 16), *block(16, 32), nn.Flatten(), *mlp(512, 64, 10))


def rotated(data):
    return cnn(), changed(
        data, [lambda x, k=k: x.view(-1, 14, 14).rot90(k, (1, 2)).flatten(1) for k in range(3)]
    )


def regression(_):
    """One random function of eight inputs, in three regions."""

    def distribution(model, x):
        return Normal(model(x)[:, 0], 0.3, validate_args=False)

    weights, tasks = torch.randn(8, 6) / 2, []
    for centre in 1.5 * torch.randn(3, 8):
        x = centre + torch.randn(20_000, 8)
        y = (x @ weights).sin().sum(1) + 0.3 * torch.randn(len(x))
        tasks.append(Task(x[UNSEEN:], y[UNSEEN:], x[:UNSEEN], y[:UNSEEN], distribution))
    return mlp(8, 64, 64, 1), tasks


class Rows(nn.Module):
    def __init__(self):
        super().__init__()
        self.read, self.head = nn.GRU(28, 64, batch_first=True), nn.Linear(64, 10)

    def forward(self, x):
        return self.head(self.read(x.reshape(-1, 7, 28))[0][:, -1])


def flipped(data):
    return Rows(), changed(data, [torch.clone, lambda x: x.flip(1), lambda x: 1 - x])


def halves(data):
    """Three yes-or-no questions about the digit, seen from above, from below and from the left."""

    def distribution(model, x):
        return Bernoulli(logits=model(x), validate_args=False)

    x, y, x_test, y_test = data
    y, y_test = (torch.stack([d % 2 == 0, d > 4, d % 3 == 0], 1).float() for d in (y, y_test))
    rows, columns = torch.arange(196) // 14, torch.arange(196) % 14
    layers = nn.Linear(196, 128), nn.LayerNorm(128), nn.GELU(), nn.Dropout(0.1), nn.Linear(128, 3)
    seen = rows < 7, rows >= 7, columns < 7
    return nn.Sequential(*layers), [Task(x * m, y, x_test * m, y_test, distribution) for m in seen]


class Problem(NamedTuple):
    build: Callable
    optimizer: Callable
    steps: int = 400
    batch: int = 64
    #: Whether the learning rate warms up and falls again in each task.
    cycles: bool = False


ADAM = functools.partial(optim.Adam, lr=1e-3, fused=True)
SGD = functools.partial(optim.SGD, lr=0.03, momentum=0.9)
#: The steering was tuned on seed 0 of all these but the last.
PROBLEMS = {
    "Permuted MNIST, Adam": Problem(permuted, ADAM),
    "Permuted MNIST, SGD": Problem(permuted, SGD),
    "Split MNIST, Adam": Problem(split, ADAM, 200),
    "Split MNIST, SGD": Problem(split, SGD, 200),
    "Split MNIST, BatchNorm CNN, Adam": Problem(functools.partial(split, network=cnn), ADAM, 200),
    "Rotated MNIST, BatchNorm CNN, Adam": Problem(rotated, ADAM, 300),
    "Regression, Adam": Problem(regression, functools.partial(ADAM, lr=3e-3)),
    "GRU, RMSprop with warm-up": Problem(
        flipped, functools.partial(optim.RMSprop, lr=3e-3), 300, 48, True
    ),
    "Yes-or-no answers, AdamW": Problem(halves, functools.partial(optim.AdamW, lr=5e-4), 500, 32),
}


@functools.cache
def small_images(path):
    x, y, x_test, y_test = mnist.load(path)
    return halved(x), y, halved(x_test), y_test


@torch.no_grad()
def unseen_drift(old, model, tasks):
    pairs = ([t.distribution(m, t.x_test[:UNSEEN]) for m in (old, model)] for t in tasks)
    return sum(kl_divergence(*pair).mean().item() for pair in pairs) / len(tasks)


@torch.no_grad()
def score(model, task):
    """The accuracy in percent, or the share of the variance that a regression explains."""
    if isinstance(found := task.distribution(model, task.x_test), Normal):
        return 100 * (1 - (found.mean - task.y_test).square().mean() / task.y_test.var()).item()
    if isinstance(found, Bernoulli):
        return 100 * (found.mode == task.y_test).float().mean().item()
    return mnist.accuracy(lambda _: found.logits, task.x_test, task.y_test)


def train(model, optimizer, task, plan, steps):
    model.train()
    for step, rows in enumerate(torch.randint(len(task.x), (steps, plan.batch))):
        if plan.cycles:
            share = min(5 * step, 1.25 * (steps - step)) / steps
            optimizer.param_groups[0]["lr"] = share * optimizer.defaults["lr"]
        loss = -task.distribution(model, task.x[rows]).log_prob(task.y[rows]).mean()
        optimizer.zero_grad(), loss.backward(), optimizer.step()
    return model.eval()


def run(path, quick, problem, seed, strength, budget):
    """The drifts are those at the end of each task. "free" is that of an unprotected twin."""
    torch.manual_seed(seed)
    plan, drifts, old = PROBLEMS[problem], [], None
    (model, tasks), steps = plan.build(small_images(path)), 5 if quick else plan.steps
    ewc, optimizer = (
        EWC(model, strength, budget=budget, curvature="kronecker"),
        plan.optimizer(model.parameters()),
    )
    if strength != 0:
        ewc.attach(optimizer)
    for index, task in enumerate(tasks):
        train(model, optimizer, task, plan, steps)
        if old and budget == BUDGET:
            with torch.random.fork_rng([]):
                twin = copy.deepcopy(old)
                train(twin, plan.optimizer(twin.parameters()), task, plan, steps)
            unseen, free = (unseen_drift(old, each, tasks[:index]) for each in (model, twin))
            drifts.append({"kept": ewc.drift(), "unseen": unseen, "free": free})
        if strength != 0 and task is not tasks[-1]:
            batches = task.x[torch.randperm(len(task.x))[:SEEN]].split(256)
            ewc.consolidate(batches, distribution=task.distribution, kind="sampled", progress=False)
            old = copy.deepcopy(model)
    return {"score": sum(score(model, task) for task in tasks) / len(tasks), "drifts": drifts}


def main(path, device, quick):
    settings = [(None, BUDGET), (None, WIDER), *((x, None) for x in STRENGTHS)]
    jobs = [
        {"problem": problem, "seed": seed, "strength": strength, "budget": budget}
        for problem, seed, (strength, budget) in itertools.product(PROBLEMS, (1, 2), settings)
    ]
    return {
        "runs": mnist.in_parallel(functools.partial(run, path, quick), jobs[:: 14 if quick else 1])
    }

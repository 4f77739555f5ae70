"""`OnlineEWC` and `DriftMonitor` with their defaults, on streams that do and do not change.

The monitor's constants were chosen on other seeds, and on the periods, rates and angles in the
comments.
"""

import functools
import math

import numpy as np
import torch
from scipy.signal import lfilter
from torch import nn
from torch.nn import functional

from gpu_ewc import DriftMonitor, DriftSignal, StreamingEWC
from gpu_ewc.torch import OnlineEWC

from . import mnist
from .models import mlp

STRENGTH, BATCH, SEEDS = 1000.0, 64, range(60, 65)


class Stream:
    """MNIST at 14 × 14 that never changes. `tasks` are the views of the test images to score."""

    steps, period, tasks = 5400, 540, 1
    #: The periods at which a user who knew the stream might consolidate.
    known = ()

    def __init__(self, seed):
        self.generator = torch.Generator().manual_seed(seed)

    def network(self):
        return mlp(196, 100, 100, 10)

    def images(self, x, step):
        return x

    def labels(self, y, step):
        return y

    def rate(self, step):
        return 1e-3

    def test_images(self, x, task):
        return self.images(x, task * self.period)


class NoisyLabels(Stream):  # 5 or 10 batches in every 430 to 1,430
    def labels(self, y, step):
        return torch.randint_like(y, 10) if 0 <= step % self.period - 310 < 5 else y


class Restarts(Stream):  # every 1,000 steps
    steps, period = 5600, 800

    def rate(self, step):
        return 1e-2 * (1 + math.cos(math.pi * (step % self.period) / self.period)) / 2


class Permutations(Stream):  # 4 to 10 tasks of 307 to 1,013 steps
    steps, period, tasks, known = 4600, 920, 5, (920,)

    def __init__(self, seed):
        super().__init__(seed)
        self.orders = [torch.randperm(196, generator=self.generator) for _ in range(self.tasks)]

    def images(self, x, step):
        return x[:, self.orders[step // self.period % self.tasks]]


class Recurring(Permutations):  # every 500, 530 or 600 steps
    steps, period, tasks, known = 5760, 480, 3, (480,)


class Rotation(Stream):  # 120° in 4,000 steps, or 90° in 6,000
    steps, period, tasks, known, degrees = 4400, 1100, 5, (550, 1100), 110

    def images(self, x, step):
        angle = math.radians(self.degrees * step / self.steps)
        cos, sin = math.cos(angle), math.sin(angle)
        turn = torch.tensor([[[cos, -sin, 0], [sin, cos, 0]]])
        grid = functional.affine_grid(turn, (1, 1, 14, 14), align_corners=False)
        return functional.grid_sample(x.view(1, -1, 14, 14), grid, align_corners=False).view_as(x)


class ConvolutionalRotation(Rotation):  # never
    known = (1100,)

    def network(self):
        layers = nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Conv2d(8, 16, 3, 2), nn.ReLU(), nn.Flatten()
        return nn.Sequential(nn.Unflatten(1, (1, 14, 14)), *layers, nn.Linear(400, 10))


class ConvolutionalTurns(ConvolutionalRotation):  # never
    steps, period, tasks, known, degrees = 2760, 920, 3, (920,), 135

    def images(self, x, step):
        return super().images(x, step - step % self.period)


STREAMS = {
    "noisy labels": NoisyLabels,
    "restarts": Restarts,
    "recurring tasks": Recurring,
    "a slow rotation": Rotation,
    "permutations": Permutations,
    "sudden turns, CNN": ConvolutionalTurns,
    "a slow rotation, CNN": ConvolutionalRotation,
}


@functools.cache
def _small_mnist(path):
    def halved(x):
        return functional.avg_pool2d(x.view(-1, 28, 28), 2).flatten(1)

    return [halved(x) if x.ndim > 1 else x for x in mnist.load(path)]


def train(path, quick, stream, seed, method):
    """`method` is "none", "monitor", or the period of known boundaries."""
    x, y, x_test, y_test = _small_mnist(path)
    torch.manual_seed(seed)
    data = STREAMS[stream](seed)
    model, tests = data.network(), [data.test_images(x_test, k) for k in range(data.tasks)]
    ewc, optimizer = OnlineEWC(model, STRENGTH), torch.optim.Adam(model.parameters(), fused=True)
    if method != "none":
        ewc.attach(optimizer)
    drifts, absent = [], []
    for step, rows in enumerate(torch.randint(len(x), (4 if quick else data.steps, BATCH))):
        if step and step % data.period == 0:
            now, seen = (step // data.period - 1) % data.tasks, tests[: step // data.period]
            absent += [mnist.accuracy(model, t, y_test) for k, t in enumerate(seen) if k != now]
        if step and method in data.known and step % method == 0:
            ewc.consolidate()
        optimizer.param_groups[0]["lr"] = data.rate(step)
        optimizer.zero_grad()
        logits = model(data.images(x[rows], step))
        loss = functional.cross_entropy(logits, data.labels(y[rows], step))
        loss.backward()
        optimizer.step()
        if method == "monitor" and ewc.update(loss) is DriftSignal.DRIFT:
            drifts.append(step)
    scores = [mnist.accuracy(model, test, y_test) for test in tests]
    return {
        "accuracy": float(np.mean(scores)),
        "last": scores[-1],
        "absent": float(np.mean(absent)) if absent else None,
        "drifts": drifts,
    }


def _correlated(correlation, rng):
    return 2 + 0.3 * lfilter([1], [1, -correlation], rng.normal(size=200_000)), None


def _errors(rng):  # after 500 to 2,000 steps
    return 1.0 * (rng.random(3000) < np.repeat([0.2, 0.4], [1530, 1470])), 1530


def _outlier(rng):  # after 1,000 steps
    return np.r_[1e4, np.repeat([0.01, 10], [769, 400]) * rng.lognormal(0, 0.3, 1169)], 770


#: Each gives the values, and the step at which they change.
SERIES = {
    "autocorrelation 0.5": functools.partial(_correlated, 0.5),
    "autocorrelation 0.9": functools.partial(_correlated, 0.9),
    "Errors that rise from 20% to 40%": _errors,
    "A jump from 0.01 to 10, after a first loss of 1e4": _outlier,
}


def watch(quick, series, seed):
    values, change = SERIES[series](np.random.default_rng(1000 + seed))
    monitor, params = DriftMonitor(StreamingEWC(1, hold_fisher=True)), np.zeros(1)
    signals = (monitor.update(params, value) for value in values[: 100 if quick else None])
    return {
        "change": change,
        "drifts": [i for i, x in enumerate(signals) if x is DriftSignal.DRIFT],
    }


def main(path, device, quick):
    seeds = SEEDS[:1] if quick else SEEDS
    trainings = [
        {"stream": name, "seed": seed, "method": method}
        for name, stream in STREAMS.items()
        for method in ("none", "monitor", *stream.known)
        for seed in seeds
    ]
    watches = [
        {"series": name, "seed": seed}
        for name in SERIES
        for seed in (range(20) if SERIES[name] is _errors else seeds)
    ]
    return {
        "runs": mnist.in_parallel(functools.partial(train, path, quick), trainings),
        "series": mnist.in_parallel(functools.partial(watch, quick), watches),
    }

"""The kept samples of all tasks, and the drift on them."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from gpu_ewc.torch._budget.collecting import GOLDEN
from gpu_ewc.torch._budget.pools import Pool, outline
from gpu_ewc.torch._budget.predictor import Predictor, Reading


class Bounds(NamedTuple):
    kept_samples: int
    kept_bytes: int


class Kept:
    """`readings` has an entry for each task."""

    def __init__(self, pools: Sequence[Pool], readings: Sequence[Reading]) -> None:
        self.pools, self.readings = pools, readings
        counts, doubts = (
            np.concatenate([p.by_unit(getattr(p.reference, name)).numpy() for p in pools])
            for name in ("counts", "doubts")
        )
        self.predictions = float(counts.sum())
        if not self.predictions:
            raise ValueError("The kept samples have no position that counts. Raise kept_samples.")
        if not np.isfinite(doubts).all():
            raise ValueError("The model's predictions on the kept samples are not finite.")
        #: How likely each unit is to be measured. Doubts are only a guess, so all have a chance.
        self._odds = doubts / (doubts.sum() or 1) + 0.3 * counts / self.predictions
        #: What the odds are multiplied by. A few samples often have most of the drift, and keep it.
        self.boosts = np.ones(len(counts))
        self._starts = np.cumsum([0, *(len(pool.tasks) for pool in pools)])
        self.samples = sum(pool.samples for pool in pools)
        self.unit_samples = self.samples / len(self._odds)

    @classmethod
    def of(
        cls, pools: list[Pool], readings: Sequence[Reading], bounds: Bounds, predictor: Predictor
    ) -> "Kept":
        """These with the model's present predictions, as far as those still fit."""
        alike: dict[Hashable, list[Pool]] = defaultdict(list)
        for index, pool in enumerate(pools):
            reading = readings[int(pool.tasks[0])]
            form = id(reading.distribution), reading.autocast, outline(pool.batch, True)
            alike[form if pool.divisible else index].append(pool)
        pools = [Pool.joined(x) if len(x) > 1 else x[0] for x in alike.values()]
        pools = [pool.predicted(predictor, readings[int(pool.tasks[0])]) for pool in pools]
        return cls(within(pools, bounds), readings)

    def _divergences(self, predictor: Predictor, units: Any) -> Any:
        found, parts = [], np.split(units, units.searchsorted(self._starts[1:-1]))
        for pool, start, part in zip(self.pools, self._starts, parts):
            if len(part):
                reading = self.readings[int(pool.tasks[0])]
                found.append(pool.divergences(predictor, reading, torch.from_numpy(part - start)))
        return torch.cat(found).cpu().double().numpy()

    def drift(self, predictor: Predictor) -> float:
        return self._mean(self._divergences(predictor, np.arange(len(self._odds))).sum())

    def estimate(self, predictor: Predictor, samples: float, turn: int) -> float:
        """The drift, without bias, from about so many samples. Each `turn` takes others."""
        if samples >= self.samples:
            return self.drift(predictor)
        count, odds = max(1, round(samples / self.unit_samples)), self._odds * self.boosts
        chances = np.minimum(odds * (count / odds.sum()), 1)
        ends = chances.cumsum()
        points = np.arange((0.5 + turn * GOLDEN) % 1 * min(1, ends[-1]), ends[-1])
        units = ends[:-1].searchsorted(points, "right")
        found = self._divergences(predictor, units)
        total = (found / chances[units]).sum()
        if turn and 0 < total < np.inf:  # Turn 0 comes before any step.
            self.boosts[units] = np.maximum(found / total * self._odds.sum() / self._odds[units], 1)
        return self._mean(total)

    def _mean(self, total: float) -> float:
        return 0.0 if total < 0 else float(total) / self.predictions


def within(pools: list[Pool], bounds: Bounds) -> list[Pool]:
    """Each task's first units, in turn, until a bound is reached."""
    lengths = [len(pool.tasks) for pool in pools]
    tasks, places = (np.concatenate(x) for x in zip(*((p.tasks, p.places) for p in pools)))
    order = np.lexsort((-tasks, places))
    sizes = np.repeat([(pool.unit_samples, pool.unit_bytes) for pool in pools], lengths, 0)[order]
    stays = np.zeros(len(order), bool)
    stays[order] = (sizes.cumsum(0) <= bounds).all(1)
    if not stays.any():
        raise ValueError(
            f"The least that can be kept is {sizes[0, 0]:.0f} sample(s) in {sizes[0, 1]:,.0f} "
            f"bytes, but kept_samples is {bounds[0]:,} and kept_bytes is {bounds[1]:,}. Raise "
            "them, or give smaller batches."
        )
    chosen = (torch.from_numpy(np.flatnonzero(x)) for x in np.split(stays, np.cumsum(lengths)))
    return [pool.take(units) for pool, units in zip(pools, chosen) if len(units)]

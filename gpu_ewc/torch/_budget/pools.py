"""Kept samples that can run as one batch."""

import math
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from gpu_ewc.torch._budget.predictor import Predictor, Reading
from gpu_ewc.torch._budget.reference import Reference
from gpu_ewc.torch.fisher import batches

#: The bytes of a unit's task, its place and its odds of being measured.
_BOOKKEEPING = 24
#: The bytes of inputs or outputs that may run at a time, even if the batches were smaller.
_SMALL = 1 << 20


def size_in_bytes(batch: Any) -> int:
    """Of its arrays and texts, with those among the attributes of any other object."""
    seen: set[int] = set()

    def size(leaf: Any) -> int:
        if isinstance(leaf, Tensor):  # A sparse one has an index beside each value.
            return leaf.nbytes if leaf.layout is torch.strided else 3 * _values(leaf).nbytes
        if isinstance(leaf, np.ndarray):
            return leaf.nbytes
        if isinstance(leaf, str | bytes):
            return len(leaf)
        if id(leaf) in seen:
            return 0
        seen.add(id(leaf))
        inner = leaf if isinstance(leaf, list | tuple) else getattr(leaf, "__dict__", {}).values()
        return sum(size(x) for item in inner for x in batches.leaves(item))

    return sum(map(size, batches.leaves(batch)))


def _values(sparse: Tensor) -> Tensor:
    return (sparse.coalesce() if sparse.is_sparse else sparse).values()


def outline(batch: Any, sizes: bool) -> str:
    """Text that is the same for batches of one form, and with `sizes` if they can be joined."""

    def describe(leaf: Any) -> Hashable:
        if isinstance(leaf, Tensor) and leaf.ndim and leaf.layout is torch.strided:
            return str((leaf.dtype, leaf.shape[1:] if sizes else leaf.ndim))
        if (
            leaf is None
            or isinstance(leaf, str | int | float)
            or (isinstance(leaf, tuple) and not leaf)
        ):
            return leaf if sizes else None
        return id(leaf) if sizes else type(leaf).__name__

    containers = type(batch).__name__, batches.map_leaves(describe, batch)
    return repr(containers)


class Pool(NamedTuple):
    """A unit is what can be kept or measured alone: each sample, or else the whole batch."""

    batch: Any
    #: How many samples run at a time, which is as many as the user's batch had.
    at_once: int
    divisible: bool
    #: For each unit, its task, and how many of that task's samples are kept in preference to it.
    tasks: Tensor
    places: Tensor
    #: Those of one unit, with what is kept of its predictions.
    unit_bytes: float
    reference: Reference | None = None

    @property
    def samples(self) -> int:
        return len(self.tasks) * self.unit_samples

    @property
    def unit_samples(self) -> int:
        return 1 if self.divisible else self.at_once

    @classmethod
    def joined(cls, pools: Sequence["Pool"]) -> "Pool":
        """Of divisible ones with the same outline."""
        columns = zip(*(batches.leaves(pool.batch) for pool in pools))

        def join(leaf: Any) -> Any:
            column = next(columns)
            return torch.cat(column) if isinstance(leaf, Tensor) else leaf

        batch = batches.map_leaves(join, pools[0].batch)
        tasks, places = (torch.cat(x) for x in zip(*((p.tasks, p.places) for p in pools)))
        return cls(batch, max(p.at_once for p in pools), True, tasks, places, 0.0)

    def take(self, units: Tensor) -> "Pool":
        if not self.divisible:
            return self
        return self._replace(
            batch=batches.take(self.batch, units, len(self.tasks)),
            tasks=self.tasks[units],
            places=self.places[units],
            reference=self.reference and self.reference.take(units),
        )

    def slices(self, units: Tensor) -> Iterator["Pool"]:
        size = self.at_once
        if self.reference:  # Small samples cost less than the calls around them.
            each = max(self.unit_bytes, 4 * math.prod(self.reference.shape))
            size = max(size, min(8 * size, int(_SMALL / each)))
        return map(self.take, units.split(size))

    def predicted(self, predictor: Predictor, reading: Reading) -> "Pool":
        """With the model's present predictions as its reference."""
        every = torch.arange(len(self.tasks), device="cpu")
        found = (predictor.predict(part.batch, reading, True) for part in self.slices(every))
        reference = Reference.joined(list(map(Reference.of, found)))
        return self._replace(
            at_once=self.at_once if self.divisible else len(reference.counts),
            unit_bytes=size_in_bytes((self.batch, reference)) / len(self.tasks) + _BOOKKEEPING,
            reference=reference,
        )

    def by_unit(self, values: Tensor) -> Tensor:
        """Sums of values that each sample has."""
        return values if self.divisible else values.sum(0, keepdim=True)

    def divergences(self, predictor: Predictor, reading: Reading, units: Tensor) -> Tensor:
        """The KL of each of these units, summed over its predictions, on the model's device."""
        found = []
        for part in self.slices(units):
            assert part.reference
            prediction = predictor.predict(part.batch, reading)
            found.append(self.by_unit(part.reference.divergences(prediction, predictor.device)))
        return torch.cat(found)

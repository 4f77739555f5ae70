"""Regrouping a tap's rows as [samples, positions, ...], once it is known whose they are."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpu_ewc.torch.fisher.rules.site import Arrange


class Placement(NamedTuple):
    """The samples lie along one axis of the rows, as its slowest or its fastest factor."""

    axis: int
    slowest: bool

    def factors(self, rows: Sequence[int], samples: int) -> tuple[int, int] | None:
        """The rows as outer × samples × inner, or None if they cannot be."""
        if samples == 1:
            return 1, math.prod(rows)
        if self.axis >= len(rows) or rows[self.axis] % samples:
            return None
        inner = math.prod(rows[self.axis + 1 :]) * (rows[self.axis] // samples) ** self.slowest
        return math.prod(rows) // (samples * inner), inner


FIRST = Placement(0, True)


def leading(tensor: Tensor, axes: list[int]) -> Tensor:
    """With these axes first."""
    front = list(range(len(axes)))
    return tensor if axes == front else tensor.movedim(axes, front)


class Regular(NamedTuple):
    """Rows, on these axes, that are outer × samples × inner."""

    axes: list[int]
    factors: tuple[int, int]
    samples: int

    def arrange(self, tensor: Tensor) -> Tensor:
        (outer, inner), tensor = self.factors, leading(tensor, self.axes)
        rest = tensor.shape[len(self.axes) :]
        if outer > 1:
            tensor = tensor.reshape(outer, self.samples, inner, *rest).transpose(0, 1)
        return tensor.reshape(self.samples, outer * inner, *rest)

    def groups(self, row_cost: int) -> list[Arrange]:
        return [self.arrange]

    def ragged(self) -> "Ragged":
        outer, inner = self.factors
        owners = np.tile(np.arange(self.samples).repeat(inner), outer)
        return Ragged(self.axes, owners, self.samples)


#: The multiplications that take as long as the calls for one more group of samples.
_GROUP_COST = {True: 1 << 23, False: 1 << 32}  # by is_cpu


class Ragged(NamedTuple):
    """Rows, on these axes, in any order. Shorter samples are padded with zeros."""

    axes: list[int]
    #: The sample of each row, or -1 for a row with no gradient.
    owners: NDArray[np.int64]
    samples: int
    on_cpu: bool = True

    def arrange(self, tensor: Tensor) -> Tensor:
        return _gathered(self.axes, self._table()[0], tensor)

    def _table(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Each sample's rows, followed by -1, and how many it has."""
        counts = np.bincount(self.owners + 1, minlength=self.samples + 1)
        order, counts = self.owners.argsort(kind="stable")[counts[0] :], counts[1:]
        table = np.full((self.samples, max(1, counts.max())), -1)
        table[np.arange(table.shape[1]) < counts[:, None]] = order
        return table, counts

    def groups(self, row_cost: int) -> list[Arrange]:
        """The samples that have rows, in groups of like length, so that little is padding."""
        table, counts = self._table()
        order = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
        groups: list[Arrange] = []
        while len(order):
            saved = (counts[order[0]] - counts[order]) * np.arange(len(order), 0, -1)
            cut = int(saved.argmax())
            cut = cut if saved[cut] * row_cost > _GROUP_COST[self.on_cpu] else len(order)
            groups.append(partial(_gathered, self.axes, table[order[:cut], : counts[order[0]]]))
            order = order[cut:]
        return groups

    def ragged(self) -> "Ragged":
        return self


def _gathered(axes: list[int], table: NDArray[np.int64], tensor: Tensor) -> Tensor:
    tensor, rows = leading(tensor, axes), table.ravel()
    rest, padding = tensor.shape[len(axes) :], np.flatnonzero(rows < 0)

    def beside(indices: NDArray[np.int64]) -> Tensor:
        return torch.from_numpy(indices).to(tensor.device, non_blocking=True)

    result = tensor.reshape(-1, *rest).index_select(0, beside(rows.clip(0)))
    if len(padding):
        result.index_fill_(0, beside(padding), 0)
    return result.view(*table.shape, *rest)


Arrangement = Regular | Ragged

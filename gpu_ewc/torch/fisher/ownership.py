"""Finding out, from the model itself, which rows at each tap belong to which sample.

An extra backward pass multiplies each sample's output gradient by its own power of two. That adds
no rounding, so a row that belongs to one sample comes back multiplied by just that sample's
factor. A row that is shared, mixed or out of place does not, and the tap is not used.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gpu_ewc.torch._model import wide

# A GPU adds in another order each time, and 16-bit arithmetic can turn that into a few percent of
# a row. A row in another sample's place is off by a factor of two or more.
_OF_ROW = 0.25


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


def arranged(tensor: Tensor, rows: list[int], factors: tuple[int, int], samples: int) -> Tensor:
    """`tensor` as [samples, positions, ...], where `rows` are its axes that hold them."""
    if rows != list(range(len(rows))):
        tensor = tensor.movedim(rows, list(range(len(rows))))
    (outer, inner), rest = factors, tensor.shape[len(rows) :]
    if outer > 1:
        tensor = tensor.reshape(outer, samples, inner, *rest).transpose(0, 1)
    return tensor.reshape(samples, outer * inner, *rest)


def magnitudes(delta: Tensor, rows: list[int]) -> Tensor:
    """Each row's largest absolute value, which scales exactly and cannot overflow."""
    others = [axis for axis in range(delta.ndim) if axis not in rows]
    peaks = torch.maximum(delta.amax(others), -delta.amin(others)) if others else delta.abs()
    return peaks.to(wide(peaks))


class Watermark:
    """The factors for one batch, and the test of a tap against them.

    The marked pass is compared with a plain one, or with a `mirrored` one, in which the samples
    that had the largest factors have the smallest.
    """

    def __init__(self, output: Tensor, precision: torch.dtype) -> None:
        codes = 4 if precision == torch.float16 else 32
        generator = torch.Generator().manual_seed(len(output))
        draws = torch.rand(-(-len(output) // codes), codes, generator=generator, device="cpu")
        exponents = draws.argsort(1).flatten()[: len(output)]
        self._factors = 2.0 ** torch.stack([exponents, codes - 1 - exponents])
        self._on_device = self._factors.to(output.device)
        self._of_peak = max(1e-4, 4 * torch.finfo(precision).eps)
        self._floor = 1e4 * torch.finfo(torch.float32).tiny
        if precision == torch.float16:
            self._floor = 2.0**-22

    def apply(self, vector: Tensor, mirrored: bool = False) -> Tensor:
        factors = self._on_device[int(mirrored)]
        return vector * factors.to(vector.dtype).view(-1, *[1] * (vector.ndim - 1))

    def judge(
        self, marked: Tensor | None, other: Tensor, mirrored: bool = False
    ) -> tuple[Placement | None, bool]:
        """The placement that explains the magnitudes, and whether later batches can rely on it."""
        samples, rows = self._factors.shape[1], other.shape
        if marked is None or marked.shape != rows:
            return None, False
        marked, other = marked.cpu(), other.cpu()
        placements = [Placement(axis, s) for axis in range(len(rows)) for s in (False, True)]
        candidates = {p.factors(rows, samples): p for p in placements}
        fitting, informative = [], True
        for factors, placement in candidates.items():
            if factors:
                a, b = (
                    arranged(x, list(range(len(rows))), factors, samples) for x in (marked, other)
                )
                a, b = a / self._factors[0, :, None], b / self._factors[1, :, None] ** mirrored
                peaks = torch.minimum(a, b).amax(1, keepdim=True)
                if ((a - b).abs() <= _OF_ROW * b + self._of_peak * peaks + self._floor).all():
                    fitting.append(placement)
                    informative = int((peaks > 100 * self._floor).sum()) >= max(2, samples // 2)
        return (fitting[0], len(fitting) == 1 and informative) if fitting else (None, True)

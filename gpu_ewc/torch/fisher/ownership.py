"""Finding out, from the model itself, which rows at each tap belong to which sample.

An extra backward pass multiplies each sample's output gradient by its own power of -4. That adds
no rounding, so a row that belongs to one sample comes back multiplied by just that sample's
factor. A row that is shared or mixed does not, and the tap is not used. Rows that lie in a
regular order are tested against that order. Otherwise each row's factor says whose it is.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpu_ewc.torch._model import wide
from gpu_ewc.torch.fisher.arrangement import Placement, Regular, leading

# A GPU adds in another order each time, and 16-bit arithmetic can turn that into a few percent of
# a row. A row in another sample's place is off by a factor of two or more.
_OF_ROW = 0.25
# A row that may be any sample's has many factors to match, so it has to match more closely.
_OF_RAGGED_ROW, _OF_RAGGED_ROW_IN_16_BITS = 1e-3, 0.1
_PROBES = 8


@functools.lru_cache(maxsize=64)
def _probes(width: int, device: torch.device) -> Tensor:
    generator = torch.Generator().manual_seed(width)
    probes = torch.randn(width, _PROBES, generator=generator, device="cpu")
    return (probes / math.sqrt(width)).to(device)


class Watermark:
    """The factors for one batch, and the test of a tap against them.

    Marked passes are compared with a plain one, or with a `mirrored` one, in which the samples
    that had the largest factors have the smallest. There are only so many factors, so it takes
    `depth` marked passes to tell all the samples apart. A regular order shows in the first.
    """

    def __init__(self, output: Tensor, precision: torch.dtype, ragged: bool) -> None:
        self._base, self._codes = (-2.0, 4) if precision == torch.float16 else (-4.0, 32)
        self._ragged, self._coarse, samples = ragged, precision.itemsize == 2, len(output)
        generator = torch.Generator().manual_seed(samples)
        draws = torch.rand(
            -(-samples // self._codes), self._codes, generator=generator, device="cpu"
        )
        digits = [draws.argsort(1).flatten()[:samples]]
        while (block := self._codes ** len(digits)) < samples:
            digits.append(torch.arange(samples, device="cpu") // block % self._codes)
        self.depth, self._exponents = len(digits), torch.stack(digits)
        self._factors = self._power(torch.stack([*digits, self._codes - 1 - digits[0]]))
        self._on_device = self._factors.to(output.device)
        self._of_peak = max(1e-4, 4 * torch.finfo(precision).eps)
        self._floor = 1e4 * torch.finfo(torch.float32).tiny
        if precision == torch.float16:
            self._floor = 2.0**-22

    def _power(self, exponents: Tensor) -> Tensor:
        return torch.tensor([self._base**k for k in range(self._codes)], device="cpu")[exponents]

    def apply(self, vector: Tensor, index: int) -> Tensor:
        """For the marked pass of this index, or with -1 for the mirrored one."""
        return vector * self._on_device[index].to(vector.dtype).view(-1, *[1] * (vector.ndim - 1))

    def measure(self, delta: Tensor, rows: list[int]) -> Tensor:
        """Values for each row, on a first axis, which scale exactly with it.

        They are its largest and its smallest value. Where those are too rough to tell a mixture
        of rows from a multiple of one, random projections follow.
        """
        others = [axis for axis in range(delta.ndim) if axis not in rows]
        ends = [delta.amax(others), delta.amin(others)] if others else [delta, delta]
        values = torch.stack(ends).to(wide(delta))
        if not (self._ragged and self._coarse):
            return values
        flat = leading(delta, rows).reshape(*values.shape[1:], -1).to(values.dtype)
        probes = _probes(flat.shape[-1], flat.device).to(flat.dtype)
        return torch.cat([values, (flat @ probes).movedim(-1, 0)])

    def placement(
        self, marked: Tensor, other: Tensor, mirrored: bool
    ) -> tuple[Placement | None, bool]:
        """The placement that explains the values, and whether later batches can rely on it."""
        samples, rows = self._factors.shape[1], other.shape[1:]
        marked, other = _magnitudes(marked), _magnitudes(other)
        factors = self._factors[[0, -1], :, None].abs()
        placements = [Placement(axis, s) for axis in range(len(rows)) for s in (False, True)]
        fitting, informative = [], True
        for split, placement in {p.factors(rows, samples): p for p in placements}.items():
            if split:
                a, b = map(Regular(list(range(len(rows))), split, samples).arrange, (marked, other))
                a, b = a / factors[0], b / factors[1] if mirrored else b
                peaks = torch.minimum(a, b).amax(1, keepdim=True)
                if ((a - b).abs() <= _OF_ROW * b + self._of_peak * peaks + self._floor).all():
                    fitting.append(placement)
                    informative = int((peaks > 100 * self._floor).sum()) >= max(2, samples // 2)
        return (fitting[0], len(fitting) == 1 and informative) if fitting else (None, True)

    def owners(self, marks: Sequence[Tensor], plain: Tensor) -> NDArray[np.int64] | None:
        """The sample of each row, or -1 for one with no gradient. None unless all have one."""
        plain = plain.reshape(len(plain), -1)
        sizes, places = (
            _magnitudes(plain),
            torch.zeros(plain.shape[1], dtype=torch.int64, device="cpu"),
        )
        share = _OF_RAGGED_ROW_IN_16_BITS if self._coarse else _OF_RAGGED_ROW
        # Large gradients of several samples may cancel, so a row has to be faint in every pass.
        fits, faint = sizes > self._floor, sizes <= self._floor
        for digit, marked in enumerate(marks):
            marked = marked.reshape(plain.shape)
            faint &= _magnitudes(marked) <= self._floor * self._factors.abs().max()
            powers = (_magnitudes(marked) / sizes).log() / math.log(-self._base)
            exponents = powers.nan_to_num(0).round().clamp(0, self._codes - 1).long()
            marked = marked / self._power(exponents)
            marked[:2] = marked[:2].sort(0, descending=True).values
            fits &= ((marked - plain).abs() <= share * sizes + self._floor).all(0)
            places += exponents * self._codes**digit
        table = torch.full((self._codes**self.depth,), -1, device="cpu")
        weights = self._codes ** torch.arange(self.depth, device="cpu")
        table[weights @ self._exponents] = torch.arange(self._factors.shape[1], device="cpu")
        owners = torch.where(sizes > 0, table[places], -1)
        return owners.numpy() if ((fits & (owners >= 0)) | faint).all() else None


def _magnitudes(values: Tensor) -> Tensor:
    return torch.maximum(values[0], -values[1])

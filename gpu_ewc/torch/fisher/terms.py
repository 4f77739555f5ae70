"""Per-sample gradients in factored form, and their squares, without batch × parameters memory.

A term is what one use of a parameter contributes. Its tensors are [samples, positions, ...], and
it fills tiles of the gradient of the parameter seen as a matrix: [samples, rows, columns].
"""

import bisect
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from gpu_ewc._arrays.libraries import library_of
from gpu_ewc._ops.plan import sum_squares

#: Elements in a tile, which is written and squared while it is still in the last-level cache.
_TILE = {True: 1 << 22, False: 1 << 23}  # by is_cpu
#: A large model would need more such tiles than the host can launch while the GPU works through
#: them. Its tiles grow to a sixteenth of the Fisher's size, up to this many bytes.
_LARGEST_TILE = 1 << 28
#: Up to about this many positions in a sample, writing a tile takes longer than computing it.
_SHORT = 48
_WORTH_A_KERNEL = 1 << 21  # multiplications
_TILE_ROWS = 128  # below which a matrix product gets slow


def _taken(tensor: Tensor, samples: slice | None, dtype: torch.dtype) -> Tensor:
    """These samples, or all. Even a call that does nothing costs a GPU's host microseconds."""
    tensor = tensor if samples is None else tensor[samples]
    return tensor if tensor.dtype is dtype else tensor.to(dtype)


class Dense(NamedTuple):
    """A small gradient that is the sum of `values` over positions."""

    values: Tensor

    def part(self, samples: slice | None, dtype: torch.dtype) -> "Dense":
        values = _taken(self.values, samples, self.values.dtype)
        return Dense(values.to(dtype) if values.shape[1] == 1 else values.sum(1, True, dtype=dtype))

    def fill(self, tile: Tensor, start: int, add: bool) -> None:
        values = self.values.reshape(len(tile), -1, tile.shape[2])[:, start : start + tile.shape[1]]
        tile.add_(values) if add else tile.copy_(values)


class Outer(NamedTuple):
    """The sum over positions of left ⊗ right. A grouped convolution has several for each sample."""

    left: Tensor
    right: Tensor
    #: Which of the two is the output's gradient, and so differs from one pass to the next.
    changing: int = 0

    def part(self, samples: slice | None, dtype: torch.dtype) -> "Outer":
        return Outer(_taken(self.left, samples, dtype), _taken(self.right, samples, dtype))

    def fill(self, tile: Tensor, start: int, add: bool) -> None:
        left, (samples, rows, _) = self.left.mT, tile.shape
        if left.shape[0] != samples:  # The groups of a convolution
            tile = tile.view(*left.shape[:2], -1)
        elif left.shape[1] != rows:
            left = left.narrow(1, start, rows)
        tile.baddbmm_(left, self.right, beta=int(add))


class Convolution(NamedTuple):
    """An Outer whose right side, the patches of `inputs`, is made a few samples at a time."""

    deltas: Tensor
    inputs: Tensor
    padding: list[int]
    axes: list[tuple[int, int, int]]  # the kernel's size, stride and dilation
    groups: int
    #: As in Outer. In a transposed convolution, `deltas` and `inputs` have changed places.
    changing: int = 0

    def part(self, samples: slice | None, dtype: torch.dtype) -> Outer:
        patches, n = _taken(self.inputs, samples, dtype), len(self.axes)
        if any(self.padding):
            patches = torch.nn.functional.pad(patches, self.padding)
        for axis, (size, stride, dilation) in enumerate(self.axes, 3):
            patches = patches.unfold(axis, dilation * (size - 1) + 1, stride)[..., ::dilation]
        for axis, count in enumerate(self.deltas.shape[3:], 3):  # Output padding may add some.
            patches = patches if patches.shape[axis] == count else patches.narrow(axis, 0, count)
        patches = patches.permute(0, 2, *range(3 + n, 3 + 2 * n), 1, *range(3, 3 + n))
        deltas = _taken(self.deltas, samples, dtype).transpose(1, 2)
        shape = len(deltas) * self.groups, -1, math.prod(deltas.shape[2:])
        return Outer(deltas.reshape(shape).mT, patches.reshape(shape).mT)


class Lookup(NamedTuple):
    """An embedding's gradient: `deltas` in the rows `ids`."""

    ids: Tensor
    deltas: Tensor

    def part(self, samples: slice | None, dtype: torch.dtype) -> "_SortedLookup":
        ids, order = _taken(self.ids, samples, self.ids.dtype).flatten().sort(stable=True)
        deltas = _taken(self.deltas, samples, dtype).flatten(0, 1)[order]
        return _SortedLookup(ids.tolist(), ids, order // self.ids.shape[1], deltas)


class _SortedLookup(NamedTuple):
    listed: list[int]
    ids: Tensor
    samples: Tensor
    deltas: Tensor

    def fill(self, tile: Tensor, start: int, add: bool) -> None:
        if not add:
            tile.zero_()
        inside = slice(
            *(bisect.bisect_left(self.listed, x) for x in (start, start + tile.shape[1]))
        )
        if inside.stop > inside.start:
            rows = self.samples[inside] * tile.shape[1] + self.ids[inside] - start
            add_rows(tile.flatten(0, 1), rows, self.deltas[inside])


Term = Dense | Outer | Convolution | Lookup


def add_rows(target: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    """Whichever of PyTorch's two scatter-adds has a fixed order on this device."""
    if target.is_cpu:
        return target.index_add_(0, rows, values)
    return target.index_put_((rows,), values, accumulate=True)


def add_samples(total: Tensor, samples: Tensor) -> None:
    """total += Σ samples² over axis 0."""
    if samples.shape[0] == 1:
        sample = samples.reshape(total.shape).to(total.dtype)
        total.addcmul_(sample, sample)
    elif samples.is_cpu and samples.numel() < 1 << 17:  # too small to repay the kernel's set-up
        total += samples.to(total.dtype).square().sum(0).view(total.shape)
    else:
        shape = samples.shape[1:]
        total = total if total.shape == shape else total.view(shape)
        sum_squares(samples, total, 1.0, None, keep=True)


def add_squares(total: Tensor, terms: Sequence[Term], model_size: int) -> None:
    """Add each sample's squared gradient, the sum of `terms`, to the contiguous `total`."""
    first, lookups = terms[0], [term for term in terms if isinstance(term, Lookup)]
    if len(terms) > 2:
        terms = _joined(terms)
    if len(terms) == 1 and isinstance(first, Dense):
        add_samples(total, first.part(None, total.dtype).values.flatten(1))
    elif len(lookups) == len(terms):
        _add_lookups(total.view(len(total), -1), lookups)
    elif len(terms) == 1 and isinstance(first, Outer) and _add_short(total, first):
        return
    elif total.numel():
        matrix = total if total.ndim == 2 else total.view(len(total) if total.ndim else 1, -1)
        _add_tiles(matrix, terms, model_size)


def _add_short(total: Tensor, term: Outer) -> bool:
    samples, positions = term.left.shape[:2]
    if positions > _SHORT or not total.is_cpu:
        return False
    return add_runs(total, term, np.arange(samples).repeat(positions), None)


def add_runs(total: Tensor, term: Outer, owners: NDArray[np.int64], ends: Tensor | None) -> bool:
    """Square in the CPU's fused kernel, and say whether that applies. It is faster on few rows.

    `owners` has the sample of each of the term's rows. For a stack of experts, `ends` says where
    each one's rows end.
    """
    if not total.is_cpu or total.dtype is not torch.float32:
        return False
    stack = total.view(-1, term.left.shape[-1], term.right.shape[-1])
    matrices = np.searchsorted(
        [len(owners)] if ends is None else ends.numpy(), np.arange(len(owners)), "right"
    )
    runs = len(stack) * np.count_nonzero(np.bincount(owners + 1)[1:])
    if len(owners) * stack[0].numel() < _WORTH_A_KERNEL or len(owners) > 2 * _SHORT * runs:
        return False
    from gpu_ewc._backends.numba.products import add_squared_products

    left, right = (x.flatten(0, 1).float().contiguous().numpy() for x in (term.left, term.right))
    add_squared_products(library_of(total), (left, right), matrices, owners, stack.numpy())  # type: ignore[arg-type]
    return True


def _joined(terms: Sequence[Term]) -> list[Term]:
    """A cell that runs at every step leaves many products of one position. They make one."""
    thin = [term for term in terms if isinstance(term, Outer) and term.left.shape[1] < 32]
    rest = [term for term in terms if not isinstance(term, Outer) or term.left.shape[1] >= 32]
    sides = ([term.left for term in thin], [term.right for term in thin])
    return [*rest, Outer(torch.cat(sides[0], 1), torch.cat(sides[1], 1))] if thin else rest


def whole(term: Term, samples: slice | None, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """These samples' gradients, or all, as [samples, elements]."""
    part, count = term.part(samples, dtype), len(_taken(term[0], samples, term[0].dtype))
    if isinstance(part, Dense):
        return part.values.reshape(count, -1)
    tile = term[0].new_empty(count, shape[0], math.prod(shape[1:]), dtype=dtype)
    part.fill(tile, 0, add=False)
    return tile.view(count, -1)


def _add_lookups(total: Tensor, terms: list[Lookup]) -> None:
    """Touches only the rows in use, whatever the size of the vocabulary."""
    ids, deltas = (torch.cat(tensors, 1) for tensors in zip(*terms))
    offsets = len(total) * torch.arange(len(ids), device=ids.device)[:, None]
    pairs, index = (ids + offsets).flatten().unique(return_inverse=True)
    sums = total.new_zeros(len(pairs), total.shape[1])
    add_rows(sums, index, deltas.flatten(0, 1).to(total.dtype))
    add_rows(total, pairs % len(total), sums.square_())


@functools.lru_cache(maxsize=1024)
def _tiling(count: int, height: int, width: int, per_sample: int, budget: int) -> tuple[int, int]:
    """The samples and the rows of a tile, each in parts that are as equal as they can be."""
    chunk = -(-count // -(-count // max(1, budget // per_sample)))
    return chunk, -(-height // -(-height // max(1, budget // (chunk * width))))


def _add_tiles(total: Tensor, terms: Sequence[Term], model_size: int) -> None:
    (height, width), count, on_cpu = total.shape, terms[0][0].shape[0], total.is_cpu
    # A GPU multiplies bfloat16 many times faster, and a bfloat16 model's gradients are no finer.
    narrow = not on_cpu and any(term[0].dtype is torch.bfloat16 for term in terms)
    dtype, budget = torch.bfloat16 if narrow else total.dtype, _TILE[on_cpu]
    if on_cpu:  # A small model should not need a large scratch.
        budget = min(budget, max(4 * height * width, budget // 4))
    else:
        budget = max(budget, min(model_size // 4, _LARGEST_TILE) // dtype.itemsize)
    convolutions = [term for term in terms if isinstance(term, Convolution)]
    whole = any(term.groups > 1 for term in convolutions)
    per_sample = width * (height if whole else min(height, _TILE_ROWS))
    for term in convolutions:
        per_sample = max(per_sample, width * term.groups * term.deltas[0, :, 0].numel())
    chunk, rows = _tiling(count, height, width, per_sample, budget)
    rows = height if whole else rows
    memory = total.new_empty(chunk, rows, width, dtype=dtype)
    for begin in range(0, count, chunk):
        samples = None if chunk == count else slice(begin, begin + chunk)
        parts = [term.part(samples, dtype) for term in terms]
        for start in range(0, height, rows):
            shape, tile = (min(chunk, count - begin), min(rows, height - start), width), memory
            if shape != (chunk, rows, width):
                tile = memory.view(-1)[: math.prod(shape)].view(shape)
            for index, part in enumerate(parts):
                part.fill(tile, start, add=index > 0)
            target = total if rows == height else total[start : start + rows]
            add_samples(target, tile)

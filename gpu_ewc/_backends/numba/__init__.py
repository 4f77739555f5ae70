"""The CPU backend: one vectorised pass over the raw memory of any number of arrays."""

import functools
import hashlib
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numba import typeof, types

from gpu_ewc._arrays.libraries import Array, Library
from gpu_ewc._backends import Launch, Row, Variant, geometry
from gpu_ewc._backends.numba import llvm, threads
from gpu_ewc._backends.numba.llvm import claim, read, sweep, write
from gpu_ewc._compat.numba import compiled
from gpu_ewc._ops import formulas

# Work is cut by size alone, so a sum has the same parts whatever the number of threads.
_CHUNK = 1 << 16  # elements in one task
_PER_THREAD = 1 << 18  # elements that repay waking one more thread
_TILE = 1 << 13  # columns of a batch whose float64 sums stay in cache
_ROWS = 8  # samples that are summed in registers before they are widened

_INTS = [types.Array(types.int64, ndim, "C") for ndim in range(4)]
_ALONE, _NO_PARTS = np.zeros(0, np.int64), np.zeros(0)

# Numba's cache notices a change to this file only, so the other two go into each kernel's name.
_DIGEST = hashlib.sha256(
    b"".join(Path(str(module.__file__)).read_bytes() for module in (formulas, llvm))
).hexdigest()[:12]


def _compile(kernel: Callable[..., Any], name: str, *arguments: Any) -> Any:
    kernel.__qualname__ = f"{name.replace('-', '_')}_{_DIGEST}"
    return compiled(kernel, arguments)


@functools.cache
def _elementwise(variant: Variant) -> Any:
    name, columns = llvm.encode(variant), len(variant.dtypes)

    def kernel(table: Any, axes: Any, packed: Any, scalars: Any, counter: Any, parts: Any) -> float:
        # A row of `table` is its size, its first and end chunk, whether its inner axis is packed,
        # and its slots. With no `counter`, one thread does all and sums it.
        pointers = np.frombuffer(packed, np.int64)
        addresses = np.empty(columns, np.int64)
        total, row, chunk = 0.0, 0, -1
        while True:
            chunk = claim(counter) if len(counter) else chunk + 1
            if chunk >= table[-1, 2]:
                return total
            while chunk >= table[row, 2]:
                row += 1
            position = (chunk - table[row, 1]) * _CHUNK
            end, part = min(position + _CHUNK, table[row, 0]), 0.0
            while position < end:
                for k in range(columns):
                    addresses[k] = pointers[table[row, 4 + k]]
                rest = position
                for d in range(axes.shape[1]):
                    rest, index = rest // axes[row, d, 0], rest % axes[row, d, 0]
                    for k in range(columns):
                        addresses[k] += index * axes[row, d, 1 + k]
                length = min(end - position, axes[row, 0, 0] - position % axes[row, 0, 0])
                if table[row, 3]:
                    part += sweep(name, addresses, None, length, scalars)
                else:
                    part += sweep(name, addresses, axes[row, 0, 1:], length, scalars)
                position += length
            total += part
            if len(parts):
                parts[chunk] = part

    scalars = types.BaseTuple.from_types([types.float64] * len(variant.formula.scalars))
    arguments = _INTS[2], _INTS[3], typeof(b""), scalars, _INTS[1], types.float64[::1]
    return _compile(kernel, name, *arguments)


def prepare(variant: Variant, library: Library, rows: list[Row], single: bool) -> Launch:
    kernel = _elementwise(variant)
    # Models repeat their shapes, so each kind of row is worked out once.
    kinds: dict[tuple[Any, ...], int] = {}
    which = [kinds.setdefault(row[1:], len(kinds)) for row in rows]
    walks = [geometry.walk(shape, layouts) for layouts, shape in kinds]
    axes = np.ones((len(kinds), max(map(len, walks)), 1 + len(variant.dtypes)), np.int64)
    for i, walk in enumerate(walks):
        axes[i, : len(walk)] = walk
    facts = [(math.prod(s), geometry.is_packed(w[0], x)) for (x, s), w in zip(kinds, walks)]
    axes, elements = axes[which], sum(facts[kind][0] for kind in which)
    chunks, lines = 0, []
    for row, kind in zip(rows, which):
        (size, packed), first = facts[kind], chunks
        chunks += -(-size // _CHUNK)
        lines.append((size, first, chunks, packed, *row.slots))
    table = np.array(lines, np.int64)
    # PyTorch's threads are usually awake already, and hold parts of the tensors in their caches.
    useful_threads = elements // (_CHUNK if library.thread_team else _PER_THREAD)

    def launch(
        arrays: list[Array], pointers: bytes, scalars: tuple[float, ...], factor: Any
    ) -> Any:
        if factor is not None:
            scalars = (scalars[0] * float(factor), *scalars[1:])
        if useful_threads < 2:
            return kernel(table, axes, pointers, scalars, _ALONE, _NO_PARTS)
        counter = np.zeros(1, np.int64)
        parts = np.empty(chunks) if variant.formula.sums else _NO_PARTS
        work = functools.partial(kernel, table, axes, pointers, scalars, counter, parts)
        threads.share(work, useful_threads, library, arrays)
        with np.errstate(all="ignore"):
            return float(parts.sum())

    return launch


@functools.cache
def _batch(source: str, target: str, dense: bool) -> Any:
    def kernel(
        samples: int,
        count: int,
        step: int,
        axes: Any,
        total: int,
        scale: float,
        keep: bool,
        counter: Any,
        parts: Any,
    ) -> None:
        # A task is a tile of columns over a slab of samples. Several slabs leave their sums in
        # `parts`, and a second call with no samples adds them up. counter[1] flags non-finite sums.
        size = parts.shape[1]
        slabs = len(parts) if len(parts) and count else 1
        height = -(-count // slabs)
        sums = np.empty(min(size, _TILE))
        offsets = np.zeros(0 if dense else len(sums), np.int64)
        while True:
            task = claim(counter)
            slab, left = task % slabs, task // slabs * _TILE
            if left >= size:
                return
            width, start = min(_TILE, size - left), samples
            if dense:
                start += left * axes[0, 1]
            else:
                for j in range(width):
                    rest, offsets[j] = left + j, 0
                    for d in range(len(axes)):
                        offsets[j] += rest % axes[d, 0] * axes[d, 1]
                        rest //= axes[d, 0]
            for j in range(width):
                sums[j] = 0.0
            row, end = slab * height, min((slab + 1) * height, count)
            # Samples are read from far apart, as steady streams, however short each of them is.
            gap = max(0, end - row) // _ROWS
            for base_row in range(row, row + gap):
                base = start + base_row * step
                for j in range(width):
                    at, index = (base, j) if dense else (base + offsets[j], 0)
                    value = read(source, at, index)
                    part = value * value
                    for k in range(1, _ROWS):
                        value = read(source, at + k * gap * step, index)
                        part += value * value
                    sums[j] += part
            for last_row in range(row + gap * _ROWS, end):
                base = start + last_row * step
                for j in range(width):
                    at, index = (base, j) if dense else (base + offsets[j], 0)
                    value = read(source, at, index)
                    sums[j] += value * value
            if slabs > 1:
                for j in range(width):
                    parts[slab, left + j] = sums[j]
                continue
            for earlier in range(len(parts)):
                for j in range(width):
                    sums[j] += parts[earlier, left + j]
            bad = False
            for j in range(width):
                kept = read(target, total, left + j) if keep else 0.0
                stored = write(target, total, left + j, sums[j] * scale + kept)
                bad |= stored - stored != 0
            if bad:
                counter[1] = 1

    integer, parts = types.int64, types.float64[:, ::1]
    arguments = integer, integer, integer, _INTS[2], integer, types.float64, types.boolean
    return _compile(kernel, f"batch-{source}-{target}-{dense}", *arguments, _INTS[1], parts)


def sum_squares(
    library: Library, samples: Array, total: Array, scale: float, keep: bool
) -> tuple[Array, Any]:
    source, target = library.layout(samples), library.layout(total)
    walk, dense = geometry.walk_samples(source, target)
    kernel, axes = _batch(source.dtype, target.dtype, dense), np.array(walk, np.int64)
    start, out = library.pointers([samples, total])
    useful_threads = source.size // (2 * _PER_THREAD)
    # Few columns make too few tiles to share, so the samples are cut up as well.
    slabs = min(64 // -(-target.size // _TILE), useful_threads, source.shape[0] // (8 * _ROWS))
    parts = np.empty((slabs if slabs > 1 else 0, target.size))
    counter = np.zeros(2, np.int64)
    rest = source.strides[0], axes, out, scale, keep, counter, parts
    work = functools.partial(kernel, start, source.shape[0], *rest)
    threads.share(work, useful_threads, library, (samples, total))
    if len(parts):
        counter[0] = 0
        kernel(start, 0, *rest)
    return total, counter[1]

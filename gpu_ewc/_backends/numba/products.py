"""Σ (leftᵀ · right)² over runs of rows, with each product squared while it is still in registers.

A run is one sample's rows, and its product is that sample's gradient of a weight matrix. BLAS would
write each gradient to memory, which takes longer than a few rows' arithmetic.
"""

import functools
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from numpy.typing import NDArray

from gpu_ewc._arrays.libraries import Library
from gpu_ewc._backends.numba import threads
from gpu_ewc._backends.numba.llvm import claim
from gpu_ewc._compat import numba as compat

_HEIGHT, _WIDTH = 6, 16  # of a tile, which fills twelve of AVX2's sixteen registers
_BAND = 32 * _HEIGHT  # the rows of the result in one task
_PER_THREAD = 1 << 22  # multiplications that repay waking one more thread


def _square_of_tile(_: Any, left: Any, right: Any, start: Any, stop: Any, sums: Any) -> Any:
    """sums += (left[start:stop]ᵀ · right[start:stop])², for one tile."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        vector, index = ir.VectorType(ir.FloatType(), _WIDTH), ir.IntType(64)
        kind = ir.FunctionType(vector, [vector] * 3)
        fused = compat.declared(builder.module, kind, f"llvm.fmuladd.v{_WIDTH}f32")
        lefts, rights, totals = (
            compat.array_data(context, builder, signature.args[k], arguments[k]) for k in (0, 1, 4)
        )

        def row(data: Any, at: Any) -> Any:
            first = builder.gep(data, [builder.mul(at, index(_WIDTH))])
            return builder.bitcast(first, vector.as_pointer())

        products = [compat.alloca_once_value(builder, vector(None)) for _ in range(_HEIGHT)]
        everywhere = ir.VectorType(ir.IntType(32), _WIDTH)(None)
        with compat.for_range(builder, arguments[3], arguments[2]) as loop:
            columns = builder.load(row(rights, loop.index), align=4)
            for k, product in enumerate(products):
                at = builder.add(builder.mul(loop.index, index(_HEIGHT)), index(k))
                one = builder.insert_element(
                    vector(None), builder.load(builder.gep(lefts, [at])), index(0)
                )
                factor = builder.shuffle_vector(one, one, everywhere)
                builder.store(
                    builder.call(fused, [factor, columns, builder.load(product)]), product
                )
        for k, product in enumerate(products):
            value, total = builder.load(product), row(totals, index(k))
            builder.store(
                builder.call(fused, [value, value, builder.load(total, align=4)]), total, 4
            )

    return types.none(left, right, types.int64, types.int64, sums), generate


_add_square = intrinsic(_square_of_tile)


@functools.cache
def _kernel() -> Any:
    def kernel(
        left: Any, right: Any, rows: Any, ends: Any, first_runs: Any, total: Any, counter: Any
    ) -> None:
        count, height, width = total.shape
        bands, sums = -(-height // _BAND), np.empty((_HEIGHT, _WIDTH), np.float32)
        while True:
            task = claim(counter)
            if task >= count * bands:
                return
            matrix, top = task // bands, task % bands * _BAND
            runs = ends[first_runs[matrix] : first_runs[matrix + 1] + 1]
            own, bottom = rows[runs[0] : runs[-1]], min(height, top + _BAND)
            if not len(own):
                continue
            # Each tile's columns are copied together, so that its loop reads two steady streams.
            lefts = np.zeros((-(-(bottom - top) // _HEIGHT), len(own), _HEIGHT), np.float32)
            rights = np.zeros((len(own), _WIDTH), np.float32)
            for r in range(len(own)):
                source = left[own[r], top:bottom]
                for i in range(len(source)):
                    lefts[
                        np.uint32(i) // np.uint32(_HEIGHT), r, np.uint32(i) % np.uint32(_HEIGHT)
                    ] = source[i]
            for column in range(0, width, _WIDTH):
                columns = min(_WIDTH, width - column)
                for r in range(len(own)):
                    for j in range(columns):
                        rights[r, j] = right[own[r], np.uint64(column + j)]
                for tile in range(len(lefts)):
                    sums[:], panel, row = 0, lefts[tile], top + tile * _HEIGHT
                    for run in range(len(runs) - 1):
                        _add_square(
                            panel, rights, runs[run] - runs[0], runs[run + 1] - runs[0], sums
                        )
                    for i in range(min(_HEIGHT, bottom - row)):
                        for j in range(columns):
                            total[matrix, np.uint64(row + i), np.uint64(column + j)] += sums[i, j]

    side, integers = types.float32[:, ::1], types.int64[::1]
    arguments = side, side, integers, integers, integers, types.float32[:, :, ::1], integers
    return compat.compiled(kernel, arguments)


def add_squared_products(
    library: Library,
    sides: tuple[NDArray[np.float32], NDArray[np.float32]],
    matrices: NDArray[np.int64],
    samples: NDArray[np.int64],
    total: NDArray[np.float32],
) -> None:
    """Each row of the two sides has a matrix in `total`, and a sample or else -1."""
    keys = matrices * (samples.max() + 2) + samples
    rows = np.flatnonzero(samples >= 0)
    rows = rows[keys[rows].argsort(kind="stable")]
    starts = np.flatnonzero(np.diff(keys[rows], prepend=-1))
    first_runs = np.searchsorted(matrices[rows[starts]], np.arange(len(total) + 1))
    counter, ends = np.zeros(1, np.int64), np.append(starts, len(rows))
    work = functools.partial(_kernel(), *sides, rows, ends, first_runs, total, counter)
    threads.share(work, len(rows) * total[0].size // _PER_THREAD, library, (sides, total))

"""The portable backend: the formulas on whole arrays of any array-API library."""

import contextlib
import functools
import math
from typing import Any

import numpy as np

from gpu_ewc._arrays.libraries import Array, Library
from gpu_ewc._backends import Launch, Row, Variant
from gpu_ewc._interrupts import completely
from gpu_ewc._ops import formulas

_FAN_IN = 16
_BLOCK = 1 << 20  # elements of a batch that are squared at a time


def _quietly(library: Library, like: Array) -> contextlib.ExitStack:
    """A context on the device of `like`, in which overflow is not worth a warning."""
    stack = contextlib.ExitStack()
    stack.enter_context(np.errstate(all="ignore"))
    if library.name == "cupy":
        stack.enter_context(like.device)
    return stack


def _fold(xp: Any, terms: Array) -> Array:
    """Sum over axis 0 as a fixed tree, which is accurate in float32 and ignores thread counts."""
    while (length := terms.shape[0]) > _FAN_IN:
        whole = length - length % _FAN_IN
        groups = xp.reshape(terms[:whole, ...], (whole // _FAN_IN, _FAN_IN, *terms.shape[1:]))
        parts = [xp.sum(groups, axis=1)]
        if whole < length:
            parts.append(xp.sum(terms[whole:, ...], axis=0, keepdims=True))
        terms = xp.concat(parts)
    return xp.sum(terms, axis=0)


def prepare(variant: Variant, library: Library, rows: list[Row], single: bool) -> Launch:
    xp, formula = library.xp, variant.formula

    def write(arrays: list[Array], row: Row, parts: list[Any], results: list[Array]) -> None:
        for column, result in zip(formula.writes, results):
            slot = row.slots[column]
            arrays[slot] = library.assign(arrays[slot], result, parts[column])

    def launch(arrays: list[Array], _: bytes, scalars: tuple[float, ...], factor: Any) -> Any:
        like = arrays[rows[0].slots[0]]
        work = library.dtype(library.widest(like) if variant.work == "float64" else variant.work)
        if factor is not None:
            scalars = (scalars[0] * factor.to(like.device), *scalars[1:])
        sums = []
        with _quietly(library, like):
            for row in rows:
                corner = tuple(map(slice, row.shape))
                parts = [... if x.shape == row.shape else corner for x in row.layouts]
                values = [
                    xp.astype(library.plain(arrays[slot])[part], work, copy=False)
                    for slot, part in zip(row.slots, parts)
                ]
                results = formula.function(*values, *scalars)
                if formula.sums:
                    sums.append(_fold(xp, xp.reshape(results[-1], (-1,))))
                completely(functools.partial(write, arrays, row, parts, results))
            return _fold(xp, xp.stack(sums)) if sums else None

    return launch


def sum_squares(
    library: Library, samples: Array, total: Array, scale: float, keep: bool
) -> tuple[Array, Any]:
    xp, work = library.xp, library.widest(total)
    count, samples = samples.shape[0], library.plain(samples)
    step = max(1, _BLOCK // math.prod(total.shape))
    with _quietly(library, total):
        running = carry = library.zeros(total, work)
        for start in range(0, count, step):
            block = xp.astype(samples[start : min(start + step, count), ...], running.dtype)
            running, carry = formulas.compensated(_fold(xp, block * block), running, carry)
        result = running * scale + xp.astype(total, running.dtype) if keep else running * scale
        total = library.assign(total, result)
        return total, ~xp.all(xp.isfinite(total))

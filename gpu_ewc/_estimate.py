"""The mean of squared per-sample gradients, from a batch or from a stream."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from gpu_ewc import ops
from gpu_ewc._backends import formulas
from gpu_ewc._buffers import Arrays, Buffers, label, reusable
from gpu_ewc._libraries import library_of, wide

_EMPTY = "gradients holds no samples, but a Fisher needs at least one."
_NOT_FINITE = "{} holds NaN, infinity or a value whose square overflows, but must be finite."


def mean_square(gradients: Arrays, count: int | None, backend: str | None) -> tuple[Buffers, int]:
    """Σ g² / max(count, 1) and the count, which defaults to the number of samples."""
    if library_of(gradients) or isinstance(gradients, Mapping):
        return _of_batch(Buffers.of(gradients, "gradients"), count, backend)
    if isinstance(gradients, Iterable) and not isinstance(gradients, str | bytes):
        return _of_stream(gradients, count, backend)
    raise TypeError(
        "gradients must be an (N, ...) array, a dict of them, or a list or generator of samples, "
        f"not {type(gradients).__name__}."
    )


def _of_batch(batch: Buffers, count: int | None, backend: str | None) -> tuple[Buffers, int]:
    backend = backend if batch.placed else None  # Plain numbers are summed on the host.
    names = [label("gradients", key) for key in batch.structure.keys]
    library, first = batch.library, batch.layouts[0].shape
    for name, layout in zip(names, batch.layouts):
        if not layout.shape:
            raise ValueError(f"{name} has shape (), but must be (N, ...): one row for each sample.")
        if layout.shape[0] != first[0]:
            raise ValueError(f"{name} has {layout.shape[0]} samples but {names[0]} has {first[0]}.")
    if not first[0]:
        raise ValueError(_EMPTY)
    count = first[0] if count is None else count
    results = []
    for array, layout in zip(batch.arrays, batch.layouts):
        total = library.empty(library.plain(array)[0, ...], wide(layout.dtype))
        results.append(ops.sum_squares(array, total, 1 / max(count, 1), backend))
    for name, (_, failed) in zip(names, results):
        if failed:
            raise ValueError(_NOT_FINITE.format(name))
    return Buffers(batch.structure, library, [total for total, _ in results], batch.placed), count


def _of_stream(
    samples: Iterable[Any], count: int | None, backend: str | None
) -> tuple[Buffers, int]:
    items = iter(samples)
    try:
        first = Buffers.of(next(items), "gradients[0]")
    except StopIteration:
        raise ValueError(_EMPTY) from None
    backend = backend if first.placed else None
    state = total, _ = first.wide_zeros(), first.wide_zeros()
    add = ops.Pass(formulas.add_square, ["sample"], state, backend)
    add_four = ops.Pass(formulas.add_four_squares, ["sample"] * 4, state, backend)
    items = itertools.chain([first.unflatten()], items)
    del first
    # Taking four at a time moves fewer bytes, but a generator may reuse its buffers.
    seen, size = 0, 4 if isinstance(samples, list | tuple) else 1
    while group := list(map(reusable, itertools.islice(items, size))):
        try:
            columns = [total.structure.flatten(sample, "sample") for sample in group]
            if len(columns) == 4:
                add_four(columns)
            else:
                for column in columns:
                    add([column])
        except (TypeError, ValueError):
            for index, sample in enumerate(group, seen):
                _require_like_first(add, total, sample, index)
            raise
        seen += len(group)
    count = seen if count is None else count
    ops.Pass(formulas.scale, (), [total], backend)((), (1 / max(count, 1),))
    if (bad := ops.first_failure(formulas.unless_finite, total, backend)) is not None:
        raise ValueError(_NOT_FINITE.format(label("gradients[...]", total.structure.keys[bad])))
    return total, count


def _require_like_first(add: ops.Pass, total: Buffers, sample: Any, index: int) -> None:
    try:
        add.check(total.structure.flatten(sample, "sample"))
    except (TypeError, ValueError) as error:
        raise type(error)(f"gradients[{index}] is unlike the first sample: {error}") from None

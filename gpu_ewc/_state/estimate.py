"""The mean of squared per-sample gradients, from a batch or from a stream."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from gpu_ewc._arrays.buffers import Buffers
from gpu_ewc._arrays.libraries import library_of, wide
from gpu_ewc._arrays.tree import Arrays, label, reusable
from gpu_ewc._ops import formulas, values
from gpu_ewc._ops.formulas import Formula
from gpu_ewc._ops.plan import Pass, sum_squares

#: Passes in a row that add to one float32 mean, which keeps it accurate to 1e-6.
_RUN = 16
_EMPTY = "gradients holds no samples, but a Fisher needs at least one."
_NOT_FINITE = "holds NaN, infinity or a value whose square overflows, but must be finite."


def mean_square(
    gradients: Arrays, count: int | None, batched: bool, backend: str | None
) -> tuple[Buffers, int]:
    """Σ g² / max(count, 1) and the count, which defaults to the number of samples."""
    if library_of(gradients) or isinstance(gradients, Mapping):
        return _of_batch(Buffers.of(gradients, "gradients"), count, backend)
    if isinstance(gradients, Iterable) and not isinstance(gradients, str | bytes):
        return (_of_batches if batched else _of_stream)(gradients, count, backend)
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
        results.append(sum_squares(array, total, 1 / max(count, 1), backend))
    for name, (_, failed) in zip(names, results):
        if failed:
            raise ValueError(f"{name} {_NOT_FINITE}")
    return Buffers(batch.structure, library, [total for total, _ in results], batch.placed), count


def _of_batches(
    batches: Iterable[Any], count: int | None, backend: str | None
) -> tuple[Buffers, int]:
    mean, seen = None, 0
    for index, batch in enumerate(Buffers.of(x, "gradients[...]") for x in batches):
        if all(layout.shape[:1] == (0,) for layout in batch.layouts):
            continue
        try:
            recent, size = _of_batch(batch, None, backend)
            if mean is None:
                mean, backend = recent, backend if recent.placed else None
                join = Pass(formulas.join_means, ["batch"], [mean, mean.wide_zeros()], backend)
            else:
                join([mean.structure.flatten(recent.unflatten(), "batch")], (size / (seen + size),))
        except (TypeError, ValueError) as error:
            raise type(error)(f"In batch {index} of the gradients: {error}") from None
        seen += size
    if mean is None:
        raise ValueError(_EMPTY)
    if count not in (None, seen):
        _rescale(mean, seen / max(count or 0, 1), backend)
    return mean, seen if count is None else count


def _rescale(mean: Buffers, factor: float, backend: str | None) -> None:
    if any(Pass(formulas.scale, (), [mean], backend)((), (factor,))):
        values.require(formulas.check_finite, [mean], "gradients[...]", _NOT_FINITE, backend)


class _Mean:
    """A mean of squares in runs of a few passes, which are joined by a compensated sum."""

    def __init__(self, like: Buffers, backend: str | None) -> None:
        self._backend, self.count = backend, 0
        self._recent = like.map(lambda array, dtype: like.library.empty(array, wide(dtype)))
        self._passes: dict[str, Pass] = {}
        self._earlier: list[Buffers] = []  # the mean of the finished runs, and its carry
        self._run = self._in_run = 0  # this run's passes and samples
        self._checks: list[Any] = []

    def _pass(self, formula: Formula, *more: Buffers) -> Pass:
        if formula.name not in self._passes:
            names, state = (
                ["sample"] * (len(formula.columns) - 1 - len(more)),
                [self._recent, *more],
            )
            self._passes[formula.name] = Pass(formula, names, state, self._backend)
        return self._passes[formula.name]

    def flatten(self, sample: Any) -> list[Any]:
        """A sample's arrays, checked."""
        flat = self._recent.structure.flatten(sample, "sample")
        return self._pass(formulas.next_square).check(flat)

    def add(self, samples: list[Any]) -> None:
        """Add one sample, or four."""
        if self._run == _RUN:
            self._end_run()
        columns = [self._recent.structure.flatten(sample, "sample") for sample in samples]
        first, later, scalars = formulas.first_square, formulas.next_square, tuple[float, ...]()
        if len(samples) == 4:
            first, later, scalars = formulas.first_four_squares, formulas.next_four_squares, (0.25,)
        if self._run:
            scalars += (len(samples) / (self._in_run + len(samples)),)
        self._checks = self._pass(later if self._run else first)(columns, scalars)
        self._run, self._in_run = self._run + 1, self._in_run + len(samples)
        self.count += len(samples)

    def _end_run(self) -> None:
        self._earlier = self._earlier or [self._recent.wide_zeros(), self._recent.wide_zeros()]
        self._pass(formulas.join_means, *self._earlier)((), (self._in_run / self.count,))
        self._run = self._in_run = 0

    def result(self, count: int) -> Buffers:
        """The sum of the squares, divided by `count`."""
        mean = self._recent
        if self._earlier:
            self._end_run()
            mean = self._earlier[0]
        if self._earlier or count != self.count or any(self._checks):
            _rescale(mean, self.count / count, self._backend)
        return mean


def _of_stream(
    samples: Iterable[Any], count: int | None, backend: str | None
) -> tuple[Buffers, int]:
    items = iter(samples)
    try:
        first = Buffers.of(next(items), "gradients[0]")
    except StopIteration:
        raise ValueError(_EMPTY) from None
    mean = _Mean(first, backend if first.placed else None)
    items = itertools.chain([first.unflatten()], items)
    del first
    # Taking four at a time moves fewer bytes, but a generator may reuse its buffers.
    size = 4 if isinstance(samples, list | tuple) else 1
    while group := list(map(reusable, itertools.islice(items, size))):
        for part in [group] if len(group) == 4 else ([sample] for sample in group):
            try:
                mean.add(part)
            except (TypeError, ValueError):
                for index, sample in enumerate(part, mean.count):
                    _require_like_first(mean, sample, index)
                raise
    count = mean.count if count is None else count
    return mean.result(max(count, 1)), count


def _require_like_first(mean: _Mean, sample: Any, index: int) -> None:
    try:
        mean.flatten(sample)
    except (TypeError, ValueError) as error:
        raise type(error)(f"gradients[{index}] is unlike the first sample: {error}") from None

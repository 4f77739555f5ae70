"""Operations over lists of arrays: check everything, then dispatch to a backend."""

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from gpu_ewc import _backends
from gpu_ewc._backends import Launch, Row, Variant, formulas
from gpu_ewc._backends.formulas import Formula
from gpu_ewc._buffers import Buffers, checked_layout, from_numbers, label
from gpu_ewc._libraries import Array, Layout, Matcher, library_of, wide
from gpu_ewc._overlap import OverlapCheck, overlaps_itself


def fits(inner: Sequence[int], outer: Sequence[int]) -> bool:
    """Whether the shape `inner` is a leading corner of the shape `outer`."""
    return len(inner) == len(outer) and all(a <= b for a, b in zip(inner, outer))


def require_shape(name: str, shape: tuple[int, ...], expected: tuple[int, ...], grow: bool) -> None:
    if grow and not fits(expected, shape):
        raise ValueError(
            f"{name} has shape {shape} but was consolidated with {expected}. "
            "A parameter may grow along its axes, but not shrink."
        )
    if not grow and shape != expected:
        raise ValueError(
            f"{name} has shape {shape} but the parameter has {expected}. "
            "Pass each array in its parameter's shape: nothing is broadcast."
        )


class MovedError(ValueError):
    """An array is on another device than the state."""


class _Plan(NamedTuple):
    """All that follows from the arrays' layouts, so that a step only has to read addresses."""

    matches: Matcher
    kept: list[int] | None
    launches: list[Launch]
    pack: Any
    overlap: OverlapCheck | None
    written: list[slice]
    fixed_state: tuple[list[Array], list[int]] | None


class Pass:
    """A formula over the caller's arrays, which `names` names, followed by the `state`.

    A pass holds no values. It remembers its checks while the layouts stay the same, and reads the
    addresses anew at each call. With `grow`, the caller's arrays may be larger than the state, and
    their leading corner is visited. With `same_precision`, parameters may not be wider than it.
    A formula with no state takes its keys, shapes and devices from `like`.
    """

    def __init__(
        self,
        formula: Formula,
        names: Sequence[str],
        state: Sequence[Buffers],
        backend: str | None,
        *,
        grow: bool = False,
        same_precision: bool = False,
        like: Buffers | None = None,
    ) -> None:
        self._formula, self._names, self._state = formula, names, state
        self._backend, self._grow, self._same_precision = backend, grow, same_precision
        self._like = like or state[0]
        self._library = self._like.library
        self._changed = [k in formula.writes for k in range(len(formula.columns))]
        if formula is formulas.fisher_step:  # Refuse from the first step what a later one would.
            self._changed[1] = True
        self._plan: _Plan | None = None
        self._checked: Matcher | None = None
        self._cleared = b""  # the last addresses in which no overlap was found

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_plan": None, "_checked": None, "_cleared": b""}

    def __call__(
        self, given: Sequence[list[Any]], scalars: tuple[float, ...] = (), factor: Any = None
    ) -> list[Any]:
        """Run the formula, and return each launch's part of its sum, still on its device.

        A row whose gradient is None is skipped. With an immutable library the results replace the
        entries of `given` and of the state.
        """
        library, plan, kept = self._library, self._plan, None
        arrays: list[Any] = []
        for column in given:
            arrays += column
        if plan is None or plan.kept is not None or not plan.matches(arrays):
            kept, arrays = self._normalise(given)
            if plan is None or plan.kept != kept or not plan.matches(arrays):
                plan = self._plan = self._make_plan(kept, arrays)
                self._cleared = b""
        pointers = library.pointers(arrays)
        state, state_pointers = plan.fixed_state or self._state_now(kept)
        arrays += state
        pointers += state_pointers
        packed = plan.pack(*pointers)
        if packed != self._cleared and plan.overlap:
            if clash := plan.overlap.find(pointers, packed):
                raise self._overlap_error(clash, kept, len(arrays))
            self._cleared = packed
        sums = []
        for launch in plan.launches:
            sums.append(launch(arrays, packed, scalars, factor))
        if library.tracks_writes:
            for part in plan.written:
                library.mark_written(arrays[part])
        elif not library.mutable:
            columns = [*given, *(buffers.arrays for buffers in self._state)]
            for k, part in zip(self._formula.writes, plan.written):
                for i, array in zip(range(len(arrays)) if kept is None else kept, arrays[part]):
                    columns[k][i] = array
        return sums

    def total(self, *given: list[Any]) -> float:
        """The sum that the formula computes."""
        return sum(map(float, self(given)), 0.0)

    def check(self, *given: list[Any]) -> list[Array]:
        """Check the layouts as a call would, but run nothing. Returns the items, all as arrays."""
        if len(given) == 1 and self._checked and self._checked(given[0]):
            return given[0]
        kept, arrays = self._normalise(given)
        if not (self._checked and self._checked(arrays)):
            self._layouts(kept, arrays)
            self._checked = self._library.matcher(arrays)
        return arrays

    def _label(self, column: int, row: int) -> str:
        names = [*self._names, *self._formula.columns[len(self._names) :]]
        return label(names[column], self._like.structure.keys[row])

    def _normalise(self, given: Sequence[list[Any]]) -> tuple[list[int] | None, list[Array]]:
        """Drop the rows with no gradient, and turn plain numbers into arrays."""
        library, formula, kept = self._library, self._formula, None
        if "gradients" in formula.columns:
            gradients = given[formula.columns.index("gradients")]
            present = [i for i, gradient in enumerate(gradients) if gradient is not None]
            kept = present if len(present) < len(gradients) else None
        arrays = []
        for k, column in enumerate(given):
            for i in range(len(column)) if kept is None else kept:
                item = column[i]
                if library_of(item) is not library:
                    if library_of(item):
                        checked_layout(item, self._label(k, i), library)
                    if self._changed[k]:
                        raise TypeError(
                            f"{self._label(k, i)} is changed in place, so it must be a "
                            f"{library.name} array, not {type(item).__name__}."
                        )
                    item = from_numbers(item, self._label(k, i), library, self._like.arrays[i])
                arrays.append(item)
        return kept, arrays

    def _layouts(self, kept: list[int] | None, arrays: list[Array]) -> list[tuple[Layout, ...]]:
        """Each row's checked layouts."""
        indices = range(len(self._like.arrays)) if kept is None else kept
        table = []
        for position, i in enumerate(indices):
            like, *state = (buffers.layouts[i] for buffers in (self._like, *self._state))
            table.append((*self._check_row(i, arrays[position :: len(indices)], like), *state))
        return table

    def _make_plan(self, kept: list[int] | None, arrays: list[Array]) -> _Plan:
        library, formula, table = self._library, self._formula, self._layouts(kept, arrays)
        n = len(table)
        groups: dict[tuple[str, tuple[str, ...]], list[Row]] = {}
        for position, layouts in enumerate(table):
            own = layouts[-1]
            if own.size:
                slots = tuple(range(position, n * len(layouts), n))
                group = groups.setdefault((own.device, tuple(x.dtype for x in layouts)), [])
                group.append(Row(slots, layouts, own.shape))
        single = self._like.structure.kind == "array"
        launches = [
            _backends.load(_backends.choose(self._backend, library, device)).prepare(
                Variant(formula, dtypes), library, rows, single
            )
            for (device, dtypes), rows in groups.items()
        ]
        overlap = None
        if formula.writes and library.mutable:
            flat = [layout for column in zip(*table) for layout in column]
            overlap = OverlapCheck(flat, [flag for flag in self._changed for _ in table])
        written = [slice(k * n, (k + 1) * n) for k in formula.writes]
        pack = struct.Struct(f"{n * len(formula.columns)}q").pack
        fixed = all(library.keeps_address(device) for device, _ in groups)
        state = self._state_now(kept) if fixed and groups else None
        return _Plan(library.matcher(arrays), kept, launches, pack, overlap, written, state)

    def _state_now(self, kept: list[int] | None) -> tuple[list[Array], list[int]]:
        arrays: list[Array] = []
        for buffers in self._state:
            arrays += buffers.arrays if kept is None else [buffers.arrays[i] for i in kept]
        return arrays, self._library.pointers(arrays)

    def _check_row(self, row: int, arrays: list[Array], state: Layout) -> list[Layout]:
        layouts: list[Layout] = []
        for k, array in enumerate(arrays):
            name = self._label(k, row)
            layout = checked_layout(array, name, self._library)
            expected = layouts[0].shape if layouts else state.shape
            require_shape(name, layout.shape, expected, self._grow and k == 0)
            if layout.device != state.device:
                raise MovedError(f"{name} is on {layout.device} but must be on {state.device}.")
            if self._same_precision and k == 0 and wide(layout.dtype, state.dtype) != state.dtype:
                raise TypeError(
                    f"{name} has dtype {layout.dtype} but the state is {state.dtype}. "
                    "Construct the object from parameters of this dtype."
                )
            if self._changed[k] and not layout.writable:
                raise ValueError(f"{name} is read-only, but must be writable: it changes in place.")
            if self._changed[k] and overlaps_itself(layout):
                raise ValueError(
                    f"{name} overlaps itself (shape {layout.shape}, strides {layout.strides}), "
                    "but each element needs its own memory: it changes in place. Pass a copy."
                )
            layouts.append(layout)
        return layouts

    def _overlap_error(self, slots: tuple[int, int], kept: list[int] | None, n: int) -> ValueError:
        places = [divmod(slot, n // len(self._formula.columns)) for slot in slots]
        first, second = (self._label(k, i if kept is None else kept[i]) for k, i in places)
        return ValueError(
            f"{second} shares memory with {first}, but they must be separate: one of them changes "
            "in place. Pass a copy."
        )


def first_failure(formula: Formula, buffers: Buffers, backend: str | None) -> int | None:
    """The index of the first array for which a one-column check does not sum to zero."""
    if Pass(formula, (), [buffers], backend).total() == 0:
        return None
    for index, array in enumerate(buffers.arrays[:-1]):
        if Pass(formula, (), [Buffers.of(array, "values")], backend).total() != 0:
            return index
    return len(buffers.arrays) - 1


def require_fisher(buffers: Buffers, name: str, backend: str | None) -> None:
    index = first_failure(formulas.unless_fisher, buffers, backend)
    if index is not None:
        where = label(name, buffers.structure.keys[index])
        raise ValueError(f"{where} holds a negative or non-finite value, which no Fisher can.")


def require_finite(buffers: Buffers, name: str, backend: str | None) -> None:
    index = first_failure(formulas.unless_finite, buffers, backend)
    if index is not None:
        where = label(name, buffers.structure.keys[index])
        raise ValueError(f"{where} holds NaN or infinity, but every value must be finite.")


def sum_squares(
    samples: Array, total: Array, scale: float, backend: str | None, keep: bool = False
) -> tuple[Array, Any]:
    """Set `total` to scale·Σ samples² over axis 0, plus its own value if `keep`.

    `total` is a dense array of one sample's shape. Returns the array that holds the result and,
    unless `keep`, a value, perhaps still on the device, that is true if that is not finite.
    """
    library = library_of(total)
    assert library is not None
    layout = library.layout(total)
    if not layout.size:
        return total, False
    name = _backends.choose(backend, library, layout.device)
    return _backends.load(name).sum_squares(library, samples, total, scale, keep)

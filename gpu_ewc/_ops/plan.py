"""A formula over lists of arrays: check everything, then dispatch to a backend."""

import functools
import struct
from collections.abc import Sequence
from operator import attrgetter
from typing import Any, NamedTuple

from gpu_ewc import _backends
from gpu_ewc._arrays.buffers import Buffers, checked_layout, from_numbers
from gpu_ewc._arrays.libraries import Array, Layout, Matcher, library_of
from gpu_ewc._arrays.overlap import OverlapCheck
from gpu_ewc._arrays.tree import label
from gpu_ewc._backends import Launch, Row, Variant
from gpu_ewc._interrupts import completely
from gpu_ewc._ops.checks import row_problem
from gpu_ewc._ops.formulas import Formula

Columns = Sequence[list[Any]]
_dtype = attrgetter("dtype")


class _Plan(NamedTuple):
    """All that follows from the arrays' layouts, so that a step only has to read addresses."""

    matches: Matcher
    kept: list[int] | None
    launches: list[Launch]
    pack: Any
    overlap: OverlapCheck | None
    written: list[slice]
    state: list[Array]
    state_pointers: list[int]
    state_packed: bytes


#: A checked call: its plan, its columns, all its arrays and their addresses.
Bound = tuple[_Plan, Columns, list[Array], bytes]


def _no_match(_: Sequence[Any]) -> bool:
    return False


class Pass:
    """A formula over the caller's arrays, which `names` names, followed by the `state`.

    A pass holds no values. It remembers its checks while the layouts stay the same, and reads the
    addresses anew at each call. With `grow`, the caller's arrays may be larger than the state, and
    their leading corner is visited. With `same_precision`, parameters may not be wider than it.
    A formula with no state takes its keys, shapes and devices from `like`. A pass that runs only
    `once` remembers nothing.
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
        once: bool = False,
    ) -> None:
        self._formula, self._names, self._state = formula, names, state
        self._backend, self._options, self._once = backend, (grow, same_precision), once
        self._like = like or state[0]
        self._library = self._like.library
        columns = enumerate(formula.columns)
        self._changed = tuple(k in formula.writes or c in formula.reserves for k, c in columns)
        self._plan: _Plan | None = None
        self._checked: Matcher | None = None
        self._cleared = b""  # the last addresses in which no overlap was found

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_plan": None, "_checked": None, "_cleared": b""}

    def __call__(
        self, given: Columns, scalars: tuple[float, ...] = (), factor: Any = None
    ) -> list[Any]:
        return self.run(self.bind(given), scalars, factor)

    def bind(self, given: Columns) -> Bound:
        """Make every check, and change nothing. A row whose gradient is None is left out."""
        library, plan = self._library, self._plan
        arrays: list[Any] = []
        for column in given:
            arrays += column
        if plan is None or plan.kept is not None or not plan.matches(arrays):
            kept, arrays = self._normalise(given)
            if plan is None or plan.kept != kept or not plan.matches(arrays):
                plan = self._replan(kept, arrays)
            elif library.moves_memory:
                plan = self._with_state(plan, arrays)
        elif library.moves_memory:
            plan = self._with_state(plan, arrays)
        pointers = library.pointers(arrays)
        arrays += plan.state
        packed = plan.pack(*pointers) + plan.state_packed
        if packed != self._cleared and plan.overlap:
            if clash := plan.overlap.find(pointers + plan.state_pointers, packed):
                raise self._overlap_error(clash, plan.kept, len(arrays))
            self._cleared = packed
        return plan, given, arrays, packed

    def run(self, bound: Bound, scalars: tuple[float, ...] = (), factor: Any = None) -> list[Any]:
        """Run the formula, and return each launch's part of its sum, still on its device.

        With an immutable library the results replace the entries of the columns and of the state.
        """
        plan, _, arrays, packed = bound
        library, sums = self._library, []
        for launch in plan.launches:
            sums.append(launch(arrays, packed, scalars, factor))
        if library.tracks_writes:
            for part in plan.written:
                library.mark_written(arrays[part])
        elif not library.mutable:
            completely(functools.partial(self._write_back, bound))
        return sums

    def _write_back(self, bound: Bound) -> None:
        plan, given, arrays, _ = bound
        columns = [*given, *(buffers.arrays for buffers in self._state)]
        for k, part in zip(self._formula.writes, plan.written):
            for i, array in zip(self._rows(plan.kept), arrays[part]):
                columns[k][i] = array

    def total(self, *given: list[Any]) -> float:
        """Run the formula, and return its sum."""
        return sum(map(float, self.run(self.bind(given))), 0.0)

    def total_of_checked(self, given: Sequence[Buffers], scalars: tuple[float, ...]) -> float:
        """`total`, for buffers that have only just been checked or made."""
        arrays = [array for buffers in given for array in buffers.arrays]
        plan = self._replan(None, arrays, [buffers.layouts for buffers in given])
        packed = plan.pack(*self._library.pointers(arrays)) + plan.state_packed
        bound = plan, [buffers.arrays for buffers in given], arrays + plan.state, packed
        return sum(map(float, self.run(bound, scalars)), 0.0)

    def check(self, *given: list[Any]) -> list[Array]:
        """Check the layouts as a call would, but compile nothing. Returns the items as arrays."""
        if len(given) == 1 and self._checked and self._checked(given[0]):
            return given[0]
        kept, arrays = self._normalise(given)
        if not (self._checked and self._checked(arrays)):
            self._layouts(kept, arrays)
            self._checked = self._library.matcher(arrays)
        return arrays

    def _name(self, column: int) -> str:
        return (self._names if column < len(self._names) else self._formula.columns)[column]

    def _label(self, column: int, row: int) -> str:
        return label(self._name(column), self._like.structure.keys[row])

    def _normalise(self, given: Columns) -> tuple[list[int] | None, list[Array]]:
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
                if not library_of(item):
                    if self._changed[k]:
                        raise TypeError(
                            f"{self._label(k, i)} is changed in place, so it must be a "
                            f"{library.name} array, not {type(item).__name__}."
                        )
                    item = from_numbers(item, self._label(k, i), library, self._like.arrays[i])
                arrays.append(item)
        return kept, arrays

    def _rows(self, kept: list[int] | None) -> Sequence[int]:
        return range(len(self._like.arrays)) if kept is None else kept

    def _column(self, k: int, rows: Sequence[int], arrays: Sequence[Array]) -> list[Layout]:
        name, keys, library = self._name(k), self._like.structure.keys, self._library
        return library.ordinary_layouts(arrays[: len(rows)]) or [
            checked_layout(a, name, keys[i], library) for i, a in zip(rows, arrays)
        ]

    def _layouts(
        self, kept: list[int] | None, arrays: list[Array], known: Sequence[list[Layout]] = ()
    ) -> list[list[Layout]]:
        """The checked layouts of each of the caller's columns."""
        rows = self._rows(kept)
        starts = range(0, len(arrays), max(1, len(rows)))
        found_now = (self._column(k, rows, arrays[s : s + len(rows)]) for k, s in enumerate(starts))
        columns = list(known or found_now)
        for i, layouts in zip(rows, zip(*columns)):
            if found := row_problem(layouts, self._like.layouts[i], self._changed, *self._options):
                raise found[1](f"{self._label(found[0], i)} {found[2]}")
        return columns

    def _state_arrays(self, kept: list[int] | None) -> list[Array]:
        arrays: list[Array] = []
        for buffers in self._state:
            arrays += buffers.arrays if kept is None else [buffers.arrays[i] for i in kept]
        return arrays

    def _with_state(self, plan: _Plan, arrays: list[Array]) -> _Plan:
        """The plan with the state as it is now. Users can reach a tensor's storage, and free it."""
        if not self._library.mutable:
            return plan._replace(state=self._state_arrays(plan.kept))
        if self._library.pointers(plan.state) == plan.state_pointers:
            return plan
        return self._replan(plan.kept, arrays)

    def _replan(
        self, kept: list[int] | None, arrays: list[Array], known: Sequence[list[Layout]] = ()
    ) -> _Plan:
        library, formula, rows = self._library, self._formula, self._rows(kept)
        columns, n, state = self._layouts(kept, arrays, known), len(rows), self._state_arrays(kept)
        first = len(formula.columns) - len(self._state)
        columns += [self._column(first + k, rows, state[k * n :]) for k in range(len(self._state))]
        groups: dict[tuple[str, tuple[str, ...]], list[Row]] = {}
        for position, layouts in enumerate(zip(*columns)):
            own = layouts[-1]
            if 0 not in own.shape:
                group = groups.setdefault((own.device, tuple(map(_dtype, layouts))), [])
                group.append(Row(range(position, n * len(layouts), n), layouts, own.shape))
        single = self._like.structure.kind == "array"
        launches = [
            _backends.load(_backends.choose(self._backend, library, device)).prepare(
                Variant(formula, dtypes), library, group, single
            )
            for (device, dtypes), group in groups.items()
        ]
        overlap = None
        if formula.writes and library.mutable and not formula.into_own:
            flat = [layout for column in columns for layout in column]
            overlap = OverlapCheck(flat, [flag for flag in self._changed for _ in rows])
        written = [slice(k * n, (k + 1) * n) for k in formula.writes]
        pack = struct.Struct(f"{n * first}q").pack
        matches = _no_match if self._once else library.matcher(arrays)
        pointers = library.pointers(state)
        packed = struct.pack(f"{len(state)}q", *pointers)
        plan = _Plan(matches, kept, launches, pack, overlap, written, state, pointers, packed)
        self._plan, self._cleared = plan, b""
        return plan

    def _overlap_error(self, slots: tuple[int, int], kept: list[int] | None, n: int) -> ValueError:
        places = [divmod(slot, n // len(self._formula.columns)) for slot in slots]
        first, second = (self._label(k, self._rows(kept)[i]) for k, i in places)
        return ValueError(
            f"{second} shares memory with {first}, but they must be separate: one of them changes "
            "in place. Pass a copy."
        )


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

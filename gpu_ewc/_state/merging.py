"""The rules that add a task to the earlier ones."""

from collections.abc import Container, Sequence
from typing import Any, NamedTuple

from gpu_ewc import _settings
from gpu_ewc._arrays.buffers import Buffers
from gpu_ewc._arrays.libraries import Array, wide
from gpu_ewc._arrays.tree import equal, label
from gpu_ewc._ops import formulas, values
from gpu_ewc._ops.formulas import Formula
from gpu_ewc._ops.plan import Pass
from gpu_ewc._state.quadratic import Quadratic


def conform(estimate: Buffers, weights: Buffers, name: str) -> Buffers:
    """`estimate` in the structure, memory order and precision of `weights`, which it has to fit."""
    given, own = estimate.structure, weights.structure
    if any((given.kind == kind) != (own.kind == kind) for kind in ("dict", "array")):
        raise TypeError(f"The Fisher is {given.described}, but {name} is {own.described}.")
    for key in [*own.keys, *given.all_keys]:
        if key not in given.places or key not in own.places:
            has, lacks = ("The Fisher", name) if key in given.places else (name, "the Fisher")
            raise ValueError(f"{has} has the entry {key!r}, but {lacks} does not.")
    by_key = given.by_key(estimate.arrays)
    for repeat, first in own.ties.items():
        if repeat in by_key and not equal(by_key[repeat], by_key[first]):
            raise ValueError(
                f"{label(name, first)} and {label(name, repeat)} are one tied array, but their "
                "Fishers differ. Give the Fisher of the sum of its gradients, under either key."
            )
    fisher = estimate
    if given != own or given.nesting is not own.nesting:
        fisher = Buffers(own, estimate.library, [by_key[key] for key in own.keys])
    strict = estimate.placed and weights.placed
    if strict and estimate.library is not weights.library:
        raise TypeError(
            f"{name} must hold {estimate.library.name} arrays like the Fisher, "
            f"not {weights.library.name} ones."
        )
    for key, have, want in zip(own.keys, fisher.layouts, weights.layouts):
        if have.shape != want.shape:
            problem = f"has shape {want.shape} but its Fisher has {have.shape}"
            if have.shape[1:] == want.shape:
                problem += ". If compute_fisher was given batches, pass it batched=True"
        elif strict and have.device != want.device:
            problem = f"is on {want.device} but its Fisher is on {have.device}"
        else:
            continue
        raise ValueError(f"{label(name, key)} {problem}.")
    return fisher.moved_beside(weights, list(map(wide, weights.dtypes)))


class Rule(NamedTuple):
    """How a task joins the earlier ones, and how the result is kept."""

    mode: str
    decay: float
    fisher_dtype: str | None

    @classmethod
    def checked(cls, mode: Any, decay: Any, fisher_dtype: Any) -> "Rule":
        mode = _settings.choice("mode", mode, ("replace", "online", "separate"))
        decay = _settings.real("decay", decay, 1)
        if decay != 1 and mode != "online":
            raise ValueError(f'decay={decay} needs mode="online": in "{mode}" it must be 1.')
        if fisher_dtype is not None:
            name = getattr(fisher_dtype, "__name__", str(fisher_dtype)).rpartition(".")[2]
            if name not in ("bfloat16", "float32"):
                raise ValueError(
                    f'fisher_dtype must be None or "bfloat16", not {name!r}. '
                    "In float16 the square of a gradient of 1e-4 is zero."
                )
            fisher_dtype = name if name == "bfloat16" else None
        return cls(mode, decay, fisher_dtype)

    @property
    def accumulates(self) -> bool:
        return self.mode != "replace"

    def stored(self, fisher: Buffers, backend: str | None, check: bool = False) -> Buffers:
        """`fisher` in the dtype that it is kept in. With `check`, it may have overflowed."""
        dtype, library = self.fisher_dtype, fisher.library
        if dtype is not None:
            try:
                library.dtype(dtype)
            except AttributeError:
                raise ValueError(f"fisher_dtype is {dtype}, which {library.name} lacks.") from None
            fisher = fisher.map(lambda array, _: library.copy(array, dtype))
        if check or dtype is not None:
            values.require(formulas.check_finite, [fisher], "fisher", values.OVERFLOWS, backend)
        return fisher

    def merge(
        self,
        old: Quadratic | None,
        estimate: Buffers,
        weights: Buffers,
        backend: str | None,
        *,
        grows: bool,
        spare: Container[int] = (),
        checked: bool = False,
    ) -> Quadratic:
        """The quadratic after one more task, in one pass over memory.

        It overwrites only the arrays whose ids are in `spare`, so a failure loses nothing. It
        takes over a `checked` estimate, which is known to be a Fisher, if nothing is added to that.
        """
        library, given = weights.library, estimate
        estimate, old = conform(given, weights, "weights"), old if self.accumulates else None
        if old:
            old = old if old.anchor.placed else old.moved_beside(weights)
            _require_same_ties(old, weights)
        kept = checked and not old and estimate.dtypes == given.dtypes
        originals = set(map(id, given.arrays))

        def room(array: Array, dtype: str, reuse: bool) -> Array:
            return array if reuse or id(array) in spare else library.empty(array, dtype)

        exact = self.mode == "separate"  # where θ* is a weighted mean, which 16 bits would round
        fisher = estimate.map(lambda a, dtype: room(a, dtype, kept or id(a) not in originals))
        anchor = weights.map(lambda a, dtype: room(a, wide(dtype) if exact else dtype, False))
        task, constant = _Task(estimate, weights, fisher, anchor, backend), 0.0
        keys, shapes = weights.structure.keys, old.anchor.shapes if old else {}
        if old and exact:
            earlier = old.anchor.structure.keys
            columns = estimate.subset(earlier).arrays, weights.subset(earlier).arrays
            constant = old.constant + old[formulas.separate_constant].total(*columns)
        if fresh := [key for key, x in zip(keys, weights.layouts) if shapes.get(key) != x.shape]:
            task.run(formulas.copy_anchor if kept else formulas.first_task, fresh)
        if old and exact:
            task.run(formulas.separate_task, old.anchor.structure.keys, [old.fisher, old.anchor])
        elif old:
            task.run(formulas.online_task, old.anchor.structure.keys, [old.fisher], self.decay)
        narrowed = bool(old and "float64" in old.fisher.dtypes and "float32" in fisher.dtypes)
        return Quadratic(self.stored(fisher, backend, narrowed), anchor, constant, grows, backend)


class _Task(NamedTuple):
    """The first columns of the formulas that merge."""

    estimate: Buffers
    weights: Buffers
    new_fisher: Buffers
    new_anchor: Buffers
    backend: str | None

    def run(
        self, formula: Formula, keys: Sequence[Any], old: Sequence[Buffers] = (), *scalars: float
    ) -> None:
        names = formula.columns[: len(formula.columns) - len(old)]
        wholes: list[Buffers] = [getattr(self, name) for name in names]
        parts = [x if keys == x.structure.keys else x.subset(keys) for x in wholes]
        backend, like = self.backend if self.weights.placed else None, old[0] if old else parts[0]
        run = Pass(formula, names, old, backend, grow=True, like=like, once=True)
        unfit = run.total_of_checked(parts, scalars) != 0
        for k in formula.writes if not like.library.mutable else ():
            for key, array in zip(keys, parts[k].arrays):
                wholes[k].arrays[wholes[k].structure.places[key]] = array
        if unfit:  # An input may be at fault even where its array has been reused.
            values.require_finite(self.weights, "weights", backend)
            if self.estimate.arrays[0] is not self.new_fisher.arrays[0] or not old:
                values.require_fisher(self.estimate, "fisher", backend)
            results = [self.new_fisher.subset(keys)]
            values.require(formulas.check_finite, results, "fisher", values.OVERFLOWS, backend)
            raise ValueError("The Fisher holds a negative value, which no Fisher can.")


def _require_same_ties(old: Quadratic, weights: Buffers) -> None:
    old.require_fit(weights)
    before, after = old.anchor.structure, weights.structure
    for key in before.all_keys:
        if before.ties.get(key) != after.ties.get(key):
            raise ValueError(
                f"{label('weights', key)} has been tied to another array, or untied from one, "
                "since the last task. Ties must stay as they are."
            )

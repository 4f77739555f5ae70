"""The quadratic that stands for all finished tasks, and the rules that add a task to it."""

from collections.abc import Container
from typing import Any, NamedTuple

from gpu_ewc import _settings, ops
from gpu_ewc._backends import formulas
from gpu_ewc._buffers import Arrays, Buffers, entries, label
from gpu_ewc._libraries import wide


class _Passes(dict[str, ops.Pass]):
    """The pass of any formula whose last two columns are the Fisher and the anchor."""

    def __init__(self, state: list[Buffers], grows: bool, backend: str | None) -> None:
        self._state, self._grows, self._backend = state, grows, backend

    def __missing__(self, name: str) -> ops.Pass:
        formula = formulas.FORMULAS[name]
        names = "weights", *formula.columns[1:-2]
        self[name] = ops.Pass(formula, names, self._state, self._backend, grow=self._grows)
        return self[name]


class Penalty:
    """Σ F (θ − θ*)² + constant. With `grows`, θ may have larger and more arrays than F."""

    def __init__(
        self, fisher: Buffers, anchor: Buffers, constant: float, grows: bool, backend: str | None
    ) -> None:
        self.fisher, self.anchor, self.constant = fisher, anchor, constant
        self.grows, self.backend = grows, backend
        self.passes = _Passes([fisher, anchor], grows, backend)
        self._subsets: dict[tuple[Any, ...], Penalty] = {}

    @property
    def arrays(self) -> list[Any]:
        return self.fisher.arrays + self.anchor.arrays

    def subset(self, keys: tuple[Any, ...]) -> "Penalty":
        """The terms of these keys alone, on the same arrays and without the constant."""
        if keys not in self._subsets:
            if len(self._subsets) > 2 * len(self.anchor.arrays) + 64:
                self._subsets.clear()
            state = self.fisher.subset(keys), self.anchor.subset(keys)
            self._subsets[keys] = Penalty(*state, 0.0, self.grows, self.backend)
        return self._subsets[keys]

    def flatten(self, weights: Arrays) -> list[Any]:
        return self.anchor.structure.flatten(weights, "weights", self.grows)

    def require_fit(self, weights: Buffers) -> None:
        """Require that these weights are the consolidated ones, grown if that is allowed."""
        if (weights.structure.kind == "array") != (self.anchor.structure.kind == "array"):
            raise TypeError(
                f"weights is {weights.structure.described}, but the anchor is "
                f"{self.anchor.structure.described}."
            )
        arrays = self.flatten(weights.unflatten())
        for key, array, old in zip(self.anchor.structure.keys, arrays, self.anchor.layouts):
            ops.require_shape(label("weights", key), tuple(array.shape), old.shape, self.grows)

    def moved_beside(self, weights: Buffers) -> "Penalty":
        self.require_fit(weights)
        state = self.fisher.moved_beside(weights), self.anchor.moved_beside(weights)
        return Penalty(*state, self.constant, self.grows, self.backend)

    def gradient(self, weights: Arrays, strength: float, factor: Any = None) -> dict[Any, Any]:
        """strength·factor·F·(θ − θ*) for each of the arrays in `weights`, by key."""
        library, structure, flat = self.anchor.library, self.anchor.structure, self.flatten(weights)
        self.passes["penalty"].check(flat)
        results = [
            (library.empty if array.shape == old.shape else library.zeros)(
                array, library.layout(array).dtype
            )
            for array, old in zip(flat, self.anchor.layouts)
        ]
        self.passes["gradient"]((flat, results), (strength,), factor)
        known = structure.by_key(results)
        return {
            key: known[key] if key in known else library.zeros(array, library.layout(array).dtype)
            for key, array in entries(weights, "weights")[1].items()
        }


def conform(estimate: Buffers, weights: Buffers, name: str) -> Buffers:
    """`estimate` in the structure, memory order and precision of `weights`, which it has to fit."""
    given, shapes = estimate.by_key(), weights.shapes
    if (estimate.structure.kind == "dict") != (weights.structure.kind == "dict") or (
        (None in given) != (None in shapes)
    ):
        raise TypeError(
            f"The Fisher is {estimate.structure.described}, but {name} is "
            f"{weights.structure.described}."
        )
    for key in [*weights.structure.keys, *given]:
        if key not in given or key not in shapes:
            has, lacks = ("The Fisher", name) if key in given else (name, "the Fisher")
            raise ValueError(f"{has} has the entry {key!r}, but {lacks} does not.")
    arrays = [given[key] for key in weights.structure.keys]
    fisher = Buffers(weights.structure, estimate.library, arrays)
    strict = estimate.placed and weights.placed
    if strict and estimate.library is not weights.library:
        raise TypeError(
            f"{name} must hold {estimate.library.name} arrays like the Fisher, "
            f"not {weights.library.name} ones."
        )
    for key, have, want in zip(weights.structure.keys, fisher.layouts, weights.layouts):
        where = label(name, key)
        if have.shape != want.shape:
            raise ValueError(f"{where} has shape {want.shape} but its Fisher has {have.shape}.")
        if strict and have.device != want.device:
            raise ValueError(f"{where} is on {want.device} but its Fisher is on {have.device}.")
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
    def grows(self) -> bool:
        return self.mode != "replace"

    def stored(self, fisher: Buffers) -> Buffers:
        dtype, library = self.fisher_dtype, fisher.library
        if dtype is None:
            return fisher
        try:
            library.dtype(dtype)
        except AttributeError:
            raise ValueError(f"fisher_dtype is {dtype}, which {library.name} lacks.") from None
        return fisher.map(lambda array, _: library.copy(array, dtype))

    def merge(
        self,
        old: Penalty | None,
        estimate: Buffers,
        weights: Buffers,
        backend: str | None,
        spare: Container[int] = (),
    ) -> Penalty:
        """The penalty after one more task. It leaves `old` alone.

        It may take over `estimate`, and those of the weights whose ids are in `spare`.
        """
        library, constant = weights.library, 0.0
        fisher = conform(estimate, weights, "weights")
        ops.require_finite(weights, "weights", backend if weights.placed else None)
        exact = self.mode == "separate"  # where θ* is a weighted mean, which 16 bits would round
        anchor = weights.map(
            lambda a, dtype: (
                a if id(a) in spare else library.copy(a, wide(dtype) if exact else dtype)
            )
        )
        if old and self.grows:
            old = old if old.anchor.placed else old.moved_beside(weights)
            constant = self._add(old, fisher, anchor)
        return Penalty(self.stored(fisher), anchor, constant, self.grows, backend)

    def _add(self, old: Penalty, fisher: Buffers, anchor: Buffers) -> float:
        """Add the earlier tasks into the new one's arrays, and return the constant."""
        old.require_fit(anchor)
        before, after = old.anchor.structure, anchor.structure
        for key in before.all_keys:
            if before.ties.get(key) != after.ties.get(key):
                raise ValueError(
                    f"{label('weights', key)} has been tied to another array, or untied from one, "
                    "since the last task. Ties must stay as they are."
                )
        old.passes["penalty"].check(old.flatten(anchor.unflatten()))
        places = list(map({key: i for i, key in enumerate(after.keys)}.__getitem__, before.keys))
        columns = [[buffers.arrays[i] for i in places] for buffers in (fisher, anchor)]
        constant = 0.0
        if self.mode == "online":
            merge = ops.Pass(
                formulas.merge_online, ["fisher"], [old.fisher], old.backend, grow=True
            )
            merge(columns[:1], (self.decay,))
        else:
            constant = old.constant + old.passes["merge_constant"].total(*columns)
            old.passes["merge_separate"](columns)
        for buffers, column in zip((fisher, anchor), columns):
            for i, array in zip(places, column):
                buffers.arrays[i] = array
        return constant

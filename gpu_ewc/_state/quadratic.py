"""The quadratic Σ F (θ − θ*)² + constant that stands for all finished tasks."""

import operator
from collections.abc import Mapping
from typing import Any

from gpu_ewc._arrays.buffers import Buffers
from gpu_ewc._arrays.libraries import Array
from gpu_ewc._arrays.tree import Arrays, label
from gpu_ewc._ops import formulas
from gpu_ewc._ops.checks import require_shape
from gpu_ewc._ops.formulas import Formula
from gpu_ewc._ops.plan import Pass


class Quadratic:
    """With `grows`, θ may have larger and more arrays than F."""

    def __init__(
        self, fisher: Buffers, anchor: Buffers, constant: float, grows: bool, backend: str | None
    ) -> None:
        self.fisher, self.anchor, self.constant = fisher, anchor, constant
        self.grows, self.backend = grows, backend
        #: What `matters` has found. Whoever changes F in place clears it.
        self.nonzero: dict[Any, bool] = {}
        self._passes: dict[str, Pass] = {}
        self._subsets: dict[tuple[Any, ...], Quadratic] = {}

    def __getitem__(self, formula: Formula) -> Pass:
        """The pass of any formula whose last two columns are the Fisher and the anchor."""
        try:
            return self._passes[formula.name]
        except KeyError:
            names, state = ("weights", *formula.columns[1:-2]), [self.fisher, self.anchor]
            self._passes[formula.name] = Pass(formula, names, state, self.backend, grow=self.grows)
            return self._passes[formula.name]

    def matters(self, key: Any) -> bool:
        """Whether this key has any nonzero F."""
        if key not in self.nonzero:
            self.nonzero[key] = bool(self.fisher.library.xp.count_nonzero(self.fisher.named(key)))
        return self.nonzero[key]

    def subset(self, keys: tuple[Any, ...]) -> "Quadratic":
        """The terms of these keys alone, on the same arrays and without the constant."""
        if keys not in self._subsets:
            if len(self._subsets) > 2 * len(self.anchor.arrays) + 64:
                self._subsets.clear()
            state = self.fisher.subset(keys), self.anchor.subset(keys)
            self._subsets[keys] = Quadratic(*state, 0.0, self.grows, self.backend)
        return self._subsets[keys]

    def renamed(self, names: Mapping[Any, Any]) -> "Quadratic":
        state = self.fisher.renamed(names), self.anchor.renamed(names)
        return Quadratic(*state, self.constant, self.grows, self.backend)

    def flatten(self, weights: Arrays) -> list[Any]:
        return self.anchor.structure.flatten(weights, "weights", self.grows)

    def require_fit(self, weights: Buffers) -> None:
        """Require that these weights are the consolidated ones, grown if that is allowed."""
        own, given = self.anchor.structure, weights.structure
        if (given.kind == "array") != (own.kind == "array"):
            raise TypeError(f"weights is {given.described}, but the anchor is {own.described}.")
        arrays = weights.arrays if given == own else self.flatten(weights.unflatten())
        for key, array, old in zip(own.keys, arrays, self.anchor.layouts):
            if array.shape != old.shape:
                require_shape(label("weights", key), tuple(array.shape), old.shape, self.grows)

    def moved_beside(self, weights: Buffers) -> "Quadratic":
        """The same terms in the weights' library and on their devices. Often that is itself."""
        self.require_fit(weights)
        state = fisher, anchor = (
            self.fisher.moved_beside(weights),
            self.anchor.moved_beside(weights),
        )
        before, after = self.fisher.arrays + self.anchor.arrays, fisher.arrays + anchor.arrays
        if anchor.placed == self.anchor.placed and all(map(operator.is_, before, after)):
            return self
        return Quadratic(*state, self.constant, self.grows, self.backend)

    def gradient(self, weights: list[Array], strength: float, factor: Any = None) -> list[Array]:
        """strength·factor·F·(θ − θ*) as new arrays, for flattened weights."""
        library, weights = self.anchor.library, self[formulas.penalty].check(weights)
        results = [
            (library.empty if array.shape == old.shape else library.zeros)(
                array, library.layout(array).dtype
            )
            for array, old in zip(weights, self.anchor.layouts)
        ]
        self[formulas.gradient]((weights, results), (strength,), factor)
        return results

    def measure(self, key: Any, weights: Array) -> list[float]:
        """One array's size, Σ F, Σ (θ − θ*)² and Σ F (θ − θ*)²."""
        state = [self.fisher.subset([key]), self.anchor.subset([key])]
        passes = (
            Pass(formula, ["weights"], state, self.backend, grow=self.grows, once=True)
            for formula in (formulas.importance, formulas.squared_distance, formulas.penalty)
        )
        return [state[1].layouts[0].size, *(each.total([weights]) for each in passes)]

    def measures(self, weights: list[Array]) -> list[tuple[Any, list[float]]]:
        return [(k, self.measure(k, w)) for k, w in zip(self.anchor.structure.keys, weights)]

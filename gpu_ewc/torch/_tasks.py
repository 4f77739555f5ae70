"""The state behind `EWC`: one curvature, which each finished task replaces."""

import json
import math
import warnings
import weakref
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gpu_ewc import _settings
from gpu_ewc._checkpoint.schema import Contents, Holds, Schema, Section, raw, require_shapes
from gpu_ewc._compat import torch as compat
from gpu_ewc._interrupts import completely
from gpu_ewc._ops import values
from gpu_ewc._state.tasks import SCHEMA, Saved
from gpu_ewc.torch import _checkpoint, _distributed, _format1, _statistics, _tracking
from gpu_ewc.torch._budget import Budget, Goal, checkpoint
from gpu_ewc.torch._budget.collecting import Collector
from gpu_ewc.torch._curvature import Curvature, Recipe
from gpu_ewc.torch._curvature.diagonal import Diagonal
from gpu_ewc.torch._curvature.kronecker import Kronecker
from gpu_ewc.torch._differentiable import Differentiable
from gpu_ewc.torch._distributed import Ranks, Sharding
from gpu_ewc.torch._protector import Protector
from gpu_ewc.torch._step.guard import optimizers_of
from gpu_ewc.torch._tracking import Known, View

_KINDS: dict[str, type[Curvature]] = {"diagonal": Diagonal, "kronecker": Kronecker}
_SECTIONS = dict.fromkeys(("weights", "directions", "low_rank"), Holds.VALUES)
_SECTIONS |= {"diagonals": Holds.FISHER, "kept": Holds.BYTES}


def kind_for(name: Any, recipe: Recipe) -> type[Curvature]:
    name = _settings.choice("curvature", name, tuple(_KINDS))
    if name == "kronecker" and recipe.rule.mode == "separate":
        raise ValueError(
            'mode="separate" needs curvature="diagonal": a sum of Kronecker terms with their own '
            'anchors has no constant size. Use mode="online".'
        )
    return _KINDS[name]


class _State(NamedTuple):
    """What changes together when a task is added, or a checkpoint is loaded."""

    curvature: Curvature | None
    info: dict[str, Any] | None
    known: Known
    statistics: Mapping[str, Tensor]
    view: View
    fitted: bool
    budget: Budget | None
    resting: float = 0.0  # the curvature's value just after the latest `consolidate`


class TaskProtector(Protector):
    schema = Schema(SCHEMA.kind, SCHEMA.sections | _SECTIONS)

    def __init__(
        self,
        model: nn.Module,
        strength: Any,
        hold_statistics: Any,
        kind: type[Curvature],
        recipe: Recipe,
        goal: Goal | None,
        distribution: Any,
    ) -> None:
        super().__init__(model, strength, hold_statistics)
        self.kind, self.recipe, self.goal, self.distribution = kind, recipe, goal, distribution
        #: Under a goal, from the first consolidation on.
        self.budget: Budget | None = None
        kind.require(self._view)
        self.curvature: Curvature | None = None
        self.info: dict[str, Any] | None = None
        self._resting = 0.0
        self._unprotected: list[str] | None = None  # that have not been named yet

    @property
    def is_active(self) -> bool:
        return self.curvature is not None

    def protected(self) -> Collection[str]:
        return self.curvature.protected() if self.curvature else ()

    def _fitting(self, view: View, names: Mapping[str, str]) -> Callable[[], None]:
        self.kind.require(view)
        with torch.no_grad(), compat.no_autocast():
            fitted = self.curvature and self.curvature.fitted(view, names)

        def change() -> None:
            self.curvature, self._unprotected = fitted, None

        return change

    def terms(self) -> Curvature | None:
        if not self.curvature:
            return None
        self._fitted = self._fitted and not self.curvature.is_stale()
        view = self.view()
        self.known.require_ties(view)
        if self._unprotected is None:
            self._unprotected = self.known.unprotected(view, self.protected())
        if names := [n for n in self._unprotected if any(p.requires_grad for p in view.moving(n))]:
            _tracking.warn_unprotected(names)
            self._unprotected = sorted(set(self._unprotected) - set(names))
        return self.curvature

    def _install(self, state: _State) -> None:
        self.curvature, self.info, self.known = state.curvature, state.info, state.known
        self._view, self._fitted, self._unprotected = state.view, state.fitted, None
        self._resting = state.resting
        if self.budget:
            self.budget.close()
        if (budget := state.budget) is not None:
            self._strength = budget.steering.strength
            budget.open(self.model)
        self.budget = budget
        self._hold(state.statistics)

    def reset(self) -> None:
        empty = _State(None, None, Known({}, []), {}, self._view, self._fitted, None)
        completely(lambda: self._install(empty))

    def consolidate(
        self,
        batches: Iterable[Any] | None,
        given: Any,
        options: dict[str, Any],
    ) -> None:
        accumulates = self.recipe.rule.accumulates
        self.kind.require(view := self.view() if accumulates else self.look())
        if batches is not None or view is not self._view:
            _distributed.refuse_unsupported(self.wrapper)
        estimate: Any = given
        if batches is not None and "log_likelihood" not in options and callable(self.distribution):
            options.setdefault("distribution", self.distribution)
        if self.goal:
            batches = Collector.of(batches, options, self.distribution, self.goal.bounds.kept_bytes)
        if batches is not None:
            options.setdefault("parameters", view.trainable() or None)
            if "process_group" not in options:
                options["process_group"] = _distributed.replica_group(self.wrapper, search=True)
            estimate = self.kind.estimate(self.model, batches, self.recipe, **options)
            view = self.view() if accumulates else self.look()
        info = json.loads(json.dumps(getattr(estimate, "info", {"method": "given"})))
        old, ranks = self.curvature if accumulates else None, Ranks.sharding(self.model)
        with torch.no_grad(), compat.no_autocast():
            new = self.kind.merged(old, estimate, view, self.recipe, ranks, given is None)
            resting = float(new.value()) if self.recipe.rule.mode == "separate" else 0.0
        names = new.protected()
        if not any(
            map(
                new.matters,
                sorted(names, key=lambda n: math.prod(view.shape_of(view.parameters[n]))),
            )
        ):
            raise ValueError(values.ZERO)
        statistics = _statistics.capture(view, lambda n: new.matters(n) if n in names else None)
        held = self.statistics.values()
        before = _State(
            self.curvature,
            self.info,
            self.known,
            held,
            self._view,
            self._fitted,
            self.budget,
            self._resting,
        )
        budget = None
        if self.goal and isinstance(batches, Collector):
            task = batches.task(self.model, options["process_group"])
            budget = Budget.after(self, task, estimate, self.goal, view, accumulates)
        after = _State(new, info, Known.of(view, names), statistics, view, True, budget, resting)
        try:
            self._install(after)
        except BaseException:  # Whoever is interrupted will try again, and must not add it twice.
            completely(lambda: self._install(before))
            raise

    def is_where_consolidated(self) -> bool:
        """Whether the weights are those of the latest task's end."""
        if (curvature := self.terms()) is None:
            return False
        with torch.no_grad(), compat.no_autocast():
            return math.isclose(float(curvature.value()), self._resting, rel_tol=1e-6)

    def begin_step(self, optimizer: Optimizer, shared: bool) -> None:
        if self.budget and self.goal:
            self.budget.begin_step(self, optimizer, self.goal.budget)
        super().begin_step(optimizer, shared)

    def end_step(self, optimizer: Optimizer) -> None:
        super().end_step(optimizer)
        if self.budget and self.goal:
            self.budget.end_step(self, optimizer, self.goal.budget)
            self._strength = self.budget.steering.strength

    def before_addition(self) -> None:
        super().before_addition()
        if self.budget and not optimizers_of(self):
            raise RuntimeError(
                "A budget is held by measuring after steps, so call ewc.attach(optimizer) as well. "
                "The penalty still enters each step once."
            )

    def value(self) -> Tensor:
        with torch.no_grad():
            return self.penalty()

    def penalty(self) -> Tensor:
        if (curvature := self.terms()) is None:
            device = next((p.device for p in self.model.parameters()), None)
            return torch.zeros((), device=device, requires_grad=torch.is_grad_enabled())
        names = dict.fromkeys(curvature.covered.values())
        inputs = [p for name in names for p in self._view.moving(name)]
        return Differentiable.apply(self, curvature, *inputs)  # type: ignore[no-any-return, no-untyped-call]

    def measures(self) -> list[tuple[str, list[float]]]:
        if (curvature := self.terms()) is None:
            raise RuntimeError("There is nothing to report before the first consolidate.")
        with torch.no_grad(), compat.no_autocast():
            return curvature.measures()

    def shardings(self) -> Mapping[str, Sharding]:
        """Those of the state, which is first brought up to the model."""
        return self.curvature.shardings if self.view() and self.curvature else {}

    def fingerprint(self) -> tuple[Any, ...]:
        """Something that changes whenever a checkpoint would."""
        if not (self.view() and self.curvature):
            return ()
        arrays = (
            array for section in self.curvature.sections().values() for array in section.arrays
        )
        steering = self.strength, self.goal, self.budget and self.budget.pace.steps
        return weakref.ref(self.curvature), *steering, list(map(compat.version, arrays))

    def export(self) -> Contents:
        self.view()
        curvature = self.curvature
        saved = Saved(
            self.strength, self.recipe.rule, curvature.constant if curvature else 0.0, self.info
        )
        sections: dict[str, Any] = dict.fromkeys(SCHEMA.sections)
        sections |= curvature.sections() if curvature else {}
        sections["statistics"] = _statistics.as_section(self.statistics.values())
        own = {"curvature": self.kind.name, "rank": self.recipe.rank}
        own |= curvature.settings() if curvature else {}
        if self.goal:
            own["budget"], kept = checkpoint.export(self.goal, self.budget)
            sections["kept"] = raw(kept) if kept else None
        return saved.as_json() | self._model_settings() | own, sections

    def own_parts(self, sections: Mapping[str, Section]) -> dict[str, Section]:
        """This rank's part of whole sections, provided that they fit the model."""
        sections = _format1.without_fabric(sections, (view := self.look()).parameters)
        if "anchor" in sections:
            shapes = {name: view.shape_of(p) for name, p in view.parameters.items()}
            require_shapes(sections["anchor"].shapes, shapes, grow=True)
        return {name: _checkpoint.part_of(x, view.shardings) for name, x in sections.items()}

    def restore(self, settings: Mapping[str, Any], sections: Mapping[str, Section]) -> None:
        self.restore_parts(settings, lambda: self.own_parts(sections))

    def restore_parts(
        self, settings: Mapping[str, Any], parts: Callable[[], Mapping[str, Section]]
    ) -> None:
        """Take on this rank's `parts()` on every rank, or on none."""
        view, curvature, statistics = self.look(), None, {}
        with Ranks.sharding(self.model).together():
            sections = parts()
            strength, rule, _, info = Saved.checked(settings, sections)
            rank = _settings.count("rank", settings.get("rank", self.recipe.rank), 1)
            recipe = Recipe(rule, rank, self.recipe.backend)
            kind = kind_for(settings.get("curvature", "diagonal"), recipe)
            kind.require(view)
            if "new_fisher" in sections:
                raise ValueError(
                    "it holds an estimate that was never consolidated, which would be lost."
                )
            if "anchor" in sections or "diagonals" in sections:
                with torch.no_grad(), compat.no_autocast():
                    curvature = kind.read(sections, settings, view, recipe)
                statistics = _statistics.saved(settings, sections, view)
            known = Known.saved(settings, view, curvature.protected() if curvature else ())
            hold = self._saved_hold(settings)
            own = self.budget and [each.distribution for each in self.budget.kept.readings]
            goal, budget = checkpoint.read(settings, sections, self.distribution or own)
            if goal and bool(curvature) != bool(budget):
                raise ValueError("it has a budget, but lacks its samples or its curvature.")
        if self.goal and not goal:
            warnings.warn(
                f"This checkpoint has no budget, so its λ of {strength:g} is fixed from now on.",
                stacklevel=2,
            )

        def change() -> None:
            self.kind, self.recipe, self.goal = kind, recipe, goal
            self._strength, self.hold_statistics = strength, hold
            self._install(_State(curvature, info, known, statistics, view, False, budget))

        completely(change)
        self.view()  # Only now does it move to the device, where the old state has been freed.

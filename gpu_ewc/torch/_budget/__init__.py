"""A forgetting budget: kept samples, their drift, and the λ that holds it. See docs/budget.md."""

import math
import warnings
import weakref
from collections.abc import Collection
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gpu_ewc import _settings
from gpu_ewc._arrays.tree import some
from gpu_ewc.report import Measurement
from gpu_ewc.torch import _distributed
from gpu_ewc.torch._budget.collecting import Task, pools_of
from gpu_ewc.torch._budget.kept import Bounds, Kept, within
from gpu_ewc.torch._budget.pace import Meter, Pace, overhead
from gpu_ewc.torch._budget.pools import Pool
from gpu_ewc.torch._budget.predictor import Predictor
from gpu_ewc.torch._budget.reference import SWITCH
from gpu_ewc.torch._budget.steering import Steering, first_strength
from gpu_ewc.torch._curvature import Curvature
from gpu_ewc.torch._distributed import Ranks
from gpu_ewc.torch._tracking import View
from gpu_ewc.torch.fisher.evaluation import predicting

_HISTORY = 1000
#: Above this share of the budget, the drift is measured more often.
_URGENT = 0.85
#: A quadratic below this share of the drift shows that the protected weights have stopped.
_PINNED = 1e-5


class Goal(NamedTuple):
    """What the user has asked for."""

    budget: float
    bounds: Bounds

    @classmethod
    def checked(cls, budget: Any, kept_samples: Any, kept_bytes: Any) -> "Goal":
        if not (budget := _settings.real("budget", budget)):
            raise ValueError("budget must be above 0, since any learning changes some prediction.")
        samples = _settings.count("kept_samples", kept_samples, 1)
        return cls(budget, Bounds(samples, _settings.count("kept_bytes", kept_bytes, 1)))


class Owner(Protocol):
    """The penalty whose λ is steered."""

    model: nn.Module
    wrapper: nn.Module
    hold_statistics: bool
    kind: type[Curvature]
    budget: "Budget | None"

    def view(self) -> View: ...

    def value(self) -> Tensor: ...

    def protected(self) -> Collection[str]: ...


class Budget:
    """From one consolidation until the next."""

    def __init__(self, kept: Kept, steering: Steering, pace: Pace) -> None:
        self.kept, self.steering, self.pace = kept, steering, pace
        self.history: list[Measurement] = []
        self.has_warned = False
        #: The parameters' shapes and dtypes at the consolidation, unless it has been loaded since.
        self._outline: Any = None
        self._meter: Meter | None = None
        # The rest belongs to this process, and a copy starts without it.
        self._predictor: tuple[View, Predictor] | None = None
        self._ranks: Ranks | None = None
        self._lead: weakref.ref[Optimizer] | None = None
        self._others, self._stepping = set[int](), False

    def __getstate__(self) -> dict[str, Any]:
        left_out = "_predictor", "_ranks", "_lead"
        return vars(self) | dict.fromkeys(left_out) | {"_others": set(), "_stepping": False}

    @classmethod
    def after(
        cls, owner: Owner, task: Task, fisher: Any, goal: Goal, view: View, accumulates: bool
    ) -> "Budget":
        """The owner's next one, with one more task or, unless it `accumulates`, that alone."""
        old, model = owner.budget, owner.model
        readings = [*(old.kept.readings if old else ()), task.reading]
        predictor, narrow = Predictor(model), any(p.element_size() < 4 for p in model.parameters())
        tolerance = 0.05 if narrow or readings[-1].autocast else min(1e-3, goal.budget / 10)
        with predicting(model):
            new = pools_of(task, len(readings) - 1, predictor, tolerance)
            offered = [*(old.kept.pools if old and accumulates else ()), *new]
            pools, meter = within(offered, goal.bounds), Meter(model, training=False)
            try:
                kept = Kept.of(pools, readings, goal.bounds, predictor)
            finally:
                elements = meter.close() / sum(pool.samples for pool in pools)
        if lost := sorted(_tasks_in(offered) - _tasks_in(kept.pools)):
            warnings.warn(
                f"No sample of the tasks numbered {lost}, from 0, fits within kept_samples and "
                "kept_bytes, so their drift is not measured. Raise those, or give smaller batches.",
                stacklevel=4,
            )
        pace = Pace(elements, max(pool.at_once for pool in new), overhead(model, fisher))
        first = first_strength(goal.budget, each := kept.predictions / kept.samples)
        if owner.kind.name == "diagonal":  # Its Fisher adds up a sample's predictions.
            first /= each
        binds = old and old.steering.binds and not old.has_warned
        budget = cls(kept, Steering(first, old.steering.strength if old and binds else first), pace)
        budget._outline = _outline(view)
        return budget

    def drift(self, owner: Owner, samples: float = math.inf) -> float:
        view = owner.view()
        if not self._predictor or self._predictor[0] is not view:
            self._predictor = view, Predictor(owner.model)
        with predicting(owner.model):
            return self.kept.estimate(self._predictor[1], samples, self.pace.turn)

    # ---- Steps

    def _everywhere(self, owner: Owner, value: Any) -> list[Any]:
        if self._ranks is None:
            group = _distributed.replica_group(owner.wrapper, search=True)
            self._ranks = Ranks.sharing(owner.model, group)
        return self._ranks.gathered(value)

    def _agreed_drift(self, owner: Owner, samples: float) -> float:
        drifts = self._everywhere(owner, self.drift(owner, samples))
        return float(sum(drifts)) / len(drifts)

    def begin_step(self, owner: Owner, optimizer: Optimizer, budget: float) -> None:
        """Where several optimizers share the model, the steps of the first are counted."""
        if self._lead is None or self._lead() is None or id(optimizer) in self._others:
            self._lead = weakref.ref(optimizer)
        if self._lead() is not optimizer:
            self._others.add(id(optimizer))
            return
        self._others.clear()
        if not (self.pace.steps or self.has_warned):
            self._check_the_start(owner, budget)
        self._stepping = True

    def _check_the_start(self, owner: Owner, budget: float) -> None:
        if self._agreed_drift(owner, max(1, self.pace.step_samples / 8)) <= budget / 4:
            return
        view = owner.view()
        if float(owner.value()) or (view.statistics and not owner.hold_statistics):
            return
        if (drift := self._agreed_drift(owner, math.inf)) <= budget:
            return
        problem = (
            f"The old predictions have drifted by {drift:.3g} before any protected weight has "
            f"moved, so no λ can hold the budget of {budget:g}. {SWITCH} If you have changed the "
            "model itself or its precision, consolidate after that change."
        )
        if self._outline == _outline(view):
            raise RuntimeError(problem)
        self.has_warned = True
        warnings.warn(problem, stacklevel=2)

    def end_step(self, owner: Owner, optimizer: Optimizer, budget: float) -> None:
        if not (self._stepping and self._lead and self._lead() is optimizer):
            return
        self._stepping, pace, steering = False, self.pace, self.steering
        pace.steps += 1
        if pace.steps == 1:
            self.open(owner.model)
            return
        if pace.steps == 2:
            pace.calibrate(self.close())
            pace.step_samples = max(self._everywhere(owner, pace.step_samples))
        if not (samples := pace.due(self.kept.unit_samples, steering.drift > _URGENT * budget)):
            return
        drift, strength = self._agreed_drift(owner, samples), steering.strength

        def is_pinned() -> bool:
            return any(self._everywhere(owner, float(owner.value()) < _PINNED * strength * drift))

        problem, shown = None, drift
        if not math.isfinite(drift):
            problem = f"The drift is {drift}, so training has diverged. λ stays as it is meanwhile."
        else:
            if steering.update(drift, min(samples, self.kept.samples), budget, is_pinned):
                problem = (
                    f"No λ holds the budget of {budget:g}: the drift is {steering.drift:.3g} at "
                    f"λ = {strength:.3g}, so λ will rise no further. {_likely_cause(owner)}"
                )
            shown = steering.drift
        self.history.append(Measurement(pace.steps, shown, strength))
        if len(self.history) > _HISTORY:  # The older half is thinned out.
            del self.history[1 : _HISTORY // 2 : 2]
        if problem and not self.has_warned:
            self.has_warned = True
            warnings.warn(problem, stacklevel=2)

    def open(self, model: nn.Module) -> None:
        """The second step's input shows how much can be measured."""
        if self.pace.steps == 1:
            self._meter = Meter(model, training=True)

    def close(self) -> int:
        meter, self._meter = self._meter, None
        return meter.close() if meter else 0


def _likely_cause(owner: Owner) -> str:
    """Of a drift that no λ can hold."""
    view, protected = owner.view(), owner.protected()
    if view.statistics and not owner.hold_statistics:
        return "The likely cause is that hold_statistics=False lets running statistics move."
    if free := [name for name in view.trainable() if name not in protected]:
        return f"The likely cause is the {some('weight', free)}, which no Fisher protects."
    if owner.kind.name == "diagonal":
        return 'A diagonal leaves weights with F = 0 free, which curvature="kronecker" does not.'
    return (
        "The likely cause is a learning rate that is too high for this budget, a layer that has "
        f"grown, or a buffer that training changes. {SWITCH}"
    )


def _tasks_in(pools: Collection[Pool]) -> set[int]:
    return {task for pool in pools for task in pool.tasks.tolist()}


def _outline(view: View) -> dict[str, tuple[torch.Size, torch.dtype]]:
    return {name: (_distributed.shape_of(p), p.dtype) for name, p in view.parameters.items()}

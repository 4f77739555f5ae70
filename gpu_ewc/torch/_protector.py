"""What the state behind `EWC` and `OnlineEWC` has in common: the model, and the optimizers."""

import abc
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gpu_ewc import _settings
from gpu_ewc._checkpoint.schema import Contents, Schema, Section
from gpu_ewc._interrupts import completely
from gpu_ewc.torch import _distributed, _model, _tracking
from gpu_ewc.torch._statistics import Statistics
from gpu_ewc.torch._step import apply
from gpu_ewc.torch._step.engine import EngineGuard, require_supported
from gpu_ewc.torch._step.guard import (
    Attachment,
    Guard,
    Link,
    innermost,
    optimizers_of,
    with_inner_ones,
)
from gpu_ewc.torch._step.hooks import parameters_of
from gpu_ewc.torch._step.ledger import Ledger, Source
from gpu_ewc.torch._step.terms import Group, Step, Terms, groups_of
from gpu_ewc.torch._tracking import Known, View


class Protector(abc.ABC):
    """Keeps state in step with a model. A subclass says what the state is."""

    schema: Schema
    #: Whether its terms learn from the gradients.
    learns = False
    #: Whether the user has an object for it. The copy of an optimizer brings none along.
    owned = False

    def __init__(self, model: nn.Module, strength: Any, hold_statistics: Any) -> None:
        self.model, self.wrapper = _model.unwrap(model), model
        self._strength = _settings.real("ewc_lambda", strength)
        self.hold_statistics = _settings.flag("hold_statistics", hold_statistics)
        _distributed.refuse_unsupported(model)
        self.ledger, self.statistics, self.known = Ledger(), Statistics(), Known({}, [])
        self._view, self._fitted, self.owned = View(self.model), False, True

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "owned"}

    # ---- The state

    @property
    @abc.abstractmethod
    def is_active(self) -> bool: ...

    @abc.abstractmethod
    def protected(self) -> Collection[str]:
        """The names that the state has."""

    @abc.abstractmethod
    def _fitting(self, view: View, names: Mapping[str, str]) -> Callable[[], None]:
        """The change that gives the state these new names, and fits it to the model."""

    @abc.abstractmethod
    def terms(self) -> Terms | None: ...

    @abc.abstractmethod
    def value(self) -> Tensor | float: ...

    @abc.abstractmethod
    def measures(self) -> list[tuple[str, list[float]]]:
        """For each name, the sums of a `LayerReport`."""

    @abc.abstractmethod
    def export(self) -> Contents: ...

    @abc.abstractmethod
    def restore(self, settings: Mapping[str, Any], sections: Mapping[str, Section]) -> None: ...

    @property
    def strength(self) -> float:
        return self._strength

    @strength.setter
    def strength(self, value: float) -> None:
        before, self._strength = self._strength, value
        if bool(before) != bool(value):
            self._hold(self.statistics.values())

    def _hold(self, statistics: Mapping[str, Tensor]) -> None:
        hold = self.hold_statistics and self.is_active and self._strength > 0
        self.statistics.set(self.model, self._view, statistics, hold)

    def _model_settings(self) -> dict[str, Any]:
        known = {"aliases": dict(self.known.aliases), "frozen": list(self.known.frozen)}
        return {"ewc_lambda": self._strength, "hold_statistics": self.hold_statistics, **known}

    def _saved_hold(self, settings: Mapping[str, Any]) -> bool:
        saved = settings.get("hold_statistics", self.hold_statistics)
        return _settings.flag("hold_statistics", saved)

    # ---- The model

    def look(self) -> View:
        """The model as it is now, whether the state fits it or not."""
        return self._view if self._view.is_current() else View(self.model)

    def view(self) -> View:
        """The model as it is now, after bringing the state up to it."""
        view = self.look()
        self.statistics.enforce()
        if view is self._view and self._fitted:
            return view
        _distributed.refuse_unsupported(self.wrapper)
        statistics, known = self.statistics.values(view), self.known
        others = [*known.aliases, *known.frozen, *statistics]
        names = _tracking.renames(self._view, view, self.protected(), others)
        fit = self._fitting(view, names)

        def change() -> None:
            self.known, self._view = known.renamed(names), view
            fit()
            self._hold({names.get(name, name): x for name, x in statistics.items()})
            self.ledger.keep(view.everything)
            self._fitted = True

        completely(change)
        return view

    # ---- The optimizers

    def begin_step(self, optimizer: Optimizer, shared: bool) -> None:
        self.statistics.finish_release()
        self.ledger.begin_step(optimizer, shared)

    def end_step(self, optimizer: Optimizer) -> None:
        self.ledger.end_step(optimizer)

    def is_trained_by(self, optimizer: Optimizer) -> bool:
        def lacks(view: View) -> bool:
            return view.everything.isdisjoint(parameters_of(optimizer))

        return not (lacks(self._view) and lacks(self.look()))

    def require_parameters_in(self, optimizer: Optimizer) -> None:
        if not self.is_trained_by(optimizer):
            raise ValueError(
                "The optimizer holds none of the model's parameters, so nothing would be "
                "protected. Under DeepSpeed, call ewc.attach(engine) in its place."
            )

    def is_attached(self, optimizer: Any) -> bool:
        inner = optimizer.basic_optimizer if _model.is_engine(optimizer) else innermost(optimizer)
        return inner in optimizers_of(self)

    def attach(self, optimizer: Any, proximal: bool | None, fused: bool = False) -> Attachment:
        _distributed.refuse_unsupported(self.wrapper, optimizer)
        engine = optimizer if _model.is_engine(optimizer) else None
        if engine:
            require_supported(engine)
        elif _distributed.is_under_zero(self.model):
            raise TypeError("DeepSpeed trains this model, so call ewc.attach(engine).")
        optimizer = engine.basic_optimizer if engine else innermost(optimizer)
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"optimizer must be a torch Optimizer, not {type(optimizer).__name__}.")
        if isinstance(optimizer, torch.optim.SparseAdam):
            raise TypeError("SparseAdam takes only sparse gradients, but the penalty's is dense.")
        if proximal is not None:
            proximal = _settings.flag("proximal", proximal)
        if proximal and not isinstance(optimizer, torch.optim.SGD):
            raise ValueError(f"proximal=True needs SGD, not {type(optimizer).__name__}.")
        if engine:
            return self._attach_engine(
                engine, proximal is not False and isinstance(optimizer, torch.optim.SGD)
            )
        self.require_parameters_in(optimizer)
        guard, *inner = map(Guard.on, with_inner_ones(optimizer))
        existing = guard.link_of(self)
        if existing and existing.fused:
            return Attachment([(guard, existing)])
        if existing and id(self) in guard.handled:
            raise RuntimeError("This optimizer is attached already. Call remove() on its handle.")
        guards = [guard, *(each for each in inner if not each.link_of(self))]
        beside, links = list(map(self._links_beside, guards)), []
        self.terms()
        for each, others in zip(guards, beside):
            damps = proximal is not False and isinstance(each.optimizer(), torch.optim.SGD)
            each.links[:] = [*others, link := Link(self, damps, fused)]
            links.append((each, link))
        if self.ledger.settle():
            self.watch(optimizers_of(self))
            self.ledger.trust(map(id, parameters_of(optimizer)))
        return Attachment(links)

    def _attach_engine(self, engine: Any, damps: bool) -> Attachment:
        if self.learns:
            raise TypeError("OnlineEWC does not support DeepSpeed. Use EWC.")
        if self.look().everything.isdisjoint(engine.parameters()):
            raise ValueError("The engine has none of the model's parameters.")
        guard = EngineGuard.on(engine)
        if self.is_attached(engine):
            raise RuntimeError("This engine is attached already. Call remove() on its handle.")
        if any(link.proximal or damps for link in guard.links):
            raise ValueError("Several penalties on an engine with SGD need proximal=False.")
        self.wrapper = engine
        self.terms()
        guard.links.append(link := Link(self, damps))
        return Attachment([(guard, link)])

    def _links_beside(self, guard: Guard) -> list[Link]:
        """Those of an optimizer's links that stay when this penalty joins them."""
        own, links = self.look().everything, list[Link]()
        for link in (link for link in guard.links if link.penalty is not self):
            other = link.penalty
            if isinstance(other, Protector) and own & other.look().everything:
                if not (other.owned or link.fused):
                    warnings.warn(
                        "This optimizer is a copy, and brought a copy of its penalty along. The "
                        "one that you attach now takes the place of that.",
                        stacklevel=4,
                    )
                    continue
                if self.learns and other.learns:
                    raise RuntimeError(
                        "Another OnlineEWC protects these parameters through this optimizer, and "
                        "its penalty would enter this one's Fisher."
                    )
            links.append(link)
        return links

    def watch(self, optimizers: Iterable[Optimizer]) -> None:
        self.ledger.watch({self.model, self.wrapper, *optimizers})

    def _signs(self) -> dict[int, float]:
        """By id, the sign of each parameter of an attached optimizer. The newest one decides."""
        groups = (g for optimizer in optimizers_of(self) for g in groups_of(optimizer, False))
        return {id(p): group.sign for group in groups for p in group.params}

    def before_addition(self) -> None:
        """The penalty's gradient is about to be added outside a step. This may refuse."""
        if _model.is_engine(self.wrapper) or _distributed.is_under_zero(self.model):
            raise RuntimeError(
                "DeepSpeed keeps the gradients to itself, so the penalty can enter neither through "
                "add_gradient() nor through the loss. Call ewc.attach(engine), and nothing else."
            )

    def add_gradient(self) -> None:
        self.before_addition()
        self.view()
        signs, params = self._signs(), list(self.model.parameters())
        groups = [Group([p for p in params if signs.get(id(p), 1) == x], x) for x in (1.0, -1.0)]
        with self.ledger.adding(params):
            if work := apply.Work.of(self, groups, in_step=False):
                for job in work.jobs(Step(self._strength), Source.ADDED, False, False):
                    job()
                self.watch(optimizers_of(self))
                self.ledger.trust(signs)

    def before_backward(
        self, params: Sequence[Tensor], returned: Sequence[Tensor], names: Mapping[int, str]
    ) -> set[int]:
        """A backward pass through the penalty's value is about to add to the `params`' gradients.

        Those of `returned` it may hand to its caller. Returns the ids of the parameters that it
        has to leave out.
        """
        if params:
            self.before_addition()
        attached, served = self._signs(), set[int]()
        self.watch(optimizers_of(self))
        self.ledger.note_returned([p for p in returned if id(p) in attached])
        for parameter in () if self.ledger.is_empty else params:
            entry = self.ledger.settle().get(id(parameter))
            # With nothing attached, accumulating loss + penalty over batches is the user's own sum.
            if entry and (entry.used_by or (entry.source is Source.BACKWARD and not entry.watched)):
                continue
            if not (entry := self.ledger.holding(parameter, name := names[id(parameter)])):
                continue
            if entry.source is Source.BACKWARD:
                raise RuntimeError(
                    f"{name} is in an attached optimizer, and this is the second backward pass "
                    "through penalty() in one step. Leave penalty() out of the loss, since attach "
                    "adds it, or else remove the attachment."
                )
            served.add(id(parameter))
        for watched in True, False:
            chosen = [p for p in params if (id(p) in attached) == watched and id(p) not in served]
            self.ledger.note(chosen, Source.BACKWARD, watched)
        return served

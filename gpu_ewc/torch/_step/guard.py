"""The hooks on one optimizer, through which all its penalties enter its steps."""

import functools
import inspect
import itertools
import weakref
from collections import OrderedDict
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from gpu_ewc._compat import torch as compat
from gpu_ewc.torch._step import apply
from gpu_ewc.torch._step.apply import Penalty, Work
from gpu_ewc.torch._step.hooks import parameters_of
from gpu_ewc.torch._step.ledger import Source
from gpu_ewc.torch._step.terms import Step, groups_of, note_rates

_GUARDS: "weakref.WeakValueDictionary[int, Guard]" = weakref.WeakValueDictionary()
_SERIAL = itertools.count()


class Link(NamedTuple):
    penalty: Penalty
    proximal: bool
    #: Whether the optimizer is ours, and adds this penalty in its own pass.
    fused: bool = False


def innermost(optimizer: Any) -> Any:
    """The optimizer inside Accelerate's, Fabric's or a like wrapper."""
    while isinstance(inner := getattr(optimizer, "optimizer", None), Optimizer):
        if inner is optimizer or inner.param_groups is not getattr(optimizer, "param_groups", None):
            break
        optimizer = inner
    return optimizer


def with_inner_ones(optimizer: Optimizer) -> list[Optimizer]:
    """It and those that it holds on the same groups, which it may step without its own `step`."""
    found, groups = [optimizer], list(map(id, optimizer.param_groups))
    for outer in found:
        for inner in (innermost(x) for x in vars(outer).values() if isinstance(x, Optimizer)):
            if inner not in found and list(map(id, inner.param_groups)) == groups:
                found.append(inner)
    return found


def optimizers_of(penalty: Penalty) -> list[Optimizer]:
    """The living optimizers that a penalty is attached to, the oldest first."""
    found = (guard.optimizer() for guard in list(_GUARDS.values()) if guard.link_of(penalty))
    return [optimizer for optimizer in found if optimizer is not None]


def _is_shared(penalty: Penalty) -> bool:
    return len(_GUARDS) > 1 and len(optimizers_of(penalty)) > 1


def _steps_within_steps(kind: type) -> bool:
    """Whether `step` may call an inherited one, for which PyTorch runs the hooks again."""
    return len({inspect.unwrap(vars(c)["step"]) for c in kind.__mro__ if "step" in vars(c)}) > 2


class Guard:
    """It is kept as the optimizer's `__getstate__`, so that copies of that are protected too."""

    def __init__(self, optimizer: Optimizer, links: list[Link]) -> None:
        self.optimizer, self.links = weakref.ref(optimizer), links
        #: By id, the penalties that `attach` was called for. A copy or an inner one has none.
        self.handled: set[int] = set()
        self._nests = _steps_within_steps(type(optimizer))
        _GUARDS[next(_SERIAL)] = self

    @classmethod
    def on(cls, optimizer: Optimizer) -> "Guard":
        guard = vars(optimizer).get("__getstate__")
        if not isinstance(guard, cls):
            guard = vars(optimizer)["__getstate__"] = cls(optimizer, [])
            optimizer.register_step_pre_hook(guard.before_step)
            optimizer.register_step_post_hook(guard.after_step)
        return guard

    def __call__(self) -> dict[str, Any]:
        kind: Any = type(optimizer := self.optimizer())
        state: dict[str, Any] = kind.__getstate__(optimizer)
        if not self.links:
            return state
        hooks = (OrderedDict({-1: hook}) for hook in (self.before_step, self.after_step))
        return compat.step_hooks_state(*hooks) | state | {"__getstate__": self}

    def __getstate__(self) -> tuple[Any, ...]:
        return self.optimizer(), self.links

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        if state[0] is None:
            self.optimizer, self.links = type(None), []  # type: ignore[assignment]
        else:
            Guard.__init__(self, *state)

    def link_of(self, penalty: Penalty) -> Link | None:
        return next((link for link in self.links if link.penalty is penalty), None)

    def before_step(self, optimizer: Optimizer, args: Any, kwargs: dict[str, Any]) -> Any:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.before_step)(optimizer, args, kwargs)
        for link in self.links:
            link.penalty.begin_step(optimizer, _is_shared(link.penalty))
        links = [link for link in self.links if not link.fused]
        closure: Callable[[], Any] | None = kwargs.get("closure", (*args, None)[1])
        if not links:
            return None
        if not callable(closure):
            _protect(optimizer, self.links, self._nests)
            return None
        counted = getattr(closure, "counted", [])  # by the hook of a step around this one

        def protected() -> Any:
            loss = closure()
            in_loss = _protect(optimizer, self.links, self._nests) + counted
            missing = [link.penalty for link in links if link.penalty not in in_loss]
            return with_values(loss, missing, optimizer)

        vars(protected)["counted"] = counted + [link.penalty for link in links]
        if "closure" in kwargs:
            return args, {**kwargs, "closure": protected}
        return (args[0], protected, *args[2:]), kwargs

    def after_step(self, optimizer: Optimizer, *_: Any) -> None:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.after_step)(optimizer)  # type: ignore[no-any-return]
        for link in self.links:
            link.penalty.end_step(optimizer)
        return None


def with_values(loss: Any, penalties: list[Penalty], optimizer: Optimizer) -> Any:
    """A closure's loss, as it would have been with these penalties in it."""
    for penalty in penalties if loss is not None else ():
        value = penalty.value()
        value = -value if optimizer.param_groups[0].get("maximize") else value
        if isinstance(loss, Tensor):
            loss = loss + torch.as_tensor(value, dtype=loss.dtype, device=loss.device)
        else:
            loss = loss + float(value)
    return loss


def _protect(optimizer: Optimizer, links: list[Link], watched: bool) -> list[Penalty]:
    """Bring the gradients up to date. Returns the penalties that the loss held already.

    With `watched`, another hook may come between this one and the step, after any change to them.
    """
    works, damped = [], []
    for link in links:
        if link.fused:  # Its turn comes later, when the others have changed the gradients.
            link.penalty.ledger.before_addition(parameters_of(optimizer))
            continue
        link.penalty.require_parameters_in(optimizer)
        if work := Work.of(link.penalty, groups_of(optimizer, link.proximal)):
            works.append(work)
            damped += [work] * link.proximal
            watched |= link.penalty.ledger.shared
    scaling = getattr(optimizer, "grad_scale", None), getattr(optimizer, "found_inf", None)
    alone, jobs = len(works) == 1, []
    for work in works if alone else sorted(works, key=lambda work: not work.terms.learns):
        jobs += work.jobs(Step(work.penalty.strength, *scaling), Source.STEP, watched, alone)
        if watched:
            shared = work.penalty.ledger.shared
            work.penalty.watch(optimizers_of(work.penalty) if shared else [optimizer])
    if damped and not alone:
        jobs.append(functools.partial(apply.damp_together, damped, Step(1.0, *scaling), watched))
    for job in jobs:
        job()
    if any(link.proximal for link in links):
        note_rates(optimizer)
    return [work.penalty for work in works if work.in_loss]


class Attachment:
    """The link between a penalty and one optimizer. It can serve as a context manager.

    Attributes
    ----------
    proximal : bool
        Whether the steps are damped, as they are under SGD by default.
    """

    def __init__(self, links: list[tuple[Guard, Link]]) -> None:
        """The first link is the optimizer's own, and any others are its inner optimizers'."""
        guard, link = links[0]
        self._links, self.proximal = links, link.proximal
        guard.handled.add(id(link.penalty))

    def remove(self) -> None:
        """Stop protecting this optimizer's steps. The fused `AdamW` keeps its own `ewc`."""
        for guard, link in self._links:
            if not link.fused and guard.link_of(link.penalty) is link:
                guard.links[:] = [other for other in guard.links if other is not link]
                guard.handled.discard(id(link.penalty))
        self._links = []

    def __enter__(self) -> "Attachment":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()

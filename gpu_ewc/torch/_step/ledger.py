"""Which gradients hold one penalty's gradient already, so that it enters each step just once.

A gradient gains it from `add_gradient`, from the penalty's own backward pass or from a step, and
loses it when the step ends or the gradient is cleared. Clipping or accumulating loses nothing.
Version counts miss fused optimizers and whatever goes through `.data`, so values are read as well.
"""

import enum
import functools
import weakref
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.utils.hooks import RemovableHandle, unserializable_hook

from gpu_ewc._compat.torch import version, will_accumulate
from gpu_ewc.torch._distributed import local
from gpu_ewc.torch._override import Override


class Source(enum.Enum):
    ADDED = "add_gradient()"
    BACKWARD = "a backward pass through penalty()"
    STEP = "an optimizer's step"


class Entry:
    """One gradient that holds the penalty's."""

    def __init__(self, parameter: Tensor, source: Source, sign: float, damped: bool, watched: bool):
        self.parameter, self.source, self.sign, self.damped = parameter, source, sign, damped
        #: Whether we hear of what happens to the gradient, and so can trust one that has changed.
        self.watched = watched
        #: Whether the backward pass that brings the penalty's gradient has yet to deliver it.
        self.arriving = source is Source.BACKWARD
        #: Whether autograd.grad has made another gradient since, which might replace this one.
        self.in_doubt = False
        #: Whether a step has used the gradient, which another optimizer may yet use as it is.
        self.spent = False
        self.look(None if self.arriving else parameter.grad)

    def look(self, gradient: Tensor | None) -> None:
        """Remember the weights and the gradient. None stands for one that autograd is changing."""
        self._weights_version = version(self.parameter)
        self._gradient = None if gradient is None else (weakref.ref(gradient), version(gradient))

    @property
    def stepped(self) -> bool:
        return version(self.parameter) != self._weights_version

    @property
    def replaced(self) -> bool:
        return self._gradient is not None and self._gradient[0]() is not self.parameter.grad

    @property
    def touched(self) -> bool:
        if self._gradient is None:
            return False
        now = self.parameter.grad
        return now is None or now is not self._gradient[0]() or version(now) != self._gradient[1]

    @property
    def lapsed(self) -> bool:
        """Whether it has changed in a way that we cannot follow."""
        return self.touched if self.spent else not self.watched and (self.stepped or self.touched)


def _cleared(parameter: Tensor) -> bool:
    """This waits for the device. The first element usually settles it."""
    if parameter.grad is None or not (gradient := local(parameter.grad)).numel():
        return True
    return not ((not gradient.is_sparse and gradient[(0,) * gradient.ndim]) or gradient.any())


class _ZeroGrad(Override):
    NAME = "zero_grad"

    def __init__(self, target: Any) -> None:
        super().__init__(target)
        self.ledgers: weakref.WeakSet[Ledger] = weakref.WeakSet()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        for ledger in self.ledgers:
            ledger.forget(parameters_of(self.target()))
        return self.plain(*args, **kwargs)


def parameters_of(owner: Any) -> Iterable[Tensor]:
    """A module's or an optimizer's."""
    if isinstance(owner, torch.nn.Module):
        return owner.parameters()
    return (parameter for group in owner.param_groups for parameter in group["params"])


def _remove_hooks(hooks: dict[int, tuple[Tensor, RemovableHandle]], keep: Collection[int]) -> None:
    for key in hooks.keys() - keep:
        hooks.pop(key)[1].remove()


def _on_gradient(ledger: "weakref.ref[Ledger]", key: int, _: Tensor) -> None:
    if found := ledger():
        found.before_accumulation(key)


class Ledger:
    def __init__(self) -> None:
        self._entries: dict[int, Entry] = {}  # by the parameter's id
        # What the current step has done. Entries are made of it only if they are asked for.
        self._in_step: list[tuple[list[Tensor], list[Any], list[int], float, bool, bool]] = []
        # The parameters for which autograd.grad has returned the penalty's gradient, each with
        # the gradient that it had then, if any.
        self._returned: dict[int, Tensor | None] = {}
        # Whether a gradient was cleared without our hearing of it, as others may then have been.
        self._missed_a_clearing = False
        self._spenders: set[int] = set()  # the optimizers that have left spent entries, by id
        self._hooks: dict[int, tuple[Tensor, RemovableHandle]] = {}
        weakref.finalize(self, _remove_hooks, self._hooks, ())

    def __reduce__(self) -> tuple[Any, ...]:
        return Ledger, ()  # The copy of a parameter has no gradient.

    @property
    def entries(self) -> dict[int, Entry]:
        while self._in_step:
            params, gradients, versions, sign, damped, watched = self._in_step.pop(0)
            for p, gradient, count in zip(params, gradients, versions):
                if watched or (version(gradient) == count and p.grad is gradient):
                    self._entries[id(p)] = Entry(p, Source.STEP, sign, damped, watched)
        return self._entries

    def begin_step(self, optimizer: Any) -> None:
        """Whichever optimizer steps a second time has new gradients, seen or not."""
        if id(optimizer) in self._spenders:
            self._spenders.clear()
            self._entries = {key: entry for key, entry in self._entries.items() if not entry.spent}

    def end_step(self, optimizer: Any, shared: bool) -> None:
        """With `shared`, the penalty has other optimizers, which may step on the same gradients."""
        self._missed_a_clearing = False
        if not shared:
            self._in_step.clear()
            return self.forget(parameters_of(optimizer))
        self._spenders.add(id(optimizer))
        for parameter in parameters_of(optimizer):
            if entry := self.entries.get(id(parameter)):
                entry.spent = True
                entry.look(parameter.grad)
        return None

    def holding(self, parameter: Tensor, name: str, in_step: bool = False) -> Entry | None:
        """The entry of this parameter, if its gradient still holds the penalty's.

        Within a step, the gradient is read only if there is a reason to doubt it.
        """
        entry = self.entries.get(id(parameter))
        if entry is None or parameter.grad is None or entry.lapsed:
            return None
        trusted = in_step and entry.watched and not (entry.spent or self._missed_a_clearing)
        if not trusted and _cleared(parameter):
            return None
        if entry.replaced and entry.stepped:  # by an optimizer that is not attached
            return None
        if entry.replaced and entry.in_doubt:
            raise RuntimeError(
                f"The gradient of {name} gained the penalty's from {entry.source.value}, and was "
                "replaced after another had been computed, so it may or may not still hold that. "
                "Call optimizer.zero_grad() before you start on new gradients."
            )
        return entry

    def note(
        self,
        params: list[Tensor],
        source: Source,
        watched: bool,
        sign: float = 1.0,
        damped: bool = False,
    ) -> None:
        if source is Source.STEP:
            gradients: list[Any] = [parameter.grad for parameter in params]
            versions = list(map(version, gradients))
            self._in_step.append((params, gradients, versions, sign, damped, watched))
        else:
            self.entries.update({id(p): Entry(p, source, sign, damped, watched) for p in params})
        if watched or source is not Source.STEP:
            self._listen(params)

    def _listen(self, params: Iterable[Tensor]) -> None:
        for parameter in params:
            if (key := id(parameter)) not in self._hooks and parameter.requires_grad:
                hook = unserializable_hook(functools.partial(_on_gradient, weakref.ref(self), key))
                self._hooks[key] = parameter, parameter.register_hook(hook)

    def note_returned(self, params: list[Tensor]) -> None:
        """autograd.grad is returning the penalty's gradient, and the caller may assign that."""
        for parameter in params:
            self._returned[id(parameter)] = None if _cleared(parameter) else parameter.grad
        self._listen(params)

    def refuse_assigned(self, params: Iterable[Tensor], names: Mapping[int, str]) -> None:
        for parameter in params if self._returned else ():
            before = self._returned.get(key := id(parameter), parameter.grad)
            if before is not parameter.grad and not _cleared(parameter):
                raise RuntimeError(
                    f"The gradient of {names[key]} was assigned after torch.autograd.grad had gone "
                    "through penalty(), so it may or may not hold the penalty's. Leave penalty() "
                    "out of that call, since attach adds it, or else remove the attachment."
                )
            self._returned.pop(key, None)

    def trust(self, keys: Iterable[int]) -> None:
        """We now hear of what happens to the gradients of the parameters with these ids."""
        for entry in filter(None, map(self.entries.get, keys)):
            entry.watched |= not entry.lapsed

    def watch(self, owners: Iterable[Any]) -> None:
        """Hear of `zero_grad` on these modules and optimizers."""
        for owner in owners:
            _ZeroGrad.on(owner).ledgers.add(self)

    def before_accumulation(self, key: int) -> None:
        """Autograd has a new gradient for this parameter, and has not touched `.grad` yet."""
        if (entry := self.entries.get(key)) is None and key not in self._returned:
            return
        if entry and entry.arriving:
            entry.arriving = False
            self._returned.pop(key, None)
            return
        if accumulates := will_accumulate(get_gradient_edge(self._hooks[key][0]).node):
            self._returned.pop(key, None)
        if entry is None:
            return
        if entry.spent or entry.lapsed or not (entry.watched or accumulates):
            del self.entries[key]
        elif _cleared(entry.parameter):
            del self.entries[key]
            self._missed_a_clearing = True
        elif accumulates:
            entry.look(None)
        else:
            entry.look(entry.parameter.grad)
            entry.in_doubt = True

    def forget(self, params: Iterable[Tensor]) -> None:
        for parameter in params if self.entries else ():
            self.entries.pop(id(parameter), None)

    def keep(self, params: Iterable[Tensor]) -> None:
        """Let go of every other parameter, as the model has."""
        keys = set(map(id, params))
        self._entries = {key: entry for key, entry in self.entries.items() if key in keys}
        self._returned = {key: x for key, x in self._returned.items() if key in keys}
        _remove_hooks(self._hooks, keys)

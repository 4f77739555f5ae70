"""Which gradients hold one penalty's gradient already, so that it enters each step just once.

A gradient gains it from `add_gradient`, from the penalty's own backward pass or from a step, and
loses it when the step ends or the gradient is cleared. Clipping or accumulating loses nothing.
"""

import enum
import functools
import weakref
from collections.abc import Collection, Iterable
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
    def zeroed(self) -> bool:
        """This waits for the device, unless the gradient is known to be as it was."""
        if self._gradient is not None and not self.touched:
            return False
        return self.parameter.grad is None or not local(self.parameter.grad).any()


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
        # What the current step has done. Entries are made of it only if that step never ends.
        self._in_step: list[tuple[list[Tensor], list[Any], list[int], float, bool]] = []
        self._hooks: dict[int, tuple[Tensor, RemovableHandle]] = {}
        weakref.finalize(self, _remove_hooks, self._hooks, ())

    def __reduce__(self) -> tuple[Any, ...]:
        return Ledger, ()  # The copy of a parameter has no gradient.

    @property
    def entries(self) -> dict[int, Entry]:
        while self._in_step:
            params, gradients, versions, sign, damped = self._in_step.pop()
            for p, gradient, count in zip(params, gradients, versions):
                if version(gradient) == count and p.grad is gradient:
                    self._entries[id(p)] = Entry(p, Source.STEP, sign, damped, False)
        return self._entries

    def end_step(self, params: Iterable[Tensor]) -> None:
        self._in_step.clear()
        self.forget(params)

    def holding(self, parameter: Tensor, name: str) -> Entry | None:
        """The entry of this parameter, if its gradient still holds the penalty's."""
        entry = self.entries.get(id(parameter))
        if entry is None or parameter.grad is None:
            return None
        if not entry.watched:
            return None if entry.stepped or entry.touched else entry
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
        if source is Source.STEP and not watched:
            gradients: list[Any] = [parameter.grad for parameter in params]
            self._in_step.append((params, gradients, list(map(version, gradients)), sign, damped))
            return
        for parameter in params:
            self.entries[key := id(parameter)] = Entry(parameter, source, sign, damped, watched)
            if key not in self._hooks and parameter.requires_grad:
                hook = unserializable_hook(functools.partial(_on_gradient, weakref.ref(self), key))
                self._hooks[key] = parameter, parameter.register_hook(hook)

    def watch(self, owners: Iterable[Any]) -> None:
        """Hear of `zero_grad` on these modules and optimizers."""
        for owner in owners:
            _ZeroGrad.on(owner).ledgers.add(self)

    def before_accumulation(self, key: int) -> None:
        """Autograd has a new gradient for this parameter, and has not touched `.grad` yet."""
        if (entry := self.entries.get(key)) is None:
            return
        if entry.arriving:
            entry.arriving = False
        elif (not entry.watched and (entry.stepped or entry.touched)) or entry.zeroed:
            del self.entries[key]
        elif will_accumulate(get_gradient_edge(entry.parameter).node):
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
        _remove_hooks(self._hooks, keys)

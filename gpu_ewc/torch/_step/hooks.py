"""Hearing of backward passes, `zero_grad` and steps, without keeping the listener alive."""

import functools
import weakref
from collections.abc import Collection, Iterable
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils.hooks import RemovableHandle, unserializable_hook

from gpu_ewc.torch._override import Override


class Listener(Protocol):
    def before_clearing(self, owner: Any) -> None: ...

    def before_accumulation(self, parameter: Tensor, gradient: Tensor) -> None: ...

    def after_any_step(self, optimizer: Any) -> None: ...


_STEP_LISTENERS: "weakref.WeakSet[Listener]" = weakref.WeakSet()


def parameters_of(owner: Any) -> Iterable[Tensor]:
    """A module's or an optimizer's."""
    if isinstance(owner, nn.Module):
        return owner.parameters()
    return (parameter for group in owner.param_groups for parameter in group["params"])


class _ZeroGrad(Override):
    NAME = "zero_grad"

    def __init__(self, target: Any) -> None:
        super().__init__(target)
        self.listeners: weakref.WeakSet[Listener] = weakref.WeakSet()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.__call__)(*args, **kwargs)
        for listener in self.listeners:
            listener.before_clearing(self.target())
        return self.plain(*args, **kwargs)


def _after_any_step(optimizer: Any, *_: Any) -> None:
    # Anyone's optimizer comes here, so its graph is not broken. It counts as a step by hand.
    if not torch.compiler.is_compiling():
        for listener in list(_STEP_LISTENERS):
            listener.after_any_step(optimizer)


@functools.cache
def _hear_steps() -> None:
    register_optimizer_step_post_hook(_after_any_step)


def _on_gradient(hooks: "weakref.ref[Hooks]", key: int, gradient: Tensor) -> None:
    if torch.compiler.is_compiling():
        torch.compiler.disable(_on_gradient)(hooks, key, gradient)
    elif alive := hooks():
        alive.deliver(key, gradient)


def _remove(handles: dict[int, RemovableHandle]) -> None:
    for handle in handles.values():
        handle.remove()


class Hooks:
    """Those of one listener, which holds this. They are removed when that is freed."""

    def __init__(self, listener: Listener) -> None:
        self._listener = weakref.ref(listener)
        self._params: dict[int, Tensor] = {}  # by id
        # Likewise. The finalizer holds only these, as a parameter may lead back to the listener.
        self._handles: dict[int, RemovableHandle] = {}
        weakref.finalize(self, _remove, self._handles)

    def on_steps(self) -> None:
        """Those of every torch optimizer, attached or not."""
        if listener := self._listener():
            _hear_steps()
            _STEP_LISTENERS.add(listener)

    def on_zero_grad(self, owners: Iterable[Any]) -> None:
        if listener := self._listener():
            for owner in owners:
                _ZeroGrad.on(owner).listeners.add(listener)

    def on_gradients(self, params: Iterable[Tensor]) -> None:
        for parameter in params:
            if (key := id(parameter)) not in self._handles and parameter.requires_grad:
                hook = functools.partial(_on_gradient, weakref.ref(self), key)
                self._params[key] = parameter
                self._handles[key] = parameter.register_hook(unserializable_hook(hook))

    def deliver(self, key: int, gradient: Tensor) -> None:
        if listener := self._listener():
            listener.before_accumulation(self._params[key], gradient)

    def keep(self, keys: Collection[int]) -> None:
        """Remove the hooks of all parameters but those with these ids."""
        for key in self._handles.keys() - keys:
            self._handles.pop(key).remove()
            del self._params[key]

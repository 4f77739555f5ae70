"""Hearing of backward passes and of `zero_grad`, without keeping the listener alive."""

import functools
import weakref
from collections.abc import Collection, Iterable
from typing import Any, Protocol

from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle, unserializable_hook

from gpu_ewc.torch._override import Override


class Listener(Protocol):
    def before_clearing(self, owner: Any) -> None: ...

    def before_accumulation(self, parameter: Tensor, gradient: Tensor) -> None: ...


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
        for listener in self.listeners:
            listener.before_clearing(self.target())
        return self.plain(*args, **kwargs)


class Hooks:
    """Those of one listener. They are removed when that is freed."""

    def __init__(self, listener: Listener) -> None:
        self._listener = weakref.ref(listener)
        self._handles: dict[int, tuple[Tensor, RemovableHandle]] = {}  # by the parameter's id
        weakref.finalize(listener, self.keep, ())

    def on_zero_grad(self, owners: Iterable[Any]) -> None:
        if listener := self._listener():
            for owner in owners:
                _ZeroGrad.on(owner).listeners.add(listener)

    def on_gradients(self, params: Iterable[Tensor]) -> None:
        for parameter in params:
            if (key := id(parameter)) not in self._handles and parameter.requires_grad:
                hook = functools.partial(self._on_gradient, key)
                self._handles[key] = parameter, parameter.register_hook(unserializable_hook(hook))

    def _on_gradient(self, key: int, gradient: Tensor) -> None:
        if listener := self._listener():
            listener.before_accumulation(self._handles[key][0], gradient)

    def keep(self, keys: Collection[int]) -> None:
        """Remove the hooks of all parameters but those with these ids."""
        for key in self._handles.keys() - keys:
            self._handles.pop(key)[1].remove()

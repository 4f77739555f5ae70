"""Finding the linear layer that reads a model's inputs, whatever the order of its modules."""

import functools
from collections.abc import Mapping
from typing import Any

from torch import Tensor, is_grad_enabled, nn


def _note(found: dict[str, None], name: str, module: nn.Module, args: tuple[Any, ...]) -> None:
    if is_grad_enabled() and args and isinstance(args[0], Tensor) and not args[0].requires_grad:
        found[name] = None


class Probe:
    """Watches forward passes for a layer whose input depends on no trainable weight.

    `step` is the count of training steps when it began.
    """

    def __init__(self, model: nn.Module, protected: Mapping[int, str], step: int) -> None:
        self._found: dict[str, None] = {}
        self.step = step
        self._hooks = [
            module.register_forward_pre_hook(functools.partial(_note, self._found, name))
            for module in model.modules()
            if isinstance(module, nn.Linear)
            and (name := protected.get(id(dict(module.named_parameters()).get("weight"))))
        ]

    def end(self) -> str | None:
        """Take the hooks off, and return the name of the first such layer's weight."""
        for hook in self._hooks:
            hook.remove()
        return next(iter(self._found), None)

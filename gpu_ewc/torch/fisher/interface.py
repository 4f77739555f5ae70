"""What a model's `forward` takes, and what is in that which it returns."""

import contextlib
import inspect
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn


def tensors_in(output: Any, code: str) -> dict[str, Tensor]:
    """The tensors in whatever a model returns, by the Python that gives each."""
    if isinstance(output, Tensor):
        return {code: output}
    if hasattr(output, "logits") and not isinstance(output, Mapping):
        return tensors_in(output.logits, f"{code}.logits")
    if isinstance(output, Mapping):
        items = [("logits", output["logits"])] if "logits" in output else list(output.items())
    else:
        items = list(enumerate(output)) if isinstance(output, list | tuple) else []
    return {k: x for key, item in items for k, x in tensors_in(item, f"{code}[{key!r}]").items()}


def loss_in(output: Any) -> Any:
    if isinstance(output, Tensor | list | tuple) and not hasattr(output, "loss"):
        return next((x for x in tensors_in(output, "").values() if not x.ndim), None)
    return output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)


def argument_names(model: nn.Module) -> tuple[list[str], bool]:
    """The names that `forward` takes, its base classes' included if it passes **kwargs on."""
    names: list[str] = []
    bases: list[Any] = [vars(base).get("forward") for base in type(model).__mro__]
    forwards: list[Any] = [model.forward, *filter(inspect.isfunction, bases)]
    for index, forward in enumerate(forwards):
        with contextlib.suppress(ValueError):  # A traced model has no signature.
            found = list(inspect.signature(forward).parameters.values())[bool(index) :]
            names += [p.name for p in found if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
            if forward is not nn.Module.forward and all(p.kind != p.VAR_KEYWORD for p in found):
                return list(dict.fromkeys(names)), False
    return list(dict.fromkeys(names)), True

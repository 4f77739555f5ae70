"""Linear layers whose weights bitsandbytes has packed into 4 or 8 bits. Those are never read."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from gpu_ewc._compat.torch import members
from gpu_ewc.torch._model import is_packed


def layers(model: nn.Module) -> dict[Tensor, Any]:
    """Each such layer, by its weight."""
    weights: Iterator[tuple[Any, nn.Module]] = (
        (members(module)[0].get("weight"), module) for module in model.modules()
    )
    return {weight: module for weight, module in weights if is_packed(weight)}


@contextlib.contextmanager
def tapped(
    model: nn.Module, names: Mapping[int, str], tap: Callable[[str, Tensor, Tensor], Tensor]
) -> Iterator[None]:
    """For a while, the output of each layer whose weight is named is `tap(name, input, output)`."""

    def hook(name: str, _: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
        return tap(name, args[0], output)

    with contextlib.ExitStack() as stack:
        for weight, layer in layers(model).items():
            if (key := id(weight)) in names:
                stack.enter_context(
                    layer.register_forward_hook(functools.partial(hook, names[key]))
                )
        yield

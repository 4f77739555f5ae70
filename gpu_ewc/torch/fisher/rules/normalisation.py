"""The rules of layers that compute normalise(x) · weight + bias."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import functional

from gpu_ewc.torch._model import wide
from gpu_ewc.torch.fisher.rules.site import (
    Arrange,
    Site,
    Watched,
    all_but,
    first_axis,
    in_order,
    site,
    summed,
    summed_by_channel,
)
from gpu_ewc.torch.fisher.terms import Term


def _normalisation(
    watched: Watched,
    x: Tensor,
    weight: Any,
    bias: Any,
    normalise: Callable[[Tensor], Tensor],
    last: int | None,
) -> Site | None:
    """The weight and the bias span the `last` axes, or else the channels."""
    add_up = summed if last else summed_by_channel

    def gain(delta: Tensor, x: Tensor, arrange: Arrange) -> Term:
        return add_up(normalise(x.to(wide(x))).mul_(delta), None, arrange)

    weights = (in_order(watched, weight), weight, gain), (in_order(watched, bias), bias, add_up)
    return site("normalisation", x, all_but(last) if last else first_axis, *weights)


def layer_norm(
    watched: Watched,
    input: Tensor,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> Site | None:
    def normalise(x: Tensor) -> Tensor:
        return functional.layer_norm(x, normalized_shape, eps=eps)

    return _normalisation(watched, input, weight, bias, normalise, len(normalized_shape))


def rms_norm(
    watched: Watched, input: Tensor, normalized_shape: Any, weight: Any = None, eps: Any = None
) -> Site | None:
    def normalise(x: Tensor) -> Tensor:
        return functional.rms_norm(x, normalized_shape, eps=eps)

    return _normalisation(watched, input, weight, None, normalise, len(normalized_shape))


def group_norm(
    watched: Watched,
    input: Tensor,
    num_groups: int,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> Site | None:
    def normalise(x: Tensor) -> Tensor:
        return functional.group_norm(x, num_groups, eps=eps)

    return _normalisation(watched, input, weight, bias, normalise, None)


def batch_norm(
    watched: Watched,
    input: Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Site | None:
    def normalise(x: Tensor) -> Tensor:
        return functional.batch_norm(x, running_mean.to(x.dtype), running_var.to(x.dtype), eps=eps)

    return None if training else _normalisation(watched, input, weight, bias, normalise, None)


def instance_norm(
    watched: Watched,
    input: Tensor,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Site | None:
    if use_input_stats:
        return group_norm(watched, input, input.shape[1], weight, bias, eps)
    return batch_norm(watched, input, running_mean, running_var, weight, bias, eps=eps)

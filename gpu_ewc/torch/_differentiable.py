"""The penalty as one node of autograd's graph, which keeps nothing but the parameters."""

from typing import Any

import torch
from torch import Tensor

from gpu_ewc._compat import torch as compat
from gpu_ewc.torch import _model
from gpu_ewc.torch._curvature import Curvature
from gpu_ewc.torch._distributed import Sharding
from gpu_ewc.torch._protector import Protector


class Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, owner: Protector, curvature: Curvature, *inputs: Tensor) -> Tensor:
        ctx.details = owner, curvature, owner.strength, inputs
        ctx.save_for_backward(*inputs)
        with compat.no_autocast():
            return (curvature.value() * (owner.strength / 2)).to(_model.wide(inputs[0]))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(Differentiable.backward)(ctx, factor)  # type: ignore[no-any-return]
        _ = ctx.saved_tensors  # which raises if a parameter has changed since the forward pass
        owner, curvature, strength, inputs = ctx.details
        needed, leaves = ctx.needs_input_grad[2:], ctx.next_functions[-len(inputs) :]
        delivered, returned = list[Tensor](), list[Tensor]()
        for parameter, need, (leaf, _) in zip(inputs, needed, leaves):
            if need:
                (delivered if compat.will_accumulate(leaf) else returned).append(parameter)
        served = owner.before_backward(delivered, returned, curvature.covered)
        needed = [need and id(parameter) not in served for parameter, need in zip(inputs, needed)]
        params = [parameter for parameter, need in zip(inputs, needed) if need]
        found = map(_like, params, curvature.gradients(params, strength, factor))
        return None, None, *(next(found) if need else None for need in needed)


def _like(parameter: Tensor, part: Tensor) -> Tensor:
    sharding, part = Sharding.of(parameter), part.to(parameter.dtype)
    return sharding.join(part) if sharding else part

"""Fast rules: for each PyTorch function, how its weights' gradients follow from its output's.

Rules belong to functions and not to modules, so they hold wherever a weight is used and whatever
the class is called. Each takes `watched`, then the function's own arguments, and returns a Site,
or None to leave the call to autograd. Which rows belong to which sample is found out elsewhere.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gpu_ewc._compat import torch as compat
from gpu_ewc.torch.fisher.rules import broadcast, layers, normalisation, recurrent
from gpu_ewc.torch.fisher.rules.site import Site

RULES: dict[Any, Callable[..., Site | None]] = {
    functional.linear: layers.linear,
    torch.addmm: layers.addmm,
    **dict.fromkeys((torch.matmul, Tensor.matmul, Tensor.__matmul__), layers.matmul),
    **dict.fromkeys((torch.mm, Tensor.mm), layers.mm),
    **dict.fromkeys((torch.bmm, Tensor.bmm), layers.bmm),
    compat.grouped_mm: layers.grouped_mm,
    **dict.fromkeys((torch.conv1d, torch.conv2d, torch.conv3d), layers.convolution),
    **dict.fromkeys(
        (torch.conv_transpose1d, torch.conv_transpose2d, torch.conv_transpose3d),
        layers.transposed_convolution,
    ),
    functional.embedding: layers.embedding,
    Tensor.__getitem__: layers.indexing,
    **dict.fromkeys((torch.index_select, Tensor.index_select), layers.index_select),
    functional.layer_norm: normalisation.layer_norm,
    functional.rms_norm: normalisation.rms_norm,
    functional.group_norm: normalisation.group_norm,
    functional.batch_norm: normalisation.batch_norm,
    functional.instance_norm: normalisation.instance_norm,
}


def _prelu(input: Tensor, weight: Tensor) -> Any:
    if input.ndim < 2 or input.dtype != weight.dtype:
        return NotImplemented
    return torch.where(input > 0, input, input * weight.view(-1, *[1] * (input.ndim - 2)))


#: Functions that are written out as calls that have rules. NotImplemented leaves one as it is.
COMPOSITES: dict[Any, Callable[..., Any]] = {
    functional.multi_head_attention_forward: compat.attention_step_by_step,
    torch.prelu: _prelu,
    Tensor.repeat: broadcast.repeat,
    **recurrent.COMPOSITES,
}

"""What DeepSpeed keeps on a model's parameters and in its optimizers, and has no function for."""

from typing import Any

import torch
from torch import Tensor, nn

#: The optimizers of ZeRO 1 and 2, and of ZeRO 3.
OPTIMIZERS = "DeepSpeedZeroOptimizer", "DeepSpeedZeroOptimizer_Stage3"
#: The autograd functions around each module under ZeRO 3, which change no value.
NODES = "PreBackwardFunctionForModule", "PostBackwardFunctionModule"
#: `functional.linear`, which ZeRO 3 replaces, for all models, with a function that has no rule.
linear = torch._C._nn.linear


def is_partitioned(tensor: Any) -> bool:
    """Whether it is a parameter under ZeRO 3, which is empty unless a layer is running on it."""
    return hasattr(tensor, "ds_id")


def partitioning(parameter: Any) -> tuple[Any, torch.Size]:
    """Such a parameter's process group and shape."""
    return parameter.ds_process_group, torch.Size(parameter.ds_shape)


def partition(parameter: Any) -> Tensor:
    """This rank's equal share of its flattened values. The last ranks' shares are padded."""
    return parameter.ds_tensor.detach()  # type: ignore[no-any-return]


def is_offloaded(parameter: Any) -> bool:
    own = parameter.ds_tensor
    return bool(own.device != parameter.device or own.numel() != own.ds_numel)


def replicas_of(parameter: Tensor) -> Any:
    """The process group of a parameter that ZeRO 1 or 2 trains, or else None."""
    return getattr(parameter, "_dp_group", None)


def is_managed(parameter: Tensor) -> bool:
    """Whether ZeRO takes its gradient away as soon as a backward pass has set it."""
    return is_partitioned(parameter) or hasattr(parameter, "_hp_mapping")


def stage3_optimizer(model: nn.Module) -> Any:
    """None until `deepspeed.initialize` has given a partitioned model its hooks."""
    found = (getattr(parameter, "_z3_optimizer", None) for parameter in model.parameters())
    return next((optimizer for optimizer in found if optimizer is not None), None)


def groups(optimizer: Any) -> list[list[Tensor]]:
    """The model's parameters in each group of the optimizer inside ZeRO's, which has flat ones."""
    if hasattr(optimizer, "bit16_groups"):
        return list(map(list, optimizer.bit16_groups))
    found: list[list[Tensor]] = [[] for _ in optimizer.param_groups]
    for index, parameters in enumerate(optimizer.fp16_groups):
        found[optimizer.sub_group_to_group_id[index]] += parameters
    return found


def forget_order(optimizer: Any) -> None:
    """ZeRO 3 records the order of the layers in one step, and fetches ahead by it in the next."""
    if not (coordinator := optimizer.parameter_offload.get_param_coordinator()).is_invalid_trace():
        coordinator._invalidate_trace()


def backward_counts(module: nn.Module) -> dict[str, int]:
    """By these attributes ZeRO 3 knows when to gather and to free a module in a backward pass."""
    names = "applied_pre_backward_ref_cnt", "ds_grads_remaining"
    return {name: vars(module)[name] for name in names if name in vars(module)}

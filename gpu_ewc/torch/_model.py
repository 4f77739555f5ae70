"""The plain model inside its wrappers, and its parameters under their plain names."""

import contextlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

_WRAPPER_NAMES = "_orig_mod", "_checkpoint_wrapped_module"


def is_a(value: Any, *names: str) -> bool:
    """`isinstance` by class name, for classes whose package need not be installed or imported."""
    return any(kind.__name__ in names for kind in type(value).__mro__)


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside DistributedDataParallel, DataParallel and torch.compile."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    while is_a(model, "DistributedDataParallel", "DataParallel", "OptimizedModule"):
        model = next(model.children())
    return model


def named_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Every parameter once, under the name that it has without wrappers."""
    # Every step calls this, and it takes a third of the time of `model.named_parameters()`.
    found: dict[str, nn.Parameter] = {}
    seen: set[int] = set()

    def visit(module: Any, prefix: str) -> None:
        seen.add(id(module))
        for key, parameter in module._parameters.items():
            if parameter is not None and id(parameter) not in seen:
                seen.add(id(parameter))
                found[prefix + key] = parameter
        for key, child in module._modules.items():
            if child is not None and id(child) not in seen:
                visit(child, prefix if key in _WRAPPER_NAMES else f"{prefix}{key}.")

    visit(model, "")
    return found


def aliases(model: nn.Module) -> dict[str, str]:
    """Each later name of a tied parameter, with its first one."""
    first: dict[int, str] = {}
    named = model.named_parameters(remove_duplicate=False)
    return {name: first[id(p)] for name, p in named if first.setdefault(id(p), name) != name}


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    found = {name: p for name, p in named_parameters(model).items() if p.requires_grad}
    if not found:
        raise ValueError("The model has no trainable parameters.")
    for name, parameter in found.items():
        if nn.parameter.is_lazy(parameter) or parameter.is_meta:
            raise ValueError(f"{name} has no values yet. Load the model, or run it once.")
        if not parameter.is_floating_point():
            raise TypeError(f"{name} has dtype {parameter.dtype}, but must be a real float.")
    return found


def wide_zeros(like: Tensor) -> Tensor:
    """Contiguous zeros in the dtype of this parameter's Fisher."""
    return like.new_zeros(like.shape, dtype=wide(like))


def wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def on_host(tensors: Sequence[Tensor]) -> list[Tensor]:
    """These small tensors on the CPU, at one wait for each device and dtype that they have."""
    results, kinds = list(tensors), defaultdict(list)
    for index, tensor in enumerate(tensors):
        if not tensor.is_cpu:
            kinds[tensor.device, tensor.dtype].append(index)
    for indices in kinds.values():
        joined = torch.cat([tensors[i].reshape(-1) for i in indices]).cpu()
        for i, part in zip(indices, joined.split([tensors[i].numel() for i in indices])):
            results[i] = part.view(tensors[i].shape)
    return results


def no_autocast() -> contextlib.AbstractContextManager[Any]:
    """Keep our own matrix products in the precision that they are given."""
    return torch._C._DisableAutocast()

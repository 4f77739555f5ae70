"""The plain model inside its wrappers, and its parameters under their plain names."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from gpu_ewc._compat import torch as compat

Item = TypeVar("Item")


def is_a(value: Any, *names: str) -> bool:
    """`isinstance` by class name, for classes whose package need not be installed or imported."""
    return any(kind.__name__ in names for kind in type(value).__mro__)


def is_packed(weight: Any) -> bool:
    """Whether bitsandbytes has packed it into 4 or 8 bits. It may claim a float's dtype."""
    return type(weight) is not nn.Parameter and is_a(weight, "Params4bit", "Int8Params")


def is_engine(value: Any) -> bool:
    return is_a(value, "DeepSpeedEngine")


def unwrap(model: nn.Module) -> nn.Module:
    """The model inside the wrappers of DDP, DataParallel, DeepSpeed, torch.compile and Fabric."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}.")
    while is_a(
        model, "DistributedDataParallel", "DataParallel", "DeepSpeedEngine", *compat.WRAPPERS
    ):
        model = next(model.children())
    return model


def without_peft(model: Any) -> Any:
    """The model inside peft's wrapper, whose `forward` shows what it takes."""
    return model.get_base_model() if is_a(model, "PeftModel") else model


def walk(model: nn.Module, skipped: Container[nn.Module] = ()) -> Iterator[tuple[str, nn.Module]]:
    """Each module with its names' prefix, in which wrappers do not show. A shared one recurs.

    A module may be added to `skipped` during the walk, until its parent has been passed.
    """

    def visit(module: nn.Module, prefix: str, above: tuple[nn.Module, ...]) -> Iterator[Any]:
        yield prefix, module
        for key, child in compat.members(module)[1].items():
            if child is not None and child not in skipped and child not in (*above, module):
                inner = prefix if key in compat.WRAPPER_KEYS else f"{prefix}{key}."
                yield from visit(child, inner, (*above, module))

    return visit(model, "", ())


def named_parameters(model: nn.Module) -> dict[str, nn.Parameter]:
    """Every parameter once, under the name that it has without wrappers."""
    found: dict[nn.Parameter, str] = {}
    for prefix, module in walk(model):
        for key, parameter in compat.members(module)[0].items():
            if parameter is not None:
                found.setdefault(parameter, prefix + key)
    return {name: parameter for parameter, name in found.items()}


def trainable(model: nn.Module) -> dict[str, nn.Parameter]:
    return checked_targets({n: p for n, p in named_parameters(model).items() if p.requires_grad})


def checked_targets(found: Mapping[str, nn.Parameter]) -> dict[str, nn.Parameter]:
    """Parameters that a Fisher can be estimated for."""
    if not found:
        raise ValueError("The model has no trainable parameters.")
    for name, parameter in found.items():
        if nn.parameter.is_lazy(parameter) or parameter.is_meta:
            raise ValueError(f"{name} has no values yet. Load the model, or run it once.")
        if not (parameter.is_floating_point() or is_packed(parameter)):
            raise TypeError(f"{name} has dtype {parameter.dtype}, but must be a real float.")
    return dict(found)


def connected(items: Iterable[Item], names: Callable[[Item], Iterable[str]]) -> list[list[Item]]:
    """The smallest groups such that no parameter is named in two."""
    groups: dict[str, tuple[set[str], list[Item]]] = {}
    for item in items:
        met = {id(groups[name]): groups[name] for name in names(item) if name in groups}
        joined = set(names(item)).union(*(known for known, _ in met.values()))
        group = joined, [*(other for _, others in met.values() for other in others), item]
        groups.update(dict.fromkeys(sorted(joined), group))
    return [members for _, members in {id(group): group for group in groups.values()}.values()]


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

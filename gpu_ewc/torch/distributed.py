"""Replicas (DDP) and shards (FSDP2). All communication is PyTorch's own."""

import contextlib
import gc
import sys
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gpu_ewc.torch._model import is_a

_DTENSOR = "torch.distributed.tensor"


def is_running() -> bool:
    return dist.is_available() and dist.is_initialized()


def refuse_unsupported(model: nn.Module, optimizer: Any = None) -> None:
    kinds = {type(x) for x in (*model.modules(), optimizer)}
    names = " ".join(f"{base.__module__}.{base.__name__}" for k in kinds for base in k.__mro__)
    if "DeepSpeed" in names or any(hasattr(p, "ds_id") for p in model.parameters()):
        raise TypeError("DeepSpeed ZeRO is not supported. Use DDP or FSDP2 (fully_shard).")
    flattened = any(hasattr(p, "_fsdp_flattened") for p in model.parameters())
    if flattened or "FullyShardedDataParallel" in names:
        raise TypeError(
            "FSDP1 (FullyShardedDataParallel) is not supported. Use FSDP2 (fully_shard) or DDP."
        )


def sharded_modules(model: nn.Module) -> list[Any]:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None or not is_running():
        return []
    return [module for module in model.modules() if isinstance(module, fsdp.FSDPModule)]


def reshard(model: nn.Module) -> None:
    """After a forward pass FSDP2 may still show gathered parameters. Bring the shards back."""
    for module in sharded_modules(model):
        module.reshard()


def replica_group(model: nn.Module, search: bool = False) -> Any:
    """The process group of the DDP wrapper in `model` or, with `search`, of one around it."""
    if not is_running():
        return None
    kind = nn.parallel.DistributedDataParallel
    wrappers: list[Any] = [module for module in model.modules() if isinstance(module, kind)]
    if search and not wrappers and not sharded_modules(model):
        # A Trainer wraps the model itself, and nothing leads from a module to its wrapper.
        gc.collect()
        live = (x for x in gc.get_objects() if issubclass(type(x), kind))
        wrappers = [x for x in live if model in x.modules()]
    return wrappers[0].process_group if wrappers else None


class Sharding(NamedTuple):
    """How one parameter is spread over the ranks."""

    mesh: Any
    placements: tuple[Any, ...]
    shape: torch.Size

    @classmethod
    def of(cls, tensor: Any) -> "Sharding | None":
        if _DTENSOR in sys.modules and isinstance(tensor, sys.modules[_DTENSOR].DTensor):
            return cls(tensor.device_mesh, tuple(tensor.placements), tensor.shape)
        return None

    def join(self, part: Tensor, placements: Any = None) -> Any:
        """A DTensor of which `part` is this rank's."""
        stride = torch.empty(self.shape, device="meta").stride()
        return sys.modules[_DTENSOR].DTensor.from_local(
            part, self.mesh, placements or self.placements, shape=self.shape, stride=stride
        )

    def part_of(self, whole: Tensor) -> Tensor:
        """This rank's part of a tensor that every rank holds, with no communication."""
        split = sys.modules[_DTENSOR].distribute_tensor
        return local(split(whole.detach(), self.mesh, self.placements, src_data_rank=None))

    def _partial(self, everywhere: bool) -> list[Any]:
        partial = sys.modules[_DTENSOR].Partial()
        return [p if p.is_replicate() and not everywhere else partial for p in self.placements]

    def part_of_sum(self, whole: Tensor, *, everywhere: bool) -> Tensor:
        """This rank's part of the sum over the shards' ranks, or over replicas' too."""
        summed = self.join(whole, self._partial(everywhere))
        return local(summed.redistribute(self.mesh, self.placements))

    def total(self, values: Tensor) -> Tensor:
        """The sum over the shards of something that each rank has computed from its own."""
        values = values.to(self.mesh.device_type, copy=True)
        for axis, placement in enumerate(self.placements):
            if not placement.is_replicate():
                dist.all_reduce(values, group=self.mesh.get_group(axis))
        return values


def local(tensor: Any) -> Tensor:
    """This rank's part of a DTensor, or any other tensor itself."""
    if type(tensor) in (Tensor, nn.Parameter) or not is_a(tensor, "DTensor"):
        return tensor  # type: ignore[no-any-return]
    part = tensor.to_local()
    return part.wait() if hasattr(part, "wait") else part  # type: ignore[no-any-return]


def shardings_of(tensors: Mapping[str, Tensor]) -> dict[str, Sharding]:
    return {name: sharding for name, t in tensors.items() if (sharding := Sharding.of(t))}


def totals(values: Mapping[str, Tensor], shardings: Mapping[str, Sharding]) -> dict[str, Tensor]:
    """Each entry summed over its parameter's shards, with one reduction for each layout."""
    result, layouts = dict(values), dict[Any, list[str]]()
    for name in filter(shardings.__contains__, values):
        layouts.setdefault(shardings[name][:2], []).append(name)
    for names in layouts.values():
        stacked = torch.stack([values[name] for name in names])
        result.update(zip(names, shardings[names[0]].total(stacked).to(stacked.device)))
    return result


def gathered(value: Any, groups: list[Any]) -> list[Any]:
    """Every rank's `value`, over all the ranks that these groups span together."""
    values = [value]
    for group in groups:
        parts: list[Any] = [None] * dist.get_world_size(group)
        dist.all_gather_object(parts, values, group=group)
        values = [item for part in parts for item in part]
    return values


def groups_of(shardings: Mapping[str, Sharding]) -> list[Any]:
    return list(next(iter(shardings.values())).mesh.get_all_groups()) if shardings else []


@contextlib.contextmanager
def together(groups: list[Any]) -> Iterator[None]:
    """If the block fails on one rank it fails on all, so that none waits for the others forever."""
    try:
        yield
    except Exception as error:
        gathered(f"{type(error).__name__}: {error}", groups)
        raise
    if problem := next(filter(None, gathered(None, groups)), None):
        kind = ValueError if problem.startswith("ValueError") else RuntimeError
        raise kind(f"Another rank failed with {problem}")

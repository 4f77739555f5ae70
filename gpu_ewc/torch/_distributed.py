"""Replicas (DDP, ZeRO 1 and 2) and shards (FSDP2, ZeRO 3). All communication is PyTorch's."""

import contextlib
import functools
import gc
import importlib
import logging
import sys
import weakref
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gpu_ewc._compat import deepspeed
from gpu_ewc._compat import torch as compat
from gpu_ewc.torch._model import is_a, is_engine

_DTENSOR, _AVAILABLE = "torch.distributed.tensor", dist.is_available()


def is_running() -> bool:
    return _AVAILABLE and dist.is_initialized()


def refuse_unsupported(model: nn.Module, optimizer: Any = None) -> None:
    kinds, parameters = {type(x) for x in (*model.modules(), optimizer)}, list(model.parameters())
    names = " ".join(f"{base.__module__}.{base.__name__}" for k in kinds for base in k.__mro__)
    if any(map(deepspeed.is_offloaded, filter(deepspeed.is_partitioned, parameters))):
        raise TypeError("ZeRO's offload_param is not supported. Its offload_optimizer is.")
    flattened = any(map(compat.is_flattened_by_fsdp1, parameters))
    if flattened or "FullyShardedDataParallel" in names:
        raise TypeError(
            "FSDP1 (FullyShardedDataParallel) is not supported. Use FSDP2 (fully_shard) or DDP."
        )


def is_under_zero(model: nn.Module) -> bool:
    return "deepspeed" in sys.modules and any(map(deepspeed.is_managed, model.parameters()))


def sharded_modules(model: nn.Module) -> list[Any]:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    if fsdp is None or not is_running():
        return []
    return [module for module in model.modules() if isinstance(module, fsdp.FSDPModule)]


def reshard(model: nn.Module) -> None:
    """After a forward pass FSDP2 may still show gathered parameters. Bring the shards back."""
    for module in sharded_modules(model):
        module.reshard()


# A Trainer wraps the model itself, and nothing leads from a module to its wrapper. So PyTorch is
# asked to tell us of each wrapper that is made from now on.
_WRAPPERS: weakref.WeakSet[Any] = weakref.WeakSet()
_KNOWS_ALL_WRAPPERS = not is_running()


def _note_wrapper(parent: nn.Module, _: str, __: nn.Module | None) -> None:
    if isinstance(parent, nn.parallel.DistributedDataParallel):
        _WRAPPERS.add(parent)


nn.modules.module.register_module_module_registration_hook(_note_wrapper)


def replica_group(model: nn.Module, search: bool = False) -> Any:
    """The process group of ZeRO, or of the DDP wrapper in `model` or, with `search`, around it."""
    if not is_running():
        return None
    if is_under_zero(model):
        return next(filter(None, map(deepspeed.replicas_of, model.parameters())), None)
    if is_engine(model):
        return model.data_parallel_group
    kind = nn.parallel.DistributedDataParallel
    wrappers: list[Any] = [module for module in model.modules() if isinstance(module, kind)]
    if search and not wrappers and not sharded_modules(model):
        if _WRAPPERS:
            gc.collect()  # so that all ranks agree on which wrappers are gone
        wrappers = [wrapper for wrapper in _WRAPPERS if model in wrapper.modules()]
        if not (wrappers or _KNOWS_ALL_WRAPPERS or dist.get_world_size() == 1):
            raise RuntimeError(
                "gpu_ewc.torch was imported after init_process_group, so it cannot tell whether "
                "DDP wraps this model. Import it first, or give it the DDP wrapper as the model."
            )
    return wrappers[0].process_group if wrappers else None


@functools.cache
def _mesh(group: Any, device_type: str) -> Any:
    importlib.import_module(_DTENSOR)
    return dist.device_mesh.DeviceMesh.from_group(group, device_type)


class Sharding(NamedTuple):
    """How one parameter is spread over the ranks."""

    mesh: Any
    placements: tuple[Any, ...]
    shape: torch.Size
    #: Whether it is flattened before it is split, as under ZeRO 3.
    flat: bool = False

    @classmethod
    def of(cls, tensor: Any) -> "Sharding | None":
        if _DTENSOR in sys.modules and isinstance(tensor, sys.modules[_DTENSOR].DTensor):
            return cls(tensor.device_mesh, tuple(tensor.placements), tensor.shape)
        if deepspeed.is_partitioned(tensor):
            group, shape = deepspeed.partitioning(tensor)
            return cls(
                _mesh(group, tensor.device.type), (sys.modules[_DTENSOR].Shard(0),), shape, True
            )
        return None

    @property
    def stored(self) -> torch.Size:
        """The shape that is split."""
        return torch.Size([self.shape.numel()]) if self.flat else self.shape

    def _on_mesh(self, part: Tensor, placements: Any) -> Any:
        stride = torch.empty(self.stored, device="meta").stride()
        return sys.modules[_DTENSOR].DTensor.from_local(
            part, self.mesh, placements, shape=self.stored, stride=stride
        )

    def join(self, part: Tensor) -> Any:
        """A DTensor of which `part` is this rank's. An offloaded part stays on the host."""
        return self._on_mesh(part, self.placements).to(part.device)

    def part_of(self, whole: Tensor) -> Tensor:
        """This rank's part of a tensor that every rank holds, with no communication."""
        return whole.detach().reshape(self.stored)[self.box()]

    def whole(self, part: Tensor) -> Tensor:
        """From each rank's part, the whole tensor, on the part's device."""
        joined = self._on_mesh(part.to(self.mesh.device_type), self.placements)
        return local(joined.full_tensor()).to(part.device).view(self.shape)

    def box(self) -> tuple[slice, ...]:
        """Where this rank's part lies in the whole. The ranks split an axis as torch.chunk does."""
        box = [range(length) for length in self.stored]
        for axis, placement in enumerate(self.placements):
            if type(placement) is sys.modules[_DTENSOR].Shard:
                size = -(-len(box[placement.dim]) // self.mesh.size(axis))
                start = size * self.mesh.get_local_rank(axis)
                box[placement.dim] = box[placement.dim][start : start + size]
            elif not placement.is_replicate():
                raise TypeError(f"{placement!r} is tensor parallelism, which is not supported.")
        return tuple(slice(part.start, part.start + len(part)) for part in box)

    def is_first_copy(self) -> bool:
        """Whether no earlier rank has the same part."""
        axes = (axis for axis, placement in enumerate(self.placements) if placement.is_replicate())
        return not any(map(self.mesh.get_local_rank, axes))

    def _partial(self, everywhere: bool) -> list[Any]:
        partial = sys.modules[_DTENSOR].Partial()
        return [p if p.is_replicate() and not everywhere else partial for p in self.placements]

    def part_of_sum(self, whole: Tensor, *, everywhere: bool) -> Tensor:
        """This rank's part of the sum over the shards' ranks, or over replicas' too."""
        summed = self._on_mesh(whole.reshape(self.stored), self._partial(everywhere))
        return local(summed.redistribute(self.mesh, self.placements)).to(whole.device)

    def total(self, values: Tensor) -> Tensor:
        """The sum over the shards of something that each rank has computed from its own."""
        values = values.to(self.mesh.device_type, copy=True)
        for axis, placement in enumerate(self.placements):
            if not placement.is_replicate():
                dist.all_reduce(values, group=self.mesh.get_group(axis))
        return values


def local(tensor: Any) -> Tensor:
    """This rank's part of a DTensor or of ZeRO 3's parameter, or any other tensor itself."""
    if deepspeed.is_partitioned(tensor):
        (group, shape), part = deepspeed.partitioning(tensor), deepspeed.partition(tensor)
        return part[: max(0, shape.numel() - len(part) * dist.get_rank(group))]
    if type(tensor) in (Tensor, nn.Parameter) or not is_a(tensor, "DTensor"):
        return tensor  # type: ignore[no-any-return]
    part = tensor.to_local()
    return part.wait() if hasattr(part, "wait") else part  # type: ignore[no-any-return]


def own_values(tensor: Tensor) -> Tensor:
    """`local`, outside autograd."""
    return local(tensor if deepspeed.is_partitioned(tensor) else tensor.detach())


def shape_of(tensor: Tensor) -> torch.Size:
    """That of the whole."""
    return deepspeed.partitioning(tensor)[1] if deepspeed.is_partitioned(tensor) else tensor.shape


def whole(tensor: Tensor, part: Tensor | None = None) -> Tensor:
    """All ranks' parts together, outside autograd: the tensor's own, or those split as it is."""
    sharding, part = Sharding.of(tensor), own_values(tensor) if part is None else part
    return sharding.whole(part) if sharding else part


def own_part(parameter: Tensor, values: Tensor) -> Tensor:
    """Of values for a whole parameter, those for this rank's part, on its device."""
    sharding = Sharding.of(parameter)
    return (sharding.part_of(values) if sharding else values).to(parameter.device)


def locals_of(tensors: list[Any]) -> list[Tensor]:
    """Their parts, outside autograd if they are DTensors."""
    if not is_running():
        return tensors
    with torch.no_grad():
        return list(map(local, tensors))


def shardings_of(tensors: Mapping[str, Tensor]) -> dict[str, Sharding]:
    return {name: sharding for name, t in tensors.items() if (sharding := Sharding.of(t))}


def joined(parts: Mapping[str, Tensor], shardings: Mapping[str, Sharding]) -> dict[str, Tensor]:
    """This rank's parts, as DTensors where they are sharded."""
    return {n: shardings[n].join(part) if n in shardings else part for n, part in parts.items()}


def totals(values: Mapping[str, Tensor], shardings: Mapping[str, Sharding]) -> dict[str, Tensor]:
    """Each entry summed over its parameter's shards, with one reduction for each layout."""
    result, layouts = dict(values), dict[Any, list[str]]()
    for name in filter(shardings.__contains__, values):
        layouts.setdefault(shardings[name][:2], []).append(name)
    for names in layouts.values():
        stacked = torch.stack([values[name] for name in names])
        result.update(zip(names, shardings[names[0]].total(stacked).to(stacked.device)))
    return result


def compute_device(model: nn.Module) -> torch.device:
    """Where the model runs. FSDP2 may keep its parameters on the host meanwhile."""
    first: Any = next(model.parameters())
    if is_a(first, "DTensor") and first.device.type != first.device_mesh.device_type:
        return torch.empty(0, device=first.device_mesh.device_type).device
    return first.device  # type: ignore[no-any-return]


class Ranks(NamedTuple):
    """The ranks that some process groups span together, and this rank's device."""

    groups: list[Any]
    device: torch.device

    @classmethod
    def sharding(cls, model: nn.Module) -> "Ranks":
        """The ranks over which `model` is sharded. For a whole model, this one alone."""
        shardings = map(Sharding.of, model.parameters() if is_running() else ())
        found = next(filter(None, shardings), None)
        if found is None:
            return cls([], torch.device("cpu"))
        return cls(list(found.mesh.get_all_groups()), compute_device(model))

    @classmethod
    def sharing(cls, model: nn.Module, replicas: Any) -> "Ranks":
        """Those of the model's shards or else, if it has one, of this group of its replicas."""
        ranks = cls.sharding(model)
        return ranks if ranks.groups else cls([replicas] if replicas else [], compute_device(model))

    def gathered(self, value: Any) -> list[Any]:
        """Every rank's `value`."""
        values = [value]
        for group in self.groups:
            parts: list[Any] = [None] * dist.get_world_size(group)
            # NCCL sends objects through the current GPU, which is 0 unless the script has set it.
            on_gpu = self.device.type == "cuda"
            with torch.cuda.device(self.device) if on_gpu else contextlib.nullcontext():
                dist.all_gather_object(parts, values, group=group)
            values = [item for part in parts for item in part]
        return values

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """If the block fails on one rank it fails on all, so that none waits for ever.

        That cannot help ranks which are in a collective of the block's own, as in a sharded
        forward pass. The backend may then abort the process, so the error is logged first.
        """
        try:
            yield
        except Exception as error:
            kind = next((x for x in (ValueError, OSError) if isinstance(error, x)), RuntimeError)
            if self.groups:
                logging.getLogger("gpu_ewc").error("Rank %d failed: %r", dist.get_rank(), error)
            self.gathered((kind, f"{type(error).__name__}: {error}"))
            raise
        if problem := next(filter(None, self.gathered(None)), None):
            raise problem[0](f"Another rank failed with {problem[1]}")

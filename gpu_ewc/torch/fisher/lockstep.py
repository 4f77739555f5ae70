"""Running a sharded model, under FSDP2 or ZeRO 3, where every rank takes part in each pass."""

import contextlib
import functools
import importlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gpu_ewc._compat import deepspeed
from gpu_ewc._compat import torch as compat
from gpu_ewc.torch import _distributed
from gpu_ewc.torch._distributed import Ranks
from gpu_ewc.torch._model import is_a
from gpu_ewc.torch.fisher import batches

_HOST = torch.device("cpu")


def in_step(
    ranks: Ranks, units: Iterable[Any], done: Callable[[], bool]
) -> Iterator[tuple[Any, bool]]:
    """Each unit, and whether it counts. A rank that has run out takes part with a spare one."""
    units, spare = iter(units), list[Any]()
    while True:
        with ranks.together():
            own = [] if done() else list(itertools.islice(units, 1))
        # Only the first offers are whole units.
        offer = batches.to_device(own, _HOST) if ranks.groups and not spare else [0] * len(own)
        if not (offers := [x for each in ranks.gathered(offer) for x in each]):
            return
        spare = spare or batches.to_device(offers[:1], ranks.device)
        yield (own or spare)[0], bool(own)


class Layer(NamedTuple):
    """A module whose parameters are gathered together. All ranks run these in the same order."""

    module: nn.Module
    #: Each parameter's name, its own module and its key there.
    slots: list[tuple[str, nn.Module, str]]
    #: The layers that it is inside of.
    outer: list[nn.Module]
    #: Those of its parameters that no earlier layer shares, so that a backward pass ends them here.
    names: list[str]


def layers_of(model: nn.Module, parameters: Mapping[str, nn.Parameter]) -> list[Layer]:
    names, found = {id(p): name for name, p in parameters.items()}, dict[nn.Module, Layer]()
    units = set(_distributed.sharded_modules(model))

    def visit(module: nn.Module, around: list[nn.Module]) -> None:
        own = {key: p for key, p in compat.members(module)[0].items() if p is not None}
        if not around or (module in units if units else own):  # ZeRO gathers for each module.
            found.setdefault(module, Layer(module, [], around, []))
            around = [*around, module]
        found[around[-1]].slots.extend(
            (names[id(p)], module, key) for key, p in own.items() if id(p) in names
        )
        for child in module.children():
            visit(child, around)

    visit(model, [])
    slots = [(name, layer) for layer in found.values() for name, *_ in layer.slots]
    for name, layer in dict(reversed(slots)).items():
        layer.names.append(name)
    return list(found.values())


@contextlib.contextmanager
def gathered(
    layers: Sequence[Layer], found: Callable[[str, nn.Parameter], None]
) -> Iterator[Callable[[], None]]:
    """Call `found` once for each parameter, with the whole one that the model runs on.

    It gives a function to call before each backward pass.
    """
    model, seen = layers[0].module, set[str]()

    def look(layer: Layer, *_: Any) -> None:
        for name, module, key in (slot for slot in layer.slots if slot[0] not in seen):
            parameter: Any = compat.members(module)[0].get(key)  # On `[key]`, ZeRO would gather it.
            if is_a(parameter, "DTensor"):
                raise TypeError(f"{name} uses tensor parallelism, which is not supported.")
            seen.add(name)
            found(name, parameter)

    with contextlib.ExitStack() as stack:
        stack.callback(_distributed.reshard, model)
        if _distributed.sharded_modules(model):
            for layer in layers:
                hook = functools.partial(look, layer)
                stack.enter_context(layer.module.register_forward_pre_hook(hook))
            yield lambda: None
        else:  # Under ZeRO a parameter stays the same object. One layer may use another's.
            rearm = _prepare_zero(stack, model)
            whole = Layer(model, [slot for layer in layers for slot in layer.slots], [], [])
            hook = functools.partial(look, whole)
            stack.enter_context(model.register_forward_pre_hook(hook))
            yield rearm


class _Weight(NamedTuple):
    """In place of a view of a gathered parameter, which would keep that in memory."""

    parameter: Tensor
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int


def _prepare_zero(stack: contextlib.ExitStack, model: nn.Module) -> Callable[[], None]:
    if (optimizer := deepspeed.stage3_optimizer(model)) is None:
        raise RuntimeError(
            "ZeRO 3 has partitioned this model, which cannot run until it has an engine. "
            "Consolidate after deepspeed.initialize, or let EWCCallback(budget=...) do so."
        )
    package, by_memory = importlib.import_module("deepspeed"), dict[int, Tensor]()
    gathering, counts = package.zero.GatheredParameters, dict[nn.Module, dict[str, int]]()
    if leaf := next(filter(package.utils.z3_leaf_module, model.modules()), None):
        raise TypeError(
            f"{type(leaf).__name__} is a leaf module of ZeRO 3, whose hooks would take the "
            "estimate for training. Consolidate before partitioning, or use stage 2 or FSDP2."
        )

    def begin(*_: Any) -> None:
        """These passes are no training steps, and must not be taken for the pattern of those."""
        deepspeed.forget_order(optimizer)
        counts.clear()

    def rearm() -> None:
        """ZeRO would gather for the first backward pass of a graph, and for no other."""
        for module in model.modules():
            vars(module).update(counts.setdefault(module, deepspeed.backward_counts(module)))

    def note(module: nn.Module, _: Any) -> None:
        with compat.without_subclass_hooks():
            own = (p for p in compat.members(module)[0].values() if deepspeed.is_partitioned(p))
            by_memory.update((p.untyped_storage().data_ptr(), p) for p in own if p.numel())

    def pack(tensor: Tensor) -> Tensor | _Weight:
        with compat.without_subclass_hooks():
            memory = tensor.untyped_storage().data_ptr() if tensor.layout is torch.strided else 0
            p = by_memory.get(memory)
            if (
                p is not None
                and p.untyped_storage().data_ptr() == memory
                and p.dtype is tensor.dtype
            ):
                offset = int(tensor.storage_offset() - p.storage_offset())
                if 0 <= offset < p.numel():
                    return _Weight(p, tensor.shape, tensor.stride(), offset)
            return tensor.detach()

    def unpack(saved: Tensor | _Weight) -> Tensor:
        if isinstance(saved, Tensor):
            return saved
        parameter, shape, strides, offset = saved
        # It is gathered already, unless it is used outside its own module.
        with compat.without_subclass_hooks(), gathering(parameter, enabled=not parameter.numel()):
            return parameter.detach().as_strided(
                shape, strides, parameter.storage_offset() + offset
            )

    for module in model.modules():
        stack.enter_context(module.register_forward_pre_hook(note))
    stack.enter_context(torch.autograd.graph.saved_tensors_hooks(pack, unpack))
    stack.enter_context(model.register_forward_pre_hook(begin))
    stack.callback(optimizer.empty_partition_cache)
    return rearm

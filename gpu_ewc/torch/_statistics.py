"""Holding normalisation layers at the running statistics that they were consolidated with.

A held layer is kept in eval mode. torch.compile notices that, where it would miss a new hook.
"""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gpu_ewc._arrays.buffers import Buffers
from gpu_ewc.torch._model import on_host
from gpu_ewc.torch._override import Override
from gpu_ewc.torch._tracking import Slot, View


class _StaysInEval(Override):
    NAME = "train"

    def __init__(self, layer: nn.Module) -> None:
        super().__init__(layer)
        self.wanted, self.holders = layer.training, set[int]()

    def __call__(self, mode: bool = True) -> nn.Module:
        self.plain(mode)
        layer: Any = self.target()
        self.wanted, layer.training = layer.training, False
        return layer  # type: ignore[no-any-return]


def _hold(layer: nn.Module, holder: int) -> None:
    _StaysInEval.on(layer).holders.add(holder)
    layer.training = False


def _release(slots: Mapping[str, Slot], holder: int) -> None:
    for layer in {slot.module for slot in slots.values()}:
        stays = _StaysInEval.on(layer)
        stays.holders.discard(holder)
        if not stays.holders:
            stays.remove()
            layer.training = stays.wanted


def _corner(slot: Slot, like: Tensor) -> Tensor:
    return getattr(slot.module, slot.key).data[: len(like)]  # type: ignore[no-any-return]


def capture(view: View, matters: Callable[[str], bool | None]) -> dict[str, Tensor]:
    """Copies of the statistics that a penalty covers.

    `matters(name)` says whether a parameter has any Fisher, or None if it is not protected. A layer
    with no protected parameter is covered once it has seen data.
    """
    values = {name: getattr(*slot).detach() for name, slot in view.statistics.items()}
    initial = {"running_mean": 0, "running_var": 1}
    moved = on_host([(values[n] != initial[x.key]).any() for n, x in view.statistics.items()])
    covered = {slot.module for slot, flag in zip(view.statistics.values(), moved) if flag}
    for layer in {slot.module for slot in view.statistics.values()}:
        names = (view.names.get(id(p), "") for p in layer.parameters(recurse=False))
        if verdicts := [x for x in map(matters, names) if x is not None]:
            (covered.add if any(verdicts) else covered.discard)(layer)
    return {n: values[n].clone() for n, slot in view.statistics.items() if slot.module in covered}


def as_section(values: Mapping[str, Tensor]) -> Buffers | None:
    return Buffers.of(values, "statistics") if values else None


def from_section(section: Buffers | None) -> dict[str, Tensor]:
    if section is None or section.placed:
        return section.by_key() if section else {}
    host = Buffers.of(dict.fromkeys(section.structure.keys, torch.empty(0, device="cpu")), "host")
    return section.moved_beside(host).by_key()


class Statistics:
    """One penalty's consolidated statistics, and the layers that it holds at them."""

    def __init__(self) -> None:
        self._values: dict[str, Tensor] = {}
        self._held: dict[str, Slot] = {}
        weakref.finalize(self, _release, self._held, id(self))

    def __getstate__(self) -> tuple[Any, ...]:
        wanted = {x.module: _StaysInEval.on(x.module).wanted for x in self._held.values()}
        return self._values, self._held, list(wanted.items())

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        Statistics.__init__(self)
        self._values, held, wanted = state
        self._held.update(held)
        for layer, mode in wanted:
            layer.training = mode
            _hold(layer, id(self))

    def values(self) -> dict[str, Tensor]:
        """By name. A held layer's own count, in case a state dict has been loaded into it."""
        held = {n: _corner(slot, self._values[n]).clone() for n, slot in self._held.items()}
        return self._values | held

    def set(self, view: View, values: Mapping[str, Tensor], hold: bool) -> None:
        """Take on these values and, with `hold`, make the model's layers use and keep them."""
        slots = {n: view.statistics[n] for n in values if n in view.statistics}
        slots = {n: slot for n, slot in slots.items() if len(getattr(*slot)) >= len(values[n])}
        _release(self._held, id(self))
        self._held.clear()
        self._values = {name: values[name] for name in slots}
        for name, slot in slots.items() if hold else ():
            _corner(slot, values[name]).copy_(values[name])
            self._held[name] = slot
            _hold(slot.module, id(self))

"""Holding normalisation layers at the running statistics that they were consolidated with.

A held layer is kept in eval mode. torch.compile notices that, where it would miss a new hook.
"""

import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from gpu_ewc._arrays.buffers import Buffers
from gpu_ewc._checkpoint.schema import Section
from gpu_ewc._compat import torch as compat
from gpu_ewc.torch._model import on_host
from gpu_ewc.torch._override import Override
from gpu_ewc.torch._tracking import Slot, View

_NORMS = compat.BatchNorm, nn.InstanceNorm1d, nn.InstanceNorm2d, nn.InstanceNorm3d


class _StaysInEval(Override):
    NAME = "train"

    def __init__(self, layer: nn.Module) -> None:
        super().__init__(layer)
        #: The ids of the `Statistics` that hold the layer.
        self.holders: set[int] = set()
        self.model = weakref.ref(layer)
        self._asked = layer.training
        #: The mode that was last asked for while the model was in train mode.
        self.trains = True

    def __call__(self, mode: bool = True) -> nn.Module:
        self.plain(mode)
        if self.holders:
            self.hold()
        elif self._model_trains():
            self.remove()
        else:
            self._asked = mode
        return self.target()  # type: ignore[return-value]

    def _model_trains(self) -> bool:
        return getattr(self.model(), "training", False)

    def hold(self) -> None:
        layer: Any = self.target()
        self._asked, layer.training = layer.training, False
        if self._model_trains():
            self.trains = self._asked

    @property
    def wanted(self) -> bool:
        """The mode that the layer would be in. Lightning sets modes without calling `train`."""
        return self.trains if self._model_trains() else self._asked


class _KeepsStatistics(Override):
    NAME = "reset_running_stats"

    def __call__(self) -> None:
        warnings.warn(
            "This layer keeps its consolidated statistics, so they were not reset. To estimate "
            "them anew, use a copy of the model, or hold_statistics=False.",
            stacklevel=2,
        )


def _hold(model: nn.Module, layer: nn.Module, holder: int) -> None:
    stays = _StaysInEval.on(layer)
    if not stays.holders:
        stays.model = weakref.ref(model)
    if layer.training or not stays.holders:
        stays.hold()
    stays.holders.add(holder)
    if hasattr(layer, _KeepsStatistics.NAME):
        _KeepsStatistics.on(layer)


def _release(layers: Iterable[nn.Module], holder: int, for_good: bool = True) -> None:
    """Unless it is `for_good`, a layer goes on noting its mode, though it is free."""
    for layer in list(layers):
        if not isinstance(stays := vars(layer).get(_StaysInEval.NAME), _StaysInEval):
            continue
        stays.holders.discard(holder)
        if stays.holders:
            continue
        layer.training = stays.wanted
        if for_good:
            stays.remove()
        if hasattr(layer, _KeepsStatistics.NAME):
            _KeepsStatistics.on(layer).remove()


def _holdable(view: View) -> dict[str, Slot]:
    """The mode of any other module with statistics may govern more than those, such as dropout."""
    slots = view.statistics.items()
    return {n: x for n, x in slots if isinstance(x.module, _NORMS) or not [*x.module.children()]}


def _fits(slot: Slot, like: Tensor) -> bool:
    return getattr(*slot).ndim == like.ndim and _corner(slot, like).shape == like.shape


def _corner(slot: Slot, like: Tensor) -> Tensor:
    return getattr(*slot).data[tuple(map(slice, like.shape))]  # type: ignore[no-any-return]


def capture(view: View, matters: Callable[[str], bool | None]) -> dict[str, Tensor]:
    """Copies of the statistics that a penalty covers.

    `matters(name)` says whether a parameter has any Fisher, or None if it is not protected. A layer
    with no protected parameter is covered once it has seen data.
    """
    slots = _holdable(view)
    values = {name: getattr(*slot).detach() for name, slot in slots.items()}
    initial = {"running_mean": 0, "running_var": 1}
    moved = on_host([(values[n] != initial[x.key]).any() for n, x in slots.items()])
    covered = {slot.module for slot, flag in zip(slots.values(), moved) if flag}
    for layer in {slot.module for slot in slots.values()}:
        names = (view.names.get(id(p), "") for p in layer.parameters(recurse=False))
        if verdicts := [x for x in map(matters, names) if x is not None]:
            (covered.add if any(verdicts) else covered.discard)(layer)
    return {n: values[n].clone() for n, slot in slots.items() if slot.module in covered}


def as_section(values: Mapping[str, Tensor]) -> Buffers | None:
    return Buffers.of(values, "statistics") if values else None


def from_section(section: Buffers | None) -> dict[str, Tensor]:
    if section is None or section.placed:
        return section.by_key() if section else {}
    host = Buffers.of(dict.fromkeys(section.structure.keys, torch.empty(0, device="cpu")), "host")
    return section.moved_beside(host).by_key()


def saved(
    settings: Mapping[str, Any], sections: Mapping[str, Section], view: View
) -> dict[str, Tensor]:
    """A checkpoint's. Format 1 and the core's classes save none, so then the model's stand."""
    if "hold_statistics" not in settings:
        return capture(view, lambda name: None)
    return from_section(sections["statistics"].read() if "statistics" in sections else None)


class Statistics:
    """One penalty's consolidated statistics, and the layers that it holds at them."""

    def __init__(self) -> None:
        self._values: dict[str, Tensor] = {}
        self._held: dict[str, Slot] = {}
        self._model: nn.Module | None = None
        # The held layers, and those that were let go while the model was in eval mode. They may
        # lead back to this object, so the finalizer must not keep them alive.
        self._layers: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._released_in_eval: set[nn.Module] = set()
        weakref.finalize(self, _release, self._layers, id(self))

    def __getstate__(self) -> tuple[Any, ...]:
        wanted = {x.module: _StaysInEval.on(x.module).wanted for x in self._held.values()}
        return self._model, self._values, self._held, list(wanted.items())

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        Statistics.__init__(self)
        self._model, self._values, held, wanted = state
        self._held.update(held)
        for layer, mode in wanted:
            if not _StaysInEval.on(layer).holders:
                layer.training = mode
            _hold(state[0], layer, id(self))
            self._layers.add(layer)

    def finish_release(self) -> None:
        """Lightning puts eval mode back on a layer that was let go during its validation."""
        if self._released_in_eval and self._model is not None and self._model.training:
            _release(self._released_in_eval, id(self))
            self._layers -= self._released_in_eval
            self._released_in_eval = set()

    def enforce(self) -> None:
        """Undo the training of a layer whose `training` flag has been set by hand."""
        self.finish_release()
        for name, slot in [item for item in self._held.items() if item[1].module.training]:
            _corner(slot, self._values[name]).copy_(self._values[name])
            if slot.module.training:
                _StaysInEval.on(slot.module).hold()

    def values(self, view: View | None = None) -> dict[str, Tensor]:
        """By name. A held layer's own count, as `load_state_dict` or DDP may have given it others.

        With `view`, that goes only for the layers that the model still has.
        """
        self.enforce()
        slots = set((self._held if view is None else view.statistics).values())
        held = {n: _corner(x, self._values[n]).clone() for n, x in self._held.items() if x in slots}
        return self._values | held

    def set(self, model: nn.Module, view: View, values: Mapping[str, Tensor], hold: bool) -> None:
        """Take on these values and, with `hold`, make the model's layers use and keep them."""
        slots = {n: x for n, x in _holdable(view).items() if n in values and _fits(x, values[n])}
        self._model, self._values = model, {name: values[name] for name in slots}
        self._held = slots if hold else {}
        layers = {slot.module for slot in self._held.values()}
        released = {*self._layers} - layers
        _release(released, id(self), for_good=model.training)
        self._released_in_eval = set[nn.Module]() if model.training else released
        self._layers.clear()
        self._layers.update(layers | self._released_in_eval)
        for name, slot in self._held.items():
            _corner(slot, values[name]).copy_(values[name])
            _hold(model, slot.module, id(self))

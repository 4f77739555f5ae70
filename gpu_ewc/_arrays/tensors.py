"""PyTorch as an array library."""

import functools
from collections.abc import Sequence
from contextlib import AbstractContextManager
from operator import attrgetter, le
from typing import Any

import numpy as np
import torch
from torch import Tensor, UntypedStorage

from gpu_ewc._arrays.libraries import ITEMSIZE, NUMPY, Layout, Library, Matcher
from gpu_ewc._compat import torch as compat

# From this many bytes on NumPy asks for huge pages, and PyTorch does not. The first write to small
# pages takes several times as long as a pass over the memory.
_HUGE = 1 << 22
# NumPy's memory does not start on a cache line, so some vector loads would span two.
_LINE = 64
_shape, _dtype, _device, _nbytes = map(attrgetter, ("shape", "dtype", "device", "nbytes"))
_describe = attrgetter("__class__", "shape", "dtype", "device", "layout")


@functools.lru_cache(maxsize=4096)
def _layout(shape: torch.Size, steps: tuple[int, ...], dtype: torch.dtype, device: Any) -> Layout:
    strides = tuple(step * dtype.itemsize for step in steps)
    return Layout(tuple(shape), strides, str(dtype).removeprefix("torch."), str(device), True)


@functools.lru_cache(maxsize=4096)
def _reach(shape: torch.Size, steps: tuple[int, ...]) -> int:
    """The elements from a tensor's first to its last."""
    return 0 if 0 in shape else 1 + sum((n - 1) * step for n, step in zip(shape, steps))


def _owns_its_memory(tensor: Tensor) -> bool:
    """A storage can be shrunk under a tensor, as FSDP and offloading do, or never have existed."""
    try:
        reach = tensor.numel() if tensor.is_contiguous() else _reach(tensor.shape, tensor.stride())
        if not reach:
            return True
        storage, needed = tensor.untyped_storage(), tensor.storage_offset() + reach
        return needed * tensor.itemsize <= storage.nbytes() and storage.data_ptr() != 0
    except RuntimeError:
        return False


def _extents(tensors: Sequence[Tensor]) -> tuple[list[int], list[Any]]:
    sizes = map(UntypedStorage.nbytes, map(Tensor.untyped_storage, tensors))
    return list(sizes), list(map(Tensor.storage_offset, tensors))


class Torch(Library):
    addressable = tracks_writes = True

    def signature(self, arrays: Sequence[Tensor]) -> Any:
        readers = _describe, Tensor.stride, Tensor.is_neg, compat.is_symbolic_zero
        return [list(map(read, arrays)) for read in readers]

    def matcher(self, arrays: Sequence[Tensor]) -> Matcher:
        # The guard takes a quarter of the time of the signature. It also fails on what does not
        # matter here, such as autocast, so it is only a short cut.
        guard, compare = compat.layout_guard(arrays), super().matcher(arrays)
        count, extents = len(arrays), _extents(arrays)

        def matches(others: Sequence[Any]) -> bool:
            if len(others) != count or not (guard(*others) or compare(others)):
                return False
            try:
                return _extents(others) == extents or all(map(_owns_its_memory, others))
            except RuntimeError:  # One has no storage.
                return False

        return matches

    def pointers(self, arrays: Sequence[Tensor]) -> list[int]:
        return list(map(Tensor.data_ptr, arrays))

    def layout(self, array: Tensor) -> Layout:
        return _layout(array.shape, array.stride(), array.dtype, array.device)

    def layouts(self, arrays: Sequence[Tensor]) -> list[Layout]:
        facts = (map(read, arrays) for read in (_shape, Tensor.stride, _dtype, _device))
        return list(map(_layout, *facts))

    def ordinary_layouts(self, items: Sequence[Any]) -> list[Layout] | None:
        if not set(map(type, items)) <= {Tensor, torch.nn.Parameter}:
            return None
        try:
            storages = list(map(Tensor.untyped_storage, items))
            ordinary = (
                all(map(Tensor.is_contiguous, items))
                and not any(map(Tensor.storage_offset, items))
                and all(map(le, map(_nbytes, items), map(UntypedStorage.nbytes, storages)))
                and all(map(UntypedStorage.data_ptr, storages))
                and not any(map(Tensor.is_neg, items))
            )
            layouts = self.layouts(items) if ordinary else None
        except RuntimeError:  # One is sparse or nested, or has no storage.
            return None
        return layouts if layouts and set(map(_dtype, layouts)) <= ITEMSIZE.keys() else None

    def defect(self, array: Tensor) -> str | None:
        if array.layout is not torch.strided or array.is_nested:
            return f"a sparse or nested tensor ({array.layout}). Only dense ones are supported"
        if not _owns_its_memory(array):
            what = "meta tensor" if array.is_meta else type(array).__name__
            return (
                f"a {what}, which has no memory of its own, or too little. Pass a DTensor's "
                ".to_local(), and call this outside torch.func's transforms"
            )
        if array.is_neg():
            return "a lazily negated view. Pass its .resolve_neg()"
        return None

    def dtype(self, name: str) -> Any:
        return getattr(torch, name)

    def widest(self, like: Tensor) -> str:
        return "float32" if like.is_mps else "float64"

    def plain(self, array: Tensor) -> Tensor:
        return array.detach()

    def empty(self, like: Tensor, dtype: str, shape: tuple[int, ...] | None = None) -> Tensor:
        if torch.is_inference_mode_enabled():  # State made in it could never be updated outside.
            with torch.inference_mode(False):
                return self.empty(like, dtype, shape)
        if shape is not None:
            return like.new_empty(shape, dtype=self.dtype(dtype))
        if (size := like.numel() * self.dtype(dtype).itemsize) < _HUGE or not like.is_cpu:
            return torch.empty_like(like, dtype=self.dtype(dtype))
        raw = np.empty(size + _LINE, np.uint8)
        memory = torch.from_numpy(raw[-raw.ctypes.data % _LINE :][:size]).untyped_storage()
        steps = torch.empty_like(like, device="meta").stride()
        return like.new_empty(0, dtype=self.dtype(dtype)).set_(memory, 0, like.shape, steps)

    def assign(self, target: Tensor, value: Any, index: Any = ...) -> Tensor:
        target.detach()[index] = value if isinstance(value, float) else value.detach()
        return target

    def to_numpy(self, array: Tensor) -> Any:
        array = array.detach().cpu()
        if array.dtype is torch.bfloat16:
            return array.view(torch.int16).numpy().view(NUMPY.dtype("bfloat16"))
        return array.numpy()

    def from_numpy(self, values: Any, like: Tensor) -> Tensor:
        if values.itemsize == 8:
            values = values.astype(self.widest(like), copy=False)
        raw = np.require(values, requirements=["C", "W"]).view(f"i{values.itemsize}")
        with torch.inference_mode(False):
            return torch.from_numpy(raw).view(self.dtype(values.dtype.name)).to(like.device)

    def mark_written(self, arrays: Sequence[Tensor]) -> None:
        torch.autograd.graph.increment_version(arrays)

    def stream(self, device: int) -> int | None:
        return int(torch.cuda.current_stream(device).cuda_stream)

    def on_device(self, device: int) -> AbstractContextManager[object]:
        # CuPy's would end by selecting the earlier device, which makes a context there.
        return torch.cuda.device(device)

    def threads(self) -> int | None:
        return torch.get_num_threads()

    @functools.cached_property
    def thread_team(self) -> Any:
        return compat.openmp_parallel()

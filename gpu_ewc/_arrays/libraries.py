"""What the rest of the package needs to know about each array library."""

import functools
import importlib
import math
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from gpu_ewc._compat.numpy import addresses

Array = Any
Matcher = Callable[[Sequence[Any]], bool]
ITEMSIZE = {"float16": 2, "bfloat16": 2, "float32": 4, "float64": 8}
#: OpenMP hangs in a process that was forked from this one.
FIRST_PROCESS = os.getpid()
_name_of = functools.cache(str)  # NumPy takes microseconds to name a dtype.


class Layout(NamedTuple):
    """Everything about an array but its address and its values. Strides are in bytes."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    device: str
    writable: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def wide(*dtypes: str) -> str:
    """The dtype of arithmetic and of the Fisher, for parameters of these dtypes."""
    return "float64" if "float64" in dtypes else "float32"


class Library:
    """Any array-API library. Subclasses know where a library keeps its memory."""

    #: Whether kernels may work on the addresses that `pointers` returns.
    addressable = False
    #: Whether `mark_written` has anything to do.
    tracks_writes = False
    #: Whether an array of ours may change its address while we hold it.
    moves_memory = True

    def __init__(self, name: str, namespace: str) -> None:
        self.name = name
        self.namespace = namespace
        self.mutable = name != "jax"

    def __reduce__(self) -> tuple[Any, ...]:
        return _library, (self.name, self.namespace)

    @functools.cached_property
    def xp(self) -> Any:
        return importlib.import_module(self.namespace)

    def signature(self, arrays: Sequence[Array]) -> Any:
        """A quick value that is equal for two lists only if their layouts are."""
        return [(type(array), self.layout(array)) for array in arrays]

    def matcher(self, arrays: Sequence[Array]) -> Matcher:
        """A test of whether another list has the same layouts as this one has now."""
        signature, expected = self.signature, self.signature(arrays)

        def matches(others: Sequence[Any]) -> bool:
            try:
                return signature(others) == expected  # type: ignore[no-any-return]
            except (AttributeError, TypeError, RuntimeError):  # Not all are ordinary arrays.
                return False

        return matches

    def _exported(self, array: Array) -> Any:
        """A NumPy view that shows the array's memory, or None where there is none to show."""
        if not self.mutable:
            return None
        try:
            return np.from_dlpack(array)
        except (AttributeError, BufferError, RuntimeError, TypeError, ValueError):
            return None

    def pointers(self, arrays: Sequence[Array]) -> list[int]:
        """Addresses of the first elements. An array that hides its memory is its own identity."""
        views = map(self._exported, arrays)
        return [id(a) if view is None else view.ctypes.data for a, view in zip(arrays, views)]

    def layout(self, array: Array) -> Layout:
        view = self._exported(array)
        strides, writable = ((), True) if view is None else (view.strides, view.flags.writeable)
        dtype = str(array.dtype).rpartition(".")[2]
        return Layout(tuple(array.shape), strides, dtype, str(array.device), writable)

    def layouts(self, arrays: Sequence[Array]) -> list[Layout]:
        return list(map(self.layout, arrays))

    def ordinary_layouts(self, items: Sequence[Any]) -> list[Layout] | None:
        """The layouts, if one quick look shows float arrays of this library with no `defect`."""
        return None

    def defect(self, array: Array) -> str | None:
        """Why this array cannot be used at all, if it cannot."""
        if self.name == "jax" and isinstance(array, sys.modules["jax"].core.Tracer):
            return "a JAX tracer. This class keeps state, so under jit or grad use gpu_ewc.jax"
        return None

    def dtype(self, name: str) -> Any:
        return getattr(self.xp, name)

    def widest(self, like: Array) -> str:
        """The widest float on the device of `like`."""
        info = self.xp.__array_namespace_info__()
        return wide(*info.dtypes(device=like.device, kind="real floating"))

    def plain(self, array: Array) -> Array:
        """The same memory, outside any autograd."""
        return array

    def empty(self, like: Array, dtype: str, shape: tuple[int, ...] | None = None) -> Array:
        """A dense array on the device of `like`: in its shape and axis order, or in `shape`."""
        shape = like.shape if shape is None else shape
        return self.xp.empty(shape, dtype=self.dtype(dtype), device=like.device)

    def assign(self, target: Array, value: Any, index: Any = ...) -> Array:
        """Set `target[index]` to an array or a number, and return the array that holds it."""
        if not isinstance(value, float):
            value = self.xp.astype(value, target.dtype, copy=False)
        if not self.mutable:
            return target.at[index].set(value)
        target[index] = value
        return target

    def zeros(self, like: Array, dtype: str, shape: tuple[int, ...] | None = None) -> Array:
        return self.assign(self.empty(like, dtype, shape), 0.0)

    def copy(self, array: Array, dtype: str) -> Array:
        return self.assign(self.empty(array, dtype), array)

    def to_numpy(self, array: Array) -> Any:
        """The values on the host, with no copy where they already are."""
        return np.asarray(array) if self.name == "jax" else np.from_dlpack(array, device="cpu")

    def from_numpy(self, values: Any, like: Array) -> Array:
        """Host values on the device of `like`, perhaps sharing their memory."""
        if values.itemsize == 2 and not hasattr(self.xp, values.dtype.name):
            values = values.astype(np.float32)
        if values.itemsize == 8:
            values = values.astype(self.widest(like), copy=False)
        return self.xp.asarray(values, device=like.device)

    def mark_written(self, arrays: Sequence[Array]) -> None:
        """Tell the library that a kernel wrote to these arrays behind its back."""

    def stream(self, device: int) -> int | None:
        """The library's current CUDA stream, or None where that is CuPy's."""
        return None

    def on_device(self, device: int) -> AbstractContextManager[object]:
        """A context in which this CUDA device is the current one."""
        raise NotImplementedError

    def threads(self) -> int | None:
        """The number of threads that the library has been told to use, if it has a setting."""
        return None

    @property
    def thread_team(self) -> Any:
        """OpenMP's GOMP_parallel, if the library keeps such threads spinning."""
        return None


class NumPy(Library):
    addressable, moves_memory = True, False
    _describe = attrgetter("__class__", "shape", "strides", "dtype", "flags.writeable")

    def signature(self, arrays: Sequence[Array]) -> Any:
        return list(map(self._describe, arrays))

    def pointers(self, arrays: Sequence[Array]) -> list[int]:
        return addresses(arrays)

    def layout(self, array: Array) -> Layout:
        return Layout(
            array.shape, array.strides, _name_of(array.dtype), "cpu", array.flags.writeable
        )

    def defect(self, array: Array) -> str | None:
        masked = sys.modules.get("numpy.ma")
        if masked and isinstance(array, masked.MaskedArray):
            return "a masked array, whose mask would be ignored. Pass its .filled(0)"
        return None

    def dtype(self, name: str) -> Any:
        return np.dtype(
            importlib.import_module("ml_dtypes").bfloat16 if name == "bfloat16" else name
        )

    def widest(self, like: Array) -> str:
        return "float64"

    def plain(self, array: Array) -> Array:
        return np.asarray(array).view()  # which cannot be resized under a kernel's feet

    def empty(self, like: Array, dtype: str, shape: tuple[int, ...] | None = None) -> Array:
        return np.empty_like(like, dtype=self.dtype(dtype), shape=shape, subok=False)

    def assign(self, target: Array, value: Any, index: Any = ...) -> Array:
        target[index] = value
        return target

    def to_numpy(self, array: Array) -> Any:
        return np.asarray(array)

    def from_numpy(self, values: Any, like: Array) -> Array:
        return values


class CuPy(NumPy):
    _describe = attrgetter("__class__", "shape", "strides", "dtype", "data.device_id")

    @functools.cached_property
    def _cupy(self) -> Any:
        return importlib.import_module("cupy")

    def pointers(self, arrays: Sequence[Array]) -> list[int]:
        return [array.data.ptr for array in arrays]

    def layout(self, array: Array) -> Layout:
        device = f"cuda:{array.data.device_id}"
        return Layout(array.shape, array.strides, _name_of(array.dtype), device, True)

    def plain(self, array: Array) -> Array:
        return array

    def empty(self, like: Array, dtype: str, shape: tuple[int, ...] | None = None) -> Array:
        with like.device:
            if shape is None:
                return self._cupy.empty_like(like, dtype=self.dtype(dtype))
            return self._cupy.empty(shape, dtype=self.dtype(dtype))

    def zeros(self, like: Array, dtype: str, shape: tuple[int, ...] | None = None) -> Array:
        array = self.empty(like, dtype, shape)
        with like.device:
            array.data.memset_async(0, array.nbytes)
        return array

    def assign(self, target: Array, value: Any, index: Any = ...) -> Array:
        with target.device:
            return super().assign(target, value, index)

    def to_numpy(self, array: Array) -> Any:
        return array.get()

    def from_numpy(self, values: Any, like: Array) -> Array:
        with like.device:
            return self._cupy.asarray(values)

    def on_device(self, device: int) -> AbstractContextManager[object]:
        return self._cupy.cuda.Device(device)  # type: ignore[no-any-return]


@functools.cache
def _library(name: str, namespace: str) -> Library:
    if name == "torch":
        return importlib.import_module("gpu_ewc._arrays.tensors").Torch(name, namespace)  # type: ignore[no-any-return]
    return {"numpy": NumPy, "cupy": CuPy}.get(name, Library)(name, namespace)


NUMPY = _library("numpy", "numpy")
_by_type: dict[type, Library | None] = {np.ndarray: NUMPY}


def library_of(value: Any) -> Library | None:
    """The library whose array `value` is, or None for anything else, NumPy scalars included."""
    kind = type(value)
    if kind not in _by_type:
        _by_type[kind] = _identify(value)
    return _by_type[kind]


def _identify(value: Any) -> Library | None:
    if isinstance(value, np.ndarray):
        return NUMPY
    for name, array_type in ("torch", "Tensor"), ("cupy", "ndarray"):
        if name in sys.modules and isinstance(value, getattr(sys.modules[name], array_type)):
            return _library(name, f"array_api_compat.{name}")
    if isinstance(value, np.generic) or not hasattr(value, "__array_namespace__"):
        return None
    namespace = importlib.import_module("array_api_compat").array_namespace(value).__name__
    return _library(namespace.partition(".")[0], namespace)

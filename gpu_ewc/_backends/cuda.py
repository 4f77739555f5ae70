"""The CUDA backend: launches the kernels through CuPy, on CuPy's or PyTorch's memory."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import cupy
import numpy as np

from gpu_ewc._arrays.libraries import Array, Layout, Library
from gpu_ewc._backends import Launch, Row, Variant, cuda_source, geometry
from gpu_ewc._backends.cuda_source import AXES, CHUNK, OPTIONS, THREADS

# Grids depend on sizes alone, so that a sum has the same parts on every GPU.
_SUM_BLOCKS = 8192
_BATCH_BLOCKS = 512
_NULL = np.uint64(0)


class _Foreign(NamedTuple):
    """Another library's stream, in the protocol that CuPy asks for."""

    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


@functools.lru_cache(maxsize=256)
def _stream(device: int, handle: int) -> Any:
    return cupy.cuda.Stream.from_external(_Foreign(handle))


class _On:
    """Launch on this device, in the stream that the arrays' own library is using right now."""

    def __init__(self, library: Library, device: str) -> None:
        index = int(device.removeprefix("cuda:"))
        handle = library.stream(index)
        self._device = library.on_device(index)
        self._stream = contextlib.nullcontext() if handle is None else _stream(index, handle)

    def __enter__(self) -> None:
        self._device.__enter__()
        self._stream.__enter__()

    def __exit__(self, *problem: Any) -> None:
        self._stream.__exit__(*problem)
        self._device.__exit__(*problem)


@functools.cache
def _raw_kernel(device: str, name: str, source: Callable[..., str], *arguments: Any) -> Any:
    kernel = cupy.RawKernel(source(*arguments), name, options=OPTIONS)
    kernel.compile()  # now, so that a failure cannot come between two launches of one step
    return kernel


@functools.cache
def _elementwise_kernel(variant: Variant, packed: bool) -> Any:
    arguments = cuda_source.elementwise(variant, packed)
    return cupy.ElementwiseKernel(**arguments, no_return=True, options=OPTIONS)


def _by_value(values: Any, length: int, dtype: Any = np.int64) -> tuple[Any, Any]:
    """An array of one opaque element, which CuPy passes as a struct, and a view of its fields."""
    struct = np.zeros(1, f"V{length * np.dtype(dtype).itemsize}")
    fields = struct.view(dtype)
    fields[: len(values)] = values
    return struct, fields


def _flat_axes(axes: Sequence[Sequence[int]]) -> list[int]:
    if len(axes) > AXES:
        raise ValueError(f"A strided array may have {AXES} axes on a GPU, not {len(axes)}.")
    return [number for axis in axes for number in axis]


def _is_dense(row: Row) -> bool:
    axes = geometry.walk(row.shape, row.layouts)
    return len(axes) == 1 and geometry.is_packed(axes[0], row.layouts)


def _prepare_single(variant: Variant, library: Library, row: Row) -> Launch:
    """One CuPy array, through the ElementwiseKernel."""
    writes, size, width = (
        variant.formula.writes,
        math.prod(row.shape),
        cuda_source.width(*variant.dtypes),
    )
    reads = [k for k in range(len(row.slots)) if k not in writes]
    packable, scalar = size >= width and _is_dense(row), np.dtype(variant.work).type

    def launch(arrays: list[Array], pointers: bytes, scalars: tuple[float, ...], _: Any) -> None:
        packed = packable and not any(low % 16 for low in pointers[::8])
        with _On(library, row.layouts[0].device):
            _elementwise_kernel(variant, packed)(
                *(arrays[k] for k in reads),
                *map(scalar, scalars),
                np.int64(size),
                *(arrays[k] for k in writes),
                **({"size": -(-size // width)} if packed else {}),
            )

    return launch


class _Part(NamedTuple):
    """One launch, complete but for the addresses."""

    kernel: Any
    blocks: int
    struct: Any
    entries: np.int64
    slots: Any  # which addresses it needs
    places: Any  # and where in the struct they go


def _parts(variant: Variant, rows: list[Row]) -> Iterator[_Part]:
    columns, capacity = len(variant.dtypes), cuda_source.table_rows(variant)

    def part(name: str, group: list[Row], tail: list[int], length: int, count: int) -> _Part:
        table = np.zeros((len(group), 2 + columns), np.int64)
        table[:, 0] = [math.prod(row.shape) for row in group]
        table[:, 1] = np.cumsum(-(-table[:, 0] // CHUNK))
        blocks = min(int(table[-1, 1]), _SUM_BLOCKS if variant.formula.sums else 2**31 - 1)
        kernel = _raw_kernel(rows[0].layouts[0].device, name, cuda_source.tensors, variant)
        struct, _ = _by_value([*table.flat, *tail], length)
        places = np.arange(table.size).reshape(table.shape)[:, 2:].ravel()
        slots = np.ravel([row.slots for row in group])
        return _Part(kernel, blocks, struct, np.int64(count), slots, places)

    dense = []
    for row in rows:
        if _is_dense(row):
            dense.append(row)
        else:
            axes = geometry.walk(row.shape, row.layouts)
            length = 2 + columns + AXES * (1 + columns)
            yield part("ewc_strided", [row], _flat_axes(axes), length, len(axes))
    for start in range(0, len(dense), capacity):
        group = dense[start : start + capacity]
        yield part("ewc_dense", group, [], capacity * (2 + columns), len(group))


def prepare(variant: Variant, library: Library, rows: list[Row], single: bool) -> Launch:
    device, has_sum = rows[0].layouts[0].device, variant.formula.sums
    if single and variant.formula.elementwise and library.name == "cupy":
        return _prepare_single(variant, library, rows[0])
    with _On(library, device):
        parts = list(_parts(variant, rows))
    blocks = sum(part.blocks for part in parts)
    work = cuda_source.work(variant)
    scalar_struct, _ = _by_value((), cuda_source.scalar_count(variant), work)

    def launch(
        arrays: list[Array], pointers: bytes, scalars: tuple[float, ...], factor: Any
    ) -> Any:
        addresses, like = np.frombuffer(pointers, np.int64), arrays[rows[0].slots[0]]
        constants = scalar_struct.copy()
        constants.view(work)[: len(scalars)] = scalars
        factor_at = sums_at = _NULL
        with _On(library, device):
            if factor is not None:
                factor = factor.to(like.device, library.dtype("float64"))
                factor_at = np.uint64(factor.data_ptr())
            if has_sum:
                sums = library.empty(like, "float64", (blocks,))
                sums_at = np.uint64(library.pointers([sums])[0])
            for part in parts:
                table = part.struct.view(np.int64).copy()
                table[part.places] = addresses[part.slots]
                arguments = (
                    table.view(part.struct.dtype),
                    part.entries,
                    constants,
                    factor_at,
                    sums_at,
                )
                part.kernel((part.blocks,), (THREADS,), arguments)
                if has_sum:
                    sums_at += np.uint64(8 * part.blocks)
            return sums.sum() if has_sum else None

    return launch


@functools.lru_cache(maxsize=1024)
def _batch_plan(source: Layout, target: Layout, aligned: bool) -> tuple[Any, tuple[int, int], Any]:
    """The kernel, its grid and its description of the batch. The device has to be current."""
    axes, dense = geometry.walk_samples(source, target)
    count, step, size = source.shape[0], source.strides[0], target.size
    width = cuda_source.width(source.dtype, target.dtype)
    if not (dense and aligned) or size % width or step % 16:
        width = 1
    packs = size // width
    # A block goes deep, in place of wide, when there are samples enough to keep its threads busy.
    tiles = -(-packs // (32 if count >= 128 else THREADS))
    lanes = -(-packs // tiles)
    slabs = max(1, min(_BATCH_BLOCKS // tiles, count // (16 * (THREADS // lanes))))
    batch, _ = _by_value([count, step, size, lanes, len(axes), *_flat_axes(axes)], 5 + 2 * AXES)
    variant = source.dtype, target.dtype, width
    kernel = _raw_kernel(source.device, "ewc_batch", cuda_source.batch, *variant)
    return kernel, (tiles, slabs), batch


def sum_squares(
    library: Library, samples: Array, total: Array, scale: float, keep: bool
) -> tuple[Array, Any]:
    source, target = library.layout(samples), library.layout(total)
    start, out = library.pointers([samples, total])
    with _On(library, source.device):
        kernel, (tiles, slabs), batch = _batch_plan(source, target, (start | out) % 16 == 0)
        parts_at = counters_at = _NULL
        if slabs > 1:
            parts = library.empty(total, "float64", (slabs * target.size,))
            parts_at = np.uint64(*library.pointers([parts]))
        if slabs > 1 or not keep:
            counters = library.zeros(total, "int32", (1 + tiles if slabs > 1 else 1,))
            counters_at = np.uint64(*library.pointers([counters]))
        arguments = np.uint64(start), batch, np.uint64(out), np.float64(scale), np.int64(keep)
        kernel((tiles, slabs), (THREADS,), (*arguments, parts_at, counters_at))
        return total, None if keep else counters[0]

"""The order in which a kernel walks several arrays of one shape."""

import functools
from collections.abc import Sequence

from gpu_ewc._arrays.libraries import ITEMSIZE, Layout


@functools.lru_cache(maxsize=4096)
def walk(shape: tuple[int, ...], layouts: tuple[Layout, ...]) -> Sequence[Sequence[int]]:
    """The fewest axes that cover `shape`, innermost first, in the last array's memory order.

    Each axis is its length followed by every array's stride. Arrays that are dense in the same
    order, be it C, Fortran or channels-last, come out as one axis.
    """
    axes = [[n, *(x.strides[d] for x in layouts)] for d, n in enumerate(shape) if n != 1]
    merged: list[list[int]] = []
    for axis in sorted(axes, key=lambda axis: abs(axis[-1])):
        if merged and axis[1:] == [stride * merged[-1][0] for stride in merged[-1][1:]]:
            merged[-1][0] *= axis[0]
        else:
            merged.append(axis)
    return merged or [[1, *(ITEMSIZE[x.dtype] for x in layouts)]]


def is_packed(axis: Sequence[int], layouts: Sequence[Layout]) -> bool:
    """Whether neighbours along `axis` are neighbours in memory in every array."""
    return list(axis[1:]) == [ITEMSIZE[x.dtype] for x in layouts]


def walk_samples(samples: Layout, total: Layout) -> tuple[list[Sequence[int]], bool]:
    """The axes of one sample in the order of `total`, and whether a sample is dense in it."""
    layouts = samples._replace(strides=samples.strides[1:]), total
    axes = walk(total.shape, layouts)
    return [axis[:2] for axis in axes], len(axes) == 1 and is_packed(axes[0], layouts)

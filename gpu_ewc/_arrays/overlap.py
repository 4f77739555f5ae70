"""Finding arrays that share memory, which an in-place pass would corrupt."""

from collections.abc import Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np

from gpu_ewc._arrays.libraries import ITEMSIZE, Layout


def _footprint(pointer: int, layout: Layout) -> Any:
    """A NumPy array over the same addresses. It is never read, so they may be a GPU's."""
    interface = {
        "version": 3,
        "data": (pointer, True),
        "shape": layout.shape,
        "strides": layout.strides,
        "typestr": f"<u{ITEMSIZE[layout.dtype]}",  # NumPy 2.1 crashes on a void type here.
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface))


def overlaps_itself(layout: Layout) -> bool:
    """Whether two elements of one array share memory, as in a broadcast view."""
    if not layout.size:
        return False
    reach = ITEMSIZE[layout.dtype]
    for stride, length in sorted(zip(map(abs, layout.strides), layout.shape)):
        if length > 1 and stride < reach:
            break
        reach += stride * (length - 1)
    else:
        return False
    view = _footprint(1 << 60, layout)
    while view.ndim:
        if np.shares_memory(view[:1], view[1:]):
            return True
        view = view[0, ...]
    return False


@lru_cache(maxsize=4096)
def _span(layout: Layout) -> tuple[int, int]:
    """The first byte and the end of an array, counted from its first element."""
    ends = [stride * (length - 1) for stride, length in zip(layout.strides, layout.shape)]
    return sum(e for e in ends if e < 0), sum(e for e in ends if e > 0) + ITEMSIZE[layout.dtype]


class OverlapCheck:
    """For fixed layouts, finds a written array that shares memory with another one."""

    def __init__(self, layouts: Sequence[Layout], written: Sequence[bool]) -> None:
        self._layouts = layouts
        used = [i for i, layout in enumerate(layouts) if layout.size]
        spans = {i: _span(layouts[i]) for i in used}
        self._used = np.array(used, np.intp)
        self._low, self._high = np.array(list(spans.values()), np.int64).reshape(-1, 2).T
        self._written = np.array([written[i] for i in used], bool)
        # Sorting has a fixed cost that a step on one small array would notice.
        self._pairs = None
        if len(used) <= 8:
            self._pairs = [
                (i, j, spans[j][0] - spans[i][1], spans[j][1] - spans[i][0])
                for i in used
                for j in used
                if i < j and (written[i] or written[j])
            ]

    def find(self, pointers: list[int], packed: bytes) -> tuple[int, int] | None:
        """The indices of two clashing arrays. `packed` holds `pointers` as int64."""
        if self._pairs is not None:
            for i, j, low, high in self._pairs:
                if low < pointers[i] - pointers[j] < high and self._share(pointers, i, j):
                    return i, j
            return None
        addresses = np.frombuffer(packed, np.int64)[self._used]
        starts = addresses + self._low
        order = starts.argsort()
        starts, ends = starts[order], (addresses + self._high)[order]
        # In order of their starts, an array that meets any later one meets the next one.
        for a in (ends[:-1] > starts[1:]).nonzero()[0].tolist():
            for b in range(a + 1, starts.searchsorted(ends[a])):
                pair = order[[a, b]]
                i, j = sorted(self._used[pair].tolist())
                if self._written[pair].any() and self._share(pointers, i, j):
                    return i, j
        return None

    def _share(self, pointers: list[int], i: int, j: int) -> bool:
        a, b = self._layouts[i], self._layouts[j]
        if len(a.strides) < len(a.shape):  # The library hides its memory.
            return pointers[i] == pointers[j]
        return bool(np.shares_memory(_footprint(pointers[i], a), _footprint(pointers[j], b)))

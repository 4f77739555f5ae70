"""Helper threads for kernels that release the GIL.

Numba's own parallel layers do not suit a library: OpenMP changes PyTorch's thread count and dies
after a fork, and the work queue aborts when two threads call it.
"""

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numba


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="gpu_ewc")


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pool.cache_clear)


def limit() -> int:
    """NUMBA_NUM_THREADS, or PyTorch's thread count where it is loaded and that is lower."""
    threads = int(numba.config.NUMBA_NUM_THREADS)
    torch = sys.modules.get("torch")
    return min(threads, torch.get_num_threads()) if torch else threads


def share(work: Callable[[], Any], threads: int) -> None:
    """Run `work`, which claims tasks until none is left, here and on up to `threads` - 1 helpers.

    A helper that wakes late, because another library's threads hold the cores, delays nothing.
    """
    helpers: list[Future[Any]] = []
    with contextlib.suppress(RuntimeError):  # Pools take no work once the main thread has ended.
        helpers.extend(_pool().submit(work) for _ in range(min(threads, limit()) - 1))
    try:
        work()
    finally:
        for helper in helpers:
            if not helper.cancel():
                helper.result()

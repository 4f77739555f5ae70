"""Threads for kernels that release the GIL.

Numba's own parallel layers do not suit a library: OpenMP changes PyTorch's thread count and dies
after a fork, and the work queue aborts when two threads call it.
"""

import contextlib
import ctypes
import functools
import os
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numba

from gpu_ewc._libraries import FIRST_PROCESS, Library

_Callback = ctypes.CFUNCTYPE(None)


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="gpu_ewc")


@functools.cache
def _pytorch_team() -> Any:
    """The entry to the OpenMP runtime that PyTorch has loaded, where it has this one."""
    return getattr(ctypes.CDLL(sys.modules["torch"]._C.__file__), "GOMP_parallel", None)


def limit(library: Library) -> int:
    """PyTorch's own thread count for its tensors, and otherwise NUMBA_NUM_THREADS."""
    if library.name == "torch":
        return int(sys.modules["torch"].get_num_threads())
    return int(numba.config.NUMBA_NUM_THREADS)


def share(work: Callable[[], Any], useful: int, library: Library, keep_alive: Any) -> None:
    """Run `work`, which claims tasks until none is left, on about `useful` threads.

    `work` must run no Python code, or ctypes could swallow a KeyboardInterrupt in it.
    """
    most, process = limit(library), os.getpid()
    if min(useful, most) < 2:
        work()
    elif (
        library.name == "torch"
        and 4 * useful >= most
        and process == FIRST_PROCESS
        and _pytorch_team()
    ):
        # PyTorch's threads spin for milliseconds after each operation, and would crowd ours out.
        # The whole team runs, because OpenMP ends the threads that a smaller one leaves over.
        _pytorch_team()(_Callback(work), None, most, 0)
    else:
        helpers: list[Future[Any]] = []
        held = [keep_alive]  # for helpers that outlive an interrupt
        # Pools take no work once the main thread has ended.
        with contextlib.suppress(RuntimeError):
            for _ in range(min(useful, most) - 1):
                helpers.append(_pool(process).submit(lambda _: work(), held))
        try:
            work()
        finally:
            for helper in helpers:
                if not helper.cancel():  # One that has not woken yet delays nothing.
                    helper.result()
            held.clear()  # A cancelled job stays in the queue until a thread wakes.

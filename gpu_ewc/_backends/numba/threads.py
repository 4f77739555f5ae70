"""Threads for kernels that release the GIL.

Numba's own parallel layers do not suit a library: OpenMP changes PyTorch's thread count and dies
after a fork, and the work queue aborts when two threads call it.
"""

import contextlib
import ctypes
import functools
import os
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numba

from gpu_ewc._arrays.libraries import FIRST_PROCESS, Library

_Callback = ctypes.CFUNCTYPE(None)


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="gpu_ewc")


def limit(library: Library) -> int:
    """The library's own thread count where it has one, and otherwise NUMBA_NUM_THREADS."""
    return library.threads() or int(numba.config.NUMBA_NUM_THREADS)


def share(work: Callable[[], Any], useful: int, library: Library, keep_alive: Any) -> None:
    """Run `work`, which claims tasks until none is left, on about `useful` threads.

    `work` must run no Python code, or ctypes could swallow a KeyboardInterrupt in it.
    """
    most, process = limit(library), os.getpid()
    if min(useful, most) < 2:
        work()
    elif library.thread_team and 4 * useful >= most and process == FIRST_PROCESS:
        # PyTorch's threads spin for milliseconds after each operation, and would crowd ours out.
        # The whole team runs, because OpenMP ends the threads that a smaller one leaves over.
        library.thread_team(_Callback(work), None, most, 0)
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

"""Threads for kernels that release the GIL.

Numba's own parallel layers do not suit a library: OpenMP changes PyTorch's thread count and dies
after a fork, and the work queue aborts when two threads call it.
"""

import contextlib
import ctypes
import functools
import os
import queue
import threading
from collections.abc import Callable
from typing import Any

import numba

from gpu_ewc._arrays.libraries import FIRST_PROCESS, Library

_Callback = ctypes.CFUNCTYPE(None)


class _Offer:
    """Work that one helper may join. Whoever has the lock first decides whether it does."""

    def __init__(self, work: Callable[[], Any], keep_alive: Any) -> None:
        self._lock, self._job = threading.Lock(), [work, keep_alive]
        self._error: BaseException | None = None

    def help(self) -> None:
        if self._lock.acquire(blocking=False):
            try:
                self._job[0]()
            except BaseException as error:
                self._error = error
            self._lock.release()

    def close(self) -> None:
        """Wait for a helper that has begun. One that has not woken yet delays nothing."""
        self._lock.acquire()
        self._job.clear()  # The offer stays in the queue until a thread wakes.
        if self._error:
            raise self._error


def _serve(offers: "queue.SimpleQueue[_Offer]") -> None:
    while True:
        offers.get().help()


@functools.cache
def _pool(process: int) -> "queue.SimpleQueue[_Offer]":
    """An interrupt in `ThreadPoolExecutor.submit` can leave it locked. One in `put` cannot."""
    offers: queue.SimpleQueue[_Offer] = queue.SimpleQueue()
    with contextlib.suppress(RuntimeError):  # No thread starts once the main one has ended.
        for _ in range(os.cpu_count() or 1):
            threading.Thread(target=_serve, args=[offers], name="gpu_ewc", daemon=True).start()
    return offers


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
        offers = [_Offer(work, keep_alive) for _ in range(min(useful, most) - 1)]
        try:
            for offer in offers:
                _pool(process).put(offer)
            work()
        finally:
            for offer in offers:
                offer.close()

"""What the pretend GPUs have seen, and their settings."""

import contextlib
import ctypes
import functools
from typing import NamedTuple

from .compiler import HERE, built

NAME = "stand-in"
DEVICES, MEMORY = 2, 8 << 30
#: The libraries that run on the stand-ins in this process.
served = set()


class Launch(NamedTuple):
    name: str
    grid: tuple[int, int]
    device: int
    stream: int


#: Every kernel that CuPy has launched, its own included.
launches = []


class State(ctypes.Structure):
    _fields_ = (
        ("waits", ctypes.c_long),  # how often the host has waited for a device
        ("allocations", ctypes.c_long),
        ("contexts", ctypes.c_long),  # one bit for each device that has a context
        ("last_blocks", ctypes.c_long),  # if set, only so many blocks at the end of a grid run
        ("dry", ctypes.c_long),  # if set, the Fisher's squaring computes nothing
    )


@functools.cache
def library():
    path = built((HERE / "machine.cpp").read_text(), ".so", ["-O2", "-shared", "-xc++"])
    loaded, word = ctypes.PyDLL(path, ctypes.RTLD_GLOBAL), ctypes.c_size_t
    loaded.device_malloc.argtypes = loaded.device_free.argtypes = [word]
    loaded.device_of.argtypes = loaded.pinned_malloc.argtypes = [word]
    loaded.device_fill.argtypes = word, ctypes.c_int, word
    loaded.run_grid.argtypes = [ctypes.c_void_p] * 3 + [ctypes.c_uint] * 3
    loaded.device_malloc.restype = loaded.pinned_malloc.restype = word
    loaded.run_grid.restype = ctypes.c_char_p
    loaded.device_free.restype = loaded.device_fill.restype = loaded.set_device.restype = None
    return loaded


@functools.cache
def state():
    return State.in_dll(library(), "state")


def wait(*_):
    state().waits += 1


@contextlib.contextmanager
def setting(name, value):
    before = getattr(state(), name)
    setattr(state(), name, value)
    try:
        yield
    finally:
        setattr(state(), name, before)


def counted(name, call, *arguments):
    """How far a call raises "waits" or "allocations"."""
    before = getattr(state(), name)
    call(*arguments)
    return getattr(state(), name) - before

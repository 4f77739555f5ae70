"""CUDA source as functions that the pretend GPUs can run."""

import ctypes
import functools
import importlib.util
import re
from pathlib import Path

from . import machine
from .compiler import HERE, built

_KERNEL = re.compile(r'extern "C" __global__ void (?:__launch_bounds__\(.*\)\s*)?(\w+)')


class KernelFaultError(RuntimeError):
    """A launch did something that a GPU does not allow."""


@functools.cache
def _options():
    import cupy

    roots = importlib.util.find_spec("nvidia").submodule_search_locations
    folders = [Path(cupy.__path__[0], "_core", "include")]
    for pattern in "*/include", "*/include/cccl":
        folders += [folder for root in roots for folder in sorted(Path(root).glob(pattern))]
    # Variants of a kernel have the same names for different things, and must not share them.
    options = ["-O1", "-fpermissive", "-fsanitize=alignment", "-fno-gnu-unique"]
    options += [f"-I{folder}" for folder in folders]
    text = (HERE / "kernel.h").read_text()
    header = built(text, ".h.gch", [*options, "-xc++-header"], version=cupy.__version__)
    return *options, "-shared", "-nostdlib", "-include", header.with_suffix(""), "-xc++"


@functools.cache
def _module(source):
    source = source.replace("#include <cupy/atomics.cuh>", "")  # which is all inline assembly
    exports = "".join(f"\nEXPORT({name})" for name in _KERNEL.findall(source))
    return ctypes.CDLL(built(source + exports, ".so", _options()))


class _Entry(ctypes.Structure):
    _fields_ = (
        ("run", ctypes.c_void_p),
        ("sizes", ctypes.POINTER(ctypes.c_int)),
        ("kinds", ctypes.c_char_p),
    )


class Kernel:
    def __init__(self, source, name):
        self.source, self.name = source, name

    @functools.cached_property
    def _entry(self):
        return _Entry.in_dll(_module(self.source), f"entry_{self.name}")

    @functools.cached_property
    def parameters(self):
        """The NumPy kind and the size of each. A pointer is "u", and a struct "V"."""
        return [(kind, self._entry.sizes[k]) for k, kind in enumerate(self._entry.kinds.decode())]

    def launch(self, grid, block, stream, values):
        assert (grid[2], *block[1:]) == (1, 1, 1), "the stand-ins run only flat blocks"
        library = machine.library()
        device = library.current_device()
        machine.launches.append(machine.Launch(self.name, grid[:2], device, stream))
        if not machine.state().dry:
            entry = self._entry
            if fault := library.run_grid(entry.run, values, entry.sizes, *grid[:2], block[0]):
                raise KernelFaultError(f"{self.name}: {fault.decode()}")

"""Two pretend GPUs in host memory, on which the real CuPy and PyTorch's `cuda` tensors run.

docs/kernels.md says what they can show and what they cannot.
"""

import ctypes
import functools
import importlib.metadata
import importlib.util
import shutil
import sys

from . import machine


def _has_gpu():
    """Asked of the driver itself, because CuPy must not be imported before it is redirected."""
    try:
        return ctypes.CDLL("libcuda.so.1").cuInit(0) == 0
    except OSError:  # There is no driver.
        return False


def _is_cpu_torch():
    found = importlib.metadata.distributions(name="torch")
    return any(each.version.endswith("+cpu") for each in found)


@functools.cache
def install(tensors=True):
    """Stand in for a GPU unless there is one, and return the names of the libraries so served.

    Call this before CuPy or PyTorch is imported. A CUDA build of PyTorch cannot be served.
    """
    possible = sys.platform == "linux" and shutil.which("g++") and importlib.util.find_spec("cupy")
    if not possible or _has_gpu():
        return frozenset()
    assert not {"cupy", "torch"} & sys.modules.keys(), "the stand-ins have to be installed first"
    served = ["cupy", "torch"] if tensors and _is_cpu_torch() else ["cupy"]
    for name in served:
        importlib.import_module(f"{__name__}.for_{name}")
    machine.served.update(served)
    return frozenset(served)

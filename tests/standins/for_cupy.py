"""Importing this makes the real CuPy run on the pretend GPUs.

CuPy's compiled modules reach CUDA through tables of C functions, whose entries are replaced here
before anything has read them. Its arrays, its argument packing and NVRTC are untouched.
"""

import ctypes
import importlib
import os
import re
import sys

import numpy as np
from cuda.pathfinder import load_nvidia_dynamic_lib

from . import machine
from .compiler import CACHE
from .kernels import Kernel, KernelFaultError

os.environ["CUPY_ACCELERATORS"] = ""  # CUB is compiled code, which needs a real device.
os.environ["CUPY_CACHE_DIR"] = str(CACHE / "cubins")

_library = machine.library()
_sources, _kernels = [], {}
_FLOATS = np.dtype(np.float32), np.dtype(np.float64)  # by CUDA's number for the type
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


def _c_type(name):
    if "PyObject" in name:
        return ctypes.py_object
    return ctypes.c_int if re.match(r"(unsigned )?int\b", name) else ctypes.c_ssize_t


def _callback(function, signature):
    """`function` behind a C signature, without Cython's own trailing arguments."""
    result, _, listed = signature.removesuffix(")").partition("(")
    parameters = [p for p in listed.split(", ") if p != "void"]
    own = sum("__pyx_skip" not in p and "__pyx_opt" not in p for p in parameters)
    prototype = ctypes.CFUNCTYPE(_c_type(result), *map(_c_type, parameters))
    return prototype(lambda *values: function(*values[:own]))


def _replace(module, **functions):
    module = importlib.import_module(f"cupy_backends.cuda.{module}")
    table = vars(module)["__pyx_capi__"]
    for name, function in functions.items():
        signature = _capsule_name(table[name])
        is_c = function is _library.launch_kernel
        pointer = function if is_c else _callback(function, signature.decode())
        # CuPy still frees memory while the interpreter shuts down.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((signature, pointer)))
        table[name] = _capsule(ctypes.cast(pointer, ctypes.c_void_p), signature, None)
        setattr(module, name, function)


def _nothing(*_):
    return None


def _copy(target, source, size, *_):
    ctypes.memmove(target, source, size)


def _copy_and_wait(*arguments):
    _copy(*arguments), machine.wait()


def _get_function(module, name):
    kernel = Kernel(_sources[module - 1], name)
    _kernels[id(kernel)] = kernel
    return id(kernel)


def _launch(function, *arguments):
    _kernels[function].launch(*arguments)


def _matrix(address, transposed, rows, columns, step, dtype):
    """cuBLAS keeps columns together."""
    memory = (ctypes.c_char * sys.maxsize).from_address(address)
    strides = dtype.itemsize, step * dtype.itemsize
    return np.ndarray((rows, columns), dtype, memory, strides=strides[:: -1 if transposed else 1])


def _gemm(flip_a, flip_b, m, n, k, alpha, a, kind, step_a, b, step_b, beta, c, step_c):
    dtype = _FLOATS[kind]
    alpha, beta = (_matrix(address, False, 1, 1, 1, dtype) for address in (alpha, beta))
    product = _matrix(a, flip_a, m, k, step_a, dtype) @ _matrix(b, flip_b, k, n, step_b, dtype)
    result = _matrix(c, False, m, n, step_c, dtype)
    result[...] = alpha * product + (beta * result if beta else 0)


def _one_gemm(_, *given):
    _gemm(*given[:10], *given[11:14], given[15])


def _batched_gemm(_, *given):
    (a, kind, step_a, jump_a, b, _, step_b, jump_b), beta = given[6:14], given[14]
    c, _, step_c, jump_c, count = given[15:20]
    for i in range(0, count * _FLOATS[kind].itemsize, _FLOATS[kind].itemsize):
        matrices = a + i * jump_a, kind, step_a, b + i * jump_b, step_b
        _gemm(*given[:6], *matrices, beta, c + i * jump_c, step_c)


ctypes.py_object.in_dll(_library, "launcher").value = _launch
_replace(
    "api.driver",
    moduleLoadData=lambda image: len(_sources),
    moduleUnload=_nothing,
    moduleGetFunction=_get_function,
    launchKernel=_library.launch_kernel,
)
#: What CUDA's device attributes 75 and 76 report.
capability = [9, 0]
_replace(
    "api.runtime",
    getDeviceCount=lambda: machine.DEVICES,
    getDevice=_library.current_device,
    setDevice=lambda device: _library.set_device(device, True),  # as from CUDA 12 on
    deviceGetAttribute=lambda which, _: dict(zip((75, 76), capability)).get(which, 0),
    getDeviceProperties=lambda _: {"name": machine.NAME.encode(), "warpSize": 32},
    deviceCanAccessPeer=lambda *_: 0,
    driverGetVersion=lambda: 13000,
    runtimeGetVersion=lambda: 13000,
    memGetInfo=lambda: (machine.MEMORY, machine.MEMORY),
    malloc=_library.device_malloc,
    free=_library.device_free,
    hostAlloc=lambda size, _: _library.pinned_malloc(size),
    freeHost=_library.device_free,
    pointerGetMemoryType=lambda address: 2 * (0 <= _library.device_of(address) < machine.DEVICES),
    memcpy=_copy_and_wait,
    memcpyAsync=_copy,
    memcpyPeer=lambda target, _, source, __, size: _copy(target, source, size),
    memcpyPeerAsync=lambda target, _, source, __, size, ___: _copy(target, source, size),
    memset=_library.device_fill,
    memsetAsync=lambda *arguments: _library.device_fill(*arguments[:3]),
    deviceSynchronize=machine.wait,
    streamSynchronize=machine.wait,
    streamIsCapturing=lambda _: 0,
    eventCreateWithFlags=lambda _: 1,
    eventQuery=lambda _: 0,
    **dict.fromkeys(
        ["_ensure_context", "streamWaitEvent", "eventRecord", "eventDestroy"], _nothing
    ),
)
load_nvidia_dynamic_lib("cublas")  # as CuPy would before a matrix product
_replace(
    "libs.cublas",
    create=lambda: 1,
    gemmEx=_one_gemm,
    gemmStridedBatchedEx=_batched_gemm,
    getMathMode=lambda _: 0,
    **dict.fromkeys(["destroy", "setMathMode", "setStream"], _nothing),
)

import cupy  # noqa: E402

_real_compile = cupy.cuda.compiler._compile_module_with_cache


def _compile(source, *arguments, **options):
    """Our kernels go through NVRTC as well. CuPy's own are known to compile."""
    _sources.append(source)
    if "namespace ewc" in source:
        return _real_compile(source, *arguments, **options)
    module = cupy.cuda.function.Module()
    module.load(b"")
    return module


class _CheckedRawKernel(cupy.RawKernel):
    """CuPy passes whatever it is given, and a GPU would read an int64 as an int in silence."""

    def __call__(self, grid, block, arguments):
        if not machine.state().dry:
            expected = _kernels[self.kernel.ptr].parameters
            given = [(argument.dtype.kind, argument.itemsize) for argument in arguments]
            if given != expected:
                raise KernelFaultError(f"{self.name}: arguments {given} for {expected}")
        super().__call__(grid, block, arguments)


cupy.cuda.compiler._compile_module_with_cache = _compile
cupy.RawKernel = _CheckedRawKernel

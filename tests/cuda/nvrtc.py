"""Compiles what CuPy would compile, with no GPU. All use of CuPy's private API is here."""

from typing import NamedTuple

import cupy
import numpy as np
from cuda.bindings import nvrtc
from cupy._core import _carray, _kernel, _scalar, core

from gpu_ewc._arrays.libraries import NUMPY
from gpu_ewc._backends import cuda, cuda_source

_NDARRAY, _INDEXER, _SCALAR = 1, 2, 3


class Compiled(NamedTuple):
    ptx: str
    log: str


def _result(returned):
    status, *values = returned
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, status
    return values[0] if values else None


def _text(program, size, get):
    buffer = b" " * _result(size(program))
    _result(get(program, buffer))
    return buffer.decode()


def compile_source(source, arch):
    options = core.assemble_cupy_compiler_options(cuda_source.OPTIONS)
    for step in "add_cupy_include_dirs", "add_runtime_include_dirs":  # separate from CuPy 14.3 on
        options = getattr(core, step, tuple)(options)
    options += ("-ftz=true", "--device-as-default-execution-space", f"-arch={arch}", "-Xptxas=-v")
    program = _result(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [o.encode() for o in options])
    log = _text(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog)
    assert status == nvrtc.nvrtcResult.NVRTC_SUCCESS, log
    ptx = _text(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX)
    nvrtc.nvrtcDestroyProgram(program)
    return Compiled(ptx, log)


def elementwise_source(variant, packed):
    """CuPy's own wrapper around our ElementwiseKernel, for 2-D arrays."""
    kernel = cuda._elementwise_kernel(variant, packed)
    dtypes = dict(zip(variant.formula.columns, map(NUMPY.dtype, variant.dtypes)))
    infos = [
        _kernel._ArgInfo(_NDARRAY, cupy.ndarray, dtypes[p.name], 2, packed, False)
        if p.name in dtypes
        else _kernel._ArgInfo(_SCALAR, _scalar.CScalar, np.dtype(p.dtype), 0, True, True)
        for p in kernel.params[:-1]
    ]
    infos.append(_kernel._ArgInfo(_INDEXER, _carray.Indexer, None, 1 if packed else 2, True, False))
    types = _kernel._TypeMap(
        tuple((p.ctype, dtypes[p.name]) for p in kernel.params if p.name in dtypes)
    )
    code = _kernel._get_elementwise_kernel_code(
        tuple(infos), types, kernel.params, kernel.operation, kernel.name, kernel.preamble
    )
    return "".join(f"#include <{header}>\n" for header in core._cupy_header_list) + code

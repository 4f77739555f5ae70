"""A stand-in for CuPy that compiles the project's CUDA source with g++ and runs it on the CPU.

It shows wrong arithmetic, indexing, alignment, barriers and argument types. It cannot show
streams, flush-to-zero, fused multiply-adds or races between blocks.
"""

import ctypes
import functools
import hashlib
import importlib.util
import os
import subprocess
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from gpu_ewc import _backends, _libraries

SHIM = Path(__file__).with_name("shim.h").read_text()
CACHE = Path(__file__).parents[2] / "build" / "emulator"
FLAGS = ["-std=c++17", "-O1", "-w", "-fPIC", "-fno-strict-aliasing", "-U_FORTIFY_SOURCE"]
FLAGS += ["-fsanitize=alignment"]

#: What has been launched: (kernel, grid, device, stream).
launches = []
current = SimpleNamespace(device=0, stream=None, last_blocks=None)


def _built(text, suffix, *command):
    path = CACHE / (hashlib.sha256((SHIM + text).encode()).hexdigest()[:20] + suffix)
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        roots = importlib.util.find_spec("nvidia").submodule_search_locations
        includes = [f"-I{p}" for r in roots for p in Path(r).glob("*/include")]
        source = partial.with_name(f"{partial.name}.cpp")
        source.write_text(text)
        command = ["g++", *FLAGS, *includes, *command, source, "-o", partial]
        done = subprocess.run(command, text=True, capture_output=True)
        source.unlink()
        assert done.returncode == 0, done.stderr
        partial.replace(path)
    return path


@functools.cache
def _compile(source):
    header = _built(SHIM, ".h.gch", "-xc++-header").with_suffix("")
    return ctypes.CDLL(_built(source, ".so", "-shared", "-include", header, "-xc++"))


def _pointer(array):
    return ctypes.c_void_p(np.asarray(array).ctypes.data)


class RawKernel:
    def __init__(self, code, name, options=()):
        self.name = name
        self.barriers = "#define EWC_SUMS 0" not in code
        self.code = code + "".join(
            f'extern "C" int describe_{n}(int* s, char* k) {{ return describe({n}, s, k); }}\n'
            f'extern "C" int launch_{n}(void** v, long long* g, long long* b, int n)'
            f"{{ return launch({n}, v, g, b, n); }}\n"
            for n in ("ewc_dense", "ewc_strided", "ewc_batch")
            if f"\n{n}(" in code
        )

    def compile(self):
        return _compile(self.code)

    def __call__(self, grid, block, args):
        module, sizes, kinds = self.compile(), np.zeros(16, np.int32), np.zeros(16, "S1")
        n = module[f"describe_{self.name}"](_pointer(sizes), _pointer(kinds))
        for arg in args:
            assert isinstance(arg, np.generic) or (type(arg) is np.ndarray and arg.size == 1)
        expected = list(zip(kinds[:n].astype(str).tolist(), sizes[:n].tolist()))
        assert [(arg.dtype.kind, arg.itemsize) for arg in args] == expected
        assert sum(-(-size // 8) * 8 for size in sizes) <= 4096
        x, y = (*grid, 1)[:2]
        assert 0 < x < 2**31 and 0 < y < 2**16 and 0 < block[0] <= 1024
        launches.append((self.name, grid, current.device, current.stream))
        blocks = np.arange(max(0, x * y - (current.last_blocks or x * y)), x * y)
        np.random.default_rng(len(launches)).shuffle(blocks)
        values = [np.array(arg) for arg in args]
        pointers = np.array([value.ctypes.data for value in values])
        shape = np.array([x, y, block[0], self.barriers])
        fault = module[f"launch_{self.name}"](
            *map(_pointer, (pointers, shape, blocks)), len(blocks)
        )
        assert not fault, ["", "a misaligned access", "a barrier that some threads skip"][fault]


class ElementwiseKernel:
    """Runs the real preamble and operation in a loop that does what CuPy's wrapper does."""

    def __init__(self, in_params, out_params, operation, name, preamble, no_return, options):
        self.params = [p.split() for p in f"{in_params}, {out_params}".split(", ")]
        self.operation, self.preamble = operation, preamble

    def __call__(self, *args, size=None):
        assert len(args) == len(self.params)
        arrays = [arg for arg in args if isinstance(arg, np.ndarray)]
        assert len({array.shape for array in arrays}) == 1
        lines, values = [], []
        for k, (arg, (*raw, kind, name)) in enumerate(zip(args, self.params)):
            if len(kind) > 1:
                assert type(arg) is np.dtype(kind).type
                ctype = "long long" if kind == "int64" else f"ewc::{kind}"
                lines.append(f"const {ctype} {name} = *({ctype}*)values[{k}];")
                values.append(np.array(arg))
                continue
            assert isinstance(arg, ndarray) and arg.data.device_id == current.device
            assert bool(raw) == (size is not None)
            if raw:
                assert arg.ndim, "CuPy's 0-d raw arrays have no address"
                lines.append(f"char* {name} = (char*)values[{k}];")
                values.append(arg)
            else:
                offsets = np.tensordot(arg.strides, np.indices(arg.shape), 1).astype(np.int64)
                lines.append(f"char& {name} = *((char**)values[{k}])[i];")
                values.append(np.ravel(offsets + arg.data.ptr))
        module = _compile(
            f'{self.preamble}\nextern "C" int run(void** values, int size) {{'
            "if (setjmp(misaligned)) return 1;"
            f"for (long long i = 0; i < size; ++i) {{ {''.join(lines)} {self.operation}; }}"
            "return 0; }"
        )
        size = arrays[0].size if size is None else size
        launches.append(("ElementwiseKernel", (size,), current.device, current.stream))
        pointers = np.array([_pointer(value).value for value in values])
        assert not module.run(_pointer(pointers), size), "a misaligned access"


class _Setting:
    def __init__(self, name, value):
        self.name, self.value, self.before = name, value, []

    def __enter__(self):
        self.before.append(getattr(current, self.name))
        setattr(current, self.name, self.value)

    def __exit__(self, *_):
        setattr(current, self.name, self.before.pop())


class ndarray(np.ndarray):
    """Host memory that describes itself as CuPy's arrays do."""

    def __array_finalize__(self, parent):
        self.device_id = getattr(parent, "device_id", current.device)

    @property
    def data(self):
        at = _pointer(self).value
        memset = functools.partial(ctypes.memset, at)
        return SimpleNamespace(ptr=at, device_id=self.device_id, memset_async=memset)

    @property
    def device(self):
        return _Setting("device", self.device_id)

    def get(self):
        return np.array(self)


def _poisoned(array):
    array[...] = np.nan if array.dtype.kind != "i" else -1
    return array.view(ndarray)


cupy = SimpleNamespace(
    RawKernel=RawKernel,
    ElementwiseKernel=ElementwiseKernel,
    asarray=lambda values: np.array(values).view(ndarray),
    empty=lambda shape, dtype: _poisoned(np.empty(shape, dtype)),
    empty_like=lambda like, dtype: _poisoned(np.empty_like(np.asarray(like), dtype)),
    cuda=SimpleNamespace(
        Device=functools.partial(_Setting, "device"),
        Stream=SimpleNamespace(from_external=lambda s: _Setting("stream", s.__cuda_stream__()[1])),
    ),
)


def install(patch):
    """Serve `ndarray`, and CPU tensors as if they were on cuda:0, through the CUDA backend."""
    from gpu_ewc._backends import cuda

    caches = cuda._raw_kernel, cuda._elementwise_kernel, cuda._stream, _backends.choose
    library, layout = _libraries._library("cupy", "array_api_compat.cupy"), _libraries.Torch.layout
    patch.setattr(cuda, "cupy", cupy)
    patch.setattr(_backends, "why_unusable", lambda name: None)
    patch.setitem(vars(library), "_cupy", cupy)
    patch.setitem(_libraries._by_type, ndarray, library)
    patch.setattr(_libraries.Torch, "layout", lambda *a: layout(*a)._replace(device="cuda:0"))
    patch.setattr(_libraries.Torch, "stream", lambda self, device: 7)
    for cache in caches:
        cache.cache_clear()
    launches.clear()
    yield
    current.last_blocks = None
    for cache in caches:
        cache.cache_clear()

"""One way to make and read arrays, for every library and backend."""

import importlib

import ml_dtypes
import numpy as np
import pytest

#: The relative error of one rounding.
EPS = {"float64": 2.0**-53, "float32": 2.0**-24, "float16": 2.0**-11, "bfloat16": 2.0**-8}


def np_dtype(name):
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


def rounded(values, dtype="float32"):
    return np.asarray(values).astype(np_dtype(dtype)).astype(np.float64)


def dtype_of(array):
    return str(array.dtype).rpartition(".")[2]


def read(array):
    """A float64 NumPy copy."""
    if hasattr(array, "detach"):
        return array.detach().cpu().double().numpy().copy()
    if hasattr(array, "get"):
        array = array.get()
    elif type(array).__module__.startswith("array_api_strict"):
        array = np.from_dlpack(array)
    return np.array(array, dtype=np.float64)


def assert_close(actual, expected, dtype="float32", scale=None):
    """Equal but for float32 (or float64) arithmetic on terms of size `scale` and one rounding."""
    actual, expected = read(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    work = EPS["float64" if dtype == "float64" else "float32"]
    bound = 8 * work * np.abs(expected if scale is None else scale) + EPS[dtype] * np.abs(expected)
    bound = bound + (2.0**-25 if dtype == "float16" else 0)
    wrong = ~(np.abs(actual - expected) <= bound)
    assert not wrong.any(), f"{actual[wrong][:5]} != {expected[wrong][:5]}"


class Kit:
    def __init__(self, library, backend, default=True, device="cpu"):
        self.library, self.backend, self.device = library, backend, device
        self.options = {} if default else {"backend": backend}
        self.mutable = library != "jax"
        self.lacks = {"jax": ["float64"], "strict": ["float16", "bfloat16"]}.get(library, [])

    def __call__(self, values, dtype="float32"):
        if dtype in self.lacks:
            pytest.skip(f"{self.library} has no {dtype}")
        host = np.array(values, order="C").astype(np_dtype(dtype))
        if self.library == "numpy":
            return host
        if self.library == "torch":
            torch = importlib.import_module("torch")
            return torch.tensor(host.astype(np.float64)).to(self.device, getattr(torch, dtype))
        module = {"strict": "array_api_strict", "jax": "jax.numpy"}.get(self.library, self.library)
        return importlib.import_module(module).asarray(host)

    def transposed(self, values, dtype="float32"):
        """These values, with the first axis innermost in memory."""
        array = self(np.asarray(values).T, dtype)
        axes = tuple(reversed(range(array.ndim)))
        if self.library == "strict":
            return array.__array_namespace__().permute_dims(array, axes)
        return array.permute(axes) if self.library == "torch" else array.transpose(axes)

    def strided(self, values, dtype="float32"):
        """These values, at every other place of a larger array."""
        return self(np.stack([np.full_like(values, np.nan), values], -1), dtype)[..., 1]

    def misaligned(self, values, dtype="float32"):
        """These values, dense, one element past an aligned address."""
        flat = self(np.append(np.nan, values), dtype)[1:]
        if self.library == "strict":
            return flat.__array_namespace__().reshape(flat, np.shape(values))
        return flat.reshape(np.shape(values))

    def form(self, name):
        return self if name == "plain" else getattr(self, name)


FORMS = ["plain", "transposed", "strided", "misaligned"]
KITS = {
    "numpy": Kit("numpy", "numba"),
    "numpy-array_api": Kit("numpy", "array_api", default=False),
    "torch": Kit("torch", "numba"),
    "torch-array_api": Kit("torch", "array_api", default=False),
    "strict": Kit("strict", "array_api"),
    "jax": Kit("jax", "array_api"),
    "gpu-cupy": Kit("cupy", "cuda", device="cuda"),
    "gpu-cupy-array_api": Kit("cupy", "array_api", default=False, device="cuda"),
    "gpu-torch": Kit("torch", "cuda", device="cuda"),
}


def only(*names):
    """Run a test on these kits alone."""
    return pytest.mark.parametrize("kit", params(names), indirect=True)


def params(names):
    return [
        pytest.param(n, marks=[pytest.mark.gpu(KITS[n].library)] * n.startswith("gpu"))
        for n in names
    ]


MUTABLE = [name for name, kit in KITS.items() if kit.mutable]

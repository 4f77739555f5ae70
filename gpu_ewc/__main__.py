"""`python -m gpu_ewc`: versions, the backends that are usable, and a self-check of each."""

import importlib
import importlib.metadata
import platform
import sys

import numpy as np

import gpu_ewc
from gpu_ewc._arrays.libraries import library_of
from gpu_ewc._backends import NAMES, why_unusable

_PACKAGES = (
    "numpy",
    "numba",
    "array-api-compat",
    "safetensors",
    "ml-dtypes",
    "cupy",
    "cupy-cuda12x",
    "cupy-cuda13x",
    "torch",
    "transformers",
    "peft",
)


def versions() -> dict[str, str]:
    found = {"gpu_ewc": gpu_ewc.__version__, "python": platform.python_version()}
    for name in _PACKAGES:
        for distribution in importlib.metadata.distributions(name=name):
            found.setdefault(name, distribution.version)
    return found


def self_check(backend: str) -> float:
    """The worst relative error of a streaming step, a batch Fisher and a penalty in float32."""
    xp = importlib.import_module("cupy") if backend == "cuda" else np
    values = np.random.default_rng(0).uniform(1, 2, (3, 4099)).astype(np.float32)
    anchor, params, gradients = values.astype(np.float64)
    arrays = xp.array(values)
    batch = gpu_ewc.ElasticWeightConsolidation(1.0, backend=backend)
    batch.compute_fisher(arrays)
    stream = gpu_ewc.StreamingEWC(arrays[0], 0.25, 0.5, backend=backend)
    stream.set_anchor(arrays[0])
    fisher, distance = gradients**2 / 2, params - anchor
    pairs = [
        (batch.fisher, (anchor**2 + params**2 + gradients**2) / 3),
        (stream.pre_update(arrays[1], arrays[2]), gradients + fisher * distance / 4),
        (xp.asarray(stream.penalty(arrays[1])), np.sum(fisher * distance**2) / 8),
    ]
    library = library_of(arrays)
    assert library is not None
    return float(np.max([np.max(abs(library.to_numpy(a) / b - 1)) for a, b in pairs]))


def main() -> int:
    for name, version in versions().items():
        print(f"{name:<18}{version}")
    print()
    failed = False
    for backend in NAMES:
        if reason := why_unusable(backend):
            print(f"{backend:<18}not usable: {reason}")
            continue
        try:
            error = self_check(backend)
            passed, detail = error < 1e-6, f"relative error {error:.1e}"
        except Exception as problem:  # The diagnosis goes on to the other backends.
            passed, detail = False, f"{type(problem).__name__}: {problem}"
        print(f"{backend:<18}usable, self-check {'passed' if passed else 'FAILED'} ({detail})")
        failed |= not passed
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())

import os
import shutil

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from gpu_ewc._backends import why_unusable

from . import kits
from .cuda import emulator

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("USE_HUB_KERNELS", "0")
os.environ.setdefault("MPLBACKEND", "agg")
settings.register_profile(
    "seeded",
    derandomize=True,
    max_examples=20,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail GPU tests that cannot run")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (reason := why_unusable("cuda")):
        stop = pytest.fail if item.config.getoption("--require-gpu") else pytest.skip
        stop(f"needs a GPU: {reason}")


@pytest.fixture
def emulated(monkeypatch):
    pytest.importorskip("cupy")
    if not shutil.which("g++"):
        pytest.skip("running the CUDA source on the CPU needs g++")
    for _ in emulator.install(monkeypatch):
        yield emulator


@pytest.fixture(params=kits.params(kits.KITS))
def kit(request):
    kit = kits.KITS[request.param]
    if kit.library in ("strict", "jax"):
        pytest.importorskip({"strict": "array_api_strict"}.get(kit.library, kit.library))
    if request.param.startswith("emulated"):
        request.getfixturevalue("emulated")
    return kit


@pytest.fixture
def rng():
    return np.random.default_rng(0)

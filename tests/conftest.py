import os

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from gpu_ewc._backends import why_unusable

from . import kits, standins
from .standins import machine

os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ.setdefault("JAX_NUM_CPU_DEVICES", "4")
os.environ.setdefault("USE_HUB_KERNELS", "0")
os.environ.setdefault("MPLBACKEND", "agg")
standins.install()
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


def pytest_report_header():
    return f"on stand-ins for a GPU: {', '.join(sorted(machine.served)) or 'nothing'}"


def _why_no_gpu(library="torch"):
    if (reason := why_unusable("cuda")) or library == "cupy":
        return reason
    import torch

    return None if torch.cuda.is_available() else "only a CPU build of PyTorch can use stand-ins"


def pytest_runtest_setup(item):
    if item.get_closest_marker("real_gpu") and machine.served:
        pytest.skip("the stand-ins cannot show this")
    if (marker := item.get_closest_marker("gpu")) and (reason := _why_no_gpu(*marker.args)):
        stop = pytest.fail if item.config.getoption("--require-gpu") else pytest.skip
        stop(f"needs a GPU or its stand-ins: {reason}")
    if item.get_closest_marker("standin") and not machine.served:
        pytest.skip("only the stand-ins show this. Set CUDA_VISIBLE_DEVICES= to use them")
    machine.launches.clear()


@pytest.fixture(params=kits.params(kits.KITS))
def kit(request):
    kit = kits.KITS[request.param]
    if kit.library in ("strict", "jax"):
        pytest.importorskip({"strict": "array_api_strict"}.get(kit.library, kit.library))
    return kit


@pytest.fixture
def rng():
    return np.random.default_rng(0)

"""The stand-ins notice mistakes: each test makes one on purpose."""

import pytest
import torch
from torch.nn import functional

from gpu_ewc._arrays.tensors import Torch
from gpu_ewc._backends import cuda_source
from gpu_ewc.torch import diagonal_fisher
from gpu_ewc.torch.fisher import totals

from ..kits import only
from ..standins import machine
from ..standins.kernels import KernelFaultError
from ..test_streaming import check_two_steps
from ..torch.models import mlp

pytestmark = pytest.mark.standin


@only("gpu-cupy")
@pytest.mark.parametrize(
    ("good", "bad", "error", "message"),
    [
        ("bits % 16 == 0", "true", KernelFaultError, "misaligned"),
        ("= sum;\n  }\n  __syncthreads();", "= sum; }", AssertionError, "assert"),
        ("  }\n  __syncthreads();", "__syncthreads(); }", KernelFaultError, "threads skip"),
        ("ewc::i64 count, ewc::Scalars", "int count, ewc::Scalars", KernelFaultError, "arguments"),
    ],
    ids=["no alignment guard", "no barrier", "a divergent barrier", "a narrow argument"],
)
def test_a_broken_kernel(kit, rng, monkeypatch, good, bad, error, message):
    source = cuda_source.tensors

    def broken(variant):
        assert good in source(variant)
        return source(variant).replace(good, bad)

    monkeypatch.setattr(cuda_source, "tensors", broken)
    with pytest.raises(error, match=message):
        check_two_steps(kit, rng, [(900,)], [("float32",) * 2], ["plain", "plain", "misaligned"])


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cpu", "cuda:1"])
def test_state_on_the_wrong_device(monkeypatch, device):
    monkeypatch.setattr(totals, "wide_zeros", lambda like: torch.zeros(like.shape, device=device))
    with pytest.raises(RuntimeError, match="same device"):
        diagonal_fisher(mlp().cuda(), [torch.randn(4, 6)])


@only("gpu-torch")
def test_a_launch_on_the_wrong_device(kit, rng, monkeypatch):
    monkeypatch.setattr(Torch, "on_device", lambda *_: torch.cuda.device(1))
    with pytest.raises(KernelFaultError, match="another device"):
        check_two_steps(kit, rng, [(9,)], [("float32",) * 2])


@pytest.mark.gpu
def test_waits_are_counted():
    x = torch.ones(3, device="cuda")
    calls = x.sum, x.tolist, x.nonzero, lambda: x[x > 0], lambda: bool(x[0]), lambda: x[[0]]
    assert [machine.counted("waits", call) for call in calls] == [0, 1, 1, 1, 1, 1]


@pytest.mark.gpu
def test_convolutions_round_to_tf32_and_their_backward_pass_does_not_repeat():
    x, weight = torch.rand(2, 9, 9, 9, device="cuda", requires_grad=True)
    output = functional.conv1d(x, weight)
    error = (output / functional.conv1d(x.double(), weight.double()) - 1).abs().max()
    first, second = (torch.autograd.grad(output.sum(), x, retain_graph=True)[0] for _ in "12")
    assert 1e-5 < error < 1e-3 and 0 < (first / second - 1).abs().max() < 1e-6

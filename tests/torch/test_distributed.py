"""Real processes, on gloo over loopback."""

import importlib.util
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from gpu_ewc.torch import EWC

from ..processes import python
from .models import mlp


def run(world, folder, device="cpu", script="ranks"):
    def rank(index):
        arguments = ["-m", "tests.standins"] * (device == "cuda")
        arguments += "-m", f"tests.torch.{script}", index, world, folder, device
        loopback = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
        return python(*arguments, **loopback, DS_ACCELERATOR="cpu").stdout

    with ThreadPoolExecutor(world) as pool:
        assert [out.split()[-1] for out in pool.map(rank, range(world))] == ["passed"] * world


needs_deepspeed = pytest.mark.skipif(
    not importlib.util.find_spec("deepspeed"), reason=".ci/run shows how to install DeepSpeed"
)


def test_two_and_then_three_ranks_equal_one_process(tmp_path):
    run(2, tmp_path, "cpu")
    run(3, tmp_path, "cpu")


@pytest.mark.gpu
def test_one_rank_on_each_of_two_gpus(tmp_path):
    run(min(2, torch.cuda.device_count()), tmp_path, "cuda")


@pytest.mark.slow
def test_a_mesh_of_two_by_two_ranks(tmp_path):
    run(4, tmp_path)


@pytest.mark.slow
@needs_deepspeed
def test_deepspeed_on_two_and_then_three_ranks_equals_one_process(tmp_path):
    run(2, tmp_path, script="zero_ranks")
    run(3, tmp_path, script="zero_ranks")


@pytest.mark.slow
@pytest.mark.parametrize("engines", ["pytorch", pytest.param("deepspeed", marks=needs_deepspeed)])
def test_trainers_on_two_ranks_equal_one_process(tmp_path, monkeypatch, engines):
    monkeypatch.setenv("CHECKS", engines)
    run(2, tmp_path, script="trainer_ranks")


def test_a_wrapper_that_may_have_been_missed_is_an_error(monkeypatch):
    monkeypatch.setattr("gpu_ewc.torch._distributed._KNOWS_ALL_WRAPPERS", False)
    monkeypatch.setattr("torch.distributed.is_initialized", lambda: True)
    monkeypatch.setattr("torch.distributed.get_world_size", lambda: 2)
    ewc = EWC(mlp(), 1.0)
    with pytest.raises(RuntimeError, match="imported after init_process_group"):
        ewc.consolidate([torch.randn(2, 6)])
    ewc.consolidate([torch.randn(2, 6)], process_group=None)
    assert ewc.is_active

"""Real processes, on gloo over loopback."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from gpu_ewc.torch import EWC

from ..processes import python
from .models import mlp


def run(world, folder, device):
    def rank(index):
        arguments = ["-m", "tests.standins"] * (device == "cuda")
        arguments += "-m", "tests.torch.ranks", index, world, folder, device
        return python(*arguments, GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo").stdout

    with ThreadPoolExecutor(world) as pool:
        assert [out.split()[-1] for out in pool.map(rank, range(world))] == ["passed"] * world


def test_two_and_then_three_ranks_equal_one_process(tmp_path):
    run(2, tmp_path, "cpu")
    run(3, tmp_path, "cpu")


@pytest.mark.gpu
def test_one_rank_on_each_of_two_gpus(tmp_path):
    run(min(2, torch.cuda.device_count()), tmp_path, "cuda")


def test_deepspeed_is_refused_by_name():
    model = mlp()
    wrapper = type("DeepSpeedZeroOptimizer", (), {})()
    with pytest.raises(TypeError, match="DeepSpeed ZeRO"):
        EWC(model, 1.0).attach(wrapper)
    ewc, optimizer = EWC(model, 1.0), torch.optim.Adam(model.parameters())
    ewc.attach(optimizer)
    optimizer.param_groups[0]["params"] = [torch.zeros(9)]  # as stages 1 and 2 do
    with pytest.raises(ValueError, match="DeepSpeed ZeRO"):
        optimizer.step()
    model[0].weight.ds_id = 0  # as stage 3 does
    with pytest.raises(TypeError, match="DeepSpeed ZeRO"):
        EWC(model, 1.0)


def test_a_wrapper_that_may_have_been_missed_is_an_error(monkeypatch):
    monkeypatch.setattr("gpu_ewc.torch._distributed._KNOWS_ALL_WRAPPERS", False)
    monkeypatch.setattr("torch.distributed.is_initialized", lambda: True)
    monkeypatch.setattr("torch.distributed.get_world_size", lambda: 2)
    ewc = EWC(mlp(), 1.0)
    with pytest.raises(RuntimeError, match="imported after init_process_group"):
        ewc.consolidate([torch.randn(2, 6)])
    ewc.consolidate([torch.randn(2, 6)], process_group=None)
    assert ewc.is_active

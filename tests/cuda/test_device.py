"""Streams, synchronisation, allocation, graph capture and several devices."""

import pytest
import torch

from gpu_ewc import StreamingEWC

pytestmark = pytest.mark.gpu


def anchored(devices=("cuda",) * 200, size=5000):
    """An object whose step turns gradients of 2 into 6."""
    params = [torch.ones(size, device=device) for device in devices]
    ewc = StreamingEWC(params, 1.0, 0.0)
    ewc.set_anchor([torch.zeros_like(p) for p in params])
    ewc.pre_update(params, [torch.zeros_like(p) for p in params])
    return ewc, params, [torch.full_like(p, 2.0) for p in params]


def values(tensors):
    return torch.cat([t.cpu() for t in tensors]).unique().tolist()


@pytest.mark.real_gpu
def test_a_step_neither_synchronises_nor_allocates():
    import cupy

    ewc, params, gradients = anchored()
    torch.cuda.synchronize()
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    pool = cupy.get_default_memory_pool().total_bytes()
    torch.cuda._sleep(1_000_000_000)
    ewc.pre_update(params, gradients)
    assert not torch.cuda.current_stream().query()
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
    assert cupy.get_default_memory_pool().total_bytes() == pool
    assert values(gradients) == [6]


@pytest.mark.real_gpu
def test_a_step_runs_on_the_current_stream():
    ewc, params, gradients = anchored()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        torch._foreach_add_(gradients, 1)
        ewc.pre_update(params, gradients)
    torch.cuda.synchronize()
    assert values(gradients) == [12]


@pytest.mark.real_gpu
def test_a_step_can_be_captured_in_a_graph():
    ewc, params, gradients = anchored()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        ewc.pre_update(params, gradients)
    assert values(gradients) == [2]
    graph.replay()
    graph.replay()
    assert values(gradients) == [42]


def test_a_model_on_every_device_and_the_host():
    devices = ["cpu", *(f"cuda:{i}" for i in range(torch.cuda.device_count()))]
    ewc, params, gradients = anchored(devices)
    assert values(ewc.pre_update(params, gradients)) == [6]
    assert ewc.penalty(params) == 2 * 5000 * len(devices)
    assert [str(f.device) for f in ewc.fisher] == devices

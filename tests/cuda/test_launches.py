"""What the CUDA backend launches, allocates and waits for, as the stand-ins see it."""

import numpy as np
import pytest
import torch

from gpu_ewc import ElasticWeightConsolidation, StreamingEWC

from ..kits import FORMS, only, read
from ..processes import script
from ..standins import machine
from ..standins.machine import launches
from ..test_streaming import check_two_steps

pytestmark = pytest.mark.standin


def kernels(call, *arguments):
    launches.clear()
    call(*arguments)
    return [launch.name for launch in launches]


@only("gpu-cupy")
@pytest.mark.parametrize("form", FORMS)
def test_one_cupy_array_runs_the_elementwise_kernel(kit, form):
    params, gradients = kit(np.ones((8, 512))), kit.form(form)(np.ones((8, 512)))
    ewc = StreamingEWC(params)
    for formula in "fisher_step", "streaming_step":
        (name,) = kernels(ewc.pre_update, params, gradients)
        assert name.startswith(f"ewc_{formula}")
        assert launches[0].grid == (8 if form == "plain" else 32, 1)  # of 128 threads
        ewc.set_anchor(params)


@only("gpu-cupy", "gpu-torch")
def test_a_whole_model_takes_a_handful_of_launches_and_no_wait_or_allocation(kit, rng):
    shapes = [(n,) for n in rng.integers(0, 9000, 300)]
    check_two_steps(kit, rng, shapes, [("bfloat16", "bfloat16")] * 300)
    params, gradients = ([kit(np.ones(shape)) for shape in shapes] for _ in range(2))
    step = StreamingEWC(params).pre_update
    assert kernels(step, params, gradients) == ["ewc_dense"] * 4
    assert [machine.counted(x, step, params, gradients) for x in ("waits", "allocations")] == [0, 0]


@pytest.mark.gpu
def test_channels_last_is_dense_and_runs_on_the_current_stream():
    params, gradients = (
        torch.ones(4, 3, 5, 5, device="cuda").to(memory_format=torch.channels_last) for _ in "pg"
    )
    ewc = StreamingEWC(params)
    for stream in torch.cuda.Stream(), torch.cuda.default_stream():
        with torch.cuda.stream(stream):
            kernels(ewc.pre_update, params, gradients)
        assert launches == [("ewc_dense", (1, 1), 0, stream.cuda_stream)]


@only("gpu-cupy")
@pytest.mark.parametrize("shape", [(8, 600_000), (90_000, 100)])
def test_batch_fisher_is_one_launch_of_many_blocks(kit, shape):
    ewc = ElasticWeightConsolidation(1.0)
    assert kernels(ewc.compute_fisher, kit(np.full(shape, 3))) == ["ewc_batch"]
    assert np.prod(launches[0].grid) >= 500
    assert np.unique(read(ewc.fisher)).tolist() == [9]


@only("gpu-cupy")
def test_a_sum_with_more_chunks_than_blocks(kit, monkeypatch, rng):
    monkeypatch.setattr("gpu_ewc._backends.cuda._SUM_BLOCKS", 3)
    check_two_steps(kit, rng, [(30_000,), (5,), (9_000,)], [("float32", "float32")] * 3)


@only("gpu-cupy")
def test_a_model_on_two_devices(kit):
    import cupy

    def on_both(value):
        with cupy.cuda.Device(1):
            second = kit([value])
        return [kit([value]), second]

    ewc = StreamingEWC(on_both(0), 1.0, 0.0)
    ewc.set_anchor(on_both(0))
    params, gradients = on_both(1), on_both(2)
    kernels(ewc.pre_update, params, gradients)
    assert [launch.device for launch in launches] == [f.device.id for f in ewc.fisher] == [0, 1]
    assert ([read(g).item() for g in gradients], ewc.penalty(params)) == ([6, 6], 4)
    with pytest.raises(ValueError, match=r"gradients\[0\] is on cuda:1 but must be on cuda:0"):
        ewc.pre_update(params, gradients[::-1])


@pytest.mark.gpu
def test_a_model_on_the_second_gpu_makes_no_context_on_the_first():
    code = """
        from tests import standins
        standins.install()
        import torch
        from gpu_ewc.torch import EWC
        model = torch.nn.Linear(400, 400, device="cuda:1")
        ewc = EWC(model, 1.0)
        ewc.consolidate([torch.randn(4, 3, 400)])
        ewc.attach(optimizer := torch.optim.SGD(model.parameters(), foreach=False))
        optimizer.step(), ewc.penalty(), ewc.report()
        print(standins.machine.state().contexts, {x.device for x in standins.machine.launches})
    """
    assert script(code).stdout == "2 {1}\n"

"""Which kernels the CUDA backend launches, and where, as the emulator sees it."""

import numpy as np
import pytest
import torch

from gpu_ewc import ElasticWeightConsolidation, StreamingEWC, _backends, _libraries
from gpu_ewc.__main__ import self_check
from gpu_ewc._backends import cuda_source

from ..kits import FORMS, only, read
from ..test_streaming import check_two_steps
from .emulator import launches

pytestmark = pytest.mark.usefixtures("emulated")


def kernels(call, *arguments):
    launches.clear()
    call(*arguments)
    return [launch[0] for launch in launches]


@only("emulated-cupy")
@pytest.mark.parametrize("form", FORMS)
def test_one_cupy_array_runs_the_elementwise_kernel(kit, form):
    params, gradients = kit(np.ones((8, 5))), kit.form(form)(np.ones((8, 5)))
    ewc = StreamingEWC(params)
    for _ in range(2):
        assert kernels(ewc.pre_update, params, gradients) == ["ElementwiseKernel"]
        assert launches[0][1] == (10 if form == "plain" else 40,)
        ewc.set_anchor(params)


@only("emulated-cupy", "emulated-torch")
def test_a_whole_model_takes_a_handful_of_launches(kit, rng):
    shapes = [(n,) for n in rng.integers(0, 9000, 300)]
    check_two_steps(kit, rng, shapes, [("bfloat16", "bfloat16")] * 300)
    params, gradients = ([kit(np.ones(shape)) for shape in shapes] for _ in range(2))
    assert kernels(StreamingEWC(params).pre_update, params, gradients) == ["ewc_dense"] * 4


@only("emulated-torch")
def test_channels_last_is_dense_and_runs_on_the_current_stream(kit, monkeypatch):
    params, gradients = (
        torch.ones(4, 3, 5, 5).to(memory_format=torch.channels_last) for _ in range(2)
    )
    ewc = StreamingEWC(params)
    for stream in 11, 0:
        monkeypatch.setattr(_libraries.Torch, "stream", lambda *_, stream=stream: stream)
        kernels(ewc.pre_update, params, gradients)
        assert launches == [("ewc_dense", (1,), 0, stream)]


@only("emulated-cupy")
@pytest.mark.parametrize(("shape", "blocks"), [((8, 600_000), 500), ((90_000, 100), 500)])
def test_batch_fisher_is_one_launch_of_many_blocks(kit, shape, blocks):
    ewc = ElasticWeightConsolidation(1.0)
    assert kernels(ewc.compute_fisher, kit(np.full(shape, 3))) == ["ewc_batch"]
    assert np.prod(launches[0][1]) >= blocks
    assert np.unique(read(ewc.fisher)).tolist() == [9]


@only("emulated-cupy")
def test_a_sum_with_more_chunks_than_blocks(kit, monkeypatch, rng):
    monkeypatch.setattr("gpu_ewc._backends.cuda._SUM_BLOCKS", 3)
    check_two_steps(kit, rng, [(30_000,), (5,), (9_000,)], [("float32", "float32")] * 3)


@only("emulated-cupy")
def test_a_model_on_two_devices(kit, emulated):
    def on_both(value):
        with emulated.cupy.cuda.Device(1):
            second = kit([value])
        return [kit([value]), second]

    ewc = StreamingEWC(on_both(0), 1.0, 0.0)
    ewc.set_anchor(on_both(0))
    gradients = on_both(2)
    kernels(ewc.pre_update, on_both(1), gradients)
    assert [launch[2] for launch in launches] == [f.device_id for f in ewc.fisher] == [0, 1]
    assert ([read(g).item() for g in gradients], ewc.penalty(on_both(1))) == ([6, 6], 4)
    with pytest.raises(ValueError, match=r"gradients\[0\] is on cuda:1 but must be on cuda:0"):
        ewc.pre_update(on_both(1), gradients[::-1])


def test_without_cupy_cuda_tensors_warn_once_and_name_the_extra(monkeypatch):
    monkeypatch.setattr(_backends, "why_unusable", lambda _: _backends._INSTALL_CUPY)
    with pytest.warns(UserWarning, match='"cuda12" or "cuda13" extra') as caught:
        assert {StreamingEWC(torch.ones(1)).backend for _ in range(2)} == {"array_api"}
    assert len(caught) == 1


def test_the_self_check(emulated, monkeypatch):
    monkeypatch.setattr("cupy.array", emulated.cupy.asarray)
    monkeypatch.setattr("cupy.asarray", emulated.cupy.asarray)
    assert self_check("cuda") < 1e-6


@only("emulated-cupy")
@pytest.mark.parametrize(
    ("good", "bad"),
    [
        ("bits % 16 == 0", "true"),
        ("= sum;\n  __syncthreads();", "= sum;"),
        ("ewc::i64 count, ewc::Scalars", "int count, ewc::Scalars"),
    ],
)
def test_the_emulator_catches_broken_kernels(kit, rng, monkeypatch, good, bad):
    source = cuda_source.tensors
    monkeypatch.setattr(cuda_source, "tensors", lambda v: source(v).replace(good, bad))
    with pytest.raises((AssertionError, ValueError)):  # Stale sums may also look like NaN.
        check_two_steps(kit, rng, [(900,)], [("float32",) * 2], ["plain", "plain", "misaligned"])

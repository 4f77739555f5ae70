"""Each mistake gets an error that names it, and changes nothing."""

import numpy as np
import pytest
import torch

from gpu_ewc import DriftSignal, ElasticWeightConsolidation, StreamingEWC

from .kits import MUTABLE, only, read


def snapshot(ewc, *containers):
    return [
        [read(array).tobytes() for array in container.values() if hasattr(array, "shape")]
        for container in (ewc.fisher, ewc.anchor, *containers)
    ]


@pytest.fixture(params=["streaming", "batch"])
def step(request, kit):
    """An anchored object that has taken a good step, and its in-place method."""
    ones = {"a": kit(np.ones(4)), "b": kit(np.ones((2, 3)))}
    if request.param == "streaming":
        ewc = StreamingEWC(ones, **kit.options)
        ewc.set_anchor(ones)
        method = ewc.pre_update
    else:
        ewc = ElasticWeightConsolidation(1.0, **kit.options)
        ewc.set_fisher(ones)
        ewc.consolidate(ones)
        method = ewc.add_gradient
    method(*arguments(kit))
    return ewc, method


def arguments(kit):
    return [{"a": kit(np.full(4, x)), "b": kit(np.full((2, 3), x))} for x in (2.0, 3.0)]


def refused(step, params, gradients, error, message):
    ewc, method = step
    before = snapshot(ewc, params, gradients)
    with pytest.raises(error, match=message):
        method(params, gradients)
    assert snapshot(ewc, params, gradients) == before


@pytest.mark.parametrize("which", [0, 1])
@pytest.mark.parametrize("shape", [(3, 2), (6,), (1, 3), (3,), ()])
def test_wrong_shape(kit, step, which, shape):
    given = arguments(kit)
    given[which]["b"] = kit(np.ones(shape))
    name = ["(params|weights)", "gradients"][which]
    refused(step, *given, ValueError, rf'{name}\["b"\] has shape \(.*\) but .* has \(2, 3\)')


def test_wrong_keys_and_containers(kit, step):
    params, gradients = arguments(kit)
    refused(step, params, {"a": gradients["a"]}, ValueError, "gradients lacks key 'b'")
    refused(step, params, {**gradients, "c": kit([1.0])}, ValueError, "unexpected key 'c'")
    refused(step, {**params, "b": None}, gradients, TypeError, r'\["b"\] must be .* not NoneType')
    with pytest.raises(TypeError, match="gradients must be a dict like the parameters, not list"):
        step[1](params, list(gradients.values()))


def test_wrong_types(kit, step):
    params, gradients = arguments(kit)
    gradients["b"] = kit(np.ones((2, 3)), "int32")
    refused(step, params, gradients, TypeError, r'gradients\["b"\] has dtype int32, but must be')
    gradients["b"] = [[1.0] * 3] * 2
    refused(step, params, gradients, TypeError, "changed in place, so it must be a .* not list")
    gradients["b"] = torch.ones(2, 3) if kit.library == "numpy" else np.ones((2, 3), np.float32)
    refused(step, params, gradients, TypeError, "array like the others, not a (numpy|torch) array")


@only(*MUTABLE)
def test_shared_memory(kit, step):
    params, gradients = arguments(kit)
    message = r'gradients\["b"\] shares memory with (params|weights)\["b"\]'
    refused(step, params, {**gradients, "b": params["b"][...]}, ValueError, message)
    refused(step, params, {**gradients, "b": step[0].fisher["b"]}, ValueError, "shares memory")
    buffer = kit(np.ones(8))
    refused(
        step, {**params, "a": buffer[:4]}, {**gradients, "a": buffer[3:7]}, ValueError, "shares"
    )
    step[1]({**params, "a": buffer[::2]}, {**gradients, "a": buffer[1::2]})  # only interleaved


@only(*MUTABLE)
def test_shared_memory_among_many(kit):
    params, buffer = [kit(np.ones(4)) for _ in range(20)], kit(np.ones(80))
    gradients = [buffer[4 * i : 4 * i + 4] for i in range(20)]
    ewc = StreamingEWC(params, **kit.options)
    ewc.pre_update(params, gradients)
    gradients[3] = buffer[45:49]
    with pytest.raises(ValueError, match=r"gradients\[11\] shares memory with gradients\[3\]"):
        ewc.pre_update(params, gradients)


@only("numpy", "numpy-array_api")
def test_unwritable_targets(kit, step):
    params, gradients = arguments(kit)
    gradients["b"].flags.writeable = False
    refused(step, params, gradients, ValueError, r'gradients\["b"\] is read-only')
    for strides in (0, 4), (4, 4):
        gradients["b"] = np.lib.stride_tricks.as_strided(np.ones(6, np.float32), (2, 3), strides)
        refused(step, params, gradients, ValueError, "overlaps itself")
    gradients["b"] = np.ma.ones((2, 3), np.float32)
    refused(step, params, gradients, TypeError, "masked array")


@only("torch", "torch-array_api")
def test_unusual_tensors(kit, step):
    params, gradients = arguments(kit)
    refused(step, params, {**gradients, "b": torch.ones(3).expand(2, 3)}, ValueError, "overlaps")
    for tensor, word in (gradients["b"].to_sparse(), "sparse"), (gradients["b"].to("meta"), "meta"):
        with pytest.raises(TypeError, match=word):
            step[1](params, {**gradients, "b": tensor})


@only("strict")
def test_wrong_device(kit, step):
    import array_api_strict

    params, gradients = arguments(kit)
    gradients["b"] = gradients["b"].to_device(array_api_strict.Device("device1"))
    with pytest.raises(
        ValueError, match=r'gradients\["b"\] is on .*device1.* but must be on .*CPU'
    ):
        step[1](params, gradients)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_non_finite_input(kit, step, value):
    ewc, params = step[0], arguments(kit)[0]
    params["b"] = kit([[1, 1, 1], [1, value, 1]])
    before = snapshot(ewc)
    with pytest.raises(ValueError, match=r'\["b"\] holds NaN or infinity'):
        (ewc.set_anchor if isinstance(ewc, StreamingEWC) else ewc.consolidate)(params)
    if not isinstance(ewc, StreamingEWC):
        for gradients in {"a": kit(np.ones((2, 3))), "b": params["b"]}, [params]:
            with pytest.raises(ValueError, match=r'\["b"\] holds NaN'):
                ewc.compute_fisher(gradients)
    assert snapshot(ewc) == before


def test_bad_samples(kit):
    ewc = ElasticWeightConsolidation(1.0, **kit.options)
    with pytest.raises(RuntimeError, match="call compute_fisher first"):
        ewc.consolidate(kit([1.0]))
    for gradients, error, message in [
        ([], ValueError, "no samples"),
        (iter(()), ValueError, "no samples"),
        (kit(np.ones((0, 3))), ValueError, "no samples"),
        (kit(1.0), ValueError, r"must be \(N, ...\)"),
        (kit([[1e30]]), ValueError, "overflows"),
        ({"a": kit(np.ones((2, 3))), "b": kit(np.ones(3))}, ValueError, "3 samples but .* has 2"),
        ([kit([1.0]), kit([1.0, 2.0])], ValueError, r"gradients\[1\] .* shape \(2,\)"),
        ("abc", TypeError, "not str"),
        ([["a"]], TypeError, "not str"),
    ]:
        with pytest.raises(error, match=message):
            ewc.compute_fisher(gradients)
    with pytest.raises(ValueError, match="negative"):
        ewc.set_fisher(kit([1.0, -1e-30]))
    assert ewc.fisher is None
    ewc.compute_fisher(kit([[1.0, 2.0]]))
    with pytest.raises(ValueError, match=r"weights has shape \(3,\) but its Fisher has \(2,\)"):
        ewc.consolidate(kit(np.ones(3)))
    with pytest.raises(ValueError, match=r"gradients has shape \(3,\)"):
        ewc.add_gradient(kit(np.ones(2)), kit(np.ones(3)))
    assert not ewc.is_active


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: StreamingEWC(3, -1),
            ValueError,
            "ewc_lambda must be finite and at least 0, not -1",
        ),
        (lambda: StreamingEWC(3, np.nan), ValueError, "ewc_lambda .* not nan"),
        (lambda: StreamingEWC(3, "1"), TypeError, "ewc_lambda must be a number, not str"),
        (lambda: StreamingEWC(3, 1, 1.5), ValueError, "fisher_alpha must be between 0 and 1"),
        (lambda: StreamingEWC(-1), ValueError, "like.* at least 0"),
        (lambda: StreamingEWC(2.5), TypeError, "like.* integer"),
        (lambda: StreamingEWC(None), TypeError, "like must be an array"),
        (lambda: StreamingEWC({}), ValueError, "like is empty"),
        (lambda: StreamingEWC([[1], [1, 2]]), ValueError, "different lengths"),
        (lambda: StreamingEWC(3, hold_fisher="no"), TypeError, "hold_fisher"),
        (lambda: StreamingEWC(3, backend="gpu"), ValueError, "backend must be one of"),
        (lambda: StreamingEWC(3, backend="cuda"), ValueError, 'backend="cuda" cannot'),
        (lambda: StreamingEWC(1).on_drift([0], "drift"), TypeError, "must be a DriftSignal"),
        (lambda: StreamingEWC(1).on_drift([0, 0], DriftSignal.DRIFT), ValueError, "shape"),
        (lambda: StreamingEWC(1).post_update([0, 0]), ValueError, "shape"),
        (lambda: StreamingEWC(1).penalty([0, 0]), ValueError, "shape"),
        (lambda: StreamingEWC(np.ones(1, "f4")).set_anchor(np.ones(1)), TypeError, "is float32"),
        (lambda: setattr(StreamingEWC(1), "ewc_lambda", np.inf), ValueError, "ewc_lambda"),
        (lambda: ElasticWeightConsolidation(1, mode="all"), ValueError, "mode must be one of"),
        (lambda: ElasticWeightConsolidation(1, decay=0.5), ValueError, 'needs mode="online"'),
        (lambda: ElasticWeightConsolidation(1, mode="online", decay=2), ValueError, "decay"),
        (lambda: ElasticWeightConsolidation(1, fisher_dtype=np.float16), ValueError, "float16"),
        (
            lambda: ElasticWeightConsolidation(1).compute_fisher([[1]], -1),
            ValueError,
            "sample_count",
        ),
    ],
)
def test_bad_settings(call, error, message):
    with pytest.raises(error, match=message):
        call()


@only("jax")
def test_jax_needs_its_own_backend_and_concrete_arrays(kit):
    import jax

    with pytest.raises(ValueError, match='backend="numba" cannot serve jax arrays'):
        StreamingEWC(kit([1.0]), backend="numba")
    ewc = StreamingEWC(kit([1.0]))
    with pytest.raises(TypeError, match="tracer"):
        jax.jit(ewc.pre_update)(kit([1.0]), kit([1.0]))

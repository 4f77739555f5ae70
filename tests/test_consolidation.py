import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

from gpu_ewc import ElasticWeightConsolidation

from . import oracle
from .kits import EPS, FORMS, MUTABLE, assert_close, dtype_of, only, read, rounded
from .memory import traced_peak
from .test_streaming import TRACES


def fisher_of(kit, gradients, count=None):
    ewc = ElasticWeightConsolidation(1.0, **kit.options)
    ewc.compute_fisher(gradients, count)
    return ewc.fisher


def consolidated(kit, fisher, anchor, strength=1.0, **options):
    ewc = ElasticWeightConsolidation(strength, **kit.options, **options)
    ewc.set_fisher(fisher)
    ewc.consolidate(anchor)
    return ewc


@pytest.mark.parametrize("dtype", EPS)
def test_one_task_matches_the_oracle(kit, rng, dtype):
    work = "float64" if dtype == "float64" else "float32"
    samples = rounded(rng.normal(size=(11, 5, 24)), dtype)
    anchor, weights, gradients = rounded(rng.normal(size=(3, 5, 24)), dtype)
    ewc = ElasticWeightConsolidation(3.0, **kit.options)
    ewc.compute_fisher(kit(samples, dtype))
    ewc.consolidate(kit(anchor, dtype))
    fisher = oracle.batch_fisher(samples)
    pull = oracle.gradient(3.0, fisher, anchor, weights)
    assert_close(ewc.fisher, fisher, work)
    assert (dtype_of(ewc.fisher), dtype_of(ewc.anchor), ewc.backend) == (work, dtype, kit.backend)
    expected = oracle.penalty(3.0, fisher, anchor, weights)
    assert ewc.penalty(kit(weights, dtype)) == pytest.approx(expected, rel=1e-6)
    assert_close(ewc.gradient(kit(weights, dtype)), pull, dtype)
    target = kit(gradients, dtype)
    result = ewc.add_gradient(kit(weights, dtype), target)
    assert (result is target) == kit.mutable
    assert_close(result, gradients + pull, dtype, abs(gradients) + abs(pull))


@pytest.mark.parametrize("make", [lambda kit, x: kit(x), lambda kit, x: x], ids=["arrays", "lists"])
@pytest.mark.parametrize("trace", TRACES["batch"])
def test_reference_traces(kit, trace, make):
    ewc = ElasticWeightConsolidation(trace["ewc_lambda"], **kit.options)
    ewc.compute_fisher(make(kit, trace["gradients"]), trace["sample_count"])
    ewc.consolidate(kit(trace["anchor"]))
    weights = make(kit, trace["weights"])
    assert dtype_of(ewc.fisher) == "float32"
    np.testing.assert_allclose(read(ewc.fisher), trace["fisher"], rtol=1e-6)
    np.testing.assert_allclose(read(ewc.gradient(weights)), trace["gradient"], rtol=1e-6)
    assert ewc.penalty(weights) == pytest.approx(trace["penalty"], rel=1e-6)


def test_the_gradient_is_the_slope_of_the_penalty(kit, rng):
    fisher, anchor, weights = rng.random((3, 6))
    ewc = consolidated(kit, kit(fisher, "float64"), kit(anchor, "float64"), 7.0)
    slopes = [
        (ewc.penalty(kit(weights + h, "float64")) - ewc.penalty(kit(weights - h, "float64"))) / 2e-4
        for h in np.eye(6) * 1e-4
    ]
    np.testing.assert_allclose(read(ewc.gradient(kit(weights, "float64"))), slopes, rtol=1e-8)


@only(*MUTABLE)
@given(
    count=st.sampled_from([1, 2, 7, 8, 33, 300]),
    shape=array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=8),
    form=st.sampled_from(FORMS),
)
def test_a_batch_of_any_shape_and_layout(kit, count, shape, form):
    samples = rounded(np.random.default_rng(count).normal(size=(count, *shape)))
    assert_close(fisher_of(kit, kit.form(form)(samples)), oracle.batch_fisher(samples))


@pytest.mark.parametrize("shape", [(9, 130_000), (20_000, 100), (400_003, 3), (2_000, 1_031)])
def test_wide_and_tall_batches_are_accurate_and_repeat(kit, rng, shape):
    samples = rounded(1 + rng.random(shape))
    array = kit(samples)
    fisher = read(fisher_of(kit, array))
    np.testing.assert_allclose(fisher, oracle.batch_fisher(samples), rtol=1e-6)
    assert np.array_equal(fisher, read(fisher_of(kit, array)))


def test_a_long_stream_is_accurate(kit):
    sample = kit([0.1, 1.7])
    fisher = fisher_of(kit, (sample for _ in range(1500)))
    np.testing.assert_allclose(read(fisher), read(sample) ** 2, rtol=3e-7)


def test_a_long_penalty_is_accurate(kit):
    size = 3_000_017
    ewc = consolidated(kit, kit(np.full(size, 0.1)), kit(np.zeros(size)), 2.0)
    assert ewc.penalty(kit(np.ones(size))) == pytest.approx(size * rounded(0.1), rel=1e-6)


def test_every_way_to_give_samples(kit, rng):
    a, b = rounded(rng.normal(size=(5, 2, 3))), rounded(rng.normal(size=(5,)))
    expected = oracle.batch_fisher(a, 10), oracle.batch_fisher(b, 10)
    for gradients, keys in [
        ({"a": kit(a), "b": kit(b)}, "ab"),
        ([{"a": kit(x), "b": kit(y)} for x, y in zip(a, b)], "ab"),
        (([kit(x), kit(y)] for x, y in zip(a, b)), [0, 1]),
    ]:
        fisher = fisher_of(kit, gradients, 10)
        for key, values in zip(keys, expected):
            assert_close(fisher[key], values)
    assert_close(fisher_of(kit, tuple(kit(x) for x in a), 10), expected[0])


@only(*MUTABLE)
def test_a_generator_may_reuse_its_buffer(kit):
    def samples(buffer):
        for _ in range(3):
            buffer += 1
            yield buffer

    assert_close(fisher_of(kit, samples(kit([0.0]))), [14 / 3])


@only("numpy", "numpy-array_api")
def test_memory_does_not_grow_with_the_samples(kit):
    batch = np.ones((512, 40_000), np.float32)
    for gradients in lambda: batch, lambda: (row.copy() for row in batch):
        assert traced_peak(lambda g=gradients: fisher_of(kit, g())) < batch.nbytes / 4


def test_nothing_happens_until_consolidated(kit):
    ewc = ElasticWeightConsolidation(5.0, **kit.options)
    weights, gradients = {"w": kit([1.0, 2.0])}, {"w": kit([3.0, 4.0])}
    assert (ewc.fisher, ewc.anchor) == (None, None)
    for _ in range(2):
        assert (ewc.is_active, ewc.penalty(weights)) == (False, 0.0)
        assert read(ewc.gradient(weights)["w"]).tolist() == [0, 0]
        assert read(ewc.add_gradient(weights, gradients)["w"]).tolist() == [3, 4]
        ewc.compute_fisher({"w": kit([[1.0, 1.0]])})
    ewc.consolidate(gradients)
    assert (ewc.is_active, ewc.penalty(weights)) == (True, 20)
    assert ewc.fisher_info == {"method": "compute_fisher", "samples": 1}
    ewc.ewc_lambda = 1
    assert ewc.penalty(weights) == 4
    ewc.reset()
    assert (ewc.fisher, ewc.anchor, ewc.is_active, ewc.ewc_lambda) == (None, None, False, 1)


def test_replace_takes_the_fisher_at_once_and_the_anchor_later(kit):
    ewc = consolidated(kit, kit([1.0]), kit([0.0]), 2.0)
    ewc.compute_fisher(kit([[3.0]]))
    assert ewc.penalty(kit([1.0])) == 9
    ewc.consolidate(kit([3.0]))
    assert ewc.penalty(kit([1.0])) == 36


def test_online_decays_once_for_each_task(kit, rng):
    ewc = ElasticWeightConsolidation(2.0, mode="online", decay=0.5, **kit.options)
    tasks, weights = rounded(rng.random((3, 2, 7))), rounded(rng.random(7))
    for fisher, anchor in tasks:
        before = ewc.penalty(kit(weights))
        ewc.set_fisher(kit(fisher))
        assert ewc.penalty(kit(weights)) == before
        ewc.consolidate(kit(anchor))
    fisher = tasks[0, 0] / 4 + tasks[1, 0] / 2 + tasks[2, 0]
    assert_close(ewc.fisher, fisher)
    assert ewc.penalty(kit(weights)) == pytest.approx(oracle.penalty(2, fisher, anchor, weights))
    with pytest.raises(RuntimeError, match="call compute_fisher first"):
        ewc.consolidate(kit(anchor))


@pytest.mark.parametrize(("dtype", "count"), [("float32", 100), ("bfloat16", 4), ("float64", 4)])
def test_separate_equals_one_penalty_for_each_task(kit, rng, dtype, count):
    ewc = ElasticWeightConsolidation(1.0, mode="separate", **kit.options)
    fishers = rounded(rng.random((count, 40)) * (rng.random((count, 40)) < 0.6))
    fishers[:, 0] = 0
    anchors = rounded(rng.normal(size=(count + 1, 40)), dtype)
    weights, tasks = anchors[-1], list(zip(fishers, anchors))
    for fisher, anchor in tasks:
        ewc.set_fisher(kit(fisher))
        ewc.consolidate(kit(anchor, dtype))
    ewc.ewc_lambda = 3.0
    expected = sum(oracle.penalty(3, *task, weights) for task in tasks)
    assert ewc.penalty(kit(weights, dtype)) == pytest.approx(expected, rel=1e-6)
    pulls = np.array([oracle.gradient(3, *task, weights) for task in tasks])
    result = ewc.add_gradient(kit(weights, dtype), kit(np.zeros(40)))
    assert_close(result, pulls.sum(0), scale=4 * abs(pulls).sum(0))
    assert dtype_of(ewc.anchor) == max("float32", dtype)


@pytest.mark.parametrize("mode", ["online", "separate"])
def test_memory_is_flat_in_the_tasks(mode):
    ewc, array = ElasticWeightConsolidation(1.0, mode=mode), np.ones(100_000, np.float32)

    def tasks():
        for _ in range(30):
            ewc.set_fisher(array)
            ewc.consolidate(array)

    # The old state, the new one, and the estimate that a second try would need.
    assert traced_peak(tasks) < 5.5 * array.nbytes


@pytest.mark.parametrize("mode", ["online", "separate"])
def test_arrays_may_grow_and_be_added(kit, rng, mode):
    def draw(**shapes):
        values = {key: rounded(rng.random(shape)) for key, shape in shapes.items()}
        return values, {key: kit(value) for key, value in values.items()}

    (f1, fisher), (a1, anchor) = draw(w=(2, 3)), draw(w=(2, 3))
    ewc = consolidated(kit, fisher, anchor, 2.0, mode=mode)
    (f2, fisher), (a2, anchor), (w, weights) = (draw(new=2, w=(4, 5)) for _ in range(3))
    old = oracle.padded(f1["w"], (4, 5)), oracle.padded(a1["w"], (4, 5))
    assert ewc.penalty(weights) == pytest.approx(oracle.penalty(2, *old, w["w"]))
    zeros = {"new": kit(np.zeros(2)), "w": kit(np.zeros((4, 5)))}
    for result in ewc.gradient(weights), ewc.add_gradient(weights, zeros):
        assert_close(result["w"], oracle.gradient(2, *old, w["w"]))
        assert not read(result["new"]).any()
    ewc.set_fisher(fisher)
    ewc.consolidate(anchor)
    expected = sum(oracle.penalty(2, f2[key], a2[key], w[key]) for key in w)
    expected += oracle.penalty(2, old[0], old[1] if mode == "separate" else a2["w"], w["w"])
    assert ewc.penalty(weights) == pytest.approx(expected)
    for smaller, message in (draw(new=2, w=(4, 4))[1], "not shrink"), (draw(w=(4, 5))[1], "lacks"):
        ewc.set_fisher(smaller)
        for call in ewc.penalty, ewc.consolidate:
            with pytest.raises(ValueError, match=message):
                call(smaller)
    assert ewc.penalty(weights) == pytest.approx(expected)


@only(*MUTABLE)
def test_a_tied_array_counts_once(kit):
    weight, gradient = kit([0.0]), kit([1.0])
    ewc = consolidated(kit, [kit([2.0]), kit([2.0])], [weight, weight], mode="online")
    weight += 3
    assert ewc.penalty([weight, weight]) == 9
    assert [read(g).item() for g in ewc.gradient([weight, weight])] == [6, 6]
    assert [read(g).item() for g in ewc.add_gradient([weight, weight], [gradient] * 2)] == [7, 7]


def test_a_bfloat16_fisher_takes_two_bytes(kit, rng):
    fisher, anchor, weights = rounded(rng.random((3, 50)) * [[1e-9], [1], [1]], "bfloat16")
    arrays = kit(fisher), kit(anchor, "bfloat16")
    ewc = consolidated(kit, *arrays, 1e9, mode="online", fisher_dtype="bfloat16")
    ewc.set_fisher(arrays[0])
    ewc.consolidate(arrays[1])
    assert dtype_of(ewc.fisher) == dtype_of(ewc.anchor) == "bfloat16"
    pull = oracle.gradient(1e9, 2 * fisher, anchor, weights)
    assert_close(ewc.gradient(kit(weights, "bfloat16")), pull, "bfloat16")
    expected = oracle.penalty(1e9, 2 * fisher, anchor, weights)
    assert math.isclose(ewc.penalty(kit(weights, "bfloat16")), expected, rel_tol=1e-6)


def test_plain_numbers_all_the_way():
    ewc = ElasticWeightConsolidation(2)
    ewc.compute_fisher([[1, 2], [3, 4]])
    ewc.consolidate([0, 1])
    assert (ewc.penalty([1, 2]), ewc.gradient([1, 2]).tolist()) == (15, [10, 20])


def test_generators_work_in_every_state_and_a_failed_call_moves_nothing():
    weights = [np.ones(2), np.ones(3)]
    ewc, loaded = ElasticWeightConsolidation(2.0), ElasticWeightConsolidation(0.0)
    assert len(ewc.add_gradient(iter(weights), (w.copy() for w in weights))) == 2
    ewc.set_fisher(iter(weights))
    ewc.consolidate(0 * w for w in weights)
    loaded.load_state_dict(ewc.state_dict())
    with pytest.raises(ValueError, match="shape"):
        loaded.add_gradient([torch.ones(2), torch.ones(3)], [torch.ones(2), torch.ones(4)])
    assert loaded.penalty(iter(weights)) == 5
    assert loaded.gradient(iter(weights))[1].tolist() == [2, 2, 2]


def test_tied_arrays_may_be_copies_but_may_not_differ():
    zeros = np.zeros(2)
    ewc = ElasticWeightConsolidation(2.0)
    ewc.set_fisher([zeros + 1] * 2)
    ewc.consolidate([zeros] * 2)
    assert ewc.penalty([zeros + 1, zeros + 1]) == 2
    with pytest.raises(ValueError, match=r"weights\[0\] and weights\[1\] differ"):
        ewc.penalty([zeros, zeros + 1])


@only("numpy", "torch", "gpu-cupy", "gpu-torch")
def test_a_penalty_may_exceed_the_range_of_its_terms(kit):
    ewc = ElasticWeightConsolidation(2.0)
    ewc.set_fisher(kit([2.0**100] * 9))
    ewc.consolidate(kit([0] * 9))
    assert ewc.penalty(kit([2.0**20] * 9)) == 9 * 2.0**140


@pytest.mark.parametrize("count", [None, 50])
def test_a_stream_of_batches(kit, rng, count):
    samples = {"w": rng.normal(size=(23, 4, 3)), "b": rng.normal(size=23)}
    parts = [slice(*x) for x in [(0, 0), (0, 8), (8, 16), (16, 17), (17, 17), (17, 23)]]
    ewc = ElasticWeightConsolidation(1.0, **kit.options)
    ewc.compute_fisher(
        ({k: kit(x[p]) for k, x in samples.items()} for p in parts), count, batched=True
    )
    for key, values in samples.items():
        np.testing.assert_allclose(read(ewc.fisher[key]), oracle.batch_fisher(values, count), 2e-6)
    assert ewc.fisher_info["samples"] == (count or 23)


def test_batches_that_do_not_fit():
    ewc, batch = ElasticWeightConsolidation(1.0), np.ones((8, 3))
    for second, message in (np.ones((8, 4)), "has shape"), (batch * np.nan, "NaN"):
        with pytest.raises(ValueError, match=f"In batch 1 of the gradients: .*{message}"):
            ewc.compute_fisher([batch, second], batched=True)
    with pytest.raises(ValueError, match="no samples"):
        ewc.compute_fisher([batch[:0]], batched=True)
    assert ewc.fisher is None
    ewc.compute_fisher([batch, batch])
    with pytest.raises(ValueError, match="pass it batched=True"):
        ewc.consolidate(np.ones(3))

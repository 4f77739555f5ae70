import copy
import json
import pickle
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

from gpu_ewc import ContinualStrategy, DriftSignal, StreamingEWC

from . import oracle
from .kits import EPS, FORMS, MUTABLE, assert_close, dtype_of, np_dtype, only, read, rounded

TRACES = json.loads((Path(__file__).parent / "data" / "reference_traces.json").read_text())


def check_two_steps(kit, rng, shapes, dtypes, forms=("plain",) * 3, single=False):
    """A step before the anchor and one after it, against the oracle."""
    like, as_params, as_gradients = map(kit.form, forms)

    def draw(make, column):
        values = [rounded(rng.normal(size=s), d[column]) for s, d in zip(shapes, dtypes)]
        arrays = [make(v, d[column]) for v, d in zip(values, dtypes)]
        return values, arrays[0] if single else arrays

    def items(arrays):
        return [arrays] if single else arrays

    anchor, start = draw(like, 0)
    ewc = StreamingEWC(start, 3.0, 0.75, **kit.options)
    first, gradients = draw(as_gradients, 1)
    for result, value in zip(items(ewc.pre_update(start, gradients)), first):
        assert np.array_equal(read(result), value)
    ewc.set_anchor(start)
    (params, moved), (second, gradients) = draw(as_params, 0), draw(as_gradients, 1)
    results = ewc.pre_update(moved, gradients)
    assert results is gradients or not kit.mutable
    assert ewc.backend == kit.backend
    penalty = 0.0
    for i, (dtype, gradient_dtype) in enumerate(dtypes):
        work = "float64" if dtype == "float64" else "float32"
        fisher = oracle.moving_average(0.75, oracle.moving_average(0.75, 0, first[i]), second[i])
        pull = oracle.gradient(3.0, fisher, anchor[i], params[i])
        coarser = max(work, gradient_dtype, key=EPS.get)
        assert_close(items(ewc.fisher)[i], fisher, work)
        assert_close(items(results)[i], second[i] + pull, coarser, abs(second[i]) + abs(pull))
        assert np.array_equal(read(items(moved)[i]), params[i])
        assert np.array_equal(read(items(ewc.anchor)[i]), anchor[i])
        actual = [dtype_of(items(x)[i]) for x in (ewc.fisher, ewc.anchor, results)]
        assert actual == [work, dtype, gradient_dtype]
        penalty += oracle.penalty(3.0, fisher, anchor[i], params[i])
    value = ewc.penalty(moved)
    assert type(value) is float
    assert value == pytest.approx(penalty, rel=1e-6, abs=0)


@pytest.mark.parametrize("single", [True, False])
@pytest.mark.parametrize(
    "dtypes",
    [
        *((d, d) for d in EPS),
        ("float32", "bfloat16"),
        ("float32", "float64"),
        ("float64", "float16"),
    ],
    ids="-".join,
)
def test_steps_match_the_oracle(kit, rng, dtypes, single):
    check_two_steps(kit, rng, [(67, 131)], [dtypes], single=single)


@pytest.mark.parametrize("single", [True, False])
@pytest.mark.parametrize("shape", [(), (0,), (3, 0), (1,), (3, 1, 5)])
def test_odd_shapes(kit, rng, shape, single):
    check_two_steps(kit, rng, [shape], [("float32", "float32")], single=single)


@only(*MUTABLE)
@given(
    shapes=st.lists(array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=9), min_size=1),
    forms=st.tuples(*[st.sampled_from(FORMS)] * 3),
    single=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_any_shapes_in_any_layouts(kit, shapes, forms, single, seed):
    rng = np.random.default_rng(seed)
    shapes = shapes[:1] if single else shapes
    names = [d for d in ("float32", "float64", "bfloat16") if d not in kit.lacks]
    dtypes = [(str(rng.choice(names)),) * 2 for _ in shapes]
    check_two_steps(kit, rng, shapes, dtypes, forms, single)


@pytest.mark.parametrize("form", FORMS)
def test_arrays_large_enough_for_threads(kit, rng, form):
    shapes = [(701, 811), (3,), (66_000,)]
    check_two_steps(kit, rng, shapes, [("float32", "float32")] * 3, ("plain", "plain", form))


@pytest.mark.parametrize("trace", TRACES["streaming"])
def test_reference_traces(kit, trace):
    def array(values):
        return kit(values, "float64")

    like = array(np.zeros(trace["n_params"]))
    ewc = StreamingEWC(like, trace["ewc_lambda"], trace["fisher_alpha"], **kit.options)
    for step in trace["steps"]:
        params = array(step["params"])
        if step["call"] == "pre_update":
            result = ewc.pre_update(params, array(step["gradients"]))
            np.testing.assert_allclose(read(result), step["gradients_after"], rtol=1e-12)
        elif step["call"] == "on_drift":
            ewc.on_drift(params, DriftSignal[step["signal"]])
        else:
            getattr(ewc, step["call"])(*([] if step["call"] == "reset" else [params]))
        np.testing.assert_allclose(read(ewc.fisher), step["fisher"], rtol=1e-12)
        assert read(ewc.anchor).tolist() == step["anchor"]
        assert ewc.penalty(params) == pytest.approx(step["penalty"], rel=1e-12)
        assert (ewc.n_updates, ewc.is_initialized) == (step["n_updates"], step["is_initialized"])


def test_a_count_makes_flat_float64_state():
    ewc = StreamingEWC(np.int64(3))
    assert isinstance(ewc, ContinualStrategy)
    assert (ewc.n_params, ewc.ewc_lambda, ewc.fisher_alpha, ewc.held_fisher) == (3, 1, 0.99, None)
    for state in ewc.fisher, ewc.anchor:
        assert (state.dtype, state.tolist()) == (np.float64, [0, 0, 0])


def test_dicts_match_by_key_and_containers_come_back(kit):
    ewc = StreamingEWC({"a": kit([1.0]), "b": kit([2.0])}, 1.0, 0.0, **kit.options)
    ewc.set_anchor({"b": kit([2.0]), "a": kit([1.0])})
    result = ewc.pre_update({"b": kit([4.0]), "a": kit([1.0])}, {"b": kit([3.0]), "a": kit([5.0])})
    assert [(key, read(array).item()) for key, array in result.items()] == [("b", 21), ("a", 5)]
    assert list(ewc.fisher) == ["a", "b"]
    ewc = StreamingEWC((kit([1.0]), kit([2.0])), **kit.options)
    assert type(ewc.fisher) is tuple
    assert type(ewc.pre_update(ewc.anchor, (kit([1.0]), kit([2.0])))) is tuple


def test_plain_numbers_and_generators_are_read(kit):
    ewc = StreamingEWC(kit([0.0, 0.0]), 2.0, 0.0, **kit.options)
    ewc.set_anchor([1, 0.1])
    assert read(ewc.pre_update([2, 0.1], kit([3.0, 3.0]))).tolist() == [21, 3]
    assert ewc.penalty((2, 0.1)) == 9
    arrays = [kit([1.0]), kit([1.0, 2.0])]
    ewc = StreamingEWC(iter(arrays), **kit.options)
    assert (ewc.n_params, ewc.penalty(iter(arrays))) == (3, 0)


def test_a_gradient_of_none_is_skipped(kit):
    params = [kit([1.0]), kit([1.0, 1.0])]
    ewc = StreamingEWC(params, 1.0, 0.5, **kit.options)
    ewc.set_anchor([kit([0.0]), kit([0.0, 0.0])])
    assert read(ewc.pre_update(params, [None, kit([2.0, 4.0])])[1]).tolist() == [4, 12]
    assert ewc.pre_update(params, [kit([2.0]), None])[1] is None
    assert ewc.pre_update(params, [None, None]) == [None, None]
    assert [read(f).tolist() for f in ewc.fisher] == [[2], [2, 8]]


@only(*MUTABLE)
@pytest.mark.parametrize("listed", ["twice", "first", "second"])
def test_a_tied_array_counts_once(kit, listed):
    weight, gradient = kit([1.0, 1.0]), kit([2.0, 4.0])
    params = {"embed": weight, "head": weight[...]}
    ewc = StreamingEWC(params, 1.0, 0.5, **kit.options)
    ewc.set_anchor(dict.fromkeys(params, kit([0.0, 0.0])))
    embed = None if listed == "second" else gradient
    ewc.pre_update(params, {"embed": embed, "head": None if listed == "first" else gradient[...]})
    assert read(gradient).tolist() == [4, 12]
    assert (ewc.n_params, ewc.penalty(params), read(ewc.fisher["head"]).tolist()) == (2, 5, [2, 8])
    with pytest.raises(ValueError, match="one tied parameter"):
        ewc.pre_update(params, {"embed": gradient, "head": kit([2.0, 4.0])})


@only("jax")
def test_equal_immutable_arrays_are_not_tied(kit):
    assert StreamingEWC([kit([0.0])] * 2).n_params == 2


@only(*MUTABLE)
def test_the_anchor_is_a_copy(kit):
    params = kit([1.0, 2.0])
    ewc = StreamingEWC(params, **kit.options)
    ewc.set_anchor(params)
    params += 1
    assert read(ewc.anchor).tolist() == [1, 2]


def test_the_anchor_widens_rather_than_rounds(kit):
    ewc = StreamingEWC(kit([0.0], "bfloat16"), **kit.options)
    ewc.set_anchor(kit([1 + 2.0**-20]))
    assert read(ewc.anchor).item() == 1 + 2.0**-20


@pytest.mark.parametrize("alpha", [0.0, 0.5, 1.0])
def test_an_overflowed_gradient_leaves_its_fisher_entry(kit, alpha):
    params = kit(np.ones(5))
    ewc = StreamingEWC(params, 1.0, alpha, **kit.options)
    ewc.set_anchor(kit(np.zeros(5)))
    ewc.pre_update(params, kit(np.full(5, 2.0)))
    before = read(ewc.fisher)
    result = read(ewc.pre_update(params, kit([np.inf, -np.inf, np.nan, 1e30, 4.0])))
    assert read(ewc.fisher).tolist() == [*before[:4], alpha * before[4] + (1 - alpha) * 16]
    assert np.isfinite(result).tolist() == [False, False, False, True, True]


@pytest.mark.parametrize(("dtype", "size"), [("bfloat16", 1.0), ("float16", 1e-4)])
def test_the_fisher_of_16_bit_gradients_converges(kit, dtype, size):
    params, gradients = kit([0.0], dtype), kit([size], dtype)
    ewc = StreamingEWC(params, fisher_alpha=0.999, **kit.options)
    for _ in range(400):
        ewc.pre_update(params, gradients)
    expected = rounded(size, dtype) ** 2 * (1 - 0.999**400)
    assert read(ewc.fisher).item() == pytest.approx(expected, rel=1e-4, abs=0)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_results_round_to_nearest_even(kit, dtype):
    # Every 16-bit value, plus pulls of a quarter, a half and three quarters of its last place.
    with np.errstate(all="ignore"):
        values = np.arange(1 << 16, dtype=np.uint16).view(np_dtype(dtype)).astype(np.float64)
        values = np.tile(values[~((abs(values) < 1e-30) | (abs(values) > 1e18))], 3)
        last_place = np.nan_to_num(2 ** np.floor(np.log2(abs(values))) * 2 * EPS[dtype])
        pulls = last_place * np.repeat([0.25, 0.5, 0.75], len(values) // 3)
        expected = rounded(values + pulls, dtype)
    ewc = StreamingEWC(kit(pulls), 1.0, 0.0, hold_fisher=True, **kit.options)
    ewc.pre_update(kit(pulls), kit(np.ones_like(pulls)))
    ewc.set_anchor(kit(np.zeros_like(pulls)))
    np.testing.assert_array_equal(read(ewc.pre_update(kit(pulls), kit(values, dtype))), expected)


def test_a_decayed_fisher_reaches_zero_and_not_a_subnormal(kit):
    params = kit([0.0])
    ewc = StreamingEWC(params, fisher_alpha=0.9, **kit.options)
    ewc.pre_update(params, kit([1e-18]))
    assert read(ewc.fisher).item() > 0
    for _ in range(25):
        ewc.pre_update(params, kit([0.0]))
    assert read(ewc.fisher).item() == 0


def test_hold_fisher_adds_up_regimes_and_restarts(kit, rng):
    ewc = StreamingEWC(kit(np.zeros(9)), 2.0, 0.5, hold_fisher=True, **kit.options)
    held, anchor = np.zeros(9), np.zeros(9)
    for _ in range(3):
        running = np.zeros(9)
        for params, gradients in rounded(rng.normal(size=(3, 2, 9))):
            pull = oracle.gradient(2.0, held, anchor, params)
            result = ewc.pre_update(kit(params), kit(gradients))
            assert_close(result, gradients + pull, scale=abs(gradients) + abs(pull))
            running = oracle.moving_average(0.5, running, gradients)
        assert_close(ewc.fisher, running)
        assert ewc.penalty(kit(params)) == pytest.approx(oracle.penalty(2.0, held, anchor, params))
        ewc.on_drift(kit(params), DriftSignal.DRIFT)
        held, anchor = held + running, params
        assert_close(ewc.held_fisher, held)
        assert not read(ewc.fisher).any()
    ewc.reset()
    assert not read(ewc.held_fisher).any()


@only("numpy", "torch", "jax", "gpu-cupy", "gpu-torch")
@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_has_its_own_state(kit, clone):
    ewc = StreamingEWC(kit([0.0]), fisher_alpha=0.5)
    ewc.pre_update([0], kit([2.0]))
    twin = clone(ewc)
    twin.pre_update([0], kit([2.0]))
    assert (read(ewc.fisher).item(), read(twin.fisher).item()) == (2, 3)

"""`gpu_ewc.jax` against float64 NumPy, and with the libraries that build JAX models."""

import functools
import itertools
from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import linen, nnx, serialization
from flax.training.train_state import TrainState
from hypothesis import given
from hypothesis import strategies as st
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import gpu_ewc.torch
from gpu_ewc import ElasticWeightConsolidation, StreamingEWC
from gpu_ewc import jax as ewc
from gpu_ewc.jax import fisher as estimator

from . import oracle


def tree(flat, dtype=jnp.float32):
    """Ten numbers as nested parameters."""
    flat = jnp.asarray(flat, dtype)
    return {"a": {"w": flat[:6].reshape(2, 3), "b": flat[6]}, "z": [flat[7:9], flat[9:]]}


def flat(params):
    parts = params["a"]["w"], params["a"]["b"], *params["z"]
    return np.concatenate([np.asarray(x, float).ravel() for x in parts])


def close(actual, expected, tolerance=1e-5):
    np.testing.assert_allclose(np.asarray(actual, float), expected, tolerance, tolerance)


def traits(state):
    return jax.tree.map(lambda x: (x.shape, x.dtype, x.weak_type), state)


@pytest.mark.parametrize(
    ("mode", "decay"), [("replace", 1), ("online", 1), ("online", 0.5), ("separate", 1)]
)
@pytest.mark.parametrize("compiled", [False, True])
@given(seed=st.integers(0, 999), count=st.integers(0, 3))
def test_the_modes(mode, decay, compiled, seed, count):
    rng, tx = np.random.default_rng(seed), ewc.protect(3.0, mode=mode, decay=decay)
    fishers = rng.random((count, 10)) * (rng.random((count, 10)) < 0.8)
    anchors, (weights, gradients) = rng.normal(size=(count, 10)), rng.normal(size=(2, 10))
    state = first = tx.init(tree(gradients))
    for fisher, anchor in zip(fishers, anchors):
        consolidate = jax.jit(ewc.consolidate) if compiled else ewc.consolidate
        state = consolidate(state, tree(anchor), tree(fisher))
    terms = list(zip(fishers, anchors))
    if mode != "separate" and count:
        kept = (decay * (mode == "online")) ** np.arange(count)[::-1]
        terms = [(kept @ fishers, anchors[-1])]
    pull = sum(oracle.gradient(3, *term, weights) for term in terms)
    close(flat(tx.update(tree(gradients), state, tree(weights))[0]), gradients + pull)
    close(ewc.penalty(state, tree(weights)), sum(oracle.penalty(3, *x, weights) for x in terms))
    close(flat(jax.grad(ewc.penalty, 1)(state, tree(weights))), pull)
    assert traits(state) == traits(first)


@pytest.mark.parametrize("hold", [False, True])
@pytest.mark.parametrize("rate", [None, 0.1, lambda step: 0.1 / (1 + step)])
def test_the_streaming_rule(rng, hold, rate):
    tx = ewc.stream(2.0, 0.75, hold_fisher=hold, learning_rate=rate)
    state, update = tx.init(tree(np.ones(10))), jax.jit(tx.update)
    running, held, anchor = np.zeros(10), np.zeros(10), None
    for step, (weights, gradients) in enumerate(rng.normal(size=(7, 2, 10))):
        result, state = update(tree(gradients), state, tree(weights))
        running = oracle.moving_average(0.75, running, gradients)
        stiffness = 2 * (held if hold else running) * (anchor is not None)
        pull = 0 if anchor is None else stiffness * (weights - anchor)
        size = rate(step) if callable(rate) else rate or 0
        close(flat(result), (gradients + pull) / (1 + size * stiffness))
        if step in (1, 4):
            state, anchor = ewc.consolidate(state, tree(weights)), weights
            held, running = held + running, running * (not hold)
    close(ewc.penalty(state, tree(weights)), oracle.penalty(1, stiffness, anchor, weights))


def test_sgd_is_stable_at_any_strength_with_its_rate():
    tx, params = optax.chain(ewc.protect(1e9, learning_rate=0.5), optax.sgd(0.5)), jnp.ones(2)
    state = ewc.consolidate(tx.init(params), params, jnp.array([1.0, 0.0]))
    for _ in range(30):
        updates, state = tx.update(params - 5, state, params)
        params = optax.apply_updates(params, updates)
    close(params, [1, 5])


@pytest.mark.parametrize("sharded", [False, True])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("streams", [False, True])
def test_a_step_that_was_compiled_earlier_is_protected(tmp_path, sharded, dtype, streams):
    def step(params, state):
        traces.append(0)
        updates, state = tx.update(jax.tree.map(jnp.ones_like, params), state, params)
        return optax.apply_updates(params, updates), state

    traces, params = [], {"w": jnp.zeros((8, 3), dtype), "b": jnp.zeros(3, dtype)}
    if sharded:
        mesh = Mesh(jax.devices("cpu"), ["rows"])
        specs = {"w": PartitionSpec("rows"), "b": PartitionSpec()}
        params = jax.device_put(params, {k: NamedSharding(mesh, x) for k, x in specs.items()})
    own = ewc.stream(4.0, 0.0, hold_fisher=True) if streams else ewc.protect(4.0)
    tx, step = (
        optax.chain(optax.clip(9), own, optax.sgd(0.125)),
        jax.jit(step, donate_argnums=(0, 1)),
    )
    params, state = step(*step(params, tx.init(params)))
    before, layout = len(traces), jax.tree.map(lambda x: x.sharding, state)
    fisher = {"w": np.ones((8, 3)), "b": np.ones(3)}
    state = ewc.consolidate(state, params, *[fisher][streams:])
    ewc.save(state, tmp_path / "state")
    state = ewc.load(state, tmp_path / "state")
    assert jax.tree.map(lambda x: x.sharding, state) == layout
    for _ in range(12):
        params, state = step(params, state)
    close(params["w"], -0.25 - 1 / 4, 1e-2)
    assert (len(traces), params["w"].dtype, state[1].fisher["w"].dtype) == (
        before,
        dtype,
        "float32",
    )
    assert len({str(x.index) for x in state[1].fisher["w"].addressable_shards}) == (
        4 if sharded else 1
    )


def test_float64_and_a_narrow_fisher():
    with jax.enable_x64():
        params = jnp.array([1 + 1e-12])
        state = ewc.consolidate(ewc.protect(2.0).init(params), params, jnp.ones(1))
        assert float(ewc.penalty(state, jnp.ones(1))) == pytest.approx(1e-24, rel=1e-3, abs=0)
    state = ewc.protect(2.0, fisher_dtype=jnp.bfloat16).init(params := jnp.ones(1))
    state = ewc.consolidate(state, params, 3 * params)
    assert (state.fisher.dtype, ewc.penalty(state, 3 * params)) == ("bfloat16", 12)


def test_parts_for_some_of_the_parameters_and_a_new_strength():
    rules = {"a": ewc.protect(2.0), "z": optax.chain(ewc.protect(10.0), optax.scale(-1))}
    tx = optax.MultiSteps(optax.multi_transform(rules, {"a": "a", "z": "z"}), 1)
    state = ewc.consolidate(tx.init(tree(np.zeros(10))), tree(np.zeros(10)), tree(np.ones(10)))
    close(flat(tx.update(tree(np.zeros(10)), state, tree(np.ones(10)))[0]), [2] * 7 + [-10] * 3)
    close(ewc.penalty(state, tree(np.ones(10))), 7 + 15)
    state = optax.tree_utils.tree_set(state, ewc_lambda=jnp.float32(1))
    close(ewc.penalty(state, tree(np.ones(10))), 5)
    with pytest.raises(ValueError, match="2 EWC states"):
        ewc.state_dict(state)


ONES = tree(np.ones(10))


def test_injected_settings_and_a_line_search():
    @optax.inject_hyperparams
    def sgd(strength, rate):
        return optax.chain(ewc.protect(strength, learning_rate=rate), optax.sgd(rate))

    tx, zeros = sgd(optax.linear_schedule(0, 8, 2), 0.5), tree(np.zeros(10))
    state = ewc.consolidate(tx.init(zeros), zeros, ONES)
    for strength in 0, 4, 8:
        updates, state = jax.jit(tx.update)(zeros, state, ONES)
        close(flat(updates), -0.5 * strength / (1 + 0.5 * strength))
        close(ewc.penalty(state, ONES), 5 * strength)
    tx = optax.chain(ewc.protect(1.0), optax.lbfgs())
    with pytest.raises(ValueError, match="line search"):
        tx.update(ONES, tx.init(ONES), ONES, value=0.0, grad=ONES, value_fn=lambda _: 0.0)


@pytest.mark.parametrize(
    ("params", "fisher", "error", "message"),
    [
        (ONES, None, TypeError, "needs this task's Fisher"),
        (ONES, tree(-np.eye(10)[7]), ValueError, "fisher, at z.0, holds a negative"),
        (ONES, tree(np.zeros(10)), ValueError, "zero everywhere"),
        (ONES, {**ONES, "new": jnp.ones(1)}, ValueError, "fisher has new, but the state has not"),
        (ONES, tree(np.full(10, 3e38)), ValueError, "would overflow"),
        (tree(np.full(10, np.nan)), ONES, ValueError, "params, at a.b, holds NaN"),
        ({"params": ONES}, ONES, ValueError, "no floating-point array at a.b.*is params.a.b"),
        (ONES, {**ONES, "z": [jnp.ones(1)] * 2}, ValueError, r"fisher has shape \(1,\) at z.0"),
    ],
)
def test_a_bad_task(params, fisher, error, message):
    state = ewc.consolidate(ewc.protect(1.0).init(ONES), ONES, tree(np.full(10, 1e38)))
    with pytest.raises(error, match=message):
        ewc.consolidate(state, params, fisher)


def test_other_mistakes():
    tx, state = ewc.protect(1.0), ewc.stream(hold_fisher=True).init(ONES)
    for call, message in [
        (lambda: ewc.protect(-1), "ewc_lambda must be"),
        (lambda: ewc.protect(1, mode="replace", decay=0.5), "needs mode"),
        (lambda: ewc.stream(1, 2), "fisher_alpha must be"),
        (lambda: tx.init({"steps": jnp.arange(2)}), "no floating-point array"),
        (lambda: tx.init({"w": jnp.ones(2, jnp.complex64)}), "w has dtype complex64"),
        (lambda: tx.update(ONES, tx.init(ONES)), "needs the parameters"),
        (lambda: ewc.consolidate(optax.adam(1).init(ONES), ONES, ONES), "holds no EWC state"),
        (lambda: ewc.consolidate(state, ONES, ONES), "has its own Fisher"),
        (lambda: ewc.consolidate(state, ONES), "zero everywhere"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
    spoilt = jax.jit(ewc.consolidate)(tx.init(ONES), ONES, tree(-np.ones(10)))
    assert np.isnan(flat(tx.update(ONES, spoilt, ONES)[0])).all()


# ---- Checkpoints


@pytest.mark.parametrize(("mode", "decay"), [("replace", 1), ("online", 0.9), ("separate", 1)])
def test_tasks_go_to_the_core_and_back(rng, tmp_path, mode, decay):
    tx, weights = ewc.protect(0.3, mode=mode, decay=decay), tree(rng.normal(size=10))
    state = tx.init(weights)
    assert not ewc.load_state_dict(state, ewc.state_dict(state)).anchored
    for fisher, anchor in rng.random((2, 2, 10)):
        state = ewc.consolidate(state, tree(anchor), tree(fisher))
    ewc.save(state, tmp_path / "jax")
    (core := ElasticWeightConsolidation(0)).load(tmp_path / "jax")
    assert (core.ewc_lambda, core.mode, core.decay) == (0.3, mode, decay)
    close(core.penalty(weights), float(ewc.penalty(state, weights)))
    core.save(tmp_path / "core")
    fresh = ewc.protect(9.0, mode="separate" if mode == "separate" else "online").init(weights)
    for back in ewc.load(fresh, tmp_path / "core"), ewc.load_state_dict(fresh, core.state_dict()):
        assert eqx.tree_equal(back, state) and traits(back) == traits(state)
    other = ewc.protect(1.0, mode="online" if mode == "separate" else "separate")
    with pytest.raises(ValueError, match=f'protect.mode="{mode}"'):
        ewc.load(other.init(weights), tmp_path / "core")


@pytest.mark.parametrize("hold", [False, True])
@pytest.mark.parametrize("params", [jnp.ones(2), [jnp.ones(2, jnp.bfloat16)], ONES])
def test_a_stream_goes_to_the_core_and_back(hold, params):
    tx, moved = ewc.stream(2.0, 0.9, hold_fisher=hold), jax.tree.map(lambda x: 3 * x, params)
    state = ewc.consolidate(tx.update(params, tx.init(params), params)[1], params)
    (core := StreamingEWC(params)).load_state_dict(ewc.state_dict(state))
    assert (core.fisher_alpha, core.n_updates) == (0.9, 1)
    close(core.penalty(moved), float(ewc.penalty(state, moved)))
    assert eqx.tree_equal(ewc.load_state_dict(tx.init(moved), core.state_dict()), state)
    with pytest.raises(ValueError, match=f"hold_fisher={hold}"):
        ewc.load_state_dict(ewc.stream(hold_fisher=not hold).init(params), core.state_dict())


def test_a_state_goes_into_a_model_that_has_grown_but_not_shrunk():
    tx, small = ewc.protect(2.0), {"head": jnp.ones(2)}
    saved = ewc.state_dict(ewc.consolidate(tx.init(small), small, small))
    grown = {"head": jnp.full(3, 5.0), "new": jnp.ones(4)}
    assert ewc.penalty(ewc.load_state_dict(tx.init(grown), saved), grown) == 2 * 16
    with pytest.raises(ValueError, match=r"shape \(2,\) in the checkpoint"):
        ewc.load_state_dict(tx.init({"head": jnp.ones(1)}), saved)


def test_a_pytorch_models_state_loads_where_the_names_agree():
    theirs = gpu_ewc.torch.EWC(model := torch.nn.Sequential(torch.nn.Linear(3, 2)), 2.0)
    theirs.consolidate([torch.randn(4, 3)])
    model[0].weight.data += 1
    params = [{name: jnp.array(p.tolist()) for name, p in model[0].named_parameters()}]
    state = ewc.load_state_dict(ewc.protect(1.0).init(params), theirs.state_dict())
    close(ewc.penalty(state, params), theirs.penalty().item())


# ---- The Fisher


def log_likelihood(params, batch):
    x, y = batch
    return -optax.softmax_cross_entropy_with_integer_labels(x @ params["w"] + params["b"], y)


def softmax_fisher(w, b, x, y):
    odds = np.exp(x @ w + b)
    errors = (np.eye(len(b))[y] - odds / odds.sum(1, keepdims=True)) ** 2
    return {"w": (x**2).T @ errors / len(x), "b": errors.mean(0)}


@pytest.fixture
def problem(rng):
    params = {"w": rng.normal(size=(4, 3)), "b": rng.normal(size=3)}
    return params, rng.normal(size=(300, 4)), rng.integers(3, size=300)


@pytest.mark.parametrize(
    "ends", [[300], [1, 1, 7, 200, 300], [64, 128, 133, 300], range(2, 301, 2)]
)
@pytest.mark.parametrize("convert", [np.asarray, jnp.asarray, torch.tensor])
def test_the_fisher_at_any_batch_sizes(problem, ends, convert):
    params, x, y = problem
    batches = ((convert(x[a:b]), convert(y[a:b])) for a, b in itertools.pairwise([0, *ends]))
    fisher = ewc.diagonal_fisher(log_likelihood, params, batches)
    jax.tree.map(close, fisher, softmax_fisher(*params.values(), x, y))


def test_the_fisher_of_sharded_bfloat16_parameters_on_an_endless_stream(problem):
    params, x, y = problem
    mesh = Mesh(jax.devices("cpu"), ["rows"])
    rows, everywhere = (NamedSharding(mesh, PartitionSpec(*axes)) for axes in (["rows"], []))
    narrow = jax.tree.map(lambda p: jnp.asarray(p, jnp.bfloat16), params)
    narrow = jax.device_put(narrow, {"w": rows, "b": everywhere})
    batches = itertools.repeat(jax.device_put((x, y), rows))
    fisher = ewc.diagonal_fisher(log_likelihood, narrow, batches, max_samples=100)
    expected = softmax_fisher(*params.values(), x[:100], y[:100])
    jax.tree.map(functools.partial(close, tolerance=1e-2), fisher, expected)
    assert fisher["w"].dtype == "float32" and fisher["w"].sharding.is_equivalent_to(rows, 2)


@pytest.mark.parametrize(("budget", "most"), [(1 << 28, 128), (600, 10), (1, 1)])
def test_the_fisher_takes_few_samples_at_a_time(problem, monkeypatch, budget, most):
    def counting(call, sums, weights, rows, *rest):
        sizes.append(len(rows[0]))
        return original(call, sums, weights, rows, *rest)

    (params, x, y), sizes, original = problem, [], estimator._with_squares
    monkeypatch.setattr(estimator, "_BYTES", budget)
    monkeypatch.setattr(estimator, "_with_squares", counting)
    fisher = ewc.diagonal_fisher(log_likelihood, params, [(x, y)])
    jax.tree.map(close, fisher, softmax_fisher(*params.values(), x, y))
    assert most / 2 < max(sizes) <= most


def test_layers_whose_gradients_are_and_are_not_outer_products(rng):
    def function(p, x):
        hidden = jnp.tanh(x[:, 0] @ p["square"].T) @ p["twice"] @ p["twice"]
        grouped = jnp.einsum("ngi,goi->ngo", x + hidden[:, None], p["grouped"])
        mixed = jnp.einsum("ngo,ogk->nk", jnp.tanh(grouped @ p["rows"]), p["mixed"])
        return (mixed @ p["vector"].astype(jnp.float32)) ** 2

    shapes = {"square": (3, 3), "twice": (3, 3), "grouped": (3, 3, 3), "rows": (3, 3)}
    shapes |= {"mixed": (3, 3, 3), "vector": (3,), "unused": (3,)}
    params = {name: jnp.asarray(rng.normal(size=shape) / 2) for name, shape in shapes.items()}
    x = rng.normal(size=(8, 3, 3))
    with jax.enable_x64():
        gradients = jax.jacrev(function)(jax.tree.map(lambda p: p.astype(float), params), x)
        expected = {name: oracle.batch_fisher(np.array(g)) for name, g in gradients.items()}
    for sizes in [3, 6], [1], []:
        jax.tree.map(close, ewc.diagonal_fisher(function, params, np.split(x, sizes)), expected)


@pytest.mark.parametrize("kind", [int, np.float32, np.atleast_1d, jnp.atleast_1d, "jit"])
def test_what_the_function_closes_over_may_change_between_calls(kind):
    def function(params, x):
        return (factor() if kind == "jit" else factor) * (x @ params)

    for value in 1, 2, 3:
        factor = jax.jit(lambda c=jnp.full(1, value): c) if kind == "jit" else kind(value)  # noqa: B008
        close(ewc.diagonal_fisher(function, jnp.zeros(2), [np.ones((3, 2))]), value**2)


def test_labels_may_be_drawn_from_a_key_for_each_sample_but_not_from_one(problem):
    def drawing(params, batch):
        logits = batch[0] @ params["w"] + params["b"]
        draw = jax.vmap(jax.random.categorical) if batch[1].ndim else jax.random.categorical
        return log_likelihood(params, (batch[0], draw(batch[1], logits)))

    (params, x, _), keys = problem, jax.random.split(jax.random.key(0), 300)
    y = jax.vmap(jax.random.categorical)(keys, jnp.asarray(x @ params["w"] + params["b"]))
    close(
        ewc.diagonal_fisher(drawing, params, [(x, keys)])["b"],
        softmax_fisher(*params.values(), x, y)["b"],
    )
    with pytest.raises(ValueError, match="from one key"):
        ewc.diagonal_fisher(drawing, params, [(x, keys[0])])


def test_a_batch_may_have_scalars_and_text(problem):
    def scaled(params, batch):
        return batch["scale"] * log_likelihood(params, batch[batch["part"]])

    params, x, y = problem
    fisher = ewc.diagonal_fisher(
        scaled, params, [{"a": (x, y), "part": "a", "scale": np.float32(2)}]
    )
    close(fisher["b"], 4 * softmax_fisher(*params.values(), x, y)["b"])


@pytest.mark.parametrize(
    ("function", "batches", "message"),
    [
        (lambda p, b: log_likelihood(p, b).mean(), lambda x, y: [(x, y)], r"returned shape \(\)"),
        (
            lambda p, b: log_likelihood(p, (b[0] - b[0].mean(0), b[1])),
            lambda x, y: [(x, y)],
            "alone",
        ),
        (log_likelihood, lambda x, y: (x, y), r"pass \[batch\]"),
        (log_likelihood, lambda x, y: [(x, y[:9])], r"lengths \[9, 300\]"),
        (log_likelihood, lambda x, y: [(x[:0], y[:0])], "no samples"),
        (log_likelihood, lambda x, y: [(x, y), (x * np.nan, y)], "gradient of b.*not finite"),
    ],
)
def test_a_fisher_that_would_be_wrong_is_refused(problem, function, batches, message):
    with pytest.raises((TypeError, ValueError), match=message):
        ewc.diagonal_fisher(function, problem[0], batches(*problem[1:]))


# ---- Libraries


class Library(NamedTuple):
    """A linear layer with SGD. `step` trains it on no data, so that only the penalty moves it."""

    params: object
    apply: object
    get: object
    set: object
    step: object
    matrix: object


def with_linen(tx):
    model = linen.Dense(3)
    box = [
        TrainState.create(apply_fn=None, params=model.init(jax.random.key(0), np.ones(4)), tx=tx)
    ]
    step = jax.jit(lambda state, gradients: state.apply_gradients(grads=gradients))

    def put(state):
        box[0] = serialization.from_bytes(box[0], serialization.to_bytes(state))

    return Library(
        lambda: box[0].params,
        model.apply,
        lambda: box[0],
        put,
        lambda gradients: put(step(box[0], gradients)),
        lambda params: params["params"]["kernel"],
    )


def with_nnx(tx):
    model = nnx.Linear(4, 3, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
    step = nnx.jit(lambda model, optimizer, gradients: optimizer.update(model, gradients))
    return Library(
        lambda: nnx.state(model, nnx.Param),
        lambda params, x: nnx.merge(nnx.graphdef(model), params)(x),
        lambda: optimizer.opt_state,
        functools.partial(setattr, optimizer, "opt_state"),
        functools.partial(step, model, optimizer),
        lambda params: params["kernel"][...],
    )


def with_equinox(tx):
    model = eqx.nn.MLP(4, 3, 1, 0, key=jax.random.key(0))  # with functions among its leaves
    box = {"model": model, "state": tx.init(eqx.filter(model, eqx.is_array))}

    @eqx.filter_jit
    def step(model, state, gradients):
        updates, state = tx.update(eqx.filter(gradients, eqx.is_array), state, model)
        return {"model": eqx.apply_updates(model, updates), "state": state}

    return Library(
        lambda: box["model"],
        lambda model, x: jax.vmap(model)(x),
        lambda: box["state"],
        lambda state: box.update(state=state),
        lambda gradients: box.update(step(box["model"], box["state"], gradients)),
        lambda model: model.layers[0].weight.T,
    )


@pytest.mark.parametrize("make", [with_linen, with_nnx, with_equinox])
def test_a_librarys_models(problem, tmp_path, make):
    def log_likelihood(params, batch):
        return -optax.softmax_cross_entropy_with_integer_labels(t.apply(params, batch[0]), batch[1])

    (_, x, y), t = problem, make(optax.chain(ewc.protect(2.0), optax.sgd(0.5)))
    start, b = np.array(t.matrix(t.params())), np.array(t.apply(t.params(), np.zeros((1, 4)))[0])
    fisher = ewc.diagonal_fisher(log_likelihood, t.params(), [(x, y)])
    close(t.matrix(fisher), expected := softmax_fisher(start, b, x, y)["w"])
    ewc.save(ewc.consolidate(t.get(), t.params(), fisher), tmp_path / "first")
    t.set(ewc.consolidate(ewc.load(t.get(), tmp_path / "first"), t.params(), fisher))
    ones = jax.tree.map(jnp.ones_like, fisher)
    t.step(ones), t.step(ones)
    close(t.matrix(t.params()), start - 1 + 0.5 * 2 * (2 * expected) * 0.5)
    assert ewc.penalty(t.get(), t.params()) > 0

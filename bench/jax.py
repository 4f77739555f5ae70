"""`gpu_ewc.jax` beside the same jobs written by hand in JAX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen

from gpu_ewc import jax as ewc

from .runner import OURS, Case

BY_HAND, VMAP, STRENGTH = "by hand", "vmap and a sum", 100.0


class CNN(linen.Module):
    @linen.compact
    def __call__(self, x):
        for width in 16, 32:
            x = linen.relu(linen.Conv(width, (3, 3), 2)(x))
        return linen.Dense(10)(x.reshape(len(x), -1))


class Transformer(linen.Module):
    @linen.compact
    def __call__(self, x):
        for _ in range(4):
            x += linen.SelfAttention(4)(linen.LayerNorm()(x))
            x += linen.Dense(128)(linen.gelu(linen.Dense(512)(linen.LayerNorm()(x))))
        return linen.Dense(10)(x.mean(1))


def mlp(*widths):
    hidden = (layer for width in widths for layer in (linen.Dense(width), linen.relu))
    return linen.Sequential([*hidden, linen.Dense(10)])


#: A model, the shape of a batch, and the batches in a Fisher.
MODELS = {
    "MLP 784-100-100-10, batch 64": (mlp(100, 100), (64, 784), 16),
    "MLP 784-2048-2048-10, batch 16": (mlp(2048, 2048), (16, 784), 2),
    "CNN, batch 64": (CNN(), (64, 28, 28, 1), 16),
    "Transformer, 16 × 32 tokens": (Transformer(), (16, 32, 128), 4),
    "toy": (mlp(4), (3, 2), 2),
}


def problem(name):
    (model, shape, count), rng = MODELS[name], np.random.default_rng(0)
    x, y = rng.normal(size=(count, *shape)), rng.integers(10, size=(count, shape[0]))
    batches = list(zip(jnp.asarray(x), jnp.asarray(y)))

    def log_likelihood(params, batch):
        logits = model.apply(params, batch[0])
        return -optax.softmax_cross_entropy_with_integer_labels(logits, batch[1])

    return log_likelihood, model.init(jax.random.key(0), batches[0][0]), batches


def _for_comparing(tree):
    """It waits for all of the tree, and copies only one small array."""
    return np.array(jax.tree.leaves(jax.block_until_ready(tree))[0])


def steps(name, donated):
    """A whole training step under Adam. By hand, the penalty is a term of the loss."""
    log_likelihood, start, (batch, *_) = problem(name)
    fisher = jax.tree.map(jnp.abs, start)
    anchor = jax.tree.map(lambda x: x + 0.01, start)

    def contestant(tx, prepare, penalty, *constants):
        def step(params, state, batch, *constants):
            def loss(params):
                return penalty(params, *constants) - log_likelihood(params, batch).mean()

            updates, state = tx.update(jax.grad(loss)(params), state, params)
            return optax.apply_updates(params, updates), state

        step = jax.jit(step, donate_argnums=(0, 1) * donated)
        carried = [jax.tree.map(jnp.copy, start), prepare(tx.init(start))]

        def call():
            carried[:] = step(*carried, batch, *constants)
            return _for_comparing(carried[0])

        return call

    def quadratic(params, fisher, anchor):
        terms = jax.tree.map(lambda p, f, a: (f * (p - a) ** 2).sum(), params, fisher, anchor)
        return STRENGTH / 2 * sum(jax.tree.leaves(terms))

    adam = optax.adam(1e-3, eps=1e-3)
    consolidated = functools.partial(ewc.consolidate, params=anchor, fisher=fisher)
    contestants = {
        OURS: contestant(optax.chain(ewc.protect(STRENGTH), adam), consolidated, lambda _: 0),
        BY_HAND: contestant(adam, lambda state: state, quadratic, fisher, anchor),
    }
    operation = "step" if donated else "step, nothing donated"
    return Case(operation, name, contestants, tolerance=1e-4, rounds=30)


def fisher(name):
    log_likelihood, params, batches = problem(name)

    @functools.partial(jax.jit, donate_argnums=0)
    def add(sums, params, batch):
        def one(params, sample):
            return log_likelihood(params, jax.tree.map(lambda x: x[None], sample))[0]

        gradients = jax.vmap(jax.grad(one), (None, 0))(params, batch)
        return jax.tree.map(lambda total, each: total + (each**2).sum(0), sums, gradients)

    def by_hand():
        sums = jax.tree.map(jnp.zeros_like, params)
        for batch in batches:
            sums = add(sums, params, batch)
        return _for_comparing(jax.tree.map(lambda total: total / count, sums))

    def ours():
        return _for_comparing(ewc.diagonal_fisher(log_likelihood, params, batches))

    count = sum(len(y) for _, y in batches)
    return Case(
        "Fisher", f"{name}, {count} samples", {OURS: ours, VMAP: by_hand}, tolerance=1e-4, rounds=5
    )


def cases(device, quick):
    jobs = {
        "step": functools.partial(steps, donated=True),
        "copying step": functools.partial(steps, donated=False),
        "Fisher": fisher,
    }
    names = [name for name in MODELS if (name == "toy") == quick]
    return {f"{key} {x}": functools.partial(job, x) for key, job in jobs.items() for x in names}

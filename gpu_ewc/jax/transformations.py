"""The two Optax transformations, which add the penalty's gradient in every step."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from gpu_ewc import _settings
from gpu_ewc._ops import formulas
from gpu_ewc._ops.formulas import Formula
from gpu_ewc._state.merging import Rule
from gpu_ewc.jax import _trees
from gpu_ewc.jax._states import Part, StreamState, TaskState
from gpu_ewc.jax._trees import Tree

Rate = float | Callable[[Any], Any] | None


def _scalar(value: Any) -> jax.Array:
    return jnp.array(value, jnp.result_type(float))


def _zeros(params: Tree, dtype: Any = None) -> Tree:
    return jax.tree.map(lambda x: jnp.zeros_like(x, dtype or _trees.wide(x)), params)


def _counters() -> tuple[jax.Array, jax.Array]:
    return jnp.zeros((), bool), jnp.zeros((), jnp.int32)


def _step(
    plain: Formula, damped: Formula, rate: Rate, updates: Tree, state: Part, params: Tree
) -> tuple[Tree, list[list[Any]]]:
    """The gradients with the penalty's, and the formula's other results."""
    like, strength = state.anchor, state.ewc_lambda * state.anchored
    columns = [_trees.matching(like, params, "params"), _trees.matching(like, updates, "gradients")]
    own, scalars = [state.fisher, like], tuple[Any, ...]([strength])
    if rate is not None:
        scalars = formulas.damping(strength, rate(state.n_updates) if callable(rate) else rate)
    if isinstance(state, StreamState):
        own += [] if state.held_fisher is None else [state.held_fisher]
        scalars += state.fisher_alpha, 1 - state.fisher_alpha
    columns += map(jax.tree.leaves, own)
    gradients, *others = _trees.run(plain if rate is None else damped, columns, *scalars)
    return _trees.replaced(updates, like, gradients), others


def _number(name: str, value: Any, high: float = math.inf) -> float:
    """`optax.inject_hyperparams` passes traced values in every step, which cannot be checked."""
    return 1.0 if _trees.is_traced(value) else _settings.real(name, value, high)


def _transformation(
    init: Callable[[Tree], Part], step: Callable[..., Any], rate: Rate, **settings: Any
) -> optax.GradientTransformationExtraArgs:
    """Those of the `settings` that are JAX arrays are injected, and replace the state's."""
    if not (rate is None or callable(rate)):
        _number("learning_rate", rate)
    injected = {name: _scalar(x) for name, x in settings.items() if isinstance(x, jax.Array)}

    def update(updates: Tree, state: Any, params: Tree = None, **extra: Any) -> tuple[Tree, Part]:
        if params is None:
            raise ValueError("EWC needs the parameters: call tx.update(gradients, state, params).")
        if "value_fn" in extra:
            raise ValueError(
                "A line search would not see the penalty. Keep the state of ewc.protect outside "
                "this optimizer, and add ewc.penalty(state, params) to the loss."
            )
        updates, state = step(updates, state._replace(**injected), params)
        return updates, state._replace(n_updates=optax.safe_increment(state.n_updates))

    return optax.GradientTransformationExtraArgs(init, update)


def protect(
    ewc_lambda: float,
    *,
    mode: str = "online",
    decay: float = 1.0,
    fisher_dtype: Any = None,
    learning_rate: Rate = None,
) -> optax.GradientTransformation:
    """Add λ·F·(θ − θ*) to the gradients, from the first `consolidate` on.

    Put it before the optimizer in `optax.chain`, and after any clipping.

    Parameters
    ----------
    ewc_lambda : float
        The strength λ. It is kept in the state, where `optax.tree_utils.tree_set` can change it.
    mode, decay, fisher_dtype
        As in `gpu_ewc.ElasticWeightConsolidation`, but `mode` is "online" by default.
    learning_rate : float or schedule, optional
        That of `optax.sgd`. The gradients are then divided by 1 + learning_rate·λF, which keeps the
        minimum and makes the step stable at any λ. Leave it out for Adam and its kin.

    Returns
    -------
    optax.GradientTransformation
        Its state holds F and θ* for each floating-point array of the parameters.

    Raises
    ------
    TypeError, ValueError
        If a setting is out of range.

    Examples
    --------
    >>> from gpu_ewc import jax as ewc
    >>> tx, params = optax.chain(ewc.protect(10.0), optax.sgd(0.01)), {"w": jnp.zeros(2)}
    >>> state = ewc.consolidate(tx.init(params), params, {"w": jnp.array([1.0, 0.0])})
    >>> updates, state = tx.update({"w": jnp.zeros(2)}, state, {"w": jnp.ones(2)})
    >>> [round(x, 3) + 0 for x in updates["w"].tolist()]
    [-0.1, 0.0]
    """
    strength = _number("ewc_lambda", ewc_lambda)
    rule = Rule.checked(mode, _number("decay", decay, 1), fisher_dtype)
    separate = rule.mode == "separate"  # where θ* is a weighted mean, which 16 bits would round

    def init(params: Tree) -> TaskState:
        params = _trees.floats(params)
        # A copy, since the parameters and the state may both be donated.
        anchor = jax.tree.map(lambda x: jnp.array(x, _trees.wide(x) if separate else None), params)
        kept = None if separate else _scalar(rule.decay * rule.accumulates)
        merging = kept, _scalar(0) if separate else None
        fisher = _zeros(params, rule.fisher_dtype)
        return TaskState(fisher, anchor, _scalar(strength), *merging, *_counters())

    def step(updates: Tree, state: TaskState, params: Tree) -> tuple[Tree, TaskState]:
        rules = formulas.add_gradient, formulas.add_proximal
        return _step(*rules, learning_rate, updates, state, params)[0], state

    return _transformation(init, step, learning_rate, ewc_lambda=ewc_lambda)


def stream(
    ewc_lambda: float = 1.0,
    fisher_alpha: float = 0.99,
    *,
    hold_fisher: bool = False,
    learning_rate: Rate = None,
) -> optax.GradientTransformation:
    """F ← αF + (1 − α)g² and then, from the first `consolidate` on, g ← g + λF(θ − θ*).

    Parameters
    ----------
    ewc_lambda, fisher_alpha, hold_fisher
        As in `gpu_ewc.StreamingEWC`.
    learning_rate : float or schedule, optional
        As in `protect`.

    Returns
    -------
    optax.GradientTransformation

    Raises
    ------
    TypeError, ValueError
        If a setting is out of range.

    Examples
    --------
    >>> tx = optax.chain(stream(1e3, hold_fisher=True), optax.adam(1e-3))
    """
    strength, alpha = _number("ewc_lambda", ewc_lambda), _number("fisher_alpha", fisher_alpha, 1)
    holds = _settings.flag("hold_fisher", hold_fisher)

    def init(params: Tree) -> StreamState:
        params = _trees.floats(params)
        arrays = _zeros(params), jax.tree.map(jnp.array, params), _zeros(params) if holds else None
        return StreamState(*arrays, _scalar(strength), _scalar(alpha), *_counters())

    def step(updates: Tree, state: StreamState, params: Tree) -> tuple[Tree, StreamState]:
        rules = formulas.streaming_step, formulas.streaming_proximal
        rules = (formulas.held_step, formulas.held_proximal) if holds else rules
        updates, (fisher,) = _step(*rules, learning_rate, updates, state, params)
        return updates, state._replace(fisher=_trees.with_leaves(state.fisher, fisher))

    return _transformation(
        init, step, learning_rate, ewc_lambda=ewc_lambda, fisher_alpha=fisher_alpha
    )

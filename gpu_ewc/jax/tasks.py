"""Ending a task, and the penalty's value."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

from gpu_ewc._ops import formulas, values
from gpu_ewc.jax import _states, _trees
from gpu_ewc.jax._states import Part, StreamState, TaskState
from gpu_ewc.jax._trees import Tree


def _added(part: TaskState, weights: list[Any], estimate: list[Any]) -> TaskState:
    fisher, anchor = jax.tree.leaves(part.fisher), jax.tree.leaves(part.anchor)
    columns, constant = [estimate, weights, fisher, anchor], part.constant
    if constant is None:
        fisher, anchor, _ = _trees.run(formulas.online_task, [*columns, fisher], part.decay)
    else:
        constant += _trees.total(*_trees.run(formulas.separate_constant, columns))
        fisher, anchor, _ = _trees.run(formulas.separate_task, [*columns, fisher, anchor])
    return part._replace(
        fisher=_trees.with_leaves(part.fisher, fisher),
        anchor=_trees.with_leaves(part.anchor, anchor),
        constant=constant,
    )


def _anchored(part: StreamState, weights: list[Any]) -> StreamState:
    part = part._replace(anchor=_trees.with_leaves(part.anchor, weights))
    if part.held_fisher is None:
        return part
    columns = jax.tree.leaves(part.fisher), jax.tree.leaves(part.held_fisher)
    fisher, held = (
        _trees.with_leaves(part.fisher, x) for x in _trees.run(formulas.hold, columns, 1, 1)
    )
    return part._replace(fisher=fisher, held_fisher=held)


@jax.jit
def _consolidated(part: Part, weights: list[Any], estimate: list[Any]) -> tuple[Part, jax.Array]:
    """The new state, and for each array a row of what `_require` reads."""
    if isinstance(part, TaskState):
        new: Part = _added(part, weights, estimate)
    else:
        new = _anchored(part, weights)
    fisher, rows = jax.tree.leaves(new.stiffness), []
    for weight, given, merged in zip(weights, estimate or fisher, fisher):
        faults = formulas.unless_finite(weight), formulas.unless_fisher(given)
        rows.append([x.any() for x in (*faults, formulas.unless_finite(merged), given)])
    new = new._replace(anchor=jax.tree.map(jnp.copy, new.anchor), anchored=new.anchored | True)
    return new, jnp.array(rows)


_FAULTS = ("params", values.NOT_FINITE), ("fisher", values.NO_FISHER), ("fisher", values.OVERFLOWS)


def _require(part: Part, findings: Any) -> None:
    for path, row in zip(_trees.by_path(part.anchor), findings):
        for found, (what, problem) in zip(row, _FAULTS):
            if found:
                raise ValueError(f"{what}, at {_trees.name(path)}, {problem}")
    learns_later = isinstance(part, StreamState) and part.held_fisher is None
    if not (learns_later or findings[:, -1].any()):
        raise ValueError(values.ZERO)


def _consolidate(params: Tree, fisher: Tree | None, part: Part) -> Part:
    if isinstance(part, TaskState) and fisher is None:
        raise TypeError("protect needs this task's Fisher: consolidate(state, params, fisher).")
    if isinstance(part, StreamState) and fisher is not None:
        raise TypeError("stream has its own Fisher: call consolidate(state, params).")
    known = _trees.by_path(part.anchor, lambda x: x is None or isinstance(x, optax.MaskedNode))
    for path in _trees.by_path(fisher):
        if not any(path[:length] in known for length in range(len(path) + 1)):
            raise ValueError(
                f"fisher has {_trees.name(path)}, but the state has not. {_trees.GROWN}"
            )
    estimate = [] if fisher is None else _trees.matching(part.anchor, fisher, "fisher")
    new: Part
    new, findings = _consolidated(part, _trees.matching(part.anchor, params, "params"), estimate)
    if _trees.is_traced(findings):  # Nothing can be raised, so the next step has to show it.
        spoilt = jnp.where(findings[:, :-1].any(), jnp.nan, new.ewc_lambda)
        return new._replace(ewc_lambda=spoilt)
    _require(part, jax.device_get(findings))
    return _trees.placed_like(new, part)  # type: ignore[no-any-return]


def consolidate(state: Tree, params: Tree, fisher: Tree | None = None) -> Tree:
    """End a task: take in its Fisher, and anchor the parameters.

    Parameters
    ----------
    state : pytree
        The state of an optimizer that has `protect` or `stream` in it, or any tree that holds one.
    params : pytree
        The new θ*.
    fisher : pytree, optional
        In the structure of `params`. `protect` needs it, and `stream` has its own.

    Returns
    -------
    pytree
        A new state with the same structure, dtypes and sharding. A step that has been compiled
        already takes it, and is protected from then on.

    Raises
    ------
    TypeError
        If `fisher` is missing for `protect`, or is given for `stream`.
    ValueError
        If the trees do not fit, a value is not finite, or the Fisher is negative or all zeros.
        Under `jit` values cannot raise, and a negative or non-finite one turns λ into NaN.
    """
    return _states.changed(state, functools.partial(_consolidate, params, fisher))


def penalty(state: Tree, params: Tree) -> jax.Array:
    """The penalty's value. The optimizer adds its gradient, so leave it out of the loss.

    Parameters
    ----------
    state, params : pytree
        As in `consolidate`.

    Returns
    -------
    jax.Array
        λ/2 · Σ F (θ − θ*)², which is 0 until consolidated. It works under `jit` and `grad`.

    Raises
    ------
    ValueError
        If the trees do not fit.
    """
    parts = map(_states.unboxed, _states.parts_of(state))
    return _trees.total([_value(x, _trees.matching(x.anchor, params, "params")) for x in parts])


@jax.jit
def _value(part: Part, weights: list[Any]) -> jax.Array:
    columns = weights, jax.tree.leaves(part.stiffness), jax.tree.leaves(part.anchor)
    total = _trees.total(*_trees.run(formulas.penalty, columns))
    if isinstance(part, TaskState) and part.constant is not None:
        total += part.constant
    return part.ewc_lambda * part.anchored / 2 * total

"""The states of `protect` and `stream`. They hold arrays alone, so any tool can save them."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from gpu_ewc.jax._trees import Tree


class TaskState(NamedTuple):
    fisher: Tree
    anchor: Tree
    ewc_lambda: jax.Array
    #: 0 in "replace" mode. None in "separate" mode, which alone has a `constant`.
    decay: jax.Array | None
    constant: jax.Array | None
    anchored: jax.Array
    n_updates: jax.Array

    @property
    def stiffness(self) -> Tree:
        return self.fisher


class StreamState(NamedTuple):
    fisher: Tree
    anchor: Tree
    held_fisher: Tree | None
    ewc_lambda: jax.Array
    fisher_alpha: jax.Array
    anchored: jax.Array
    n_updates: jax.Array

    @property
    def stiffness(self) -> Tree:
        """The Fisher of the penalty."""
        return self.fisher if self.held_fisher is None else self.held_fisher


Part = TaskState | StreamState


def _is_part(node: Any) -> bool:
    return isinstance(node, Part)


def parts_of(state: Tree) -> list[Part]:
    """Ours, wherever they are in an optimizer's state."""
    if not (found := list(filter(_is_part, jax.tree.leaves(state, _is_part)))):
        raise ValueError(
            "state holds no EWC state. It has to come from an optimizer such as "
            "optax.chain(ewc.protect(100.0), optax.adam(1e-3))."
        )
    return found


def bare(array: Any) -> Any:
    """The array inside any box, such as NNX puts around each leaf of a state."""
    return next(iter(jax.tree.leaves(array)), None)


def unboxed(part: Part) -> Part:
    """The same with a plain array for each scalar."""
    trees = "fisher", "anchor", "held_fisher"
    return type(part)(*(x if key in trees else bare(x) for key, x in part._asdict().items()))


def changed(state: Tree, change: Callable[[Any], Part]) -> Tree:
    """`state` with `change` made to each of our parts, and its structure as it was."""

    def visit(node: Any) -> Any:
        if not _is_part(node):
            return node
        return jax.tree.unflatten(jax.tree.structure(node), jax.tree.leaves(change(unboxed(node))))

    parts_of(state)
    return jax.tree.map(visit, state, is_leaf=_is_part)

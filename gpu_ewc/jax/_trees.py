"""Pytrees matched by their leaves' paths, so that boxes, masks and other leaves do not matter."""

from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import GetAttrKey

from gpu_ewc._ops.formulas import Formula

Tree = Any
Path = tuple[Hashable, ...]
GROWN = "If the model has grown, use load_state_dict(tx.init(params), state_dict(state))."


def is_float(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray) and jnp.issubdtype(leaf.dtype, jnp.floating)


def wide(leaf: Any) -> Any:
    """The dtype of arithmetic and of the Fisher."""
    return jnp.result_type(leaf, jnp.float32)


def floats(tree: Tree) -> Tree:
    """The tree with None for each leaf that is no array of real floats."""

    def kept(path: Any, leaf: Any) -> Any:
        if isinstance(leaf, jax.Array | np.ndarray) and jnp.iscomplexobj(leaf):
            raise TypeError(f"{name(_plain(path))} has dtype {leaf.dtype}, but must be real.")
        return leaf if is_float(leaf) else None

    if not jax.tree.leaves(found := jax.tree.map_with_path(kept, tree)):
        raise ValueError("params holds no floating-point array.")
    return found


def _plain(path: Sequence[Any]) -> Path:
    if path and path[-1] == GetAttrKey("value"):  # NNX hands an array over with or without its box.
        path = path[:-1]
    fields = "key", "idx", "name"
    return tuple(next((getattr(x, f) for f in fields if hasattr(x, f)), str(x)) for x in path)


def by_path(tree: Tree, is_leaf: Any = None) -> dict[Path, Any]:
    return {_plain(path): leaf for path, leaf in jax.tree.leaves_with_path(tree, is_leaf)}


def name(path: Path) -> str:
    return ".".join(map(str, path)) or "the array"


def matching(like: Tree, tree: Tree, what: str) -> list[Any]:
    """For each leaf of `like`, the array at the same place in `tree`."""
    given, found = by_path(tree), []
    for path, own in by_path(like).items():
        if (leaf := given.get(path)) is None or not is_float(leaf):
            first = next((name(p) for p, x in given.items() if is_float(x)), "none")
            raise ValueError(
                f"{what} has no floating-point array at {name(path)}, as the parameters that the "
                f"state was made from had. Its first one is {first}."
            )
        if leaf.shape != own.shape:
            raise ValueError(
                f"{what} has shape {leaf.shape} at {name(path)}, but the state has {own.shape}. "
                + GROWN
            )
        found.append(leaf)
    return found


def with_leaves(like: Tree, leaves: Sequence[Any]) -> Tree:
    """These arrays in the structure and the dtypes of `like`."""
    own, structure = jax.tree.flatten(like)
    return jax.tree.unflatten(structure, [new.astype(old.dtype) for new, old in zip(leaves, own)])


def replaced(tree: Tree, like: Tree, leaves: Sequence[Any]) -> Tree:
    """`tree` with these arrays, in its own dtypes, at the places that `like` has."""
    new = dict(zip(by_path(like), leaves))

    def chosen(path: Any, leaf: Any) -> Any:
        return new[key].astype(leaf.dtype) if (key := _plain(path)) in new else leaf

    return jax.tree.map_with_path(chosen, tree)


def run(formula: Formula, columns: Sequence[Sequence[Any]], *scalars: Any) -> list[list[Any]]:
    """One of the core's formulas on each parameter's arrays. Returns a list for each result."""

    def one(*arrays: Any) -> Any:
        dtype = jnp.result_type(*map(wide, arrays))
        return formula.function(*(jnp.asarray(x, dtype) for x in (*arrays, *scalars)))

    count = len(formula.writes) + formula.sums
    results = list(map(one, *columns))
    return [[each[k] for each in results] for k in range(count)]


def total(terms: Sequence[Any]) -> jax.Array:
    return sum(map(jnp.sum, terms), jnp.zeros((), jnp.float32))


def is_traced(*trees: Tree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def placed_like(new: Tree, old: Tree) -> Tree:
    """`new` on the devices of `old`, so that a compiled step takes it as it is."""

    def place(array: Any, like: Any) -> Any:
        return jax.device_put(array, like.sharding if getattr(like, "committed", False) else None)

    return jax.tree.map(place, new, old)

"""The diagonal Fisher from per-sample gradients, a few samples at a time."""

import functools
import hashlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from gpu_ewc import _settings
from gpu_ewc.jax import _squares, _trees
from gpu_ewc.jax._trees import Tree

_BYTES, _SAMPLES = 1 << 28, 128  # the most of per-sample gradients at a time
_RUN = 64  # pieces in one float32 sum, which keeps it accurate
_COMPARED = 4  # samples that are evaluated both together and alone


class _Frame(NamedTuple):
    """What `jit` cannot trace of a tree. With its two lists of arrays it is the tree again."""

    structure: Any
    #: For each leaf: the index of its list, or else the leaf in a tuple.
    places: tuple[Any, ...]

    def filled(self, *lists: Iterable[Any]) -> Tree:
        arrays = list(map(iter, lists))
        leaves = (x[0] if isinstance(x, tuple) else next(arrays[x]) for x in self.places)
        return self.structure.unflatten(leaves)


def _split(tree: Tree, chosen: Callable[[Any], bool]) -> tuple[_Frame, list[Any], list[Any]]:
    """The frame, the arrays that are `chosen`, and the other arrays."""
    (leaves, structure), places, lists = jax.tree.flatten(tree), list[Any](), ([], [])  # type: ignore[var-annotated]
    for leaf in leaves:
        if hasattr(leaf, "__array__") and not isinstance(leaf, jax.Array):
            leaf = np.asarray(leaf)
        if isinstance(leaf, jax.Array | np.ndarray):
            places.append(0 if chosen(leaf) else 1)
            lists[places[-1]].append(leaf)
        else:
            places.append((leaf,))
    return _Frame(structure, tuple(places)), *lists


class _Call(NamedTuple):
    """The static part of `log_likelihood(params, batch)`."""

    function: Callable[[Tree, Tree], Any]
    params: _Frame
    batch: _Frame
    #: What the function computes just now, so that `jit` notices when that has changed.
    meaning: Hashable = None

    def together(self, weights: Any, rows: Any, others: Any) -> jax.Array:
        params, batch = self.params.filled(weights, others[0]), self.batch.filled(rows, others[1])
        result, count = self.function(params, batch), len(rows[0])
        if (shape := getattr(result, "shape", None)) != (count,):
            found = f"shape {shape}" if shape is not None else f"a {type(result).__name__}"
            raise ValueError(
                f"log_likelihood returned {found} for {count} samples, but must return one value "
                "for each sample. Take no mean over the batch, and sum over any other axis."
            )
        return result  # type: ignore[no-any-return]

    def alone(self, weights: Any, row: Any, others: Any) -> jax.Array:
        return self.together(weights, [x[None] for x in row], others)[0]


class _Same:
    """Equal for the very same array alone."""

    def __init__(self, array: Any) -> None:
        self.array = array

    def __hash__(self) -> int:
        return id(self.array)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and other.array is self.array


def _constants(program: Any) -> Iterator[Hashable]:
    """The arrays that a traced function closes over, which its text leaves out."""
    arrays = list(getattr(program, "consts", ()))
    for equation in program.eqns:
        arrays += [x.val for x in equation.invars if isinstance(x, core.Literal) and np.ndim(x.val)]
        for inner in jax.tree.leaves(list(equation.params.values())):
            if isinstance(inner, core.ClosedJaxpr | core.Jaxpr):
                yield from _constants(inner)
    for x in arrays:
        yield (
            _Same(x)
            if isinstance(x, jax.Array)
            else hashlib.sha256(np.asarray(x).tobytes()).digest()
        )


def _meaning(call: _Call, weights: Any, rows: Any, others: Any) -> Hashable:
    """The function may close over anything, such as the task's head, so it is traced each time."""
    first = [jax.ShapeDtypeStruct((min(len(x), _COMPARED), *x.shape[1:]), x.dtype) for x in rows]
    program = jax.make_jaxpr(functools.partial(call.together))(weights, first, others)
    has_keys = any(
        x.dtype == "uint32" or jnp.issubdtype(x.dtype, jax.dtypes.prng_key) for x in rows
    )
    if "random_bits" in (text := str(program)) and not has_keys:
        raise ValueError(
            "log_likelihood draws at random from one key, which would give every sample the same "
            "draw. Switch dropout off, and draw any labels when you build the batches."
        )
    return text, *_constants(program)


@functools.partial(jax.jit, static_argnums=0)
def _both_ways(call: _Call, weights: Any, rows: Any, others: Any) -> tuple[Any, Any]:
    together = call.together(weights, rows, others)
    return together, jax.vmap(call.alone, (None, 0, None))(weights, rows, others)


def _require_independence(call: _Call, weights: Any, rows: Any, others: Any) -> None:
    both = _both_ways(call, weights, [x[:_COMPARED] for x in rows], others)
    together, alone = (np.asarray(x, float) for x in both)
    if np.isfinite(together).all() and not np.allclose(
        alone, together, 0, 0.05 * np.abs(together).max() + 1e-3
    ):
        raise ValueError(
            f"log_likelihood gives {together} for the first samples together, but {alone} for each "
            "alone. A sample's value must not depend on the others. Let BatchNorm use its running "
            "statistics."
        )


@functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
def _with_squares(call: _Call, sums: Any, weights: Any, rows: Any, others: Any, count: Any) -> Any:
    """Of the `rows`, only the first `count` are samples. The others repeat one of those."""
    each = jax.vmap(jax.grad(call.alone), (None, 0, None))
    is_sample = jnp.arange(len(rows[0])) < count
    return _squares.with_squares(sums, lambda: each(weights, rows, others), is_sample)


@functools.partial(jax.jit, donate_argnums=0)
def _sum(first: Any, second: Any) -> Any:
    return list(map(jnp.add, first, second))


@functools.partial(jax.jit, donate_argnums=0)
def _mean(sums: Any, count: Any) -> tuple[Any, Any]:
    return [x / count for x in sums], jnp.array([jnp.isfinite(x).all() for x in sums])


def _pieces(batches: Iterable[Tree], most: int, left: float) -> Iterator[tuple[Any, ...]]:
    """A frame, arrays with a row for each sample, other arrays, and the number of samples.

    A short piece is padded, so that few shapes have to be compiled.
    """
    size = 0
    for index, batch in enumerate(batches):
        frame, rows, shared = _split(batch, lambda x: x.ndim > 0)
        if len(lengths := sorted(set(map(len, rows)))) != 1:
            raise ValueError(
                f"The arrays of batch {index} have first axes of lengths {lengths}, but must have "
                "one length: the number of samples. Let log_likelihood close over anything else."
            )
        if not (length := int(min(lengths[0], left))):
            continue
        size = max(size, -(-length // -(-length // most)))
        for start in range(0, length, size):
            count = min(size, length - start)
            padded = min(size, 1 << (count - 1).bit_length())
            if count == padded == lengths[0]:
                yield frame, rows, shared, count
            else:
                taken = start + np.arange(padded) % count
                yield frame, [x[taken] for x in rows], shared, count
        if not (left := left - length):
            return


def diagonal_fisher(
    log_likelihood: Callable[[Tree, Tree], Any],
    params: Tree,
    batches: Iterable[Tree],
    *,
    max_samples: int | None = None,
) -> Tree:
    """The mean over the samples of the squared gradient of each one's log-likelihood.

    It takes at most 128 samples and 256 MiB of their gradients at a time, or else one sample.

    Parameters
    ----------
    log_likelihood : callable
        Takes `params` and a batch, and returns one value for each sample. With labels that are
        drawn from the model this gives the true Fisher, and with the data's the empirical one.
    params : pytree
    batches : iterable of pytrees
        The first axis of each array is the sample. Scalars are passed on as they are.
    max_samples : int, optional
        Where to stop. `batches` may then be endless.

    Returns
    -------
    pytree
        Like `params`, in float32 or wider, with None for each leaf that is no array of floats.

    Raises
    ------
    TypeError
        If `batches` is one batch, or a parameter is complex.
    ValueError
        If there is no sample, a gradient is not finite, or `log_likelihood` does not give one
        value for each sample that depends on that sample alone.

    Examples
    --------
    >>> x = jnp.array([[1.0, 0.0], [3.0, 0.0]])
    >>> diagonal_fisher(lambda params, batch: batch @ params["w"], {"w": jnp.zeros(2)}, [x])
    {'w': Array([5., 0.], dtype=float32)}
    """
    is_one = isinstance(batches, Mapping) or hasattr(batches, "shape")
    if is_one or (isinstance(batches, tuple) and all(hasattr(x, "shape") for x in batches)):
        raise TypeError("batches must be a list or another iterable of batches: pass [batch].")
    limit = np.inf if max_samples is None else _settings.count("max_samples", max_samples, 1)
    like, (frame, weights, fixed) = _trees.floats(params), _split(params, _trees.is_float)
    weights, fixed = jax.device_put((weights, fixed))
    most = int(np.clip(_BYTES // max(1, sum(4 * x.size for x in weights)), 1, _SAMPLES))
    earlier, recent, samples, meanings = None, None, 0, dict[_Frame, Hashable]()
    for index, (batch, rows, shared, count) in enumerate(_pieces(batches, most, limit)):
        call, others = _Call(log_likelihood, frame, batch), (fixed, shared)
        if batch not in meanings:
            meanings[batch] = _meaning(call, weights, rows, others)
        call = call._replace(meaning=meanings[batch])
        if not index:
            _require_independence(call, weights, rows, others)
        if index % _RUN == 0:
            earlier = _sum(earlier, recent) if earlier else recent
            recent = [jnp.zeros_like(x, _trees.wide(x)) for x in weights]
        recent = _with_squares(call, recent, weights, rows, others, count)
        samples += count
    if not samples:
        raise ValueError("batches holds no samples, but a Fisher needs at least one.")
    means, finite = _mean(_sum(earlier, recent) if earlier else recent, float(samples))
    for path, is_finite in zip(_trees.by_path(like), np.asarray(finite)):
        if not is_finite:
            raise ValueError(f"A gradient of {_trees.name(path)}, or its square, is not finite.")
    return jax.tree.unflatten(jax.tree.structure(like), means)

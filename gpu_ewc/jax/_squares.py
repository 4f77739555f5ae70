"""Summing squared per-sample gradients, without forming those that are outer products.

A dense layer that sees one row of a sample has the gradient a ⊗ δ, whose squares add up to the
matrix product (a²)ᵀ δ². The traced gradient shows which layers are of that kind.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend import core


class _Outer(NamedTuple):
    """A gradient that is the product of two `factors`, with its axes then put in an `order`."""

    factors: Sequence[Any]
    dimensions: Any
    order: tuple[int, ...]

    @classmethod
    def of(cls, result: Any, sources: Mapping[Any, Any]) -> "_Outer | None":
        order = tuple(range(result.aval.ndim))
        while not isinstance(result, core.Literal) and (source := sources.get(result)):
            if source.primitive is lax.dot_general_p:
                (summed, _), (batch, _) = dimensions = source.params["dimension_numbers"]
                rows = math.prod(source.invars[0].aval.shape[axis] for axis in summed)
                is_outer = rows == 1 and len(batch) and order[0] == 0
                return cls(source.invars, dimensions, order) if is_outer else None
            if source.primitive is lax.transpose_p:
                order = tuple(source.params["permutation"][axis] for axis in order)
            elif source.primitive is not lax.convert_element_type_p:
                return None
            result = source.invars[0]
        return None

    def squares(self, left: Any, right: Any, weights: Any) -> Any:
        summed, batch = self.dimensions
        others = [axis for axis in range(left.ndim) if axis != batch[0][0]]
        left = jnp.square(left) * jnp.expand_dims(weights, others)
        summed = [(*axes, samples[0]) for axes, samples in zip(summed, batch)]
        dimensions: Any = summed, [samples[1:] for samples in batch]
        total = lax.dot_general(left, jnp.square(right), dimensions, lax.Precision.HIGHEST)
        return total.transpose([axis - 1 for axis in self.order[1:]])


def _added(totals: list[Any], gradients: list[Any], weights: Any) -> list[Any]:
    def one(totals: list[Any], sample: Any) -> tuple[list[Any], None]:
        return [total + sample[0] * x * x for total, x in zip(totals, sample[1])], None

    def in_turn() -> Any:  # On a CPU, XLA sums over a first axis several times more slowly.
        return lax.scan(one, totals, (weights, gradients), unroll=4)[0]

    def at_once() -> Any:
        return [t + x.sum(0) for t, x in zip(totals, jax.vmap(squares)(weights, gradients))]

    def squares(weight: Any, sample: list[Any]) -> list[Any]:
        return [weight * x * x for x in sample]

    return list(lax.platform_dependent(cpu=in_turn, default=at_once))


def with_squares(totals: list[Any], gradients: Callable[[], list[Any]], weights: Any) -> list[Any]:
    """Each total plus Σ weight · gradient² over the samples, which lie along the first axis."""
    traced = jax.make_jaxpr(gradients)()
    sources = {x: equation for equation in traced.jaxpr.eqns for x in equation.outvars}
    outers = [_Outer.of(result, sources) for result in traced.jaxpr.outvars]
    wanted = [outer.factors if outer else [x] for outer, x in zip(outers, traced.jaxpr.outvars)]
    program = traced.jaxpr.replace(outvars=[x for each in wanted for x in each])
    found = iter(core.jaxpr_as_fun(core.ClosedJaxpr(program, traced.consts))())
    arrays = [[next(found).astype(t.dtype) for _ in each] for t, each in zip(totals, wanted)]
    plain = [k for k, outer in enumerate(outers) if not outer]
    sums = iter(_added([totals[k] for k in plain], [arrays[k][0] for k in plain], weights))
    return [
        total + outer.squares(*each, weights) if outer else next(sums)  # type: ignore[call-arg]
        for total, outer, each in zip(totals, outers, arrays)
    ]

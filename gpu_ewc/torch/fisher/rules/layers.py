"""The rules of matrix products, convolutions and lookups."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from gpu_ewc.torch.fisher.rules.site import (
    Arrange,
    Maker,
    Site,
    Watched,
    all_but,
    first_axis,
    in_order,
    site,
    summed,
    summed_by_channel,
)
from gpu_ewc.torch.fisher.terms import Convolution, Lookup, Outer, Term

# ---- Matrix products


def outer(outputs_first: bool) -> Maker:
    def make(delta: Tensor, x: Tensor, arrange: Arrange) -> Term:
        pair = arrange(delta), arrange(x)
        return Outer(*pair) if outputs_first else Outer(pair[1], pair[0], 1)

    return make


def _is_dense(x: Any) -> bool:
    return isinstance(x, Tensor) and x.layout is torch.strided and not x.is_nested


def _product(watched: Watched, x: Any, weight: Any, bias: Any, outputs: int) -> Site | None:
    """x times a matrix whose axis `outputs` is that of the outputs."""
    if not (_is_dense(x) and weight.ndim == 2):
        return None
    use = watched(weight)
    matrix = bool(use), weight, outer(outputs == bool(use and use.transposed))
    vector = in_order(watched, bias) and bias.shape == (weight.shape[outputs],), bias, summed
    return site("linear", x if use else None, all_but(1), matrix, vector)


def linear(watched: Watched, input: Any, weight: Any, bias: Any = None) -> Site | None:
    return _product(watched, input, weight, bias, 0)


def addmm(watched: Watched, input: Any, mat1: Any, mat2: Any) -> Site | None:
    return _product(watched, mat1, mat2, input, 1)


def mm(watched: Watched, input: Any, mat2: Any) -> Site | None:
    use = watched(mat2)
    if use and use.part.is_looked_up and not input.requires_grad:
        return None  # A graph's adjacency matrix, times its nodes' embeddings
    return _product(watched, input, mat2, None, 1)


def matmul(watched: Watched, input: Any, other: Any) -> Site | None:
    if input.ndim == other.ndim == 3 and len(input) == len(other):
        return bmm(watched, input, other)
    return mm(watched, input, other)


def _experts(watched: Watched, x: Tensor, weight: Tensor, ends: Tensor) -> Site | None:
    use = watched(weight)
    if not (use and use.pure and _is_dense(x) and weight.ndim == 3):
        return None
    return Site("experts", [(weight, outer(use.transposed))], x, all_but(1), ends=ends)


def bmm(watched: Watched, input: Tensor, mat2: Tensor) -> Site | None:
    ends = torch.arange(1, len(input) + 1, device="cpu") * input.shape[1]
    return _experts(watched, input, mat2, ends)


def grouped_mm(
    watched: Watched, x: Tensor, weight: Tensor, offs: Any = None, bias: Any = None, **_: Any
) -> Site | None:
    plain = x.ndim == 2 and offs is not None and bias is None
    return _experts(watched, x, weight, offs) if plain else None


# ---- Convolutions


def _for_each_axis(value: Any, weight: Tensor) -> list[int]:
    values = list(value) if isinstance(value, Sequence) else [value]
    return values * ((weight.ndim - 2) // len(values))


def convolution(
    watched: Watched,
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    *,
    transposed: bool = False,
) -> Site | None:
    if input.ndim != weight.ndim:
        return None
    axes = list(zip(weight.shape[2:], *(_for_each_axis(x, weight) for x in (stride, dilation))))
    if padding == "same":
        both = [step * (size - 1) for size, _, step in axes]
    else:
        both = [2 * side for side in _for_each_axis(0 if padding == "valid" else padding, weight)]
    sides = [side for total in reversed(both) for side in (total // 2, total - total // 2)]

    def kernel(delta: Tensor, x: Tensor, arrange: Arrange) -> Term:
        left, right = (x, delta) if transposed else (delta, x)
        return Convolution(arrange(left), arrange(right), sides, axes, groups, int(transposed))

    weights = (in_order(watched, weight), weight, kernel)
    biases = (in_order(watched, bias), bias, summed_by_channel)
    return site("convolution", input, first_axis, weights, biases)


def transposed_convolution(
    watched: Watched,
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Site | None:
    """Its weight has the gradient of the convolution from the output back to the input."""
    options = stride, padding, dilation, groups
    return convolution(watched, input, weight, bias, *options, transposed=True)


# ---- Lookups


def rows_of(table: Sequence[int], padding: int | None) -> Maker:
    """For rows of a table of this shape. The ids may be broadcast."""

    def make(delta: Tensor, ids: Tensor, arrange: Arrange) -> Term:
        ids = ids.expand(delta.shape[: delta.ndim + 1 - len(table)]).long()
        delta = delta if len(table) == 2 else delta.reshape(*ids.shape, -1)
        if padding is not None:
            delta = delta.masked_fill((ids == padding)[..., None], 0)
        return Lookup(arrange(ids), arrange(delta))

    return make


def _lookup(table: Tensor, ids: Tensor, padding: int | None = None) -> Site:
    weights = [(table, rows_of(table.shape, padding))]
    return Site("embedding", weights, ids, all_but(table.ndim - 1), padding)


def embedding(
    watched: Watched,
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Site | None:
    if not in_order(watched, weight) or max_norm is not None or scale_grad_by_freq:
        return None
    return _lookup(weight, input, None if padding_idx is None else padding_idx % len(weight))


def indexing(watched: Watched, table: Any, ids: Any) -> Site | None:
    use = watched(table)
    if not (use and use.pure and not use.transposed and isinstance(ids, Tensor) and ids.ndim):
        return None
    if ids.dtype not in (torch.int64, torch.int32) or not len(table):
        return None
    return _lookup(table, ids.to(table.device) % len(table))


def index_select(watched: Watched, input: Tensor, dim: int, index: Tensor) -> Site | None:
    return indexing(watched, input, index) if dim == 0 else None

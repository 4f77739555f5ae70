"""The rule of a weight that is repeated along some axes, such as a gain or a position bias.

The weight is expanded before the call. Autograd then gives the gradient of each copy, whatever
the function does with it.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gpu_ewc.torch.fisher.rules import layers
from gpu_ewc.torch.fisher.rules.site import Site, all_but, summed
from gpu_ewc.torch.fisher.uses import Use

#: The arguments that a call broadcasts, and to which shape.
Operands = tuple[list[Tensor], Sequence[int]]


def _joint_shape(*shapes: Sequence[int]) -> list[int]:
    """`torch.broadcast_shapes`, in a tenth of the time. The call itself reports a mismatch."""
    joint = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, -len(shape)):
            joint[axis] = size if joint[axis] == 1 else joint[axis]
    return joint


def _elementwise(*args: Any, **kwargs: Any) -> Operands:
    tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
    return tensors, _joint_shape(*(x.shape for x in tensors))


def _in_place(target: Tensor, *args: Any, **kwargs: Any) -> Operands:
    return [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)], target.shape


def _attention(
    query: Tensor, key: Tensor, value: Any, attn_mask: Any = None, *_: Any, **__: Any
) -> Operands:
    shape = *query.shape[:-1], key.shape[-2]
    return ([], shape) if attn_mask is None else ([attn_mask], _joint_shape(shape, attn_mask.shape))


def _baddbmm(input: Tensor, batch1: Tensor, batch2: Tensor, **_: Any) -> Operands:
    return [input], (*batch1.shape[:2], batch2.shape[2])


def _expand(input: Tensor, *sizes: Any, **kwargs: Any) -> Operands:
    return [input], input.detach().expand(*sizes, **kwargs).shape


def _expand_as(input: Tensor, other: Tensor) -> Operands:
    return [input], other.shape


_NAMES = """
    add sub subtract mul multiply div divide true_divide pow maximum minimum where lerp addcmul
    addcdiv clamp broadcast_tensors __rsub__ __rdiv__ __pow__ __rpow__
""".split()  # noqa: SIM905
OPERANDS: dict[Any, Callable[..., Operands]] = {
    functional.scaled_dot_product_attention: _attention,
    Tensor.expand_as: _expand_as,
}
OPERANDS |= {getattr(x, n): _elementwise for n in _NAMES for x in (Tensor, torch) if hasattr(x, n)}
OPERANDS |= {getattr(Tensor, f"{n}_"): _in_place for n in ("add", "sub", "mul", "div", "addcmul")}
OPERANDS |= dict.fromkeys((torch.baddbmm, Tensor.baddbmm), _baddbmm)
OPERANDS |= dict.fromkeys((Tensor.expand, Tensor.broadcast_to, torch.broadcast_to), _expand)
_ADDING = {torch.add, Tensor.add, Tensor.add_}
#: These may have a weight as their only tensor, and still take it to the samples.
EXPANDING = {Tensor.expand, Tensor.broadcast_to, torch.broadcast_to, Tensor.expand_as}


def repeat(input: Tensor, *repeats: Any, **named: Any) -> Any:
    """`repeat` as `expand`, if it repeats only axes of length 1, as for a class token."""
    repeats = repeats or tuple(named.values())
    counts = repeats[0] if len(repeats) == 1 and isinstance(repeats[0], Sequence) else repeats
    sizes = [1] * (len(counts) - input.ndim) + list(input.shape)
    if len(sizes) != len(counts) or any(1 not in pair for pair in zip(sizes, counts)):
        return NotImplemented
    expanded = input.expand([size * count for size, count in zip(sizes, counts)])
    return expanded.clone(memory_format=torch.contiguous_format)


def result_dtype(tensors: Sequence[Tensor]) -> torch.dtype | None:
    """That of the arrays of floats. A single number does not widen it, as it does once expanded."""
    floats = [x.dtype for x in tensors if x.ndim and x.is_floating_point()]
    return functools.reduce(torch.promote_types, floats) if floats else None


def _keeps_width(weight: Tensor, shape: Sequence[int]) -> bool:
    return bool(weight.ndim) and weight.shape[-1] == shape[-1]


def seems_common(function: Any, use: Use, weight: Tensor, shape: Sequence[int]) -> bool:
    """Whether a tensor that might hold the samples is more likely the same for all of them.

    T5's position bias is, as it is repeated along the first axis. Embeddings that are added to
    several rows, as positions are, can be served there either way.
    """
    if function in _ADDING and use.rows and _keeps_width(weight, shape):
        return weight.numel() < math.prod(shape)
    return bool(shape) and shape[0] > 1 and (weight.ndim < len(shape) or len(weight) == 1)


def repeated_axes(weight: Tensor, shape: Sequence[int]) -> list[int] | None:
    """The axes of `shape` that the weight lacks or has once. None if it does not fit."""
    sizes = [1] * (len(shape) - weight.ndim) + list(weight.shape)
    if len(sizes) != len(shape) or any(own not in (1, size) for own, size in zip(sizes, shape)):
        return None
    return [axis for axis, size in enumerate(sizes) if size == 1]


def expansion(use: Use, weight: Tensor, shape: Sequence[int], axes: list[int]) -> tuple[Site, Use]:
    """The site of `weight.expand(shape)`, and what it serves."""
    if use.transposed:
        use = Use.computed(None, weight, [use], use.pure)
    if (rows := use.rows) and _keeps_width(weight, shape):
        make = layers.rows_of(rows.table.shape, rows.padding)
        return Site("embedding", [(weight, make)], rows.ids, all_but(1)), Use(rows.table)
    return Site("elementwise", [(weight, summed)], None, lambda _: axes), use

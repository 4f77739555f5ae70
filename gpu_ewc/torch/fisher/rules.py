"""Fast rules: for each PyTorch function, how its weights' gradients follow from its output's.

Rules belong to functions and not to modules, so they hold wherever a weight is used and whatever
the class is called. Each takes `watched`, then the function's own arguments, and returns a Site,
or None to leave the call to autograd. Which rows belong to which sample is found out elsewhere.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from gpu_ewc.torch._model import wide
from gpu_ewc.torch.fisher.terms import Convolution, Dense, Lookup, Outer, Term


class Use(NamedTuple):
    """How a tensor stands for a parameter: its elements in order, transposed, or looked up."""

    name: str
    shape: torch.Size
    transposed: bool = False
    ids: Tensor | None = None
    padding: int | None = None


Watched = Callable[[Any], Use | None]
#: Regroups a tensor whose leading axes are the site's rows as [samples, positions, ...].
Arrange = Callable[[Tensor], Tensor]
#: From the output's gradient, the saved tensor and an Arrange, one parameter's term.
Maker = Callable[[Tensor, Any, Arrange], Term]


class Site(NamedTuple):
    """One call. `rows(ndim)` lists the axes of its output across which weights are shared."""

    rule: str
    weights: list[tuple[Tensor, Maker]]
    saved: Tensor | None
    rows: Callable[[int], Sequence[int]]
    padding: int | None = None  # the row of an embedding that gets no gradient


def _direct(watched: Watched, tensor: Any, reshaped: bool = False) -> bool:
    """Whether `tensor` is a parameter's elements in order and, unless `reshaped`, in its shape."""
    use = watched(tensor)
    if use is None or use.transposed or use.ids is not None:
        return False
    return reshaped or tensor.shape == use.shape


def _site(
    rule: str,
    saved: Tensor | None,
    rows: Callable[[int], Sequence[int]],
    *weights: tuple[bool, Any, Maker],
) -> Site | None:
    taken = [(tensor, maker) for applies, tensor, maker in weights if applies]
    return Site(rule, taken, saved, rows) if taken else None


def _all_but(last: int) -> Callable[[int], Sequence[int]]:
    return lambda ndim: range(ndim - last)


def _first(ndim: int) -> Sequence[int]:
    return [0]


def _bias(delta: Tensor, _: Any, arrange: Arrange) -> Term:
    return Dense(arrange(delta))


def _per_channel(values: Tensor, arrange: Arrange) -> Term:
    return Dense(arrange(values.reshape(*values.shape[:2], -1).sum(2, dtype=wide(values))))


def _channel_bias(delta: Tensor, _: Any, arrange: Arrange) -> Term:
    return _per_channel(delta, arrange)


def _product(watched: Watched, x: Any, weight: Any, bias: Any, outputs: int) -> Site | None:
    """x times a matrix whose axis `outputs` is that of the outputs."""
    use = watched(weight)
    if not (isinstance(x, Tensor) and x.layout is torch.strided and weight.ndim == 2):
        return None
    flipped = bool(use and use.transposed)
    matrix = _direct(watched, weight) or flipped

    def outer(delta: Tensor, x: Tensor, arrange: Arrange) -> Term:
        pair = arrange(delta), arrange(x)
        return Outer(*pair) if outputs == flipped else Outer(pair[1], pair[0], 1)

    vector = _direct(watched, bias, True) and bias.shape == (weight.shape[outputs],)
    weights = (matrix, weight, outer), (vector, bias, _bias)
    return _site("linear", x if matrix else None, _all_but(1), *weights)


def _linear(watched: Watched, input: Any, weight: Any, bias: Any = None) -> Site | None:
    return _product(watched, input, weight, bias, 0)


def _addmm(watched: Watched, input: Any, mat1: Any, mat2: Any) -> Site | None:
    return _product(watched, mat1, mat2, input, 1)


def _matmul(watched: Watched, input: Any, other: Any) -> Site | None:
    return _product(watched, input, other, None, 1)


def _convolution(
    watched: Watched,
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Site | None:
    def each(value: Any) -> list[int]:
        values = list(value) if isinstance(value, Sequence) else [value]
        return values * ((weight.ndim - 2) // len(values))

    if input.ndim != weight.ndim:
        return None
    axes = list(zip(weight.shape[2:], each(stride), each(dilation)))
    if padding == "same":
        both = [step * (size - 1) for size, _, step in axes]
    else:
        both = [2 * side for side in each(0 if padding == "valid" else padding)]
    sides = [side for total in reversed(both) for side in (total // 2, total - total // 2)]

    def kernel(delta: Tensor, x: Tensor, arrange: Arrange) -> Term:
        return Convolution(arrange(delta), arrange(x), sides, axes, groups)

    weights = (
        (_direct(watched, weight), weight, kernel),
        (_direct(watched, bias), bias, _channel_bias),
    )
    return _site("convolution", input, _first, *weights)


def _lookup(padding: int | None) -> Maker:
    def make(delta: Tensor, ids: Tensor, arrange: Arrange) -> Term:
        ids = ids.expand(delta.shape[:-1]).long()
        if padding is not None:
            delta = delta.masked_fill((ids == padding)[..., None], 0)
        return Lookup(arrange(ids), arrange(delta))

    return make


def _embedding(
    watched: Watched,
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Site | None:
    plain = _direct(watched, weight) and max_norm is None and not scale_grad_by_freq
    padding = None if padding_idx is None else padding_idx % len(weight)
    site = Site("embedding", [(weight, _lookup(padding))], input, _all_but(1), padding)
    return site if plain else None


def _normalisation(
    watched: Watched,
    x: Tensor,
    weight: Any,
    bias: Any,
    normalise: Callable[[Tensor], Tensor],
    last: int | None,
) -> Site | None:
    """normalise(x) · weight + bias, over the `last` axes or else over channels."""

    def gain(delta: Tensor, x: Tensor, arrange: Arrange) -> Term:
        values = normalise(x.to(wide(x))).mul_(delta)
        return Dense(arrange(values)) if last else _per_channel(values, arrange)

    return _site(
        "normalisation",
        x,
        _all_but(last) if last else _first,
        (_direct(watched, weight, True), weight, gain),
        (_direct(watched, bias, True), bias, _bias if last else _channel_bias),
    )


def _layer_norm(
    watched: Watched,
    input: Tensor,
    normalized_shape: Any,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> Site | None:
    def normalise(x: Tensor) -> Tensor:
        return functional.layer_norm(x, normalized_shape, eps=eps)

    return _normalisation(watched, input, weight, bias, normalise, len(normalized_shape))


def _rms_norm(
    watched: Watched, input: Tensor, normalized_shape: Any, weight: Any = None, eps: Any = None
) -> Site | None:
    def normalise(x: Tensor) -> Tensor:
        return functional.rms_norm(x, normalized_shape, eps=eps)

    return _normalisation(watched, input, weight, None, normalise, len(normalized_shape))


def _group_norm(
    watched: Watched,
    input: Tensor,
    num_groups: int,
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> Site | None:
    def normalise(x: Tensor) -> Tensor:
        return functional.group_norm(x, num_groups, eps=eps)

    return _normalisation(watched, input, weight, bias, normalise, None)


def _batch_norm(
    watched: Watched,
    input: Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Site | None:
    def normalise(x: Tensor) -> Tensor:
        return functional.batch_norm(x, running_mean.to(x.dtype), running_var.to(x.dtype), eps=eps)

    return None if training else _normalisation(watched, input, weight, bias, normalise, None)


def _broadcast(weight: Tensor, factor: Tensor | None) -> Site:
    """`weight`, repeated along some axes, and perhaps multiplied by `factor`."""
    shape = weight.shape

    def rows(ndim: int) -> Sequence[int]:
        return [d for d in range(ndim) if d < ndim - len(shape) or shape[d - ndim] == 1]

    def make(delta: Tensor, factor: Tensor | None, arrange: Arrange) -> Term:
        return Dense(arrange(delta if factor is None else delta.to(wide(delta)) * factor))

    return Site("elementwise", [(weight, make)], factor, rows)


def _multiply(watched: Watched, input: Any, other: Any) -> Site | None:
    for weight, x in (other, input), (input, other):
        if _direct(watched, weight, True) and isinstance(x, Tensor):
            return _broadcast(weight, x)
    return None


def _add(watched: Watched, input: Any, other: Any) -> Site | None:
    for weight, x in (other, input), (input, other):
        use = watched(weight)
        if use is None or not isinstance(x, Tensor):
            continue
        if _direct(watched, weight, True):
            return _broadcast(weight, None)
        # Position embeddings are looked up once for the batch, and meet the samples only here.
        if use.ids is not None and x.shape[-1:] == use.shape[1:] and x.numel() > weight.numel():
            return Site("embedding", [(weight, _lookup(use.padding))], use.ids, _all_but(1))
    return None


def _add_in_place(watched: Watched, input: Tensor, other: Any) -> Site | None:
    return _add(lambda tensor: watched(tensor) if tensor is other else None, input, other)


def _expand(watched: Watched, input: Tensor, *sizes: Any) -> Site | None:
    return _broadcast(input, None) if _direct(watched, input, True) else None


RULES: dict[Any, Callable[..., Site | None]] = {
    functional.linear: _linear,
    torch.addmm: _addmm,
    **dict.fromkeys((torch.matmul, torch.mm, Tensor.matmul, Tensor.__matmul__), _matmul),
    **dict.fromkeys((torch.conv1d, torch.conv2d, torch.conv3d), _convolution),
    functional.embedding: _embedding,
    functional.layer_norm: _layer_norm,
    functional.rms_norm: _rms_norm,
    functional.group_norm: _group_norm,
    functional.batch_norm: _batch_norm,
    **dict.fromkeys((torch.mul, Tensor.mul), _multiply),
    **dict.fromkeys((torch.add, Tensor.add), _add),
    Tensor.add_: _add_in_place,
    Tensor.expand: _expand,
}

_SAME_ORDER = {
    getattr(Tensor, name)
    for name in "to float type_as contiguous view reshape unsqueeze squeeze flatten".split()  # noqa: SIM905
}


def derived(function: Any, args: Sequence[Any], use: Use, result: Tensor) -> Use | None:
    """How `result` stands for the parameter in args[0], if its gradient is simply the same."""
    source = args[0]
    if use.ids is not None or result.numel() != source.numel() or result.grad_fn is None:
        return None
    if function in (Tensor.t, Tensor.T.__get__) and source.ndim == 2:  # type: ignore[attr-defined]
        fits = use.transposed or source.shape == use.shape
        return use._replace(transposed=not use.transposed) if fits else None
    if function is Tensor.__getitem__:
        index = args[1] if isinstance(args[1], tuple) else args[1:]
        same = all(item is None or item is ... or isinstance(item, slice) for item in index)
    elif function is Tensor.add:  # Gemma's RMSNorm multiplies by 1 + weight.
        same = len(args) == 2 and isinstance(args[1], int | float)
    else:
        same = function in _SAME_ORDER
    return use if same and (result.shape == source.shape or not use.transposed) else None

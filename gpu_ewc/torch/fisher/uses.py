"""How a tensor in a forward pass stands for parameters.

It is a run of a parameter's elements, such as one expert's matrix, or else a run of a tensor that
was computed from parameters, such as `log_std.exp()`. A rule gives each sample's gradient of
either. For a computed tensor, the chain rule then leads on to the parameters.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge
from torch.nn import functional


class Part(NamedTuple):
    """The elements of `owner` from `start` on, in this shape. A string is a parameter's name."""

    owner: "str | Computed"
    start: int
    shape: tuple[int, ...]

    @property
    def stop(self) -> int:
        return self.start + math.prod(self.shape)

    @property
    def names(self) -> tuple[str, ...]:
        """The parameters that its gradient reaches."""
        return (self.owner,) if isinstance(self.owner, str) else self.owner.names

    @property
    def is_looked_up(self) -> bool:
        """Whether it stems from an embedding, and so may hold the samples."""
        return any(isinstance(root, Computed) for root in roots_of(self.owner))

    def at(self, index: int) -> "Part":
        """The part at this index of the first axis."""
        return Part(self.owner, self.start + index * math.prod(self.shape[1:]), self.shape[1:])


class Rows(NamedTuple):
    """Rows of a table that were looked up. The row `padding` gets no gradient."""

    table: Part
    ids: Tensor
    padding: int | None


class Computed:
    """A tensor that depends on nothing in the graph but its roots.

    A root is a parameter, or the result of a lookup, which is cut off from its table by its tap.
    """

    def __init__(
        self, tensor: Tensor, sources: Sequence[Part], rows: Rows | None, is_pointwise: bool
    ) -> None:
        self.edge, self.rows = get_gradient_edge(tensor), rows
        self.shape, self.dtype = tensor.shape, tensor.dtype
        #: Whether each element depends only on the same one of a parameter.
        self.is_pointwise = is_pointwise
        self.names = tuple(dict.fromkeys(name for part in sources for name in part.names))
        self._roots = () if rows else tuple({r: 0 for x in sources for r in roots_of(x.owner)})

    @property
    def roots(self) -> "tuple[str | Computed, ...]":
        return self._roots or (self,)


def roots_of(owner: str | Computed) -> tuple[str | Computed, ...]:
    return (owner,) if isinstance(owner, str) else owner.roots


class Use(NamedTuple):
    part: Part
    #: Whether the tensor has the part's last two axes swapped.
    transposed: bool = False
    #: Whether only parameters and single numbers went into it. Otherwise it may hold the samples.
    pure: bool = True

    @classmethod
    def computed(cls, function: Any, tensor: Tensor, sources: Sequence["Use"], pure: bool) -> "Use":
        first = sources[0]
        is_pointwise = function in _POINTWISE and not first.transposed
        is_pointwise &= isinstance(first.part.owner, str) and first.part.start == 0
        owner = Computed(tensor, [use.part for use in sources], None, is_pointwise)
        return cls(Part(owner, 0, tensor.shape), pure=pure)

    @classmethod
    def looked_up(cls, tensor: Tensor, rows: Rows) -> "Use":
        return cls(Part(Computed(tensor, [rows.table], rows, False), 0, tensor.shape), pure=False)

    @property
    def rows(self) -> Rows | None:
        """The lookup, if the tensor is still all of its result, with a row for each id."""
        owner, shape = self.part.owner, self.part.shape
        if isinstance(owner, str) or not owner.rows or self.transposed:
            return None
        whole = math.prod(shape) == owner.shape.numel() and shape[-1:] == owner.rows.table.shape[1:]
        return owner.rows._replace(ids=owner.rows.ids.reshape(shape[:-1])) if whole else None


def _functions(names: str) -> set[Any]:
    found = [getattr(owner, name, None) for name in names.split() for owner in (Tensor, torch)]
    return {x if callable(x) else x.__get__ for x in found if x and not isinstance(x, torch.dtype)}


_SAME_ORDER = _functions("to float type_as contiguous view reshape unsqueeze squeeze flatten clone")
_VIEWS = _functions("__getitem__ select narrow split chunk unbind t T mT transpose permute")


_POINTWISE = _functions("exp log sqrt square sigmoid tanh neg abs") | {functional.softplus}


def same_elements(function: Any, args: Sequence[Any], use: Use, result: Tensor) -> Use | None:
    """How `result` stands for what args[0] does, if the gradient of each element is the same."""
    source, part = args[0], use.part
    # Gemma's RMSNorm multiplies by 1 + weight.
    shifted = function is Tensor.add and len(args) == 2 and isinstance(args[1], int | float)
    if shifted or function in _SAME_ORDER:
        if result.shape == source.shape:
            return use
        return None if use.transposed else use._replace(part=part._replace(shape=result.shape))
    if function not in _VIEWS or not (source.mT if use.transposed else source).is_contiguous():
        return None
    if result.untyped_storage().data_ptr() != source.untyped_storage().data_ptr():
        return None
    transposed = not result.is_contiguous()
    if transposed and not (result.ndim > 1 and (result := result.mT).is_contiguous()):
        return None
    start = part.start + int(result.storage_offset() - source.storage_offset())
    return Use(Part(part.owner, start, result.shape), transposed, use.pure)

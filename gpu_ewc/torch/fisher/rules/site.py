"""What a rule says about one call."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from gpu_ewc.torch._model import wide
from gpu_ewc.torch.fisher.terms import Dense, Term
from gpu_ewc.torch.fisher.uses import Use

Watched = Callable[[Any], Use | None]
#: Regroups a tensor whose leading axes are the site's rows as [samples, positions, ...].
Arrange = Callable[[Tensor], Tensor]
#: From the output's gradient, the saved tensor and an Arrange, one weight's term.
Maker = Callable[[Tensor, Any, Arrange], Term]
#: From the number of the output's axes, those across which the weights are shared.
RowAxes = Callable[[int], Sequence[int]]


class NestedGradientError(RuntimeError):
    """The forward pass takes a gradient of its own."""


class Site(NamedTuple):
    rule: str
    weights: list[tuple[Tensor, Maker]]
    saved: Tensor | None
    rows: RowAxes
    #: The row of an embedding that gets no gradient.
    padding: int | None = None
    #: For a stack of experts: where the run of rows that goes through each one ends.
    ends: Tensor | None = None


def in_order(watched: Watched, tensor: Any) -> bool:
    """Whether `tensor` stands for parameters, and is not transposed."""
    use = watched(tensor)
    return use is not None and not use.transposed


def site(
    rule: str, saved: Tensor | None, rows: RowAxes, *weights: tuple[bool, Any, Maker]
) -> Site | None:
    """Each weight comes with whether the rule can serve it."""
    taken = [(tensor, maker) for applies, tensor, maker in weights if applies]
    return Site(rule, taken, saved, rows) if taken else None


def all_but(last: int) -> RowAxes:
    return lambda ndim: range(ndim - last)


def first_axis(ndim: int) -> Sequence[int]:
    return [0]


def summed(delta: Tensor, _: Any, arrange: Arrange) -> Term:
    """The term of a weight that is added to each row."""
    return Dense(arrange(delta))


def summed_by_channel(delta: Tensor, _: Any, arrange: Arrange) -> Term:
    return Dense(arrange(delta.reshape(*delta.shape[:2], -1).sum(2, dtype=wide(delta))))

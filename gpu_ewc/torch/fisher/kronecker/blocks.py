"""The matrices that have Kronecker factors, and the result of an estimate."""

import dataclasses
import math
from typing import Any, NamedTuple

from torch import Tensor

from gpu_ewc.torch.fisher.kronecker.factor import Factor


class Block(NamedTuple):
    """One use of a weight as a matrix, or as a stack of them.

    Attributes
    ----------
    name : str
        The weight's name.
    start : int
        The index of its first element in the flattened weight.
    shape : tuple of int
        Its groups, rows and columns.
    transposed : bool
        Whether its rows are the inputs, as in an embedding or GPT-2's `Conv1D`.
    lookup : bool
        Whether it is used as an embedding.
    bias : str or None
        The name of the bias, which counts as the first input.
    bias_start : int
        The index of that one's first element.
    """

    name: str
    start: int
    shape: tuple[int, int, int]
    transposed: bool
    lookup: bool
    bias: str | None = None
    bias_start: int = 0

    @property
    def names(self) -> tuple[str, ...]:
        return (self.name, self.bias) if self.bias else (self.name,)

    @property
    def input_axis(self) -> int:
        return 1 if self.transposed else 2

    @property
    def widths(self) -> tuple[int, int]:
        """Of the inputs, with the bias, and of the outputs."""
        return self.shape[self.input_axis] + bool(self.bias), self.shape[3 - self.input_axis]

    def is_all_of(self, shape: tuple[int, ...]) -> bool:
        """Whether it is one matrix that has all of a weight of this shape."""
        return self.shape == (1, shape[0], math.prod(shape[1:]))

    def ranges(self) -> list[tuple[str, int, int]]:
        """The weight's elements and the bias's, as a name, a start and a stop."""
        found = [(self.name, self.start, self.start + math.prod(self.shape))]
        size = self.shape[0] * self.widths[1]
        return found + ([(self.bias, self.bias_start, self.bias_start + size)] if self.bias else [])


class Factors(NamedTuple):
    """A block's curvature: A over its inputs, and G over its outputs."""

    inputs: Factor
    outputs: Factor


@dataclasses.dataclass(repr=False, eq=False)
class KroneckerFisher:
    """The result of `kronecker_fisher`, for `EWC.consolidate(fisher=...)`.

    Attributes
    ----------
    blocks : dict
        For each `Block`, its `Factors`. Each factor's `dense()` gives it as matrices.
    diagonal : dict of Tensor
        For the parameters that are no matrix product, a diagonal on the same scale.
    shapes : dict
        The shape of every parameter that it was estimated for, whether that was used or not.
    info : dict
        The method, the kind, the rank, and the numbers of samples, of predictions and of the
        products of a block's weight with an input.
    """

    blocks: dict[Block, Factors]
    diagonal: dict[str, Tensor]
    shapes: dict[str, tuple[int, ...]]
    info: dict[str, Any]

    def __repr__(self) -> str:
        return f"KroneckerFisher({len(self.blocks)} blocks, {len(self.diagonal)} diagonals)"

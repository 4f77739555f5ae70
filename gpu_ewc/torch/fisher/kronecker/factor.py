"""One side of a Kronecker product: a symmetric matrix, as a few directions plus a diagonal."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

#: The share of its mean diagonal that a factor gains, so that no direction is free.
DAMPING = 1e-3


class Factor(NamedTuple):
    """The matrices UUᵀ + diag(d), one for each expert or group of a convolution.

    Attributes
    ----------
    directions : Tensor
        U, of shape [groups, width, rank].
    diagonal : Tensor
        d, of shape [groups, width].
    """

    directions: Tensor
    diagonal: Tensor

    @classmethod
    def of_diagonal(cls, diagonal: Tensor) -> "Factor":
        return cls(diagonal.new_zeros(*diagonal.shape, 0), diagonal)

    @classmethod
    def sum(cls, factors: Sequence["Factor"], rank: int) -> "Factor":
        """Their sum, as its top `rank` directions and the rest of its diagonal.

        It stays whole where that takes no more memory.
        """
        directions = torch.cat([factor.directions for factor in factors], 2)
        diagonal = torch.stack([factor.diagonal for factor in factors]).sum(0)
        width, count = directions.shape[1:]
        if count <= (rank := width if width <= rank + 1 else rank):
            return cls(directions, diagonal)
        gram = (directions.mT @ directions).double()
        turned = directions @ torch.linalg.eigh(gram).eigenvectors.to(directions.dtype)
        rest, top = turned.split([count - rank, rank], 2)
        return cls(top.contiguous(), diagonal + rest.square().sum(2))

    def dense(self) -> Tensor:
        """The matrices themselves."""
        return self.directions @ self.directions.mT + self.diagonal.diag_embed()

    def trace(self) -> Tensor:
        return self.directions.square().sum((1, 2)) + self.diagonal.sum(1)

    def scaled(self, weights: Tensor | float) -> "Factor":
        """Each matrix times its weight."""
        weights = torch.as_tensor(weights).to(self.diagonal).reshape(-1, 1)
        return Factor(self.directions * weights.sqrt()[..., None], self.diagonal * weights)

    def damped(self) -> "Factor":
        mean = self.trace()[:, None] / self.diagonal.shape[1]
        return self._replace(diagonal=self.diagonal + DAMPING * mean)

    def padded(self, groups: int, width: int) -> "Factor":
        """With zeros for the groups and the rows that a layer has gained."""
        more = 0, width - self.diagonal.shape[1], 0, groups - len(self.diagonal)
        directions = functional.pad(self.directions, (0, 0, *more))
        return Factor(directions, functional.pad(self.diagonal, more))

    def to(self, device: torch.device, dtype: torch.dtype | None = None) -> "Factor":
        return Factor(self.directions.to(device, dtype), self.diagonal.to(device, dtype))

    def times(self, columns: Tensor) -> Tensor:
        """The product with `columns`, of shape [groups, width, any]."""
        diagonal = columns * self.diagonal[..., None]
        return diagonal.baddbmm_(self.directions, self.directions.mT @ columns)

    def solved(self, scales: Tensor, columns: Tensor) -> Tensor:
        """(I + factor · diag(scales))⁻¹ · columns, by Woodbury's identity."""
        inverse = (1 + scales * self.diagonal).reciprocal_()[..., None]
        weighted, columns = self.directions * scales[..., None], columns * inverse
        shrunk = self.directions * inverse
        core = weighted.mT.double() @ shrunk.double()
        core.diagonal(0, 1, 2).add_(1)
        parts = torch.linalg.solve_ex(core, (weighted.mT @ columns).double()).result
        return columns.baddbmm_(shrunk, parts.to(columns.dtype), alpha=-1)

    def bound(self) -> Tensor:
        """A diagonal that is at least the matrix: a bound on each row's sum of absolute values."""
        sizes = self.directions.abs()
        return self.diagonal + (sizes @ sizes.sum(1)[..., None])[..., 0]


def sandwich(left: Factor, matrices: Tensor, right: Factor, overwrite: bool) -> Tensor:
    """left · matrices · right, in two thin products, one update and the diagonals' passes."""
    u, v = left.directions, right.directions
    across, down = matrices @ v, (u.mT @ matrices).mul_(right.diagonal[:, None])
    result = torch.mul(matrices, left.diagonal[..., None], out=matrices if overwrite else None)
    result *= right.diagonal[:, None]
    return result.baddbmm_(torch.cat([left.times(across), u], 2), torch.cat([v.mT, down], 1))

"""Σ x xᵀ over rows that pass by once, in memory that is linear in their width.

A narrow sum is kept whole. Of a wide one, C, only Y = CQ is kept, for some orthonormal columns Q.
Y(QᵀY)⁻¹Yᵀ is then at most C, and is exact in Q's directions (Nyström's approximation). Each time
the rows have grown by a quarter, Q becomes a basis of Y. That is a step of power iteration, so Q
keeps turning towards the top directions, which a fixed Q would find badly.
"""

import functools

import torch
from torch import Tensor

from gpu_ewc.torch._model import wide
from gpu_ewc.torch.fisher import terms
from gpu_ewc.torch.fisher.kronecker.factor import Factor


@functools.lru_cache(maxsize=4)
def _noise(width: int, columns: int) -> Tensor:
    """Always the same, so that a result can be repeated and no random stream is touched."""
    return torch.randn(width, columns, generator=torch.Generator().manual_seed(0), device="cpu")


class Covariance:
    def __init__(self, rank: int) -> None:
        self._columns = 2 * max(rank, 8)
        self._sum: Tensor | None = None  # C, or else Y
        self._basis: Tensor | None = None
        self._diagonal = torch.empty(0, device="cpu")
        self._rows = self._next_turn = 0

    def add(self, rows: Tensor) -> None:
        """`rows` is [groups, count, width]."""
        rows = rows.to(wide(rows))
        if self._sum is None:
            self._start(rows)
        elif self._basis is not None and self._rows >= self._next_turn:
            root = self._root()
            self._turn(self._sum)
            self._sum = root @ (root.mT @ self._basis)
        assert self._sum is not None
        self._sum.baddbmm_(rows.mT, rows if self._basis is None else rows @ self._basis)
        if self._basis is not None:
            terms.add_samples(self._diagonal, rows.transpose(0, 1))
        self._rows += rows.shape[1]

    def _start(self, rows: Tensor) -> None:
        groups, _, width = rows.shape
        self._sum = rows.new_zeros(groups, width, min(width, 2 * self._columns))
        if width > 2 * self._columns:
            self._sum = rows.new_zeros(groups, width, self._columns)
            self._diagonal = rows.new_zeros(groups, width)
            self._turn(rows.mT @ (rows @ _noise(*self._sum.shape[1:]).to(rows)))

    def _turn(self, sketch: Tensor) -> None:
        if self._rows < 2 * self._columns:  # Directions that the rows do not fill stay random.
            size = sketch.abs().amax((1, 2), keepdim=True)
            sketch = torch.addcmul(
                sketch, 1e-6 * size + 1e-30, _noise(*sketch.shape[1:]).to(sketch)
            )
        self._basis = torch.linalg.qr(sketch).Q
        self._next_turn = max(self._rows + 4 * self._columns, self._rows * 5 // 4)

    def _root(self) -> Tensor:
        """S, such that SSᵀ is the approximation."""
        assert self._sum is not None and self._basis is not None
        core = (self._basis.mT @ self._sum).double()
        core, diagonal = (core + core.mT) / 2, core.diagonal(0, 1, 2)
        # The shift is above Y's rounding errors, which the inverse would otherwise blow up.
        shift = 8 * torch.finfo(self._sum.dtype).eps * diagonal.sum(1, keepdim=True) + 1e-60
        core.diagonal(0, 1, 2).add_(shift)
        lower = torch.linalg.cholesky_ex(core).L.to(self._sum.dtype)
        return torch.linalg.solve_triangular(lower.mT, self._sum, upper=True, left=False)  # type: ignore[no-any-return]

    def factor(self) -> Factor:
        """With more directions than will be kept. It has NaN if the rows had."""
        assert self._sum is not None
        if self._basis is not None:
            root = self._root()
            return Factor(root, (self._diagonal - root.square().sum(2)).clamp_(min=0))
        values, vectors = torch.linalg.eigh(self._sum.double().nan_to_num(0, 0, 0))
        root = (vectors * values.clamp(min=0).sqrt()[:, None]).to(self._sum.dtype)
        return Factor(root, 0 * self._sum.diagonal(0, 1, 2))

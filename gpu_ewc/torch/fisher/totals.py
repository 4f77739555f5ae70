"""The running sums of squared gradients."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from gpu_ewc._compat.torch import add_product_to_each
from gpu_ewc.torch._model import wide_zeros
from gpu_ewc.torch.fisher import terms
from gpu_ewc.torch.fisher.terms import Outer, Term
from gpu_ewc.torch.fisher.uses import Part

#: Passes after which the sums are set aside, so that float32 stays accurate to 1e-4.
_SET_ASIDE = 2048


class Totals:
    #: Whether `add_outer` may hold squares back from one pass to the next.
    spans_passes = True

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        self.sums = {name: wide_zeros(parameter) for name, parameter in parameters.items()}
        self._size = sum(total.numel() for total in self.sums.values())
        self._older: dict[str, Tensor] = {}
        self._passes = 0
        self._factored: dict[Part, tuple[list[Tensor], int, Part | None]] = {}

    def _of(self, part: Part) -> Tensor:
        assert isinstance(part.owner, str)
        total = self.sums[part.owner]
        if total.shape == part.shape:
            return total
        return total.view(-1)[part.start : part.stop].view(part.shape)

    def add_outer(self, part: Part, term: Outer, bias: Part | None, several: bool) -> None:
        """One use at one position, where Σ (left ⊗ right)² is (left²)ᵀ(right²).

        Across `several` passes only the output's gradient changes, so its squares are added up and
        `flush` takes one product for them all. The same squares serve the layer's `bias`.
        """
        dtype, sides = self._of(part).dtype, (term.left, term.right)
        if part in self._factored:
            side = sides[term.changing].squeeze(1).to(dtype)
            self._factored[part][0][term.changing].addcmul_(side, side)
        else:
            squares = [side.squeeze(1).to(dtype).square() for side in sides]
            self._factored[part] = squares, term.changing, bias
        if not (several and self.spans_passes):
            self.flush()

    def flush(self) -> None:
        for part, (squares, changing, bias) in self._factored.items():
            self._of(part).addmm_(squares[0].T, squares[1])
            if bias:
                self._of(bias).view(-1).add_(squares[changing].sum(0))
        self._factored.clear()

    def add(self, part: Part, summands: Sequence[Term]) -> None:
        """Each sample's gradient is the sum of these terms."""
        terms.add_squares(self._of(part), summands, self._size)

    def add_runs(self, part: Part, term: Outer, owners: Any, ends: Tensor | None) -> bool:
        """See `terms.add_runs`."""
        return terms.add_runs(self._of(part), term, owners, ends)

    def add_one_sample(self, gradients: Mapping[str, Tensor]) -> None:
        totals = [self.sums[name] for name in gradients]
        dense = [x.to_dense() if x.is_sparse else x for x in gradients.values()]
        dense = [
            x if x.dtype is total.dtype else x.to(total.dtype) for x, total in zip(dense, totals)
        ]
        if totals:
            add_product_to_each(totals, dense, dense)

    def count_pass(self) -> None:
        self._passes += 1
        if self._passes % _SET_ASIDE == 0:
            for name, total in self.sums.items():
                host = total.to("cpu", copy=True)
                self._older[name] = host.add_(self._older[name]) if name in self._older else host
                total.zero_()

    def result(self) -> dict[str, Tensor]:
        for name, older in self._older.items():
            self.sums[name] += older.to(self.sums[name].device)
        self._older.clear()
        return self.sums

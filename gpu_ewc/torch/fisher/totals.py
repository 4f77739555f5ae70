"""The running sums of squared gradients."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from gpu_ewc.torch._model import wide_zeros
from gpu_ewc.torch.fisher import terms
from gpu_ewc.torch.fisher.terms import Outer, Term

#: Passes after which the sums are set aside, so that float32 stays accurate to 1e-4.
_SET_ASIDE = 2048


class Totals:
    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        self.sums = {name: wide_zeros(parameter) for name, parameter in parameters.items()}
        self._size = sum(total.numel() for total in self.sums.values())
        self._older: dict[str, Tensor] = {}
        self._passes = 0
        self._factored: dict[str, tuple[list[Tensor], int, str | None]] = {}

    def add_outer(self, name: str, term: Outer, bias: str | None, several: bool) -> None:
        """One use at one position, where Σ (left ⊗ right)² is (left²)ᵀ(right²).

        Across `several` passes only the output's gradient changes, so its squares are added up and
        `flush` takes one product for them all. The same squares serve the layer's `bias`.
        """
        dtype, sides = self.sums[name].dtype, (term.left, term.right)
        if name in self._factored:
            side = sides[term.changing].squeeze(1).to(dtype)
            self._factored[name][0][term.changing].addcmul_(side, side)
        else:
            squares = [side.squeeze(1).to(dtype).square() for side in sides]
            self._factored[name] = squares, term.changing, bias
        if not several:
            self.flush()

    def flush(self) -> None:
        for name, (squares, changing, bias) in self._factored.items():
            self.sums[name].addmm_(squares[0].T, squares[1])
            if bias:
                self.sums[bias].view(-1).add_(squares[changing].sum(0))
        self._factored.clear()

    def add(self, name: str, parts: Sequence[Term]) -> None:
        terms.add_squares(self.sums[name], parts, self._size)

    def add_gradient(self, name: str, gradient: Tensor) -> None:
        terms.add_samples(self.sums[name], gradient.to_dense()[None])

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

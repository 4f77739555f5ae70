"""The running sums of squared gradients."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from gpu_ewc.torch._model import wide_zeros
from gpu_ewc.torch.fisher import terms
from gpu_ewc.torch.fisher.terms import Term

#: Passes after which the sums are set aside, so that float32 stays accurate to 1e-4.
_SET_ASIDE = 2048


class Totals:
    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        self.sums = {name: wide_zeros(parameter) for name, parameter in parameters.items()}
        self._older: dict[str, Tensor] = {}
        self._passes = 0
        self._factored: dict[str, list[Tensor]] = {}

    def add(self, name: str, parts: Sequence[Term], changing: int | None) -> None:
        """Add one pass's gradients. If more passes follow, only side `changing` of an Outer varies.

        The other side's square then serves them all, in one matrix product at `flush`.
        """
        total = self.sums[name]
        if (outer := terms.one_position(parts)) is None:
            terms.add_squares(total, parts)
        elif name in self._factored and changing is not None:
            side = (outer.left, outer.right)[changing][:, 0].to(total.dtype)
            self._factored[name][changing].addcmul_(side, side)
        else:
            self._factored[name] = [side[:, 0].to(total.dtype).square() for side in outer[:2]]
            if changing is None:
                self.flush()

    def flush(self) -> None:
        for name, (left, right) in self._factored.items():
            with torch.autocast(left.device.type, enabled=False):
                self.sums[name].addmm_(left.T, right)
        self._factored.clear()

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

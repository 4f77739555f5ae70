"""The penalty's gradients that `torch.autograd.grad` has returned, which the user may assign."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping

from torch import Tensor

from gpu_ewc.torch._step.evidence import cleared


@dataclasses.dataclass
class _Record:
    #: The parameter's gradient at the time, or None if that was cleared.
    gradient: Tensor | None
    #: Whether the pass through the penalty has yet to reach the parameter.
    arriving: bool = True
    #: Whether `zero_grad` has been called since.
    cleared: bool = False


class Returned(dict[int, _Record]):
    """A record for each such parameter, by its id."""

    def note(self, params: Iterable[Tensor]) -> None:
        self.update({id(p): _Record(None if cleared(p) else p.grad) for p in params})

    def note_clearing(self, keys: Iterable[int]) -> None:
        for record in filter(None, map(self.get, keys)):
            record.arriving, record.cleared = False, True

    def note_pass(self, parameter: Tensor, accumulates: bool) -> None:
        """A backward pass starts a new gradient. So does autograd.grad, after a clearing."""
        if (record := self.get(id(parameter))) is None:
            return
        if record.arriving and not accumulates:
            record.arriving = False
        elif accumulates or record.cleared or (record.gradient is not None and cleared(parameter)):
            del self[id(parameter)]

    def refuse_assigned(self, params: Iterable[Tensor], names: Mapping[int, str]) -> None:
        for parameter in params if self else ():
            record = self.get(key := id(parameter))
            if record and record.gradient is not parameter.grad and not cleared(parameter):
                raise RuntimeError(
                    f"The gradient of {names[key]} was assigned after torch.autograd.grad had gone "
                    "through penalty(), so it may or may not hold the penalty's. Leave penalty() "
                    "out of that call, since attach adds it, or else remove the attachment. If the "
                    "call is only for logging, make it after step() and before zero_grad()."
                )
            self.pop(key, None)

    def keep(self, keys: Collection[int]) -> None:
        for key in self.keys() - keys:
            del self[key]

"""What the ledger knows of one parameter's gradient."""

import enum
import weakref

from torch import Tensor

from gpu_ewc._compat.torch import version
from gpu_ewc.torch._step.evidence import Addition, Fingerprint, cleared

# After this many clearings with no step, the loop is that of an optimizer that is not attached.
# It should not go on paying for fingerprints.
_MOST_CLEARINGS = 16


class Source(enum.Enum):
    ADDED = "add_gradient()"
    BACKWARD = "a backward pass through penalty()"
    STEP = "an optimizer's step"


class Entry:
    """One gradient that holds the penalty's."""

    def __init__(
        self,
        parameter: Tensor,
        source: Source,
        sign: float,
        damped: bool,
        watched: bool,
        addition: Addition | None = None,
    ) -> None:
        self.parameter, self.source, self.sign, self.damped = parameter, source, sign, damped
        #: Whether we hear of what happens to the gradient, and so can trust one that has changed.
        self.watched = watched
        #: The call in which this gradient and others gained the penalty's. A step has none.
        self.addition = addition
        #: Whether the backward pass that brings the penalty's gradient has yet to deliver it.
        self.arriving = source is Source.BACKWARD
        #: Whether autograd.grad has made another gradient since, which might replace this one.
        self.in_doubt = False
        #: By id, the optimizers that have stepped on the gradient. Another may yet use it as it is.
        self.used_by: tuple[int, ...] = ()
        self.look(None if self.arriving else parameter.grad)

    def look(self, gradient: Tensor | None) -> None:
        """Remember the weights and the gradient. None stands for one that autograd is changing."""
        self._weights_version = version(self.parameter)
        self._gradient = None if gradient is None else (weakref.ref(gradient), version(gradient))

    @property
    def stepped(self) -> bool:
        return version(self.parameter) != self._weights_version

    @property
    def stepped_unseen(self) -> bool:
        """This may wait for the device."""
        return self.addition is not None and self.addition.moved_unseen()

    @property
    def replaced(self) -> bool:
        return self._gradient is not None and self._gradient[0]() is not self.parameter.grad

    @property
    def touched(self) -> bool:
        if self._gradient is None:
            return False
        now = self.parameter.grad
        return now is None or now is not self._gradient[0]() or version(now) != self._gradient[1]

    @property
    def intact(self) -> bool:
        """Whether the gradient is known to be as it was left, and no step has used it."""
        return not (self._gradient is None or self.used_by or self.touched or self.stepped)

    @property
    def lapsed(self) -> bool:
        """Whether there is a new gradient, as far as can be told without reading that."""
        if self.parameter.grad is None:
            return True
        if self.used_by:
            return self.touched
        if self.watched:
            return False
        if self.stepped:
            return True
        if not self.touched:
            return False
        if self.in_doubt or self.addition is None or self.addition.moved_by_hand():
            return True
        return self.replaced and self.addition.is_past and not self.addition.is_between_steps

    @property
    def unexplained(self) -> bool:
        """Whether the gradient has changed, with nothing to tell clipping from a new one."""
        return not self.watched and self.touched and not (self.addition and self.addition.is_past)

    def note_step(self, optimizer: object) -> None:
        """The optimizer has stepped on the gradient, which another may yet use as it is."""
        self.used_by += (id(optimizer),)
        self.look(self.parameter.grad)


class Copies:
    """A parameter's gradients that were cleared while they held the penalty's, with no step since.

    The user may have saved any of them, and may put it back.
    """

    def __init__(self) -> None:
        self._known: list[tuple[Fingerprint, Entry]] = []
        self._clearings = 0
        #: Whether autograd has made a gradient for the parameter since the last was cleared.
        self.recomputed = False
        #: Whether that pass found a gradient which neither it nor a copy accounts for.
        self.unexplained = False

    def add(self, entry: Entry) -> None:
        """The entry's gradient is about to be cleared."""
        self._clearings += 1
        if self._clearings > _MOST_CLEARINGS:
            self._known.clear()
        elif not cleared(entry.parameter) and (mark := Fingerprint.of(entry.parameter.grad)):
            self._known.append((mark, entry))
            self.recomputed = False

    def __bool__(self) -> bool:
        return bool(self._known)

    def find(self, gradient: Tensor | None) -> Entry | None:
        """The entry of which this gradient is a copy."""
        mark = Fingerprint.of(gradient)
        found = (entry for known, entry in reversed(self._known) if mark and known.matches(mark))
        return next(found, None)

    def rule_out(self, gradient: Tensor) -> None:
        """These values have come about without the penalty, so they are no sign of a copy."""
        if mark := Fingerprint.of(gradient):
            self._known = [each for each in self._known if not each[0].matches(mark)]

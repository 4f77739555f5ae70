"""The signals and the interface of learning on a stream."""

import enum
from typing import Protocol, runtime_checkable

from gpu_ewc._arrays.tree import Arrays


class DriftSignal(enum.Enum):
    """A drift detector's verdict on the latest observation.

    Examples
    --------
    >>> DriftSignal["DRIFT"] is DriftSignal.DRIFT
    True
    """

    STABLE = "stable"
    WARNING = "warning"
    DRIFT = "drift"


@runtime_checkable
class ContinualStrategy(Protocol):
    """What a training loop on a stream needs from a method against forgetting.

    Examples
    --------
    >>> from gpu_ewc import StreamingEWC
    >>> isinstance(StreamingEWC(3), ContinualStrategy)
    True
    """

    @property
    def n_params(self) -> int:
        """The number of elements that are protected."""

    def pre_update(self, params: Arrays, gradients: Arrays) -> Arrays:
        """As `StreamingEWC.pre_update`."""

    def post_update(self, params: Arrays) -> None:
        """As `StreamingEWC.post_update`."""

    def on_drift(self, params: Arrays, signal: DriftSignal) -> None:
        """As `StreamingEWC.on_drift`."""

    def reset(self) -> None:
        """As `StreamingEWC.reset`."""

"""Moving a streaming anchor when the data changes for good."""

from collections.abc import Callable
from typing import Any

from gpu_ewc import _settings
from gpu_ewc._arrays.tree import Arrays
from gpu_ewc._front import Checkpointed
from gpu_ewc._state.watch import Hooks, Watch
from gpu_ewc.drift import DriftSignal
from gpu_ewc.streaming import StreamingEWC


class DriftMonitor(Checkpointed[Watch]):
    """Moves a `StreamingEWC`'s anchor when the data changes for good.

    A drift is an alarm of the detector after which the loss stays up, or a lasting change in the
    inputs. Either is known only some time later, so the anchor and the Fisher come from a snapshot
    that was taken before it began.

    Parameters
    ----------
    ewc : StreamingEWC
        Best with `hold_fisher=True`.
    detector : optional
        Anything with river's `update(value)` and `drift_detected`. By default river's ADWIN.
    snapshot_every : int
        The length of a window, in updates. A rise in the loss has to outlast one window.
    by_input : callable, optional
        Takes the running Fisher, and returns the first layer's part, summed over that layer's
        outputs: `lambda fisher: fisher["w"].sum(1)` for `x @ w`. Without it, only the loss is
        watched.

    Raises
    ------
    TypeError, ValueError
        If an argument is not of this kind, or `snapshot_every` is below 8.

    Examples
    --------
    >>> ewc = StreamingEWC(1, hold_fisher=True)
    >>> monitor = DriftMonitor(ewc)
    >>> for step in range(700):  # The loss jumps at step 500.
    ...     if monitor.update([step], 0.1 if step < 500 else 2.0) is DriftSignal.DRIFT:
    ...         print(step, ewc.anchor)
    599 [449.]
    """

    def __init__(
        self,
        ewc: StreamingEWC,
        detector: Any = None,
        *,
        snapshot_every: int = 50,
        by_input: Callable[[Arrays], Arrays] | None = None,
    ) -> None:
        if not isinstance(ewc, StreamingEWC):
            raise TypeError(f"ewc must be a StreamingEWC, not {type(ewc).__name__}.")
        if not (by_input is None or callable(by_input)):
            raise TypeError(f"by_input must be a function, not {type(by_input).__name__}.")
        self.ewc, self.internals = ewc, Watch(ewc.internals, detector, snapshot_every)
        self._by_input = by_input

    def _sums(self) -> Arrays | None:
        return self._by_input(self.ewc.fisher) if self._by_input else None

    def update(
        self, params: Arrays, value: float, *, learning_rate: float | None = None
    ) -> DriftSignal:
        """Report how the latest step went.

        Parameters
        ----------
        params : arrays
            The current parameters.
        value : float
            The latest loss or error, where lower is better.
        learning_rate : float, optional
            The current one, if it has a schedule. A loss that rises with it is then no drift.

        Returns
        -------
        DriftSignal
            DRIFT if the anchor moved, WARNING while a change is suspected, and otherwise STABLE.

        Raises
        ------
        TypeError, ValueError
            If `value` is not one finite number, or `params` do not fit or are not finite.
        ImportError
            If the detector is the default one, and river is not installed.
        """
        rate = 0.0 if learning_rate is None else _settings.real("learning_rate", learning_rate)
        return self.internals.update(params, value, Hooks(self._sums, learning_rate=lambda: rate))

    @property
    def detector(self) -> Any:
        """The detector in use. Loading a checkpoint replaces it."""
        return self.internals.detector

    @property
    def n_drifts(self) -> int:
        """How often the anchor has moved."""
        return self.internals.counters.drifts

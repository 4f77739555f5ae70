"""Moving a streaming anchor when a drift detector fires."""

from typing import Any

from gpu_ewc._arrays.tree import Arrays
from gpu_ewc._front import Checkpointed
from gpu_ewc._state.watch import Watch
from gpu_ewc.drift import DriftSignal
from gpu_ewc.streaming import StreamingEWC


class DriftMonitor(Checkpointed[Watch]):
    """Moves a `StreamingEWC`'s anchor when a drift detector fires.

    Detectors fire late, so the anchor and the Fisher come from a snapshot taken before the loss
    rose. They also fire when the loss falls, and by chance, so an alarm counts only together with
    a significant rise in the loss. The two snapshots each hold the parameters and a Fisher.

    Parameters
    ----------
    ewc : StreamingEWC
        Best with `hold_fisher=True`.
    detector : optional
        Anything with river's `update(value)` and `drift_detected`. By default river's ADWIN.
    snapshot_every : int
        Updates between snapshots. Losses are compared over up to four such windows.

    Raises
    ------
    TypeError, ValueError
        If an argument is not of this kind, or `snapshot_every` is below 8.
    ImportError
        If the default detector is wanted, and river is not installed.

    Examples
    --------
    >>> ewc = StreamingEWC(1, hold_fisher=True)
    >>> monitor = DriftMonitor(ewc)
    >>> for step in range(600):  # The loss jumps at step 500.
    ...     if monitor.update([step], 0.1 if step < 500 else 2.0) is DriftSignal.DRIFT:
    ...         print(step, ewc.anchor)
    503 [449.]
    """

    def __init__(
        self, ewc: StreamingEWC, detector: Any = None, *, snapshot_every: int = 50
    ) -> None:
        if not isinstance(ewc, StreamingEWC):
            raise TypeError(f"ewc must be a StreamingEWC, not {type(ewc).__name__}.")
        self.ewc, self.internals = ewc, Watch(ewc.internals, detector, snapshot_every)

    def update(self, params: Arrays, value: float) -> DriftSignal:
        """Report how the latest step went.

        Parameters
        ----------
        params : arrays
            The current parameters.
        value : float
            The latest loss or error, where lower is better.

        Returns
        -------
        DriftSignal
            DRIFT if the anchor moved, WARNING while an alarm lacks a rise or the detector warns,
            and otherwise STABLE.

        Raises
        ------
        TypeError, ValueError
            If `value` is not one finite number, or `params` do not fit or are not finite.
        """
        return self.internals.update(params, value)

    @property
    def detector(self) -> Any:
        """The detector in use. Loading a checkpoint replaces it."""
        return self.internals.detector

    @property
    def n_drifts(self) -> int:
        """How often the anchor has moved."""
        return self.internals.counters.drifts

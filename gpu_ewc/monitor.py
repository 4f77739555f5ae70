"""From a drift detector's late and sometimes false alarms to a well-placed anchor."""

import array
import copy
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from gpu_ewc import _settings
from gpu_ewc._buffers import Arrays, Buffers, reusable
from gpu_ewc.checkpoint import Checkpointed, Section
from gpu_ewc.drift import DriftSignal
from gpu_ewc.streaming import StreamingEWC

_PATIENCE = 20  # windows for which a rise in the loss waits for the detector
_SPAN = 4  # windows over which losses are compared
_SHORTEST, _SIGNIFICANCE = 4, 6.0  # of a rise: its values, and its standard errors
_LOG_LIMIT, _LOG_KEPT = 1 << 20, 1 << 16


class _Watch(NamedTuple):
    """The monitor's counters. Each is a plain number, so a checkpoint holds them as they are."""

    filled: int = 0  # values in the current window
    snapshots: int = 0  # valid ones
    alarm: int = 0  # updates for which an alarm still waits for a rise
    rise: int = 0  # windows for which a rise still waits for an alarm
    windows: int = 0  # finished since the last drift
    mean: float = 0.0  # of the best span of windows since then
    variance: float = 0.0
    length: int = 0  # of that span
    after: int = 0  # values since that span
    drifts: int = 0


class _DefaultADWIN:
    """river's ADWIN, made indifferent to the scale of the loss.

    Its bound has an absolute term, which would hide any change in a loss of the order of 0.01.
    """

    def __init__(self) -> None:
        try:
            from river.drift import ADWIN
        except ImportError:
            raise ImportError(
                'The default detector is river\'s: install the "drift" extra, or pass your own.'
            ) from None
        # It looks often, because a network recovers within tens of steps.
        self._adwin, self._unit, self.drift_detected = ADWIN(clock=4), 0.0, False

    def update(self, value: float) -> None:
        self._unit = self._unit or abs(value) / 100
        self._adwin.update(value / (self._unit or 1))
        self.drift_detected = self._adwin.drift_detected


class DriftMonitor(Checkpointed):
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

    Examples
    --------
    >>> ewc = StreamingEWC(1, hold_fisher=True)
    >>> monitor = DriftMonitor(ewc)
    >>> for step in range(600):  # The loss jumps at step 500.
    ...     if monitor.update([step], 0.1 if step < 500 else 2.0) is DriftSignal.DRIFT:
    ...         print(step, ewc.anchor)
    503 [449.]
    """

    _KIND = "DriftMonitor"
    _SLOTS = ("older_anchor", "older_fisher"), ("newer_anchor", "newer_fisher")
    _SECTIONS = (*StreamingEWC._SECTIONS, *_SLOTS[0], *_SLOTS[1], "values")

    def __init__(
        self, ewc: StreamingEWC, detector: Any = None, *, snapshot_every: int = 50
    ) -> None:
        if not isinstance(ewc, StreamingEWC):
            raise TypeError(f"ewc must be a StreamingEWC, not {type(ewc).__name__}.")
        self._window = _settings.count("snapshot_every", snapshot_every, 2 * _SHORTEST)
        detector = _DefaultADWIN() if detector is None else detector
        if isinstance(detector, type) or not all(
            hasattr(detector, name) for name in ("update", "drift_detected")
        ):
            raise TypeError(
                f"detector must be an object with update() and drift_detected, not {detector!r}."
            )
        self.ewc, self.detector = ewc, detector
        # A detector's state cannot be saved without pickle, so what it has seen is saved instead.
        self._unused_detector, self._values = copy.deepcopy(detector), array.array("d")
        self._snapshots: list[tuple[Buffers, Buffers]] = []  # the older first
        self._watch, self._revision = _Watch(), ewc._revision

    @property
    def n_drifts(self) -> int:
        """How often the anchor has moved."""
        return self._watch.drifts

    def update(self, params: Arrays, value: float) -> DriftSignal:
        """Report the latest loss or error, where lower is better, and the current parameters.

        Returns DRIFT if the anchor moved, WARNING while an alarm lacks a rise or the detector
        warns, and otherwise STABLE.
        """
        if isinstance(value, str) or not hasattr(value, "__float__"):
            raise TypeError(f"value must be one number, not {type(value).__name__}.")
        if not math.isfinite(value := float(value)):
            raise ValueError(f"value must be finite, not {value}.")
        self.ewc._penalty.check(self.ewc._structure.flatten(params := reusable(params), "params"))
        watch = self._current()
        ends_window = watch.filled + 1 == self._window
        weights = self.ewc._checked(params) if ends_window else None
        self.detector.update(value)
        self._values.append(value)
        alarm = self._window if self.detector.drift_detected else max(0, watch.alarm - 1)
        watch = watch._replace(filled=watch.filled + 1, after=watch.after + 1, alarm=alarm)
        risen = bool(watch.snapshots and (alarm or ends_window) and self._has_risen(watch))
        if alarm and (risen or watch.rise):
            self.ewc._consolidate(*self._snapshots[0])
            self._watch = _Watch(drifts=watch.drifts + 1)
            return DriftSignal.DRIFT
        self._watch = self._end_window(watch, weights, risen) if weights else watch
        if len(self._values) >= _LOG_LIMIT + _SPAN * self._window:
            self._replay(self._values[-_LOG_KEPT - _SPAN * self._window :])
        warned = alarm or getattr(self.detector, "warning_detected", False)
        return DriftSignal.WARNING if warned else DriftSignal.STABLE

    def _has_risen(self, watch: _Watch) -> bool:
        """Whether some run of the latest values lies clearly above the best span."""
        latest = np.array(self._values[-min(_SPAN * self._window, watch.after) :])[::-1]
        n = np.arange(1, len(latest) + 1)
        excess = np.cumsum(latest - watch.mean) / n
        variance = np.maximum(np.cumsum((latest - watch.mean) ** 2) / n - excess**2, watch.variance)
        error = np.sqrt(variance / n + watch.variance / watch.length)
        least = max(math.sqrt(watch.variance), 1e-9 * abs(watch.mean))
        return bool(((excess > np.maximum(_SIGNIFICANCE * error, least)) & (n >= _SHORTEST)).any())

    def _end_window(self, watch: _Watch, weights: Buffers, risen: bool) -> _Watch:
        """Rotate the snapshots, unless the loss has risen and the older one may yet be needed."""
        watch = watch._replace(filled=0, windows=watch.windows + 1)
        if risen and not watch.rise:
            return watch._replace(rise=_PATIENCE)
        if watch.rise > 1:
            return watch._replace(rise=watch.rise - 1)
        span = np.array(self._values[-min(watch.windows, _SPAN) * self._window :])
        if watch.rise or not watch.snapshots or span.mean() <= watch.mean:
            mean, variance = float(span.mean()), float(span.var())
            watch = watch._replace(mean=mean, variance=variance, length=len(span), after=0)
        kept = 0 if watch.rise else min(watch.snapshots, 1)
        if kept and watch.snapshots == 2:
            self._snapshots.reverse()
        sources = weights, self.ewc._fisher
        if kept < len(self._snapshots) and self._snapshots[kept][0].dtypes == weights.dtypes:
            for target, source in zip(self._snapshots[kept], sources):
                target.fill(source)
        else:
            self._snapshots[kept:] = [(weights.copy(), sources[1].copy())]
        return watch._replace(snapshots=kept + 1, rise=0)

    def _current(self) -> _Watch:
        """The counters, started afresh if the anchor has been set since they were last read."""
        if self._revision != self.ewc._revision:
            self._watch, self._revision = _Watch(drifts=self._watch.drifts), self.ewc._revision
        return self._watch

    def _follow(self, params: Buffers) -> None:
        """Fit all state to parameters that have moved, widened, grown or been added."""
        self._current()
        self.ewc._follow(params)
        self._revision = self.ewc._revision
        self._snapshots = [
            (anchor.laid_over(params.copy()), fisher.laid_over(params.wide_zeros()))
            for anchor, fisher in self._snapshots
        ]

    def _replay(self, values: Any) -> None:
        detector = copy.deepcopy(self._unused_detector)
        for value in values:
            detector.update(value)
        self.detector, self._values = detector, array.array("d", values)

    def _export(self) -> tuple[dict[str, Any], dict[str, Buffers | None]]:
        settings, sections = self.ewc._export()
        settings |= {
            "detector": type(self.detector).__name__,
            "snapshot_every": self._window,
            "watch": self._current()._asdict(),
        }
        for names, snapshot in zip(self._SLOTS, self._snapshots[: self._watch.snapshots]):
            sections |= dict(zip(names, snapshot))
        values = np.array(self._values)
        return settings, sections | {"values": Buffers.of(self._exported(values), "values")}

    def _exported(self, values: Any) -> Any:
        """In a form that the library's own `save` takes along with the other arrays."""
        library = self.ewc._library
        return library.xp.asarray(values, device="cpu") if library.name == "torch" else values

    def _restore(self, settings: Mapping[str, Any], sections: dict[str, Section]) -> None:
        if settings["detector"] != (own := type(self.detector).__name__):
            raise ValueError(f"its detector is a {settings['detector']}, but this one is a {own}.")
        window = _settings.count("snapshot_every", settings["snapshot_every"], 2 * _SHORTEST)
        watch = _Watch(**settings["watch"])
        for name, number in watch._asdict().items():
            _settings.real(name, abs(number) if name == "mean" else number)
        ewc, values = self.ewc, sections["values"].read().arrays[0].ravel().tolist()
        slots = self._SLOTS[: watch.snapshots]
        stored = [[ewc._check_section(name, sections[name]) for name in pair] for pair in slots]
        ewc._restore(settings, {n: s for n, s in sections.items() if n in ewc._SECTIONS})
        self._snapshots = []
        for anchor, fisher in stored:
            weights = ewc._read(anchor, ewc._anchor_for([a.dtype for a in anchor]).copy())
            self._snapshots.append((weights, ewc._read(fisher, ewc._fisher.copy())))
        self._window, self._watch, self._revision = window, watch, ewc._revision
        self._replay(values)

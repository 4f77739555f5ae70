"""From a drift detector's late and sometimes false alarms to a well-placed anchor."""

import array
import copy
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from gpu_ewc import _settings
from gpu_ewc._arrays.buffers import Buffers
from gpu_ewc._arrays.tree import Arrays, reusable
from gpu_ewc._checkpoint.schema import Contents, Holds, Schema, Section
from gpu_ewc._interrupts import completely
from gpu_ewc._state import running
from gpu_ewc._state.running import Live, Running, fitted, widened
from gpu_ewc.drift import DriftSignal

_AGES = "older", "newer"
#: `OnlineEWC` writes the same kind of checkpoint, and only it has statistics.
SCHEMA = Schema(
    "DriftMonitor",
    running.SCHEMA.sections
    | {f"{age}_fisher": Holds.FISHER for age in _AGES}
    | {f"{age}_{name}": Holds.VALUES for age in _AGES for name in ("anchor", "statistics")}
    | {"values": Holds.VALUES, "statistics": Holds.VALUES},
)
_PATIENCE = 20  # windows for which a rise in the loss waits for the detector
_SPAN = 4  # windows over which losses are compared
_SHORTEST, _SIGNIFICANCE = 4, 6.0  # of a rise: its values, and its standard errors
_LOG_LIMIT, _LOG_KEPT = 1 << 20, 1 << 16


class _Counters(NamedTuple):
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


class Snapshot(NamedTuple):
    anchor: Buffers
    fisher: Buffers
    statistics: Buffers | None  # of a model's normalisation layers


class Watch:
    """The state of `DriftMonitor`, which explains it."""

    schema = SCHEMA

    def __init__(self, stream: Running, detector: Any, snapshot_every: Any) -> None:
        self._window = _settings.count("snapshot_every", snapshot_every, 2 * _SHORTEST)
        detector = _DefaultADWIN() if detector is None else detector
        if isinstance(detector, type) or not all(
            hasattr(detector, name) for name in ("update", "drift_detected")
        ):
            raise TypeError(
                f"detector must be an object with update() and drift_detected, not {detector!r}."
            )
        self.stream, self.detector = stream, detector
        # A detector's state cannot be saved without pickle, so what it has seen is saved instead.
        self._unused_detector, self._values = copy.deepcopy(detector), array.array("d")
        self.snapshots: list[Snapshot] = []  # the older first
        self._counters, self._epoch = _Counters(), stream.epoch

    @property
    def counters(self) -> _Counters:
        """They start afresh if the anchor has been set since they were last read."""
        if self._epoch != self.stream.epoch:
            self._counters, self._epoch = _Counters(drifts=self._counters.drifts), self.stream.epoch
        return self._counters

    def update(
        self,
        params: Arrays,
        value: Any,
        statistics: Callable[[], Buffers | None] = lambda: None,
        anchored: Callable[[Buffers | None], None] = lambda _: None,
    ) -> DriftSignal:
        """A snapshot keeps `statistics()`, and hands them to `anchored` when it is used."""
        if isinstance(value, str) or not hasattr(value, "__float__"):
            raise TypeError(f"value must be one number, not {type(value).__name__}.")
        if not math.isfinite(value := float(value)):
            raise ValueError(f"value must be finite, not {value}.")
        self.stream.live.checked(params := reusable(params))
        watch = self.counters
        ends_window = watch.filled + 1 == self._window
        weights = self.stream.live.finite(params) if ends_window else None
        self.detector.update(value)
        self._values.append(value)
        alarm = self._window if self.detector.drift_detected else max(0, watch.alarm - 1)
        watch = watch._replace(filled=watch.filled + 1, after=watch.after + 1, alarm=alarm)
        risen = bool(watch.snapshots and (alarm or ends_window) and self._has_risen(watch))
        if alarm and (risen or watch.rise):
            self._consolidate(self.snapshots[0], watch.drifts + 1, anchored)
            return DriftSignal.DRIFT
        self._counters = self._end_window(watch, weights, risen, statistics) if weights else watch
        if len(self._values) >= _LOG_LIMIT + _SPAN * self._window:
            vars(self).update(self._replayed(self._values[-_LOG_KEPT - _SPAN * self._window :]))
        warned = alarm or getattr(self.detector, "warning_detected", False)
        return DriftSignal.WARNING if warned else DriftSignal.STABLE

    def _consolidate(self, snapshot: Snapshot, drifts: int, anchored: Callable[..., None]) -> None:
        anchor = self.stream.anchoring(snapshot.anchor, snapshot.fisher)

        def change() -> None:
            anchor()
            anchored(snapshot.statistics)
            self._counters = _Counters(drifts=drifts)

        completely(change)

    def _has_risen(self, watch: _Counters) -> bool:
        """Whether some run of the latest values lies clearly above the best span."""
        latest = np.array(self._values[-min(_SPAN * self._window, watch.after) :])[::-1]
        n = np.arange(1, len(latest) + 1)
        excess = np.cumsum(latest - watch.mean) / n
        variance = np.maximum(np.cumsum((latest - watch.mean) ** 2) / n - excess**2, watch.variance)
        error = np.sqrt(variance / n + watch.variance / watch.length)
        least = max(math.sqrt(watch.variance), 1e-9 * abs(watch.mean))
        return bool(((excess > np.maximum(_SIGNIFICANCE * error, least)) & (n >= _SHORTEST)).any())

    def _end_window(
        self,
        watch: _Counters,
        weights: Buffers,
        risen: bool,
        statistics: Callable[[], Buffers | None],
    ) -> _Counters:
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
            self.snapshots.reverse()
        self._counters = self._counters._replace(snapshots=kept)  # The next one is half written.
        fisher = self.stream.live.fisher
        if kept < len(self.snapshots) and self.snapshots[kept].anchor.dtypes == weights.dtypes:
            self.snapshots[kept].anchor.fill(weights)
            self.snapshots[kept].fisher.fill(fisher)
            self.snapshots[kept] = self.snapshots[kept]._replace(statistics=statistics())
        else:
            self.snapshots[kept:] = [Snapshot(weights.copy(), fisher.copy(), statistics())]
        return watch._replace(snapshots=kept + 1, rise=0)

    def _replayed(self, values: Any) -> dict[str, Any]:
        detector = copy.deepcopy(self._unused_detector)
        for value in values:
            detector.update(value)
        return {"detector": detector, "_values": array.array("d", values)}

    def export(self) -> Contents:
        settings, sections = self.stream.export()
        settings |= {
            "detector": type(self.detector).__name__,
            "snapshot_every": self._window,
            "watch": self.counters._asdict(),
        }
        for age, snapshot in zip(_AGES, self.snapshots[: self.counters.snapshots]):
            sections |= {f"{age}_{name}": part for name, part in snapshot._asdict().items()}
        values, library = np.array(self._values), self.stream.live.library
        if library.name == "torch":  # so that torch.load takes it along with the other arrays
            values = library.xp.asarray(values, device="cpu")
        return settings, sections | {"values": Buffers.of(values, "values")}

    def restoring(
        self, settings: Mapping[str, Any], sections: Mapping[str, Section], into: Live
    ) -> Callable[[], None]:
        """The change that reads a checkpoint into these arrays."""
        if settings["detector"] != (own := type(self.detector).__name__):
            raise ValueError(f"its detector is a {settings['detector']}, but this one is a {own}.")
        window = _settings.count("snapshot_every", settings["snapshot_every"], 2 * _SHORTEST)
        counters = _Counters(**settings["watch"])
        for name, number in counters._asdict().items():
            _settings.real(name, abs(number) if name == "mean" else number)
        live, restore_stream = self.stream.restoring(settings, sections, into)
        reads, snapshots = [], []
        spare = self.snapshots if into is self.stream.live else []
        for index, age in enumerate(_AGES[: counters.snapshots]):
            names = f"{age}_anchor", f"{age}_fisher"
            anchor, fisher = (fitted(name, sections[name], live.fisher) for name in names)
            room = spare[index][:2] if index < len(spare) else None
            room = room or (live.anchor.copy(), live.fisher.copy())
            weights = widened(room[0], anchor.dtypes)
            reads += [(anchor, weights), (fisher, room[1])]
            statistics = sections.get(f"{age}_statistics")
            snapshots.append(Snapshot(weights, room[1], statistics.read() if statistics else None))
        after = self._replayed(sections["values"].read().arrays[0].ravel().tolist())
        after |= {"snapshots": snapshots}

        def change() -> None:
            for section, buffers in reads:
                section.read_into(buffers)
            restore_stream()
            vars(self).update(after, _window=window, _counters=counters, _epoch=self.stream.epoch)

        return change

    def restore(self, settings: Mapping[str, Any], sections: Mapping[str, Section]) -> None:
        completely(self.restoring(settings, sections, self.stream.live))

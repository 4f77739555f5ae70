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
from gpu_ewc._state import losses, running
from gpu_ewc._state.inputs import Inputs
from gpu_ewc._state.running import Live, Running, fitted, widened
from gpu_ewc.drift import DriftSignal

_AGES = "older", "newer"
#: `OnlineEWC` writes the same kind of checkpoint, and only it has statistics.
SCHEMA = Schema(
    "DriftMonitor",
    running.SCHEMA.sections
    | {f"{age}_fisher": Holds.FISHER for age in _AGES}
    | {f"{age}_{name}": Holds.VALUES for age in _AGES for name in ("anchor", "statistics")}
    | {"values": Holds.VALUES, "inputs": Holds.FISHER, "statistics": Holds.VALUES},
)
_SUSPICIOUS, _CLEAR = 1.5, 4.5  # standard errors of a rise in the loss
_PATIENCE = 20  # windows for which a rise and an alarm wait for each other
_LASTING = 3  # windows for which the inputs have to differ
_SHORTEST_WINDOW = 8
_LOG_LIMIT, _LOG_KEPT = 1 << 20, 1 << 16
#: The weights of the held Fisher and of a regime's own, when the regime is new and when it is back.
_NEW, _REPEAT = (0.9, 1.0), (0.3, 0.1)


class _Counters(NamedTuple):
    """The monitor's counters. Each is a plain number, so a checkpoint holds them as they are."""

    filled: int = 0  # values in the current window
    snapshots: int = 0  # valid ones
    alarm: int = 0  # updates for which an alarm still waits for a lasting rise
    rise: int = 0  # windows for which a lasting rise still waits for an alarm
    windows: int = 0  # finished ones that the loss can be compared with
    raised: int = 0  # the latest of those, in which it has been suspiciously high
    rate: float = 0.0  # the lowest learning rate in them, or 0 if none is known
    drifts: int = 0


class Hooks(NamedTuple):
    """What a monitor may be told about the model."""

    #: The running Fisher's sum for each input, or None.
    by_input: Callable[[], Any] = lambda: None
    #: A snapshot keeps `statistics()`, and hands them to `anchored` when it is used.
    statistics: Callable[[], Buffers | None] = lambda: None
    anchored: Callable[[Buffers | None], None] = lambda _: None
    learning_rate: Callable[[], float] = lambda: 0.0


class Snapshot(NamedTuple):
    anchor: Buffers
    fisher: Buffers
    statistics: Buffers | None  # of a model's normalisation layers


def _from_format_1(settings: Mapping[str, Any]) -> dict[str, Any]:
    """It has statistics of the loss among its counters, which the saved values now give."""
    counters = {name: x for name, x in settings["watch"].items() if name in _Counters._fields}
    detector = {"_DefaultADWIN": "RankedADWIN"}.get(settings["detector"], settings["detector"])
    return {**settings, "watch": counters, "detector": detector}


class Watch:
    """The state of `DriftMonitor`, which explains it."""

    schema = SCHEMA

    def __init__(self, stream: Running, detector: Any, snapshot_every: Any) -> None:
        self._window = _settings.count("snapshot_every", snapshot_every, _SHORTEST_WINDOW)
        detector = losses.RankedADWIN() if detector is None else detector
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
        self._counters, self._inputs, self._epoch = _Counters(), Inputs(), stream.epoch

    @property
    def counters(self) -> _Counters:
        """They start afresh if the anchor has been set since they were last read."""
        if self._epoch != self.stream.epoch:
            fresh, live = _Counters(drifts=self._counters.drifts), self.stream.live
            inputs = self._inputs.restarted(bool(live.held)) if live.anchored else Inputs()
            vars(self).update(_counters=fresh, _inputs=inputs, _epoch=self.stream.epoch)
        return self._counters

    def update(self, params: Arrays, value: Any, hooks: Hooks) -> DriftSignal:
        if isinstance(value, str) or not hasattr(value, "__float__"):
            raise TypeError(f"value must be one number, not {type(value).__name__}.")
        if not math.isfinite(value := float(value)):
            raise ValueError(f"value must be finite, not {value}.")
        self.stream.live.checked(params := reusable(params))
        watch, inputs, weights = self.counters, self._inputs, None
        if watch.filled + 1 == self._window:
            weights, inputs = (
                self.stream.live.finite(params),
                self._inputs_now(hooks.by_input(), value),
            )
        self.detector.update(value)
        self._values.append(value)
        alarm = (
            _PATIENCE * self._window if self.detector.drift_detected else max(0, watch.alarm - 1)
        )
        watch = watch._replace(filled=watch.filled + 1, alarm=alarm)
        if weights:
            watch = self._judged(watch, hooks.learning_rate())
        if watch.snapshots and ((alarm and watch.rise) or inputs.changed >= _LASTING):
            returns = inputs.changed and inputs.is_repeat
            self._consolidate(watch.drifts + 1, _REPEAT if returns else _NEW, hooks)
            return DriftSignal.DRIFT
        if weights and not (watch.raised or watch.rise or inputs.changed):
            watch = self._rotate(watch, weights, hooks)
        vars(self).update(_counters=watch, _inputs=inputs)
        needed = (losses.SPANS[-1] + _PATIENCE + 1) * self._window
        if len(self._values) >= _LOG_LIMIT + needed:
            vars(self).update(self._replayed(self._values[-_LOG_KEPT - needed :]))
        suspects = alarm > (0 if watch.raised else (_PATIENCE - 1) * self._window) or inputs.changed
        warned = suspects or getattr(self.detector, "warning_detected", False)
        return DriftSignal.WARNING if warned else DriftSignal.STABLE

    def _inputs_now(self, sums: Any, value: float) -> Inputs:
        if sums is None:
            return Inputs()
        given = Buffers.of(sums, "by_input's result")
        running = np.concatenate([given.library.to_numpy(x).ravel() for x in given.arrays])
        loss = (sum(self._values[1 - self._window :]) + value) / self._window
        return self._inputs.after(running.astype(float), self.stream.alpha**self._window, loss)

    def _judged(self, watch: _Counters, rate: float) -> _Counters:
        """The counters at the end of a window, with what its losses show."""
        usual, size = watch.windows - watch.raised, self._window
        lowest = min(filter(None, (rate, watch.rate)), default=0.0)
        # A higher learning rate raises the loss by itself, so earlier losses no longer compare.
        if (faster := rate > 2 * watch.rate > 0) or not usual or watch.rise == 1:
            return watch._replace(filled=0, windows=0 if faster else 1, raised=0, rise=0, rate=rate)
        watch = watch._replace(filled=0, windows=watch.windows + 1, rate=lowest)
        if watch.rise:
            return watch._replace(rise=watch.rise - 1)
        raised = watch.raised + 1
        count = min(losses.SPANS[-1] + raised, len(self._values) // size)
        windows = np.array(self._values[-count * size :]).reshape(count, size)
        before, after = windows[:-raised], windows[-raised:].ravel()
        peak = after[:size].max()
        if raised > 1:  # A burst of bad batches is over within a window of its peak.
            after = after[after[:size].argmax() + size :]
            if len(after) < size // 2:
                return watch._replace(raised=raised)
        excess = losses.excess(after, peak, before, min(usual, len(before)))
        if raised > 1 and excess > _CLEAR:
            return watch._replace(raised=raised, rise=_PATIENCE)
        # The evidence has to keep growing, so that a chance rise does not hold up the snapshots.
        needed = _SUSPICIOUS + (_CLEAR - _SUSPICIOUS) * (raised - 1) / (_PATIENCE - 1)
        return watch._replace(raised=raised if excess > needed else 0)

    def _consolidate(self, drifts: int, weights: tuple[float, float], hooks: Hooks) -> None:
        snapshot = self.snapshots[0]
        anchor = self.stream.anchoring(snapshot.anchor, snapshot.fisher, weights)

        def change() -> None:
            anchor()
            hooks.anchored(snapshot.statistics)
            self._counters = _Counters(drifts=drifts)

        completely(change)

    def _rotate(self, watch: _Counters, weights: Buffers, hooks: Hooks) -> _Counters:
        """Take a snapshot in the place of the older one."""
        kept = min(watch.snapshots, 1) if watch.windows > 1 else 0
        if kept and watch.snapshots == 2:
            self.snapshots.reverse()
        self._counters = self._counters._replace(snapshots=kept)  # The next one is half written.
        fisher = self.stream.live.fisher
        if kept < len(self.snapshots) and self.snapshots[kept].anchor.dtypes == weights.dtypes:
            self.snapshots[kept].anchor.fill(weights)
            self.snapshots[kept].fisher.fill(fisher)
            self.snapshots[kept] = self.snapshots[kept]._replace(statistics=hooks.statistics())
        else:
            self.snapshots[kept:] = [Snapshot(weights.copy(), fisher.copy(), hooks.statistics())]
        return watch._replace(snapshots=kept + 1)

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
            "input_watch": self._inputs.settings(),
        }
        for age, snapshot in zip(_AGES, self.snapshots[: self.counters.snapshots]):
            sections |= {f"{age}_{name}": part for name, part in snapshot._asdict().items()}
        library = self.stream.live.library
        for name, values in ("values", np.array(self._values)), ("inputs", self._inputs.rows):
            if values is not None:
                if library.name == "torch":  # so that torch.load takes it with the other arrays
                    values = library.xp.asarray(values, device="cpu")
                sections[name] = Buffers.of(values, name)
        return settings, sections

    def restoring(
        self, settings: Mapping[str, Any], sections: Mapping[str, Section], into: Live
    ) -> Callable[[], None]:
        """The change that reads a checkpoint into these arrays."""
        if settings["format_version"] == 1:
            settings = _from_format_1(settings)
        if settings["detector"] != (own := type(self.detector).__name__):
            raise ValueError(f"its detector is a {settings['detector']}, but this one is a {own}.")
        window = _settings.count("snapshot_every", settings["snapshot_every"], _SHORTEST_WINDOW)
        counters, inputs = _Counters(**settings["watch"]), Inputs()
        for name, number in counters._asdict().items():
            _settings.real(name, number)
        if "inputs" in sections:
            inputs = Inputs.saved(settings["input_watch"], sections["inputs"].read().arrays[0])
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
        after |= {"snapshots": snapshots, "_inputs": inputs}

        def change() -> None:
            for section, buffers in reads:
                section.read_into(buffers)
            restore_stream()
            vars(self).update(after, _window=window, _counters=counters, _epoch=self.stream.epoch)

        return change

    def restore(self, settings: Mapping[str, Any], sections: Mapping[str, Section]) -> None:
        completely(self.restoring(settings, sections, self.stream.live))

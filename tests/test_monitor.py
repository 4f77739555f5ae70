import numpy as np
import pytest

from gpu_ewc import DriftMonitor, DriftSignal, StreamingEWC

from .kits import only, read


class Alarms:
    """A detector that fires at given updates."""

    def __init__(self, *times):
        self.times, self.count, self.drift_detected = times, 0, False

    def update(self, value):
        self.drift_detected = self.count in self.times
        self.count += 1


def run(kit, monitor, steps, losses):
    """The parameter is the step's number, and gradients are 1 where the loss is low and else 3."""
    signals = []
    for step in steps:
        params = kit([step])
        monitor.ewc.pre_update(params, kit([1 if losses[step] < 1 else 3]))
        signals.append(monitor.update(params, losses[step]))
    return signals


def monitor_of(kit, detector):
    return DriftMonitor(StreamingEWC(kit([0]), 1, 0.5, hold_fisher=True, **kit.options), detector)


def stream(*levels, length=320):
    return np.repeat(levels, length) + 0.1 * np.random.default_rng(0).random(len(levels) * length)


def drifts(signals):
    return [i for i, signal in enumerate(signals) if signal is DriftSignal.DRIFT]


@only("numpy", "jax", "gpu-cupy")
@pytest.mark.parametrize("delay", [0, 48, 300])
def test_an_alarm_however_late_consolidates_the_old_regime(kit, delay):
    monitor = monitor_of(kit, Alarms(320 + delay))
    signals = run(kit, monitor, range(640), stream(0.1, 2))
    assert drifts(signals) == [pytest.approx(320 + delay, abs=3)]
    assert 220 <= read(monitor.ewc.anchor).item() < 320
    assert (read(monitor.ewc.held_fisher).item(), monitor.n_drifts) == (1, 1)


@only("numpy")
@pytest.mark.parametrize("losses", [stream(0.1, 0.1), stream(2, 0.1), np.full(640, 0.3)])
def test_false_alarms_do_nothing(kit, losses):
    monitor = monitor_of(kit, Alarms(*range(10, 640, 90)))
    signals = run(kit, monitor, range(640), losses)
    assert (drifts(signals), monitor.ewc.is_initialized) == ([], False)
    assert DriftSignal.WARNING in signals


@only("numpy")
def test_constant_alarms_on_a_heavy_tailed_loss_do_nothing(kit):
    losses = np.random.default_rng(0).lognormal(-2, 1, 10_000)
    assert not drifts(
        run(kit, monitor_of(kit, Alarms(*range(0, 10_000, 40))), range(10_000), losses)
    )


@only("numpy")
def test_a_modest_rise_in_the_error_rate(kit):
    errors = np.random.default_rng(0).random(1500) < np.repeat([0.1, 0.1, 0.45], 500)
    (found,) = drifts(run(kit, monitor_of(kit, Alarms(1200)), range(1500), errors))
    assert found == 1200


@only("numpy")
def test_repeated_alarms_count_once_and_a_rise_alone_does_nothing(kit):
    for times, count in (range(330, 640, 7), 1), ((), 0):
        monitor = monitor_of(kit, Alarms(*times))
        assert len(drifts(run(kit, monitor, range(640), stream(0.1, 2)))) == count


@only("numpy")
def test_a_gradual_drift(kit):
    monitor, ramp = monitor_of(kit, Alarms(900)), np.clip(np.arange(960) - 400, 0, None) / 2000
    assert drifts(run(kit, monitor, range(960), stream(0.1, 0.1, 0.1) + ramp)) == [900]
    assert 300 < read(monitor.ewc.anchor).item() < 500


@only("numpy")
@pytest.mark.parametrize("name", ["ADWIN", "PageHinkley", "binary.DDM"])
def test_river_detectors(kit, name):
    drift = pytest.importorskip("river.drift")
    detector = drift.binary.DDM() if "DDM" in name else getattr(drift, name)()
    errors = np.random.default_rng(0).random(1500) < np.repeat([0.1, 0.1, 0.9], 500)
    monitor = monitor_of(kit, detector)
    (found,) = drifts(run(kit, monitor, range(1500), errors))
    assert read(monitor.ewc.anchor).item() < 1000 <= found


@only("numpy")
@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_the_default_detector_ignores_the_scale(kit, scale):
    pytest.importorskip("river")
    signals = run(kit, monitor_of(kit, None), range(640), scale * stream(0.1, 0.5))
    assert drifts(signals) == [pytest.approx(325, abs=5)]


@only("numpy", "torch")
@pytest.mark.parametrize("stop", [0, 130, 325, 360])
def test_a_resumed_monitor_is_identical(kit, tmp_path, stop):
    pytest.importorskip("river")
    losses = stream(0.1, 2, 0.1, 2)
    unbroken, resumed, from_dict = (monitor_of(kit, None) for _ in range(3))
    run(kit, unbroken, range(stop), losses)
    unbroken.save(tmp_path / "state")
    resumed.load(tmp_path / "state")
    from_dict.load_state_dict(unbroken.state_dict())
    results = [
        (run(kit, m, range(stop, 1280), losses), read(m.ewc.anchor), read(m.ewc.held_fisher))
        for m in (unbroken, resumed, from_dict)
    ]
    assert results[0] == results[1] == results[2]
    assert unbroken.n_drifts == 2
    with pytest.raises(ValueError, match=r"detector is a .*ADWIN, but this one is a Alarms"):
        monitor_of(kit, Alarms()).load(tmp_path / "state")


@only("numpy")
def test_the_log_of_values_is_bounded(kit, monkeypatch):
    monkeypatch.setattr("gpu_ewc._state.watch._LOG_LIMIT", 100)
    monkeypatch.setattr("gpu_ewc._state.watch._LOG_KEPT", 10)
    monitor = monitor_of(kit, Alarms())
    run(kit, monitor, range(640), stream(0.1, 0.1))
    assert len(monitor.state_dict()["values"]) < 300


@only("numpy")
def test_bad_input(kit):
    with pytest.raises(TypeError, match="detector must be an object"):
        monitor_of(kit, Alarms)
    monitor = monitor_of(kit, Alarms())
    with pytest.raises(ValueError, match="finite, not nan"):
        monitor.update([0], np.nan)
    assert monitor.detector.count == 0


@only("numpy")
def test_a_manual_anchor_is_not_undone_by_the_alarm_that_follows(kit):
    monitor, losses = monitor_of(kit, Alarms(325)), stream(0.1, 2)
    run(kit, monitor, range(320), losses)
    monitor.ewc.set_anchor([319])
    assert not drifts(run(kit, monitor, range(320, 640), losses))
    assert read(monitor.ewc.anchor).item() == 319

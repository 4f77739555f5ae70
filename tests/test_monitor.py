import numpy as np
import pytest
from scipy.signal import lfilter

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
    assert drifts(signals) == [max(320 + delay, 449)]  # The rise has to last until then.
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
    assert drifts(signals) == [449]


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
    monitor = DriftMonitor(StreamingEWC(1), Alarms(), snapshot_every=8)
    run(kit, monitor, range(1600), stream(0.1, length=1600))
    assert len(monitor.state_dict()["values"]) < 800


@only("numpy")
def test_bad_input(kit):
    with pytest.raises(TypeError, match="detector must be an object"):
        monitor_of(kit, Alarms)
    monitor = monitor_of(kit, Alarms())
    with pytest.raises(ValueError, match="finite, not nan"):
        monitor.update([0], np.nan)
    with pytest.raises(ValueError, match="learning_rate must be finite and at least 0"):
        monitor.update([0], 1.0, learning_rate=-1)
    assert monitor.detector.count == 0
    with pytest.raises(TypeError, match="by_input must be a function"):
        DriftMonitor(monitor.ewc, by_input="w")


@only("numpy")
def test_a_manual_anchor_is_not_undone_by_the_alarm_that_follows(kit):
    monitor, losses = monitor_of(kit, Alarms(325)), stream(0.1, 2)
    run(kit, monitor, range(320), losses)
    monitor.ewc.set_anchor([319])
    assert not drifts(run(kit, monitor, range(320, 640), losses))
    assert read(monitor.ewc.anchor).item() == 319


def found_in(losses, detector=None, rates=None):
    monitor, params = DriftMonitor(StreamingEWC(1), detector), np.zeros(1)
    rates = [None] * len(losses) if rates is None else rates
    return drifts([monitor.update(params, x, learning_rate=r) for x, r in zip(losses, rates)])


def always():
    return Alarms(*range(0, 30_000, 500))


@pytest.mark.parametrize("start", range(600, 650, 7))
def test_a_burst_and_its_trace_are_no_drift_and_hide_none(rng, start):
    losses = 0.1 + 0.03 * rng.normal(size=1200)
    losses[start : start + 5] += 6
    losses[start + 5 :] += 0.3 * np.exp(-np.arange(1195 - start) / 30)
    assert found_in(losses, always()) == []
    losses[800:] += 0.1
    (found,) = found_in(losses, always())
    assert 840 <= found < 1000


@pytest.mark.parametrize("correlation", [0.5, 0.9])
def test_a_steady_loss_whose_values_resemble_each_other(rng, correlation):
    losses = 3 + 0.1 * lfilter([1], [1, -correlation], rng.normal(size=30_000))
    assert found_in(losses, always()) == []
    losses[29_000:] += 1
    assert len(found_in(losses, always())) == 1


@pytest.mark.parametrize("seed", range(5))
def test_errors_that_rise_from_a_fifth_to_two_fifths(seed):
    errors = np.random.default_rng(seed).random(2400) < np.repeat([0.2, 0.4], 1200)
    (found,) = found_in(errors)
    assert found > 1200


def test_a_huge_first_loss_hides_nothing(rng):
    losses = np.r_[1e4, np.repeat([0.01, 10], 500) * rng.lognormal(0, 0.2, 1000)]
    assert found_in(losses) == [pytest.approx(610, abs=40)]


def test_a_smooth_loss_that_jumps_and_falls_again():
    assert found_in(np.tile(np.exp(-np.arange(400) / 20), 2)) == [499]


def test_a_loss_that_rises_with_the_learning_rate_is_no_drift():
    losses = stream(0.1, 0.5, 2)
    assert len(found_in(losses, rates=np.full(960, 0.01))) == 2
    (found,) = found_in(losses, rates=np.repeat([0.01, 0.1, 0.1], 320))
    assert found > 640


class Layer:
    """It has 4 outputs, and gradients of given sizes for its 8 inputs."""

    LEFT, RIGHT, EVEN = np.repeat([1.0, 0.1], 4), np.repeat([0.1, 1.0], 4), np.ones(8)

    def __init__(self, kit):
        self.kit, self.step = kit, 0
        self.ewc = StreamingEWC(kit(np.zeros((4, 8))), 0.0, 0.9, hold_fisher=True, **kit.options)
        self.monitor = DriftMonitor(self.ewc, Alarms(), by_input=lambda fisher: fisher.sum(0))

    def run(self, sizes, steps, loss=1.0):
        signals = []
        for _ in range(steps):
            self.step += 1
            params = self.kit(np.full((4, 8), self.step))
            self.ewc.pre_update(params, self.kit(np.tile(sizes, (4, 1))))
            signals.append(self.monitor.update(params, loss))
        return drifts(signals)

    @property
    def held(self):
        return read(self.ewc.held_fisher)[0]


@only("numpy", "jax", "gpu-cupy")
def test_changed_inputs_are_a_drift_and_a_regime_that_returns_loosens_the_hold(kit):
    t = Layer(kit)
    assert t.run(t.LEFT, 400) == [] and t.run(t.RIGHT, 400) == [149]
    assert read(t.ewc.anchor).mean() == 350
    np.testing.assert_allclose(t.held, t.LEFT**2, 1e-4)
    assert t.run(t.LEFT, 400) == [149]
    np.testing.assert_allclose(t.held, both := 0.9 * t.LEFT**2 + t.RIGHT**2, 1e-4)
    assert t.run(t.EVEN, 400) == [149]
    np.testing.assert_allclose(t.held, 0.3 * both + 0.1 * t.LEFT**2, 1e-4)


@only("numpy")
def test_tasks_on_the_same_inputs_are_not_taken_for_returns(kit):
    t = Layer(kit)
    t.monitor = DriftMonitor(t.ewc, always(), by_input=lambda fisher: fisher.sum(0))
    assert [len(t.run(t.EVEN, 500, loss)) for loss in (1, 2, 3, 4)] == [0, 1, 1, 1]
    np.testing.assert_allclose(t.held, 0.81 + 0.9 + 1, 1e-4)


@only("numpy")
def test_inputs_that_change_briefly_or_in_size_alone_are_no_drift(kit):
    t = Layer(kit)
    assert not (t.run(t.LEFT, 395) + t.run(100 * t.RIGHT, 10) + t.run(t.LEFT / 10, 495))


@only("numpy")
@pytest.mark.parametrize(("fall", "count"), [(1.0, 1), (0.7, 0)])
def test_a_slow_change_is_a_drift_unless_learning_explains_it(kit, fall, count):
    t = Layer(kit)
    found = [t.run(t.LEFT + k / 100 * (t.RIGHT - t.LEFT), 50, fall**k) for k in range(35)]
    assert sum(map(len, found)) == count


@only("numpy")
def test_inputs_that_are_different_in_every_window_are_no_drift(kit, rng):
    t = Layer(kit)
    assert not any(t.run(rng.lognormal(0, 1, 8), 50) for _ in range(60))


@only("numpy")
def test_a_weight_that_a_regime_never_used_keeps_its_hold(kit):
    t, unused = Layer(kit), np.repeat([0.0, 1.0], 4)
    t.run(t.LEFT, 400), t.ewc.set_anchor(kit(np.zeros((4, 8))))
    assert t.run(unused, 400) + t.run(t.EVEN, 200) == [149]
    np.testing.assert_allclose(t.held, np.repeat([1, 1.009], 4), 1e-4)


@only("numpy", "torch")
@pytest.mark.parametrize("stop", [30, 120, 160])
def test_a_resumed_monitor_remembers_the_inputs(kit, tmp_path, stop):
    first, second = Layer(kit), Layer(kit)
    first.run(first.LEFT, 400), first.run(first.RIGHT, 400), first.run(first.LEFT, stop)
    first.monitor.save(tmp_path / "state")
    second.monitor.load(tmp_path / "state")
    second.step = first.step
    a, b = ((t.run(t.LEFT, 400 - stop), t.run(t.EVEN, 200), list(t.held)) for t in (first, second))
    assert a == b and first.monitor.n_drifts == 3

"""A call that is interrupted at any line leaves the old state or the new, and can be repeated."""

import random
import sys

import numpy as np
import pytest
import torch
from torch import nn

import gpu_ewc
from gpu_ewc import DriftMonitor, ElasticWeightConsolidation, StreamingEWC
from gpu_ewc.torch import EWC, OnlineEWC

from .kits import only, read
from .test_monitor import Alarms


def interrupted(call, at, error):
    """Raise at the `at`th line that the package runs. Returns the lines run, or None if it did."""
    lines = 0

    def trace(frame, event, _):
        nonlocal lines
        if not frame.f_code.co_filename.startswith(gpu_ewc.__path__[0]):
            return None
        lines += event == "line"
        if event == "line" and lines == at:
            raise error
        return trace

    before, grad_mode = sys.gettrace(), torch.is_grad_enabled()
    sys.settrace(trace)
    try:
        call()
    except error:
        return None
    finally:
        sys.settrace(before)
        torch.set_grad_enabled(grad_mode)  # The line may have been a `with` block's last.
    return lines


def plain(value):
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(plain, value))
    return read(value).tolist() if hasattr(value, "shape") else value


def check(make, call, tries=40, repeats=True):
    """With `repeats`, the call may also be made again after it has taken effect."""
    old, done = plain(make().state_dict()), make()
    call(make())  # so that caches no longer change the number of lines
    lines, new = interrupted(lambda: call(done), 0, KeyboardInterrupt), plain(done.state_dict())
    assert old != new
    draw, outcomes = random.Random(0), set()
    for at in {
        *draw.choices(range(1, lines), k=tries),
        *range(max(1, lines - tries // 2), lines + 1),
    }:
        subject, error = make(), draw.choice([KeyboardInterrupt, MemoryError])
        if interrupted(lambda subject=subject: call(subject), at, error) is None:
            state = plain(subject.state_dict())
            assert state in (old, new), f"line {at} of {lines}"
            outcomes.add(state == new)
            if state == old or repeats:
                call(subject)
        assert plain(subject.state_dict()) == new, f"line {at} of {lines}"
    assert False in outcomes


def arrays(kit, value):
    return {"a": kit([value, 2 * value]), "b": kit([[value]], "float64")}


each_backend = only("numpy", "numpy-array_api", "torch")


def batch(kit, mode, strength=1.0):
    ewc = ElasticWeightConsolidation(strength, mode=mode, **kit.options)
    ewc.set_fisher(arrays(kit, strength)), ewc.consolidate(arrays(kit, 3))
    ewc.set_fisher(arrays(kit, 2))
    return ewc


def stream(kit, strength=1.0):
    ewc = StreamingEWC(arrays(kit, 0), strength, 0.5, hold_fisher=True, **kit.options)
    for value in 1, 2:
        ewc.set_anchor(arrays(kit, value * strength))
        ewc.pre_update(arrays(kit, 0), arrays(kit, value * strength))
    return ewc


def monitor(kit, strength=1.0):
    watcher = DriftMonitor(stream(kit, strength), Alarms(), snapshot_every=8)
    for step in range(17):
        watcher.update(arrays(kit, step * strength), strength)
    return watcher


@each_backend
@pytest.mark.parametrize("mode", ["replace", "online", "separate"])
def test_consolidate(kit, mode):
    check(lambda: batch(kit, mode), lambda ewc: ewc.consolidate(arrays(kit, 5)), repeats=False)


@each_backend
def test_set_anchor(kit):
    check(lambda: stream(kit), lambda ewc: ewc.set_anchor(arrays(kit, 5)), tries=120)


@only("jax")
def test_set_anchor_on_immutable_arrays(kit):
    def make():
        ewc = StreamingEWC([kit([0]), kit([0])], 1.0, 0.5, hold_fisher=True)
        ewc.pre_update([kit([0]), kit([0])], [kit([1]), kit([2])])
        return ewc

    check(make, lambda ewc: ewc.set_anchor([kit([5]), kit([6])]), tries=240)


@only("numpy")
@pytest.mark.parametrize("make", [lambda kit, *x: batch(kit, "online", *x), stream, monitor])
def test_load(kit, tmp_path, make):
    make(kit, 3.0).save(tmp_path / "state")
    check(lambda: make(kit), lambda ewc: ewc.load(tmp_path / "state"))


def on_model(kind, strength=1.0):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    model(strength * torch.randn(4, 2)).square().sum().backward()
    if kind is OnlineEWC:
        ewc = OnlineEWC(model, strength, detector=Alarms())
        ewc.add_gradient(), ewc.consolidate(), model.zero_grad(False), ewc.add_gradient()
    else:
        ewc = EWC(model, strength)
        ewc.consolidate([torch.randn(3, 2)])
    model[0].bias.data += 1
    return ewc


def test_a_models_consolidate():
    fisher = on_model(EWC).fisher
    check(lambda: on_model(EWC), lambda ewc: ewc.consolidate(fisher=fisher))
    check(lambda: on_model(OnlineEWC), OnlineEWC.consolidate)


@pytest.mark.parametrize("kind", [EWC, OnlineEWC])
def test_a_models_load(tmp_path, kind):
    on_model(kind, 3.0).save(tmp_path / "state")
    check(lambda: on_model(kind), lambda ewc: ewc.load(tmp_path / "state"))


@pytest.mark.parametrize("options", [{"mode": "online"}, {"mode": "separate"}])
def test_a_merged_fisher_that_overflows_is_refused(kit, options):
    ewc = ElasticWeightConsolidation(1.0, **options, **kit.options)
    ewc.set_fisher({"w": kit([1, 3e38])}), ewc.consolidate({"w": kit([0, 0])})
    ewc.set_fisher({"w": kit([1, 3e38])})
    before = plain(ewc.state_dict())
    with pytest.raises(ValueError, match=r'fisher\["w"\] would overflow'):
        ewc.consolidate({"w": kit([1, 1])})
    assert plain(ewc.state_dict()) == before


@pytest.mark.parametrize(
    ("value", "options"), [(1e300, {}), (3.4e38, {"fisher_dtype": "bfloat16"})]
)
def test_a_fisher_that_overflows_as_it_is_stored_is_refused(value, options):
    ewc = ElasticWeightConsolidation(1.0, **options)
    ewc.set_fisher(np.array([value]))
    with pytest.raises(ValueError, match=r"overflow|non-finite"):
        ewc.consolidate(np.zeros(1, np.float32))
    assert not ewc.is_active


def test_a_held_fisher_that_overflows_is_refused(kit):
    ewc = StreamingEWC(kit([0]), 0.0, 0.0, hold_fisher=True, **kit.options)
    ewc.pre_update(kit([0]), kit([1.5e19])), ewc.set_anchor(kit([0]))
    ewc.pre_update(kit([0]), kit([1.5e19]))
    before = plain(ewc.state_dict())
    with pytest.raises(ValueError, match="held_fisher would overflow"):
        ewc.set_anchor(kit([1]))
    assert plain(ewc.state_dict()) == before

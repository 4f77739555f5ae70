"""Holding a budget while a model trains."""

import copy
import math
import pickle
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import distributions as d
from torch import nn, optim
from torch.nn import functional

from gpu_ewc import ElasticWeightConsolidation
from gpu_ewc.torch import EWC, AdamW
from gpu_ewc.torch._budget.steering import Steering

from .models import Net, mlp
from .training import step

X = torch.randn(2, 512, 6, generator=torch.Generator().manual_seed(0))
X[1] += 1
Y = X[1, :, :3].argmax(1)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Dropout(0.1), nn.Linear(16, 3))


def protected(model=None, budget=0.02, **options):
    ewc = EWC(model or network(), budget=budget, **options)
    ewc.consolidate(X[0].split(64))
    return ewc.model, ewc


def train(model, optimizer, steps, scale=1.0, size=64):
    device = next(model.parameters()).device
    for rows in torch.randint(512, (steps, size)):
        loss = functional.cross_entropy(model(X[1, rows].to(device)), Y[rows].to(device))
        step(optimizer, scale * loss)
    return loss.item()


def assert_held(ewc, model, optimizer, scale=1.0):
    """Unprotected, the drift passes 0.5. This tiny network's swings, so its median is judged."""
    train(model, optimizer, 200, scale)
    drifts = torch.tensor([(train(model, optimizer, 10, scale), ewc.drift())[1] for _ in range(20)])
    assert 0.01 <= drifts.median() <= 0.022 and drifts.max() < 0.05


OPTIMIZERS = {
    "Adam": lambda model, ewc: optim.Adam(model.parameters(), 3e-3),
    "SGD": lambda model, ewc: optim.SGD(model.parameters(), 0.03, momentum=0.9),
    "fused": lambda model, ewc: AdamW(model.parameters(), 3e-3, ewc=ewc),
}


@pytest.mark.parametrize("curvature", ["kronecker", "diagonal"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_budget_that_binds_is_held_and_used(name, curvature):
    model, ewc = protected(curvature=curvature)
    optimizer = OPTIMIZERS[name](model, ewc)
    if name != "fused":
        ewc.attach(optimizer)
    assert_held(ewc, model, optimizer)


@pytest.mark.gpu
def test_on_a_gpu():
    model, ewc = protected(network().cuda())
    ewc.attach(optimizer := OPTIMIZERS["Adam"](model, ewc))
    assert_held(ewc, model, optimizer)


@pytest.mark.parametrize("scale", [0.01, 64])
def test_the_scale_of_the_loss_needs_no_tuning(scale):
    model, ewc = protected()
    ewc.attach(optimizer := OPTIMIZERS["Adam"](model, ewc))
    assert_held(ewc, model, optimizer, scale)


def test_a_budget_is_only_a_ceiling():
    losses = []
    for attached in True, False:
        model, ewc = protected(budget=50.0)
        optimizer = OPTIMIZERS["Adam"](model, ewc)
        if attached:
            ewc.attach(optimizer)
        losses.append(train(model, optimizer, 400))
    assert losses[0] == pytest.approx(losses[1], abs=0.01)


def test_a_budget_can_be_changed():
    model, ewc = protected(budget=0.1)
    ewc.attach(optimizer := OPTIMIZERS["Adam"](model, ewc))
    train(model, optimizer, 150)
    ewc.budget = 0.02
    assert_held(ewc, model, optimizer)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.floats(-6, 6), st.floats(0.2, 0.7), st.sampled_from([1, 8, 100]))
def test_steering_finds_any_power_law(place, power, samples):
    steering = Steering(1.0, 1.0)
    for _ in range(300):
        drift = (steering.strength / math.exp(place)) ** -power
        assert not steering.update(drift, samples, 1.0, lambda: False)
    assert 0.7 < drift < 0.8


def with_a_new_layer():
    model, ewc = protected()
    model.append(nn.Linear(3, 3))
    nn.init.eye_(model[4].weight), nn.init.zeros_(model[4].bias)
    return model, ewc


def with_free_statistics():
    return protected(nn.Sequential(nn.BatchNorm1d(6), network()), 0.002, hold_statistics=False)


@pytest.mark.parametrize(
    ("build", "cause"), [(with_a_new_layer, "4.weight"), (with_free_statistics, "hold_statistics")]
)
def test_a_budget_that_cannot_be_held_says_so_once(build, cause):
    model, ewc = build()
    ewc.attach(optimizer := optim.Adam(model.parameters(), 1e-2))
    with pytest.warns(UserWarning, match=f"No λ holds.*{cause}") as caught:
        train(model, optimizer, 500)
    assert len(caught) == 1 and ewc.ewc_lambda < 1e8
    assert all(p.isfinite().all() for p in model.parameters())


def test_a_switch_that_changes_the_old_predictions_is_refused_before_any_step():
    model = Net(lambda s, x: s.a(x)[:, s.task : s.task + 3], a=nn.Linear(6, 4))
    model.task = 0
    _, ewc = protected(model)
    ewc.attach(optimizer := optim.SGD(model.parameters(), 0.1))
    model.task = 1
    with pytest.raises(RuntimeError, match=r"before any protected weight has moved.*active head"):
        train(model, optimizer, 1)
    assert ewc.penalty() == 0


@pytest.mark.parametrize("stop", [0, 1, 2, 3, 37])
@pytest.mark.parametrize("way", ["file", "dict", "pickle"])
def test_a_resumed_run_is_identical(tmp_path, stop, way):
    model, ewc = protected(budget=0.002)
    ewc.attach(optimizer := OPTIMIZERS["Adam"](model, ewc))
    if stop:
        train(model, optimizer, stop, size=32)
    if way == "pickle":
        twin, resumed, theirs = pickle.loads(pickle.dumps((model, ewc, optimizer)))
    else:
        (twin := network()).load_state_dict(model.state_dict())
        resumed, theirs = EWC(twin, budget=1.0), OPTIMIZERS["Adam"](twin, None)
        theirs.load_state_dict(copy.deepcopy(optimizer.state_dict()))
        resumed.attach(theirs)
    if way == "file":
        ewc.save(tmp_path / "ewc"), resumed.load(tmp_path / "ewc")
    elif way == "dict":
        torch.save(ewc.state_dict(), tmp_path / "ewc")
        resumed.load_state_dict(torch.load(tmp_path / "ewc"))
    for pair in (model, optimizer), (twin, theirs):
        torch.manual_seed(1)
        train(*pair, 30, size=32)
    torch.testing.assert_close(twin.state_dict(), model.state_dict(), atol=0, rtol=0)
    assert resumed.report().history == ewc.report().history and len(ewc.report().history) > 3


def test_training_is_that_of_the_same_values_of_lambda_set_by_hand():
    model, ewc = protected(budget=0.002)
    fixed = EWC(twin := network(), 1.0, curvature="kronecker")
    fixed.consolidate(fisher=ewc.fisher)
    optimizers = [OPTIMIZERS["Adam"](each, None) for each in (model, twin)]
    ewc.attach(optimizers[0]), fixed.attach(optimizers[1])
    torch.manual_seed(1)
    strengths = [(ewc.ewc_lambda, train(model, optimizers[0], 1))[0] for _ in range(40)]
    torch.manual_seed(1)
    for fixed.ewc_lambda in strengths:
        train(twin, optimizers[1], 1)
    torch.testing.assert_close(twin.state_dict(), model.state_dict(), atol=1e-6, rtol=0)
    assert len(set(strengths)) > 2


@pytest.mark.parametrize("optimizers", [1, 2])
@pytest.mark.parametrize("size", [8, 64, 256])
def test_measuring_takes_a_small_share_of_what_training_does(size, optimizers):
    seen = {True: 0, False: 0}

    def counting(self, x):
        seen[torch.is_grad_enabled()] += len(x)
        return self.a(x)

    model, ewc = protected(Net(counting, a=network()))
    parts = [optim.SGD(list(model.parameters())[i::optimizers], 0.1) for i in range(optimizers)]
    seen.update({True: 0, False: 0})
    for optimizer in parts:
        ewc.attach(optimizer)
    for rows in torch.randint(512, (100, size)):
        model.zero_grad(), functional.cross_entropy(model(X[1, rows]), Y[rows]).backward()
        for optimizer in parts:
            optimizer.step()
    assert 0.04 < seen[False] / seen[True] < 0.11
    assert not model._forward_pre_hooks


@pytest.mark.parametrize(("length", "most"), [(50, 0.12), (1, 2.0)])
def test_the_pace_follows_the_kept_samples_mean_length_but_never_stops(length, most):
    seen = {True: 0, False: 0}

    def counting(self, ids):
        seen[torch.is_grad_enabled()] += ids.numel()
        return self.b(self.a(ids))

    model = Net(counting, a=nn.Embedding(5, 4), b=nn.Linear(4, 5))
    ewc = EWC(model, budget=0.02, curvature="diagonal")
    ewc.consolidate([torch.randint(5, (4, n)) for n in (2, 50, 50, 50, 50)])
    ewc.attach(optimizer := optim.SGD(model.parameters(), 0.1))
    seen.update({True: 0, False: 0})
    for ids in torch.randint(5, (100, 4, length)):
        step(optimizer, model(ids).square().mean())
    assert seen[False] / seen[True] < most and len(ewc.report().history) >= 7


def test_a_run_that_diverges_shows_no_invented_drift():
    model, ewc = protected()
    ewc.attach(optimizer := OPTIMIZERS["Adam"](model, ewc))
    train(model, optimizer, 1)
    with pytest.warns(UserWarning, match="has diverged"):
        train(model, optimizer, 9, math.nan)
    assert math.isnan(ewc.report().history[-1].drift) and math.isfinite(ewc.ewc_lambda)


def test_the_report_shows_drift_and_lambda_over_time(tmp_path):
    model, ewc = protected(budget=0.002)
    ewc.attach(optimizer := OPTIMIZERS["Adam"](model, ewc))
    train(model, optimizer, 120)
    report = ewc.report()
    last = report.history[-1]
    assert 100 < last.step <= 120 and last.drift == pytest.approx(ewc.drift(), rel=0.4)
    assert "drift (budget 0.002)" in str(report)
    assert str(report).split()[-3:] == [str(last.step), *(f"{x:.3g}" for x in last[1:])]
    *_, drifts, strengths = report.plot(tmp_path / "plot.png").axes
    assert list(drifts.lines[0].get_ydata()) == [x.drift for x in report.history]
    assert list(strengths.lines[0].get_ydata()) == [x.ewc_lambda for x in report.history]


def test_the_other_recipes_need_an_attached_optimizer():
    model, ewc = protected()
    for add in ewc.add_gradient, lambda: ewc.penalty().backward():
        with pytest.raises(RuntimeError, match=r"call ewc\.attach\(optimizer\) as well"):
            add()
    ewc.attach(optimizer := OPTIMIZERS["Adam"](model, ewc))
    for _ in range(20):
        step(optimizer, functional.cross_entropy(model(X[1]), Y) + ewc.penalty())
    assert ewc.report().history


def values(model, batch):
    return model(batch).log_softmax(1)[:, 0]


def test_a_log_likelihood_needs_a_distribution_beside_it():
    ewc = EWC(network(), budget=0.02)
    with pytest.raises(TypeError, match="log_likelihood gives none"):
        ewc.consolidate([X[0]], log_likelihood=values)
    with pytest.raises(TypeError, match="a ready Fisher has none"):
        ewc.consolidate(fisher={})
    assert not ewc.is_active
    ewc.consolidate([X[0]], log_likelihood=values, distribution=lambda m, b: d.Normal(m(b), 1.0))
    assert ewc.fisher_info["kind"] == "log_likelihood" and ewc.drift() == 0


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, TypeError, "either a budget"),
        ({"budget": 0.1, "ewc_lambda": 1.0}, TypeError, "either a budget"),
        ({"budget": 0}, ValueError, "above 0"),
        ({"budget": math.nan}, ValueError, "budget must be finite"),
        ({"budget": "0.1"}, TypeError, "budget must be a number"),
        ({"budget": 0.1, "kept_samples": 0}, ValueError, "kept_samples"),
        ({"budget": 0.1, "distribution": 3}, TypeError, "distribution must be"),
    ],
)
def test_bad_settings(options, error, message):
    with pytest.raises(error, match=message):
        EWC(mlp(), **options)


def test_settings():
    _, ewc = protected()
    assert (ewc.curvature, EWC(mlp(), 1.0).curvature) == ("kronecker", "diagonal")
    with pytest.raises(ValueError, match="steers ewc_lambda"):
        ewc.ewc_lambda = 1.0
    with pytest.raises(ValueError, match="fixed λ"):
        EWC(mlp(), 1.0).budget = 0.1
    with pytest.raises(TypeError, match="Put a single batch in a list"):
        ewc.consolidate(X[0])
    ewc.reset()
    assert ewc.budget == 0.02 and "pools" not in ewc.state_dict()["budget"]


def test_a_checkpoint_decides_between_a_budget_and_a_fixed_lambda(tmp_path):
    model, ewc = protected(curvature="diagonal")
    (fixed := EWC(model, 3.0)).consolidate([X[0]])
    states = ewc.state_dict(), fixed.state_dict()
    ewc.save(tmp_path / "ewc")
    with pytest.raises(ValueError, match="'kept', which would be lost"):
        ElasticWeightConsolidation(1.0).load(tmp_path / "ewc")
    with warnings.catch_warnings(action="error"):
        fixed.load_state_dict(states[0])
    with pytest.warns(UserWarning, match="its λ of 3 is fixed"):
        ewc.load_state_dict(states[1])
    assert (fixed.budget, fixed.drift(), ewc.budget, ewc.ewc_lambda) == (0.02, 0, None, 3)


def test_a_compiled_model():
    model, ewc = protected()
    ewc.attach(optimizer := OPTIMIZERS["Adam"](model, ewc))
    assert_held(ewc, torch.compile(model, backend="eager", fullgraph=True), optimizer)

"""What `OnlineEWC` tells its monitor about the model and the optimizer."""

import copy
import sys

import pytest
import torch
from torch import nn, optim

from gpu_ewc import DriftSignal
from gpu_ewc.torch import OnlineEWC

from ..test_monitor import Alarms
from .training import step


class HeadFirst(nn.Module):
    """Its modules are registered in another order than they run."""

    def __init__(self):
        super().__init__()
        self.head, self.body = nn.Linear(16, 1), nn.Linear(8, 16)

    def forward(self, x):
        return self.head(self.body(x).tanh())


def train(model, ewc, optimizer, steps):
    """Other inputs matter from step 400 on, and the reported loss shows nothing of it."""
    found, device = [], next(model.parameters()).device
    for i in steps:
        x = torch.randn(32, 9, generator=torch.Generator().manual_seed(i)).to(device)
        x[:, :4] *= 1 if i < 400 else 0.1
        step(optimizer, (model(x[:, :8]) - x[:, 8:]).square().mean())
        found += [i] * (ewc.update(1.0) is DriftSignal.DRIFT)
    return found


def protected(model):
    ewc = OnlineEWC(model, 1.0, detector=Alarms())
    ewc.attach(optimizer := optim.SGD(model.parameters(), 1e-3))
    return model, ewc, optimizer


def test_the_input_layer_is_found_and_no_hook_stays(device):
    model, ewc, optimizer = protected(HeadFirst().to(device))
    assert train(model, ewc, optimizer, range(600)) == [549]
    assert ewc.state_dict()["input_layer"] == "body.weight"
    assert not any(module._forward_pre_hooks for module in model.modules())


def test_a_run_that_is_resumed_as_a_window_ends_finds_the_same_drift():
    first = protected(HeadFirst())
    train(*first, range(449))
    second = protected(copy.deepcopy(first[0]))
    second[1].load_state_dict(first[1].state_dict())
    assert train(*first, range(449, 600)) == train(*second, range(449, 600)) == [549]
    torch.testing.assert_close(first[1].held_fisher, second[1].held_fisher, rtol=0, atol=0)


def test_the_search_for_that_layer_lets_a_model_compile_as_one_graph():
    model, ewc, optimizer = protected(HeadFirst())
    train(model, ewc, optimizer, range(1))
    train(torch.compile(model, backend="aot_eager", fullgraph=True), ewc, optimizer, range(1, 3))
    assert ewc.state_dict()["input_layer"] == "body.weight"


@pytest.mark.parametrize(("factor", "drifts"), [(1, 1), (10, 0)])
def test_a_loss_that_rises_with_the_optimizers_rate_is_no_drift(factor, drifts):
    ewc = OnlineEWC(model := nn.Linear(1, 1), 1.0, detector=Alarms(310))
    ewc.attach(optimizer := optim.SGD(model.parameters(), 1e-3))
    for i in range(500):
        optimizer.param_groups[0]["lr"] = 1e-3 * (factor if i >= 300 else 1)
        step(optimizer, model(torch.ones(1)).sum())
        ewc.update(1.0 + (i >= 300))
    assert ewc.n_drifts == drifts


def test_known_boundaries_need_no_river(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "river.drift", None)
    ewc = OnlineEWC(model := nn.Linear(2, 1), 1.0)
    ewc.attach(optimizer := optim.SGD(model.parameters(), 0.1))
    step(optimizer, model(torch.ones(2)).sum())
    ewc.consolidate(), ewc.save(tmp_path / "state"), ewc.load(tmp_path / "state")
    step(optimizer, model(torch.ones(2)).sum())
    assert ewc.penalty() > 0
    with pytest.raises(ImportError, match='"drift" extra'):
        ewc.update(1.0)
    assert not len(ewc.state_dict()["values"])


def test_a_fisher_of_zeros_is_not_consolidated():
    ewc = OnlineEWC(model := nn.Linear(2, 1), 1.0)
    step(optim.SGD(model.parameters(), 0.1), model(torch.ones(2)).sum())
    with pytest.raises(RuntimeError, match=r"all zeros.*ewc.attach\(optimizer\)"):
        ewc.consolidate()
    assert ewc.anchor is None
    with pytest.warns(UserWarning, match="all zeros"):
        for i in range(400):
            ewc.update(1.0 + (i >= 200))


@pytest.mark.parametrize("features", [3, 20])
def test_learning_which_input_matters_is_no_drift(features):
    model = nn.Sequential(nn.Linear(features, 16), nn.ReLU(), nn.Linear(16, 1))
    (ewc := OnlineEWC(model, 1e3)).attach(optimizer := optim.Adam(model.parameters()))
    for x in torch.randn(1200, 32, features + 1):
        step(optimizer, loss := (model(x[:, 1:]) - x[:, 1:2] - 0.3 * x[:, :1]).square().mean())
        ewc.update(loss)
    assert ewc.n_drifts == 0

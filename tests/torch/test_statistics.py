"""Normalisation layers use and keep their consolidated statistics."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn, optim

from gpu_ewc import DriftSignal
from gpu_ewc.torch import EWC, OnlineEWC

from ..test_monitor import Alarms
from .training import step

OLD, NEW = torch.randn(2, 16, 4, 3, generator=torch.Generator().manual_seed(0))
NEW = 3 * NEW + 5


def network():
    norms = nn.BatchNorm1d(4), nn.BatchNorm1d(4, affine=False)
    model = nn.Sequential(*norms, nn.InstanceNorm1d(4, track_running_stats=True), nn.Flatten())
    model.append(nn.Linear(12, 3))(OLD)
    return model


def consolidated(model=None, **options):
    ewc = EWC(model or network(), 1.0, **options)
    ewc.consolidate([OLD])
    return ewc.model, ewc


def is_held(model, run=None):
    """Whether training mode gives eval mode's output, and changes no statistic."""
    x = NEW.to(model[-1].weight)
    expected, before = model.eval()(x), copy.deepcopy(model.state_dict())
    output = (run or model).train()(x)
    kept = all(torch.equal(value, before[name]) for name, value in model.state_dict().items())
    assert torch.allclose(output, expected, atol=1e-5) == kept
    return kept


def test_they_are_held_just_while_a_penalty_is_active(device):
    ewc = EWC(model := network().to(device), 1.0)
    assert not is_held(model)
    ewc.consolidate([OLD])
    assert is_held(model) and model.training and model[-1].training
    anchored = model[0].running_mean.clone()
    ewc.ewc_lambda = 0
    assert model[0].training and not is_held(model)
    ewc.ewc_lambda = 1
    assert is_held(model) and torch.equal(model[0].running_mean, anchored)
    ewc.reset()
    assert model[0].training and "train" not in vars(model[0]) and not is_held(model)
    assert not is_held(consolidated(hold_statistics=False)[0])


def test_the_last_of_several_penalties_lets_go():
    model, first = consolidated()
    second = consolidated(model)[1]
    del first
    assert is_held(model)
    del second
    assert model[0].training and not is_held(model)


def test_layers_that_the_penalty_does_not_cover_stay_free():
    model = network()
    model[0].requires_grad_(False)  # as under LoRA
    model[-1].spare = nn.ModuleList([nn.BatchNorm1d(4), nn.BatchNorm1d(4).requires_grad_(False)])
    _, ewc = consolidated(model)
    model.insert(0, nn.BatchNorm1d(4))
    ewc.penalty(), model.train()
    assert [layer.training for layer in (*model[:2], *model[-1].spare)] == [True, False, True, True]


def test_a_replaced_layer_gets_the_statistics():
    model, ewc = consolidated()
    old, model[0] = model[0], nn.BatchNorm1d(4)
    ewc.penalty()
    assert is_held(model) and torch.equal(model[0].running_var, old.running_var) and old.training


def test_a_replacement_that_shares_the_buffers_does_not_move_them():
    model, ewc = consolidated()
    anchored = model[0].running_mean.clone()
    nn.SyncBatchNorm.convert_sync_batchnorm(model).train()(NEW)
    ewc.penalty()
    assert is_held(model) and torch.equal(model[0].running_mean, anchored)


def test_update_bn_leaves_them():
    model, ewc = consolidated()
    anchored = model[0].running_mean.clone()
    with pytest.warns(UserWarning, match="not reset"):
        optim.swa_utils.update_bn([NEW], model)
    assert torch.equal(model[0].running_mean, anchored)
    ewc.reset(), optim.swa_utils.update_bn([NEW], model)
    torch.testing.assert_close(model[0].running_mean, NEW.mean((0, 2)))


def validate(model, then=lambda: None):
    """As Lightning does, which puts the modes back without calling `train`."""
    modes = {module: module.training for module in model.modules()}
    model.eval(), then()
    for module, mode in modes.items():
        module.training = mode


def test_modes_that_are_put_back_by_hand_as_lightning_does():
    ewc = EWC(model := network(), 1.0)
    anchored = model[0].running_mean.clone()
    validate(model, lambda: ewc.consolidate([OLD]))
    ewc.attach(optimizer := optim.SGD(model.parameters(), 0.0))
    step(optimizer, model(NEW).sum())
    assert not model[0].training and torch.equal(model[0].running_mean, anchored)
    validate(model), model[1].eval(), ewc.reset()
    assert model[0].training and not model[1].training


def test_a_removed_handle_does_not_keep_them_held():
    model, ewc = consolidated()
    (handle := ewc.attach(optim.Adam(model.parameters()))).remove()
    del ewc
    assert handle and not is_held(model)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_is_held_only_together_with_its_penalty(clone):
    model, ewc = consolidated()
    alone, (both, twin) = clone(model), clone((model, ewc))
    assert (is_held(alone), is_held(both), is_held(model)) == (False, True, True)
    assert b"gpu_ewc" not in pickle.dumps(model)
    twin.reset()
    assert (is_held(both), is_held(model)) == (False, True)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_held_model_compiles_even_if_it_was_compiled_before():
    compiled = torch.compile(model := network(), backend="eager", fullgraph=True)
    assert not is_held(model, compiled)
    _, ewc = consolidated(model)
    assert is_held(model, compiled) and ewc.is_active
    torch.testing.assert_close(torch.jit.script(model)(NEW), model(NEW))


@pytest.mark.parametrize("hold", [False, True])
def test_a_checkpoint_has_the_setting_and_the_statistics(tmp_path, hold):
    model, ewc = consolidated(hold_statistics=hold)
    ewc.save(tmp_path / "state")
    resumed = EWC(other := network(), 1.0, hold_statistics=not hold)
    other(NEW)
    resumed.load(tmp_path / "state")
    assert torch.equal(other[1].running_mean, model[1].running_mean) == hold
    assert (resumed.hold_statistics, is_held(other)) == (hold, hold)


def test_a_drift_goes_back_to_the_statistics_from_before_the_change(tmp_path):
    def train(ewc, steps):
        with ewc.attach(optimizer := optim.SGD(ewc.model.parameters(), 0.0)):
            for i in steps:
                step(optimizer, ewc.model(OLD if i < 60 else NEW).square().mean())
                signals.append(ewc.update(1.0 if i < 60 else 9.0))

    ewc, resumed = (OnlineEWC(network(), 1.0, detector=Alarms(70), snapshot_every=8) for _ in "12")
    signals = []
    train(ewc, range(66))
    ewc.save(tmp_path / "state"), resumed.load(tmp_path / "state")
    for each in ewc, resumed:
        train(each, range(66, 80))
        assert is_held(each.model)
        torch.testing.assert_close(each.model[0].running_mean, OLD.mean((0, 2)), atol=0.01, rtol=0)
    assert signals.count(DriftSignal.DRIFT) == 2


@pytest.mark.parametrize("during", [False, True])
def test_a_release_keeps_a_frozen_layer_frozen_and_frees_the_others(during):
    (model := network())[1].eval()
    _, ewc = consolidated(model)
    ewc.attach(optimizer := optim.SGD(model.parameters(), 0.0))
    validate(model, lambda: ewc.consolidate([OLD]))
    validate(model, ewc.reset) if during else ewc.reset()
    step(optimizer, model(NEW).sum())
    assert [layer.training for layer in model[:3]] == [True, False, True]
    assert "train" not in vars(model[0])


def test_a_mode_that_is_chosen_after_a_release_in_eval_mode_stands():
    model, ewc = consolidated()
    ewc.attach(optimizer := optim.SGD(model.parameters(), 0.0))
    model.eval(), ewc.reset(), model.train(), model[0].eval()
    step(optimizer, model(NEW).sum())
    assert [layer.training for layer in model[:2]] == [False, True]


class Centring(nn.Module):
    def __init__(self, inner=None):
        super().__init__()
        self.inner = inner
        self.register_buffer("running_mean", torch.zeros(()))
        self.register_buffer("running_var", torch.ones(()))

    def forward(self, x):
        if self.training:
            self.running_mean.lerp_(x.mean(), 0.1)
        return (self.inner or torch.clone)(x - self.running_mean)


def test_scalar_statistics_are_held():
    model = network().insert(0, Centring())
    model(NEW)
    _, ewc = consolidated(model)
    assert is_held(model) and ewc.is_active


def test_a_module_with_statistics_and_children_keeps_its_mode():
    (model := Centring(network()))(NEW)
    _, ewc = consolidated(model)
    assert model.train().training and not model.inner[0].training and ewc.is_active


def test_a_model_whose_held_layer_leads_back_to_the_penalty_is_freed():
    model, model[0].ewc = consolidated()
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None

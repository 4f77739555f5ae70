import copy

import pytest
import torch
from torch import optim

from gpu_ewc.torch import EWC, AdamW

from ..kits import only
from .models import Net, mlp
from .test_attach import on_each_backend
from .test_ewc import grow
from .training import Twins, groups, step

SETTINGS = {"lr": 0.02, "betas": (0.8, 0.9), "weight_decay": 0.1, "eps": 1e-3}


def pair(t, **options):
    """Our optimizer on the model, and PyTorch's with `attach` on its twin."""
    twin_ewc = EWC(t.twin, 0.0)
    twin_ewc.load_state_dict(t.ewc.state_dict())
    second = {"lr": 0.05, "maximize": True, "weight_decay": 0}
    theirs = optim.AdamW(groups(t.twin, **second), **SETTINGS, **options)
    twin_ewc.attach(theirs)
    return AdamW(groups(t.model, **second), **SETTINGS, ewc=t.ewc), theirs


def lockstep(t, ours, theirs, steps=range(4)):
    for i in steps:
        for model, optimizer in (t.model, ours), (t.twin, theirs):
            optimizer.zero_grad()
            t.loss(model, i).backward()
            if i == 1:  # so that step counts differ, where no penalty stands in for the gradient
                model[0].bias.grad = None
            optimizer.step()
    t.assert_equal()


@on_each_backend
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("active", [False, True])
def test_lockstep_with_pytorch(kit, dtype, active):
    t = Twins(3.0, kit.device, dtype, **kit.options)
    if not active:
        t.ewc.reset()
    optimizers = pair(t)
    schedules = [optim.lr_scheduler.OneCycleLR(o, 0.05, 10) for o in optimizers]
    for i in range(5):
        lockstep(t, *optimizers, [i])
        for schedule in schedules:
            schedule.step()


@pytest.mark.parametrize("fused", [False, True])
def test_state_dicts_are_interchangeable(device, fused):
    t = Twins(device=device)
    ours, theirs = pair(t, fused=fused)
    lockstep(t, ours, theirs)
    states = copy.deepcopy((ours.state_dict(), theirs.state_dict()))
    torch.testing.assert_close(states[0]["state"], states[1]["state"], check_device=False)
    assert states[0]["param_groups"][0].keys() == states[1]["param_groups"][0].keys()
    ours.load_state_dict(states[1]), theirs.load_state_dict(states[0])
    lockstep(t, ours, theirs, range(4, 7))


def test_a_grown_layer():
    t = Twins()
    grow(t.model), grow(t.twin)
    lockstep(t, *pair(t))


def test_attaching_as_well_and_the_explicit_call_add_nothing_twice():
    t = Twins()
    ours, theirs = pair(t)
    t.ewc.attach(ours).remove()
    t.ewc.attach(ours)
    lockstep(t, ours, theirs)
    ours.register_step_pre_hook(lambda *_: t.ewc.add_gradient())
    lockstep(t, ours, theirs)


def test_a_closure_and_a_grad_scaler(device):
    t = Twins(device=device, dtype=torch.float32)
    ours, theirs = pair(t)
    scaler = torch.amp.GradScaler(device)
    for i in range(3):
        ours.zero_grad()
        scaler.scale(t.loss(t.model, i) * (torch.inf if i == 1 else 1)).backward()
        scaler.step(ours)
        scaler.update()
        if i != 1:
            step(theirs, t.loss(t.twin, i))
    t.assert_equal()
    expected = 2 + t.penalty(t.model)
    torch.testing.assert_close(ours.step(lambda: torch.tensor(2.0, device=device)), expected)


@only("torch", "gpu-torch")
def test_a_small_penalty_survives_a_bfloat16_gradient(kit):
    # The mean moves from −1 by half of (g + pull) − (−1): in bfloat16, 1 + 2⁻¹² would be 1.
    model = Net(None, p=kit([0.0], "bfloat16"))
    ewc = EWC(model, 2.0**-12)
    ewc.consolidate(fisher={"p": torch.ones(1)})
    optimizer = AdamW(model.parameters(), 0.0, (0.5, 0.9), ewc=ewc)
    model.p.grad = kit([-2.0], "bfloat16")
    optimizer.step()
    model.p.data.fill_(1), model.p.grad.fill_(1)
    optimizer.step()
    assert optimizer.state[model.p]["exp_avg"].item() == 2.0**-13


@pytest.mark.parametrize("option", ["amsgrad", "capturable", "differentiable"])
def test_missing_options_are_refused_by_name(option):
    model = mlp()
    with pytest.raises(ValueError, match=f"lacks {option}"):
        AdamW(model.parameters(), **{option: True})
    with pytest.raises(ValueError, match=f"lacks {option}"):
        AdamW(model.parameters()).load_state_dict(
            optim.AdamW(model.parameters(), **{option: True}).state_dict()
        )


def test_a_refused_step_changes_nothing():
    t = Twins()
    ours, _ = pair(t)
    t.loss(t.model, 0).backward()
    t.model[3].weight.grad = t.model[3].weight.grad.to_sparse()
    with pytest.raises(TypeError, match="sparse"):
        ours.step()
    t.assert_equal(rtol=0, atol=0)
    assert not any(moments["step"] for moments in ours.state.values())


def test_gradients_that_are_only_read_may_be_shared_or_expanded():
    params = [torch.zeros(3, requires_grad=True) for _ in range(2)]
    params[0].grad = params[1].grad = torch.ones(()).expand(3)
    AdamW(params, 0.5).step()
    torch.testing.assert_close(torch.stack(params), torch.full((2, 3), -0.5))

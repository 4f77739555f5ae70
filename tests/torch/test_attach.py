import copy
import functools

import pytest
import torch
from torch import nn, optim

from gpu_ewc.torch import EWC, OnlineEWC

from ..kits import only
from ..test_monitor import Alarms
from .models import Net, mlp
from .training import Twins, groups, step

on_each_backend = only("torch", "torch-array_api", "gpu-torch")
DENSE = [
    *"Adadelta Adafactor Adagrad Adam Adamax AdamW ASGD NAdam RAdam RMSprop Rprop SGD".split()  # noqa: SIM905
]


@pytest.mark.parametrize("name", DENSE)
def test_the_update_equals_that_of_the_penalised_loss(device, name):
    t = Twins(device=device)
    ours, theirs = (getattr(optim, name)(groups(m, lr=0.02), lr=0.01) for m in (t.model, t.twin))
    schedules = [optim.lr_scheduler.StepLR(ours, 2)]
    t.ewc.attach(ours, proximal=False)
    schedules.append(optim.lr_scheduler.StepLR(theirs, 2))
    for i in range(5):
        ours.zero_grad()
        for part in i, i + 1:  # accumulation
            t.loss(t.model, part).backward()
        ours.step()
        step(theirs, t.loss(t.twin, i) + t.loss(t.twin, i + 1) + t.penalty(t.twin))
        for schedule in schedules:
            schedule.step()
    t.assert_equal()


def test_muon():
    t = Twins(model=nn.Linear(6, 4, bias=False))
    ours, theirs = optim.Muon(t.model.parameters()), optim.Muon(t.twin.parameters())
    t.ewc.attach(ours)
    step(ours, t.loss(t.model, 0))
    step(theirs, t.loss(t.twin, 0) + t.penalty(t.twin))
    t.assert_equal()


@on_each_backend
@pytest.mark.parametrize("sign", [1, -1])
def test_sgd_takes_the_exact_proximal_step(kit, sign):
    t = Twins(50.0, kit.device, **kit.options)
    optimizer = optim.SGD(groups(t.model, lr=0.3), 0.1, weight_decay=0.2, maximize=sign < 0)
    t.ewc.attach(optimizer)
    t.loss(t.twin, 0).backward()
    step(optimizer, sign * t.loss(t.model, 0))
    for name, p in t.twin.named_parameters():
        rate = 0.1 if name.startswith("0") else 0.3
        k, free = rate * 50 * t.fisher[name], p - rate * (p.grad + 0.2 * p)
        torch.testing.assert_close(
            t.model.get_parameter(name), (free + k * t.anchor[name]) / (1 + k)
        )


@pytest.mark.parametrize("options", [{}, {"momentum": 0.9}, {"momentum": 0.9, "nesterov": True}])
@pytest.mark.parametrize("strength", [30.0, 1e9])
def test_sgd_reaches_the_true_minimum_at_any_strength(strength, options):
    t = Twins(strength, model=nn.Linear(6, 2))
    optimizer = optim.SGD(t.model.parameters(), 0.1, weight_decay=0.5, **options)
    t.ewc.attach(optimizer)
    for _ in range(600):
        step(optimizer, t.loss(t.model, 0))
    decay = 0.25 * sum(p.square().sum() for p in t.model.parameters())
    slopes = torch.autograd.grad(t.loss(t.model, 0) + t.penalty(t.model) + decay, t.model.weight)
    assert slopes[0].abs().max() < 1e-9 * strength


def test_maximize():
    t = Twins()
    ours, theirs = optim.Adam(t.model.parameters(), maximize=True), optim.Adam(t.twin.parameters())
    t.ewc.attach(ours)
    for i in range(3):
        step(ours, -t.loss(t.model, i))
        step(theirs, t.loss(t.twin, i) + t.penalty(t.twin))
    t.assert_equal()


@pytest.mark.parametrize("keyword", [False, True])
@pytest.mark.parametrize(
    "make", [optim.Adam, functools.partial(optim.LBFGS, max_iter=4, line_search_fn="strong_wolfe")]
)
def test_closures(make, keyword):
    t = Twins()

    def closure(model, extra):
        model.zero_grad()
        loss = t.loss(model, 0) + extra(model)
        loss.backward()
        return loss

    ours, theirs = make(t.model.parameters()), make(t.twin.parameters())
    t.ewc.attach(ours)
    for _ in range(2):
        plain = functools.partial(closure, t.model, lambda _: 0)
        loss = ours.step(closure=plain) if keyword else ours.step(plain)
        torch.testing.assert_close(loss, theirs.step(lambda: closure(t.twin, t.penalty)))
    t.assert_equal()


def test_a_subclass_is_protected_once_even_after_a_failed_step():
    class Fragile(optim.Adam):
        broken = True

        def step(self, closure=None):
            if self.broken:
                raise KeyboardInterrupt
            return super().step(closure)

    t = Twins()
    theirs = optim.SGD(t.twin.parameters(), 0)
    optim.Adam(t.twin.parameters())  # which makes the base class run hooks as well
    t.ewc.attach(ours := Fragile(t.model.parameters()))
    with pytest.raises(KeyboardInterrupt):
        step(ours, t.loss(t.model, 0))
    ours.broken = False
    step(ours, t.loss(t.model, 0))
    step(theirs, t.loss(t.twin, 0) + t.penalty(t.twin))
    torch.testing.assert_close(t.model[0].weight.grad, t.twin[0].weight.grad)


@on_each_backend
@pytest.mark.parametrize("unscale", [False, True])
@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("make", [optim.AdamW, functools.partial(optim.SGD, weight_decay=0.1)])
def test_grad_scaler(kit, make, fused, unscale):
    t = Twins(3.0, kit.device, torch.float32, **kit.options)
    twin_ewc = EWC(t.twin, 0.0)
    twin_ewc.load_state_dict(t.ewc.state_dict())
    ours, theirs = make(t.model.parameters(), 0.05, fused=fused), make(t.twin.parameters(), 0.05)
    t.ewc.attach(ours), twin_ewc.attach(theirs)
    scaler = torch.amp.GradScaler(kit.device, growth_interval=2)
    for i in range(6):
        ours.zero_grad()
        scaler.scale(t.loss(t.model, i) * (torch.inf if i == 2 else 1)).backward()
        if unscale:
            scaler.unscale_(ours)
        scaler.step(ours)
        scaler.update()
        if i != 2:
            step(theirs, t.loss(t.twin, i))
    t.assert_equal()


@pytest.mark.parametrize("attached", [False, True])
def test_the_explicit_call_comes_before_clipping_and_counts_once(attached):
    t = Twins()
    ours, theirs = optim.Adam(t.model.parameters()), optim.Adam(t.twin.parameters())
    if attached:
        t.ewc.attach(ours)
    for i in range(3):
        t.model.zero_grad(), t.twin.zero_grad()
        t.loss(t.model, i).backward()
        t.ewc.add_gradient()
        (t.loss(t.twin, i) + t.penalty(t.twin)).backward()
        for model, optimizer in (t.model, ours), (t.twin, theirs):
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            optimizer.step()
    t.assert_equal()


def test_no_gradient_counts_as_zero_where_there_is_a_fisher():
    model = Net(None, old=torch.zeros(2), free=torch.zeros(2), frozen=torch.zeros(2))
    ewc = EWC(model, 2.0)
    ewc.consolidate(
        fisher={"old": torch.tensor([0, 3.0]), "free": torch.zeros(2), "frozen": torch.ones(2)}
    )
    model.frozen.requires_grad_(False)
    nn.init.ones_(model.old)
    ewc.attach(optimizer := optim.Adam(model.parameters()))
    optimizer.step()
    assert (model.old.grad.tolist(), model.free.grad, model.frozen.grad) == ([0, 6], None, None)


def test_remove_and_mistakes():
    t = Twins()
    optimizer = optim.Adam(t.model.parameters())
    with t.ewc.attach(optimizer), pytest.raises(RuntimeError, match="attached already"):
        t.ewc.attach(optimizer)
    optimizer.step()
    t.assert_equal(rtol=0, atol=0)
    with pytest.raises(ValueError, match="proximal=True needs SGD"):
        t.ewc.attach(optimizer, proximal=True)
    with pytest.raises(ValueError, match="none of the model's parameters"):
        t.ewc.attach(optim.Adam(mlp().parameters()))
    with pytest.raises(TypeError, match="SparseAdam"):
        t.ewc.attach(optim.SparseAdam(t.model.parameters()))
    t.ewc.attach(optimizer)
    assert copy.deepcopy(t.ewc).penalty() == t.ewc.penalty()


def test_sparse_gradients_are_refused_by_name():
    t = Twins(model=nn.Sequential(nn.Embedding(4, 2, sparse=True)))
    t.ewc.attach(optimizer := optim.SGD(t.model.parameters()))
    with pytest.raises(TypeError, match=r"0\.weight has a sparse gradient"):
        step(optimizer, t.model(torch.tensor([1])).sum())
    t.assert_equal(rtol=0, atol=0)


@on_each_backend
@pytest.mark.parametrize("online", [False, True])
@pytest.mark.parametrize("strength", [1e4, 1e9])
def test_momentum_is_stable_when_the_rate_rises(kit, strength, online):
    t = Twins(strength, kit.device, torch.float32, **kit.options)
    optimizer = optim.SGD(t.model.parameters(), 0.1, momentum=0.9)
    schedule = optim.lr_scheduler.CyclicLR(optimizer, 0, 0.1, 10, cycle_momentum=False)
    ewc = OnlineEWC(t.model, strength, detector=Alarms()) if online else t.ewc
    ewc.attach(optimizer)
    for i in range(120):
        step(optimizer, t.loss(t.model, i))
        schedule.step()
        if online and i == 5:
            ewc.consolidate()
    assert t.model[3].bias.sub(ewc.anchor["3.bias"]).abs().max() < 0.01


def test_the_explicit_call_serves_each_gradient_once_and_only_those():
    t = Twins()
    optimizers = [optim.Adam(t.model.parameters(), 0.0) for _ in range(3)]
    for optimizer in optimizers:
        t.ewc.attach(optimizer)
    (expected,) = torch.autograd.grad(t.penalty(t.twin), t.twin[0].bias)
    t.ewc.add_gradient()
    torch.testing.assert_close(t.model[0].bias.grad, expected)
    step(optimizers[-1], 0 * t.loss(t.model, 0))  # on new gradients
    torch.testing.assert_close(t.model[0].bias.grad, expected)

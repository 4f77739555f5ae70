"""The penalty enters each step exactly once, whatever is done between steps."""

import copy
import gc
import pickle
import random
import weakref

import pytest
import torch
from torch import nn, optim

from gpu_ewc.torch import EWC, AdamW, OnlineEWC

from ..test_monitor import Alarms
from .training import Twins, step

RATE, DECAY = 0.05, 0.1


class Clipping(optim.SGD):
    """A subclass whose own step changes the gradients, and can fail."""

    fails = False

    def step(self, closure=None):
        if self.fails:
            raise KeyboardInterrupt
        for parameter in self.param_groups[0]["params"]:
            parameter.grad = None if parameter.grad is None else parameter.grad * 1
        return super().step(closure)


class Around(optim.Optimizer):
    """A wrapper that is not known for one, as Lookahead is."""

    def __init__(self, inner):
        super().__init__(inner.param_groups[0]["params"], {})
        self.inner = inner

    def step(self):
        self.inner.step()

    def __getstate__(self):
        return super().__getstate__() | {"inner": self.inner}


class Run:
    """A model under test, beside plain tensors that are told what each call should do."""

    def __init__(self, seed, device):
        self.random, self.device = random.Random(seed), device
        self.model = nn.ParameterList([*torch.randn(2, 3).double()]).to(device)
        self.ewcs, self.terms = [], []
        for _ in range(self.random.randint(1, 2)):
            fisher = torch.rand(2, 3, device=device).double()
            self.ewcs.append(EWC(self.model, strength := self.random.uniform(1, 9)))
            self.ewcs[-1].consolidate(fisher=dict(zip("01", fisher)))
            self.terms.append((strength * fisher, torch.stack(list(self.model)).detach()))
            for parameter in self.model:
                parameter.data += torch.randn_like(parameter)
        self.weights, self.optimizers = torch.stack(list(self.model)).detach(), []
        optim.SGD(self.model)  # which makes the base class of Clipping run hooks as well
        self.unspent = False  # whether the user has added a penalty since the last step
        self.forget(), self.new_optimizer()

    def forget(self):
        self.gradients, self.holds = torch.zeros_like(self.weights), {}

    def trainable(self):
        return torch.tensor([[p.requires_grad] for p in self.model], device=self.device)

    def gains(self, index, source):
        if index not in self.holds:
            stiffness, anchor = self.terms[index]
            self.gradients += stiffness * (self.weights - anchor) * self.trainable()
            self.holds[index] = source
            self.unspent |= source != "step"

    def new_optimizer(self):
        kind = self.random.choice(["plain", "proximal", "subclass", "wrapped", "fused"])
        if kind == "fused":  # With no moments, its step is lr · g / (|g| + 1).
            ewc = self.random.choice(self.ewcs)
            optimizer = AdamW(self.model, RATE, (0.0, 0.0), 1.0, DECAY, ewc=ewc)
        else:
            optimizer = (Clipping if kind == "subclass" else optim.SGD)(
                self.model, RATE, weight_decay=DECAY
            )
        outer = Around(optimizer) if kind == "wrapped" else optimizer
        for ewc in self.ewcs:
            ewc.attach(optimizer, proximal=kind not in ("plain", "fused"))
            if outer is not optimizer:
                ewc.attach(outer)
        self.optimizers.append((kind, outer))

    def backward(self):
        slopes = torch.randn_like(self.weights)
        (slopes * torch.stack(list(self.model))).sum().backward()
        self.gradients += slopes * self.trainable()

    def add_gradient(self):
        self.ewcs[index := self.random.randrange(len(self.ewcs))].add_gradient()
        self.gains(index, "added")

    def penalty_backward(self):
        penalty = self.ewcs[index := self.random.randrange(len(self.ewcs))].penalty()
        if self.holds.get(index) == "backward":
            with pytest.raises(RuntimeError, match="second backward pass"):
                penalty.backward()
        else:
            penalty.backward()
            self.gains(index, "backward")

    def look_at_the_penaltys_gradient(self):
        torch.autograd.grad(self.ewcs[0].penalty(), self.model[0])
        self.backward()

    def clip(self):
        bound = self.random.uniform(0.5, 1.5)
        for parameter in (p for p in self.model if p.grad is not None):
            if self.coin():
                parameter.grad = parameter.grad.clamp(-bound, bound)
            else:
                parameter.grad.clamp_(-bound, bound)
        self.gradients.clamp_(-bound, bound)

    def save_and_restore(self):
        by_reference = self.coin()
        saved = [p.grad if by_reference or p.grad is None else p.grad.clone() for p in self.model]
        kept = self.gradients, self.holds
        for _ in range(self.random.randint(1, 2)):
            owner = self.random.choice([self.model, self.optimizers[-1][1]])
            owner.zero_grad(by_reference or self.coin())
            self.forget()
            if self.coin():
                self.backward()
        for parameter, gradient in zip(self.model, saved):
            if gradient is None or parameter.grad is None or self.coin():
                parameter.grad = gradient
            else:
                (parameter.grad.data if self.coin() else parameter.grad).copy_(gradient)
        self.gradients, self.holds = kept
        self.random.choice([self.backward, self.add_all, self.step])()

    def add_all(self):
        for index, ewc in enumerate(self.ewcs):
            ewc.add_gradient()
            self.gains(index, "added")

    def clear(self):
        owner, to_none = self.random.choice([self.model, self.optimizers[-1][1], None]), self.coin()
        self.forget()
        if owner is not None:
            return owner.zero_grad(to_none)
        for parameter in (p for p in self.model if p.grad is not None):
            parameter.grad = None if to_none else parameter.grad.zero_()
        return self.backward()

    def coin(self):
        return self.random.random() < 0.5

    def assign(self):
        self.optimizers[-1][1].zero_grad()
        self.forget()
        self.gradients = torch.randn_like(self.weights) * self.trainable()
        for parameter, gradient in zip(self.model, self.gradients):
            parameter.grad = gradient.clone() if parameter.requires_grad else None
        if self.unspent:  # It might have been made from a gradient that held the penalty.
            self.add_all()

    def freeze_or_thaw(self):
        self.model.zero_grad(self.coin())
        self.model[1].requires_grad_(not self.model[1].requires_grad)
        self.forget()

    def copy(self):
        whole = self.model, self.ewcs, self.optimizers
        whole = copy.deepcopy(whole) if self.coin() else pickle.loads(pickle.dumps(whole))
        self.model, self.ewcs, self.optimizers = whole
        self.forget()

    def step(self):
        kind, optimizer = self.random.choice(self.optimizers)
        if kind == "subclass" and self.coin():
            optimizer.fails = True
            with pytest.raises(KeyboardInterrupt):
                optimizer.step()
            optimizer.fails = False
            if self.coin():
                return self.clear()
        optimizer.step()
        for index in range(len(self.ewcs)):
            self.gains(index, "step")
        self.unspent = False
        change = self.gradients / (self.gradients.abs() + 1) if kind == "fused" else self.gradients
        change = RATE * (change + DECAY * self.weights)
        if kind not in ("plain", "fused"):
            change /= 1 + RATE * sum(stiffness for stiffness, _ in self.terms)
        self.weights = self.weights - change * self.trainable()
        torch.testing.assert_close(torch.stack(list(self.model)).detach(), self.weights)
        return self.clear()


CALLS = "backward add_gradient penalty_backward clip step".split() * 3  # noqa: SIM905
CALLS += "clear assign freeze_or_thaw copy new_optimizer look_at_the_penaltys_gradient".split()  # noqa: SIM905
CALLS += ["save_and_restore"] * 2


class Unattached(Run):
    """The user adds the penalty, and nothing tells it of a step."""

    def new_optimizer(self):
        kind = self.random.choice(["plain", "fused", "data"])
        self.optimizers.append((kind, optim.SGD(self.model, RATE, fused=kind == "fused")))

    def forget(self):
        super().forget()
        # By penalty: whether the gradient has been left alone since add_gradient, or clipped.
        self.since = {}

    def backward(self):
        super().backward()
        self.since = {}

    def clip(self):
        super().clip()
        self.since = dict.fromkeys(self.since, "clipped")

    def add(self, index):
        if self.since.get(index) == "clipped":
            with pytest.raises(RuntimeError, match="changed while the weights have not"):
                self.ewcs[index].add_gradient()
            return
        self.ewcs[index].add_gradient()
        if index not in self.holds:
            self.since[index] = "left alone"
        self.gains(index, "added")

    def add_gradient(self):
        self.add(self.random.randrange(len(self.ewcs)))

    def penalty_backward(self):
        if (index := self.random.randrange(len(self.ewcs))) not in self.holds:
            self.ewcs[index].penalty().backward()
            self.gains(index, "backward")
            self.since = {}

    def assign(self, heard=True):
        if heard:
            self.model.zero_grad()
        self.forget()
        self.gradients = torch.randn_like(self.weights)
        for parameter, gradient in zip(self.model, self.gradients):
            if parameter.grad is None or self.coin():
                parameter.grad = gradient.clone()
            else:
                (parameter.grad.data if self.coin() else parameter.grad).copy_(gradient)

    def step(self):
        for index in range(len(self.ewcs)):
            self.add(index)
        kind, optimizer = self.random.choice(self.optimizers)
        optimizer.param_groups[0]["lr"] = rate = self.random.choice([0.0, RATE, RATE])
        if kind == "data":
            for parameter in self.model:
                parameter.data -= rate * parameter.grad
        else:
            optimizer.step()
        torch.testing.assert_close(torch.stack([p.grad for p in self.model]), self.gradients)
        self.weights = self.weights - rate * self.gradients
        return self.assign(heard=False) if rate and self.coin() else self.clear()


UNATTACHED_CALLS = [*CALLS[:15], "clear", "assign", "copy", "new_optimizer"]


@pytest.mark.parametrize("seeds", range(0, 60, 20))
@pytest.mark.parametrize(("kind", "choices"), [(Run, CALLS), (Unattached, UNATTACHED_CALLS)])
def test_any_sequence_of_calls(device, seeds, kind, choices):
    for seed in range(seeds, seeds + (20 if device == "cpu" else 4)):
        torch.manual_seed(seed)
        run, calls = kind(seed, device), []
        try:
            for name in [*run.random.choices(choices, k=60), "step"]:
                calls.append(name)
                getattr(run, name)()
        except Exception as error:
            error.add_note(f"seed {seed}, {[kind for kind, _ in run.optimizers]}: {calls[-12:]}")
            raise


def one_weight(attach=True):
    """A weight at 1, whose penalty has a gradient of 1."""
    model = nn.ParameterList([torch.zeros(())])
    ewc = EWC(model, 1.0)
    ewc.consolidate(fisher={"0": 1.0})
    model[0].data += 1
    optimizer = optim.SGD(model, 0.125)
    if attach:
        ewc.attach(optimizer, proximal=False)
    return model[0], ewc, optimizer


def test_a_gradient_that_may_or_may_not_hold_the_penalty_is_an_error():
    weight, ewc, optimizer = one_weight()
    ewc.add_gradient()
    (weight.grad,) = torch.autograd.grad(3 * weight, weight)
    with pytest.raises(RuntimeError, match=r"may or may not.*zero_grad"):
        optimizer.step()
    assert weight == 1


def test_a_loop_with_no_optimizer_gets_the_penalty_each_time():
    weight, ewc, _ = one_weight(attach=False)
    weight.grad = torch.zeros(())
    for _ in range(3):
        weight.grad.fill_(0)
        ewc.add_gradient(), ewc.add_gradient()
        weight.data -= weight.grad / 2
    assert weight == 0.125


def with_an_old_head():
    """Two weights at 1, each with a penalty gradient of 1. The loss has 10 for the first alone."""
    model = nn.ParameterList([torch.zeros(()), torch.zeros(())])
    ewc = EWC(model, 1.0)
    ewc.consolidate(fisher={"0": 1.0, "1": 1.0})
    for parameter in model:
        parameter.data += 1
    return model, ewc


def gradients(model):
    return [parameter.grad.item() for parameter in model]


CLEARINGS = {
    "None": lambda p: setattr(p, "grad", None),
    "zero_": lambda p: p.grad.zero_(),
    "data.zero_": lambda p: p.grad.data.zero_(),
}


@pytest.mark.parametrize("clear", CLEARINGS)
@pytest.mark.parametrize("add_first", [False, True])
@pytest.mark.parametrize("earlier_optimizer", [False, True])
def test_steps_and_clearings_that_we_do_not_hear_of(clear, add_first, earlier_optimizer):
    model, ewc = with_an_old_head()
    if earlier_optimizer:
        ewc.attach(_earlier := optim.Adam(model))
    for _ in range(3):  # A fused optimizer's step leaves no trace either.
        calls = (10 * model[0]).backward, ewc.add_gradient
        for call in reversed(calls) if add_first else calls:
            call()
        assert gradients(model) == [11, 1]
        for parameter in model:
            CLEARINGS[clear](parameter)


@pytest.mark.parametrize("clear", CLEARINGS)
def test_an_old_head_is_protected_after_a_skipped_step(clear):
    model, ewc = with_an_old_head()
    ewc.attach(optimizer := optim.Adam(model, 0.0))
    (10 * model[0] + ewc.penalty()).backward()
    for parameter in model:
        CLEARINGS[clear](parameter)
    (10 * model[0]).backward(), optimizer.step()
    assert gradients(model) == [11, 1]


def halve(model, in_place=True):
    for parameter in model:
        parameter.grad = parameter.grad.mul_(0.5) if in_place else parameter.grad * 0.5


def write(model, *values):
    for parameter, value in zip(model, values):
        parameter.grad = torch.tensor(float(value))


@pytest.mark.parametrize("in_place", [False, True])
def test_without_attach_a_changed_gradient_is_an_error_whose_advice_works(in_place):
    model, ewc = with_an_old_head()
    (10 * model[0]).backward(), ewc.add_gradient(), halve(model, in_place)
    with pytest.raises(RuntimeError, match=r"gradient of 0 .*only once.*model\.zero_grad\(\)"):
        ewc.add_gradient()
    assert gradients(model) == [5.5, 0.5]
    model.zero_grad(), write(model, 3, 4), ewc.add_gradient()
    assert gradients(model) == [4, 5]


def test_without_attach_clipping_and_a_backward_pass_lose_nothing():
    model, ewc = with_an_old_head()
    ewc.add_gradient(), halve(model), (10 * model[0] + model[1]).backward(), ewc.add_gradient()
    assert gradients(model) == [10.5, 1.5]


def test_without_attach_autograd_grad_makes_a_new_gradient_only_if_it_is_assigned():
    weight, ewc, _ = one_weight(attach=False)
    for _ in range(2):
        (weight.grad,) = torch.autograd.grad(3 * weight, weight)
        ewc.add_gradient(), torch.autograd.grad(3 * weight, weight), ewc.add_gradient()
        assert weight.grad == 4


def test_without_attach_a_step_on_other_weights_leaves_the_penalty_in_place():
    model, ewc = with_an_old_head()
    ewc.add_gradient(), optim.SGD([model[0]], 0.5).step(), ewc.add_gradient()
    assert model[1].grad == 1


@pytest.mark.parametrize("options", [{"fused": True}, {"foreach": True}])
@pytest.mark.parametrize("earlier_optimizer", [False, True])
def test_a_loop_on_gradients_from_torch_func(options, earlier_optimizer):
    model = nn.Sequential(nn.Conv2d(3, 9, 3), nn.Conv2d(9, 9, 3, bias=False))
    t = Twins(model=model.to(memory_format=torch.channels_last))
    if earlier_optimizer:
        t.ewc.attach(_earlier := optim.Adam(t.model.parameters()))
    ours, theirs = (optim.SGD(m.parameters(), 0.01, **options) for m in (t.model, t.twin))
    for _ in range(3):
        for parameter in t.model.parameters():
            parameter.grad = torch.func.grad(lambda x: x.sin().sum())(parameter.detach())
        t.ewc.add_gradient(), ours.step()
        step(theirs, sum(p.sin().sum() for p in t.twin.parameters()) + t.penalty(t.twin))
    t.assert_equal()


def test_the_usual_loop_reads_no_values(monkeypatch):
    model, ewc = with_an_old_head()
    optimizer = optim.SGD(model, 0.125, fused=True)
    for turn in range(4):
        if turn == 1:
            for name in "equal", "any", "__bool__":
                monkeypatch.setattr(torch if name == "equal" else torch.Tensor, name, None)
        optimizer.zero_grad(), model[0].backward(), ewc.add_gradient(), optimizer.step()
    monkeypatch.undo()
    assert model[1] == 0.875**4


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize("between", [False, True])
def test_a_gradient_that_is_put_back_still_holds_the_penalty(fused, explicit, between):
    model, ewc = with_an_old_head()
    optimizer = (
        AdamW(model, 0.0, (0.0, 0.0), ewc=ewc) if fused else optim.Adam(model, 0.0, (0.0, 0.0))
    )
    ewc.attach(optimizer)
    (10 * model[0]).backward()
    ewc.add_gradient() if explicit else ewc.penalty().backward()
    saved = gradients(model)
    optimizer.zero_grad()
    if between:
        (3 * model[0]).backward()
    write(model, *saved), optimizer.step()
    assert [optimizer.state[p]["exp_avg"] for p in model] == [11, 1]


def test_a_copy_in_another_memory_order_is_known():
    t = Twins(model=nn.Conv2d(5, 40, 3, bias=False).to(memory_format=torch.channels_last))
    t.ewc.attach(optimizer := optim.Adam(t.model.parameters()))
    t.model.weight.data += 1
    t.ewc.add_gradient()
    saved = t.model.weight.grad.contiguous()
    optimizer.zero_grad()
    t.model.weight.grad = saved.clone()
    optimizer.step()
    assert torch.equal(t.model.weight.grad, saved)


@pytest.mark.parametrize("backward_on_top", [False, True])
def test_a_changed_copy_is_an_error_whose_advice_works(backward_on_top):
    weight, ewc, optimizer = one_weight()
    ewc.add_gradient(), optimizer.zero_grad(), write([weight], 3)
    if backward_on_top:
        (0 * weight).backward()
    with pytest.raises(RuntimeError, match=r"gradient of 0 .*call add_gradient.*leave the penalty"):
        optimizer.step()
    ewc.add_gradient(), optimizer.step()
    assert weight == 0.5
    optimizer.zero_grad(), weight.backward()
    saved = weight.grad
    optimizer.zero_grad(), write([weight], saved / 2), optimizer.step()
    assert weight == 0.375


@pytest.mark.parametrize("slope", [1, 4])  # The first gives the very values that were cleared.
def test_a_skipped_step_and_then_clipping(slope):
    weight, ewc, optimizer = one_weight()
    ewc.penalty().backward(), optimizer.zero_grad(), (slope * weight).backward()
    weight.grad.clamp_(-2, 2), optimizer.step()
    assert weight.grad == min(slope, 2) + 1


def test_two_optimizers_step_on_one_gradient():
    model, ewc = with_an_old_head()
    first, second = optim.Adam(model, 0.0), optim.Adam(model, 0.0)
    ewc.attach(first), ewc.attach(second)
    (10 * model[0]).backward()
    for _ in range(2):
        first.step(), second.step()
        assert gradients(model) == [11, 1]
        model[0].grad.data.fill_(10), model[1].grad.data.fill_(0)


def test_assigning_what_autograd_grad_made_of_the_penalty_is_an_error():
    weight, ewc, optimizer = one_weight()
    (weight.grad,) = torch.autograd.grad(3 * weight + ewc.penalty(), weight)
    with pytest.raises(RuntimeError, match=r"Leave penalty\(\) out"):
        optimizer.step()
    optimizer.zero_grad(), (3 * weight).backward()
    torch.autograd.grad(ewc.penalty(), weight)  # Merely looking at it is fine.
    weight.grad.clamp_(-1, 1), optimizer.step()
    assert weight == 0.75


def test_a_copied_optimizer_can_be_attached_again():
    _, ewc, optimizer = one_weight()
    twin, copied = copy.deepcopy((ewc, optimizer))
    twin.attach(copied, proximal=False), copied.step()
    assert twin.model[0] == 0.875

    model, copied = copy.deepcopy((ewc.model, optimizer))
    (fresh := EWC(model, 1.0)).load_state_dict(ewc.state_dict())
    with pytest.warns(UserWarning, match="takes the place"):
        fresh.attach(copied, proximal=False)
    copied.step()
    assert model[0] == 0.875


def test_without_attach_the_penalty_may_be_accumulated_over_batches():
    weight, ewc, optimizer = one_weight(attach=False)
    for _ in range(4):
        ((weight + ewc.penalty()) / 4).backward()
    ewc.add_gradient(), optimizer.step()
    assert weight == 0.75


def test_attaching_between_the_explicit_call_and_the_step():
    weight, ewc, optimizer = one_weight(attach=False)
    ewc.add_gradient()
    ewc.attach(optimizer, proximal=False)
    weight.grad = weight.grad * 0.5
    optimizer.step()
    assert weight == 1 - 0.125 / 2


def test_a_step_that_failed_can_be_tried_again():
    def fail(*_):
        raise MemoryError

    weight, _, optimizer = one_weight()
    with optimizer.register_step_pre_hook(fail), pytest.raises(MemoryError):
        optimizer.step()
    optimizer.step()
    assert weight == 0.875


def test_a_closure_that_holds_the_penalty_keeps_its_value():
    weight, ewc, optimizer = one_weight()
    assert optimizer.step(lambda: ((loss := ewc.penalty()).backward(), loss)[1]) == 0.5
    assert weight == 0.875


def test_fabrics_wrapper_is_the_optimizer_inside_it():
    lightning = pytest.importorskip("lightning")
    weight, ewc, optimizer = one_weight()
    _, wrapped = lightning.Fabric(accelerator="cpu").setup(ewc.model, optimizer)
    with pytest.raises(RuntimeError, match="attached already"):
        ewc.attach(wrapped)
    wrapped.step()
    assert weight == 0.875


def test_optimizers_that_disagree_on_the_sign():
    _, ewc, optimizer = one_weight()
    ewc.attach(rising := optim.SGD(ewc.model, maximize=True))
    ewc.add_gradient()
    with pytest.raises(RuntimeError, match="maximize"):
        optimizer.step()
    rising.step()


@pytest.mark.parametrize("make", [optim.Adam, AdamW])
def test_a_symbolic_zero_is_a_gradient_like_any_other(make):
    t = Twins(model=nn.Linear(6, 2))
    ours, theirs = make(t.model.parameters()), make(t.twin.parameters())
    t.ewc.attach(ours)
    for slope in torch.abs, torch.sgn, torch.sgn:
        step(ours, slope(t.model.weight).sum())
        step(theirs, slope(t.twin.weight).sum() + t.penalty(t.twin))
    t.assert_equal()


def test_a_parameter_frozen_after_its_backward_pass_is_still_protected():
    weight, _, optimizer = one_weight()
    weight.backward()
    weight.requires_grad_(False)
    optimizer.step()
    assert weight == 0.75


@pytest.mark.parametrize("explicit", [False, True])
def test_online_ewc_learns_from_the_raw_gradient_once_beside_another_penalty(explicit):
    weight, _, optimizer = one_weight()
    online = OnlineEWC(_.model, 0.5, fisher_alpha=0.5, hold_fisher=False, detector=Alarms())
    online.fisher["0"].fill_(2**-40)  # One that is all zeros would be refused.
    online.attach(optimizer), online.consolidate()
    weight.data += 1
    (4 * weight).backward()
    if explicit:
        online.add_gradient(), online.add_gradient()
    optimizer.step()
    assert online.fisher["0"] == 8
    assert weight.item() == pytest.approx(2 - 0.125 * (4 + 2 + 4) / (1 + 0.125 * 4))
    with pytest.raises(RuntimeError, match="Another OnlineEWC"):
        OnlineEWC(online.model, 1.0, detector=Alarms()).attach(optimizer)


def test_an_optimizer_and_its_penalty_are_freed_without_the_collector():
    gc.disable()
    try:
        _, ewc, optimizer = one_weight()
        ewc.add_gradient(), optimizer.step()
        alive = weakref.ref(optimizer), weakref.ref(ewc.internals)
        del ewc, optimizer
        assert [each() for each in alive] == [None, None]
    finally:
        gc.enable()


def test_a_compiled_step():
    weight, _, optimizer = one_weight()
    weight.backward()
    torch.compile(optimizer.step, backend="eager")()
    assert weight == 0.75

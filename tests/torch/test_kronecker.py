"""The Kronecker penalty, against its dense formula in float64."""

import copy
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn, optim
from torch.nn import functional

from gpu_ewc import ElasticWeightConsolidation
from gpu_ewc.torch import EWC, AdamW, diagonal_fisher, kronecker_fisher
from gpu_ewc.torch.fisher.kronecker.factor import Factor

from ..standins import machine
from .models import BLOCKS, Net, classifier, mlp
from .training import groups, shift, step


def dense_penalty(fisher, changes):
    """½ Σ tr(Δᵀ G Δ A) + ½ Σ F Δ². `changes(name, lookup)` is a whole parameter's Δ."""

    def run(name, lookup, start, *shape):
        change = changes(name, lookup)[tuple(map(slice, fisher.shapes[name]))]
        return change.flatten()[start : start + math.prod(shape)].view(shape).double()

    total = sum((f * run(n, False, 0, *f.shape) ** 2).sum() for n, f in fisher.diagonal.items())
    for block, (a, g) in fisher.blocks.items():
        change = run(block.name, block.lookup, block.start, *block.shape)
        change = change.mT if block.transposed else change
        if block.bias:
            bias = run(block.bias, False, block.bias_start, *change.shape[:2], 1)
            change = torch.cat([bias, change], 2)
        total = total + (change * (g.dense().double() @ change @ a.dense().double())).sum()
    return total / 2


class Twins:
    def __init__(self, model=None, shape=(6,), device="cpu", strength=3.0, **options):
        self.model = (model or mlp()).to(device, torch.float64).eval()
        self.x = torch.randn(3, 8, *shape).to(device, torch.float64)
        self.ewc = EWC(self.model, strength, curvature="kronecker", **{"rank": 2, **options})
        self.consolidate()

    def consolidate(self):
        self.ewc.consolidate(list(self.x[:2]))
        self.fisher, self.anchor = self.ewc.fisher, copy.deepcopy(self.model.state_dict())
        shift(self.model)
        self.twin = copy.deepcopy(self.model)

    def loss(self, model, index=0):
        return model(self.x[index % 3]).square().mean()

    def penalty(self, model):
        def change(name, _):
            anchor = self.anchor[name]
            return model.get_parameter(name)[tuple(map(slice, anchor.shape))] - anchor

        return self.ewc.ewc_lambda * dense_penalty(self.fisher, change)

    def check(self):
        """The value, and its gradient by each of the two ways to it."""
        parameters = [p for p in self.model.parameters() if p.requires_grad]
        expected = self.penalty(self.model)
        slopes = torch.autograd.grad(expected, parameters, materialize_grads=True)
        torch.testing.assert_close(value := self.ewc.penalty(), expected)
        found = torch.autograd.grad(value, parameters, materialize_grads=True)
        torch.testing.assert_close(found, slopes)
        self.model.zero_grad(), self.ewc.add_gradient()
        for parameter, slope in zip(parameters, slopes):
            assert (parameter.grad is None and not slope.any()) or parameter.grad.allclose(slope)
        assert sum(row.penalty for row in self.ewc.report()) == pytest.approx(expected.item())
        self.model.zero_grad()

    def assert_equal(self):
        torch.testing.assert_close(self.model.state_dict(), self.twin.state_dict())


NAMES = sorted(set(BLOCKS) - {"pruned"})


@pytest.mark.parametrize("name", NAMES)
def test_each_block(name):
    Twins(classifier(name), (4, 5)).check()


@settings(max_examples=15)
@given(names=st.lists(st.sampled_from(NAMES), min_size=2, max_size=3), rank=st.integers(1, 5))
def test_random_models_over_two_tasks(names, rank):
    torch.manual_seed(rank)
    t = Twins(classifier(*names), (4, 5), rank=rank)
    t.consolidate(), t.check()


def mixed():
    """Blocks with and without a bias, in groups and in parts, a tie, and a diagonal."""
    return classifier("conv1d", "cross attention", "transposed too", "weight as a gain")


@pytest.mark.parametrize("way", ["attach", "fused", "loss", "add_gradient"])
def test_every_way_into_a_step(device, way):
    t = Twins(mixed(), (4, 5), device)
    theirs = optim.AdamW(t.twin.parameters(), 0.01, eps=1e-3)
    fused = {"ewc": t.ewc} if way == "fused" else {}
    ours = (AdamW if fused else optim.AdamW)(t.model.parameters(), 0.01, eps=1e-3, **fused)
    t.ewc.attach(ours)
    for index in range(3):
        ours.zero_grad()
        (t.loss(t.model, index) + (t.ewc.penalty() if way == "loss" else 0)).backward()
        if way == "add_gradient":
            t.ewc.add_gradient()
        ours.step()
        step(theirs, t.loss(t.twin, index) + t.penalty(t.twin))
    t.assert_equal()


@pytest.mark.gpu
@pytest.mark.standin
@pytest.mark.parametrize("make", [optim.SGD, optim.Adam])
def test_a_step_does_not_wait_for_the_device(make):
    t = Twins(mixed(), (4, 5), "cuda")
    t.ewc.attach(optimizer := make(t.model.parameters(), 0.01))
    step(optimizer, t.loss(t.model)), optimizer.zero_grad(), t.loss(t.model).backward()
    before = machine.state().waits
    optimizer.step(), t.ewc.penalty()
    assert machine.state().waits == before


# ---- SGD


def test_sgds_step_is_the_gradient_between_two_inverses(device):
    t = Twins(nn.Linear(6, 3), device=device, strength=50.0)
    t.ewc.attach(optimizer := optim.SGD(t.model.parameters(), 0.1, weight_decay=0.2))
    step(optimizer, t.loss(t.model))
    (t.loss(t.twin) + t.penalty(t.twin)).backward()

    def matrix(model, get=lambda p: p.detach()):
        return torch.cat([get(model.bias)[:, None], get(model.weight)], 1)

    a, g = (factor.dense()[0] for factor in next(iter(t.fisher.blocks.values())))
    c = (0.1 * 50 * a.diagonal().mean() / g.diagonal().mean()).sqrt()
    left, right = torch.eye(3).to(g) + c * g, torch.eye(7).to(a) + 0.1 * 50 / c * a
    slope = left.inverse() @ matrix(t.twin, lambda p: p.grad + 0.2 * p.detach()) @ right.inverse()
    torch.testing.assert_close(matrix(t.model), matrix(t.twin) - 0.1 * slope)


@pytest.mark.parametrize("strength", [1e2, 1e6, 1e12])
@pytest.mark.parametrize("momentum", [0, 0.9])
def test_sgd_is_stable_at_every_strength_and_rate(strength, momentum):
    model, x = mixed().eval(), torch.randn(16, 4, 5)
    ewc = EWC(model, strength, curvature="kronecker", rank=2)
    ewc.consolidate([x]), shift(model)
    named = dict(model.named_parameters())
    biases = [named.pop(name) for name in list(named) if "bias" in name]
    rates = [{"params": biases}, {"params": list(named.values())}]
    ewc.attach(optimizer := optim.SGD(rates, momentum=momentum))
    start = ewc.penalty().item()
    for index in range(60):
        for group, top in zip(optimizer.param_groups, (0.01, 0.1)):
            group["lr"] = top * 10.0 ** -(index // 5 % 4)
        step(optimizer, model(x).square().mean())
    assert ewc.penalty() < start / 2


@pytest.mark.parametrize("model", [lambda: nn.Linear(6, 3), lambda: mlp()])
def test_sgd_rests_at_the_minimum_of_the_sum(model):
    t = Twins(model(), strength=40.0)
    slopes = torch.autograd.grad(-t.penalty(t.model), list(t.model.parameters()))
    t.ewc.attach(optimizer := optim.SGD(t.model.parameters(), 0.5, weight_decay=0.1))
    for parameter, slope in zip(t.model.parameters(), slopes):
        parameter.grad = slope - 0.1 * parameter.detach()
    optimizer.step()
    t.assert_equal()


def test_sgd_takes_one_step_however_the_penalty_enters_and_beside_another():
    t = Twins()
    copied = copy.deepcopy(t.ewc)
    for ewc in t.ewc, copied:
        ewc.attach(optimizer := optim.SGD(groups(ewc.model, lr=0.3), 0.1, maximize=True))
        t.loss(ewc.model).backward()
        ewc.add_gradient() if ewc is copied else None
        optimizer.step()
    torch.testing.assert_close(copied.model.state_dict(), t.model.state_dict())

    other = EWC(t.model, 1e6)
    other.consolidate(list(t.x)), shift(t.model)
    t.ewc.ewc_lambda, optimizer = 1e6, optim.SGD(t.model.parameters(), 0.1)
    t.ewc.attach(optimizer), other.attach(optimizer)
    start = t.ewc.penalty() + other.penalty()
    for _ in range(20):
        step(optimizer, t.loss(t.model))
    assert t.ewc.penalty() + other.penalty() < start


# ---- Tasks, and models that change


@pytest.mark.parametrize(("mode", "decay"), [("online", 1.0), ("online", 0.3), ("replace", 1.0)])
def test_a_later_task_merges_in(mode, decay):
    model = nn.Linear(4, 3).double()
    ewc = EWC(model, 1.0, curvature="kronecker", mode=mode, decay=decay)
    tasks = [kronecker_fisher(model, [torch.randn(9, 4).double() * size]) for size in (1, 3)]
    for fisher in tasks:
        ewc.consolidate(fisher=fisher)
    (a0, g0), (a1, g1), (a, g) = (
        [x.dense()[0] for x in next(iter(f.blocks.values()))] for f in (*tasks, ewc.fisher)
    )
    g0 = g0 * decay * (mode == "online")
    torch.testing.assert_close(g, g0 + g1)
    torch.testing.assert_close(a, (g0.trace() * a0 + g1.trace() * a1) / g.trace())


def test_many_tasks_take_no_more_memory():
    def size():
        sections = [x for x in t.ewc.state_dict().values() if isinstance(x, dict)]
        return sum(x.numel() for each in sections for x in each.values() if torch.is_tensor(x))

    t = Twins(mixed(), (4, 5))
    first = size()
    for _ in range(4):
        t.consolidate()
    assert size() == first


def test_a_head_grows_and_a_layer_is_inserted(device):
    t = Twins(device=device)
    old, t.model[3] = t.model[3], nn.Linear(8, 5).to(device, torch.float64)
    t.model[3].weight.data[:3], t.model[3].bias.data[:3] = old.weight.data, old.bias.data
    t.check()
    t.ewc.attach(optimizer := optim.SGD(t.model.parameters(), 0.1, weight_decay=0.1))
    free = t.model[3].bias[3:].detach().clone()
    step(optimizer, t.model[3].bias.sum())
    torch.testing.assert_close(t.model[3].bias[3:], free - 0.1 * (1 + 0.1 * free))
    t.consolidate(), t.check()
    before = t.ewc.penalty()
    t.model.insert(0, nn.Identity())
    assert t.ewc.penalty() == before
    t.model[4] = old
    with pytest.raises(ValueError, match=r"4\.weight.*\(3, 8\)"):
        t.ewc.penalty()


def test_a_frozen_parameter_never_moves_and_an_unused_one_is_free():
    t = Twins(Net(lambda s, x: s.a(x), a=mlp(), spare=nn.Linear(2, 2)))
    t.model.a[0].bias.requires_grad_(False), t.model.a[3].weight.requires_grad_(False)
    t.check()
    t.ewc.attach(optimizer := optim.SGD(t.model.parameters(), 0.1))
    step(optimizer, t.loss(t.model))
    moved = [not torch.equal(a, b) for a, b in zip(t.model.parameters(), t.twin.parameters())]
    assert moved == [True, False, False, True, False, False]
    t.consolidate()
    t.model.requires_grad_(), t.ewc.penalty(), shift(t.model)
    t.check()


def test_a_bfloat16_model_is_protected_in_float32(device):
    model, x = mlp().to(device, torch.bfloat16), torch.randn(9, 6)
    ewc = EWC(model, 5.0, curvature="kronecker")
    ewc.consolidate([x])
    anchor = copy.deepcopy(model)
    shift(model)
    changes = {
        n: p.double() - anchor.get_parameter(n).double() for n, p in model.named_parameters()
    }
    expected = 5 * dense_penalty(ewc.fisher, lambda name, _: changes[name])
    with torch.autocast(device, torch.bfloat16):
        torch.testing.assert_close(ewc.penalty(), expected.float())


def test_the_penalty_follows_the_drift_that_a_small_change_causes():
    model, x = nn.Linear(5, 4).double(), torch.randn(1, 5).double()
    ewc, before = EWC(model, 1.0, curvature="kronecker"), model(x).log_softmax(1)
    ewc.consolidate([x]), shift(model, 1e-3)
    drift = functional.kl_div(model(x).log_softmax(1), before, reduction="sum", log_target=True)
    assert ewc.penalty().item() == pytest.approx(drift.item(), rel=0.05)


# ---- Checkpoints


@pytest.mark.parametrize("way", ["file", "state dict", "copy"])
def test_a_resumed_run_is_identical(device, tmp_path, way):
    t = Twins(nn.Sequential(mixed(), nn.BatchNorm1d(3)), (4, 5), device, decay=0.5)
    other = EWC(t.twin, 0.0)
    if way == "file":
        t.ewc.save(tmp_path / "ewc"), other.load(tmp_path / "ewc")
    elif way == "state dict":
        torch.save(t.ewc.state_dict(), tmp_path / "ewc")
        other.load_state_dict(torch.load(tmp_path / "ewc", weights_only=True))
    else:
        other = copy.deepcopy(t.ewc)
    assert (other.curvature, other.fisher_info) == ("kronecker", t.ewc.fisher_info)
    for ewc in t.ewc, other:
        torch.manual_seed(0)
        ewc.attach(optimizer := optim.SGD(ewc.model.parameters(), 0.1))
        (
            step(optimizer, t.loss(ewc.model)),
            ewc.consolidate(list(t.x)),
            step(optimizer, t.loss(ewc.model)),
        )
    assert t.ewc.penalty() == other.penalty() > 0


def test_a_checkpoint_that_does_not_fit_changes_nothing():
    t = Twins()
    state, before = t.ewc.state_dict(), t.ewc.penalty()
    with pytest.raises(ValueError, match="Kronecker factors"):
        ElasticWeightConsolidation(1.0).load_state_dict(state)
    with pytest.raises(ValueError, match=r"0\.weight.*\(8, 6\)"):
        EWC(mlp(hidden=7), 1.0).load_state_dict(state)
    state["directions"]["0/inputs"] = state["directions"]["0/inputs"][:, 1:]
    with pytest.raises(ValueError, match="do not fit"):
        t.ewc.load_state_dict(state)
    state["diagonals"]["0/inputs"][0, 0] = -1
    with pytest.raises(ValueError, match="negative"):
        t.ewc.load_state_dict(state)
    assert t.ewc.penalty() == before


def test_mistakes_are_named():
    model, batches = mlp(), [torch.randn(4, 6)]
    for options, message in [
        ({"curvature": "full"}, "curvature must be one of"),
        ({"curvature": "kronecker", "mode": "separate"}, 'Use mode="online"'),
        ({"curvature": "kronecker", "rank": 0}, "rank"),
    ]:
        with pytest.raises(ValueError, match=message):
            EWC(model, 1.0, **options)
    ewc, fisher = EWC(model, 1.0, curvature="kronecker"), kronecker_fisher(model, batches)
    with pytest.raises(TypeError, match='curvature="diagonal"'):
        ewc.consolidate(fisher=diagonal_fisher(model, batches))
    with pytest.raises(TypeError, match='curvature="kronecker"'):
        EWC(model, 1.0).consolidate(fisher=fisher)
    with pytest.raises(ValueError, match=r"0\.weight.*shape"):
        ewc.consolidate(fisher=kronecker_fisher(mlp(hidden=7), batches))
    with pytest.raises(ValueError, match=r"lacks '3\.weight'"):
        ewc.consolidate(fisher=kronecker_fisher(model[:1], batches))
    assert not ewc.is_active


def test_a_layer_that_was_frozen_for_a_task_resumes_after_it_has_moved_again():
    t = Twins()
    t.model[0].requires_grad_(False)
    t.consolidate()
    state = t.ewc.state_dict()
    shift(t.model.requires_grad_())
    t.check()
    t.ewc.load_state_dict(state)
    t.check()


def test_sgd_is_damped_without_tf32(monkeypatch):
    t, seen, solved = Twins(), set(), Factor.solved

    def spy(*arguments):
        seen.add(torch.get_float32_matmul_precision())
        return solved(*arguments)

    monkeypatch.setattr(Factor, "solved", spy)
    t.ewc.attach(optimizer := optim.SGD(t.model.parameters(), 0.1))
    torch.set_float32_matmul_precision("high")
    try:
        step(optimizer, t.loss(t.model))
        assert (seen, torch.get_float32_matmul_precision()) == ({"highest"}, "high")
    finally:
        torch.set_float32_matmul_precision("highest")

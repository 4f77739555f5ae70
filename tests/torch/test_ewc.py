import copy

import pytest
import torch
from torch import nn, optim

from gpu_ewc import DriftSignal, ElasticWeightConsolidation
from gpu_ewc.torch import EWC, OnlineEWC

from ..test_monitor import Alarms
from .models import mlp
from .reference import assert_matches, loop, rows
from .test_attach import on_each_backend
from .training import Twins, groups, shift, step


@on_each_backend
def test_the_penalty_and_its_gradient(kit):
    t = Twins(3.0, kit.device, **kit.options)
    t.model[0].bias.requires_grad_(False), t.twin[0].bias.requires_grad_(False)
    ours, theirs = t.ewc.penalty(), t.penalty(t.twin)
    torch.testing.assert_close(ours, theirs)
    (ours.square() / 3).backward(), (theirs.square() / 3).backward()
    for a, b in zip(t.model.parameters(), t.twin.parameters()):
        torch.testing.assert_close(a.grad, b.grad)
    assert sum(row.penalty for row in t.ewc.report()) == pytest.approx(theirs.item())
    assert ([row.name for row in t.ewc.report()], t.ewc.backend) == (["0", "3"], kit.backend)


def test_before_the_first_task():
    model = mlp()
    ewc = EWC(model, 1.0)
    ewc.attach(optimizer := optim.SGD(model.parameters()))
    step(optimizer, ewc.penalty())
    assert (ewc.penalty(), ewc.fisher, ewc.anchor, model[0].weight.grad) == (0, None, None, None)


@pytest.mark.parametrize(("mode", "decay"), [("replace", 1), ("online", 0.5), ("separate", 1)])
def test_three_tasks_match_the_formula(device, mode, decay):
    model, tasks = mlp().to(device), []
    ewc = EWC(model, 2.0, mode=mode, decay=decay)
    for _ in range(3):
        x, y = torch.randn(6, 6), torch.randint(3, (6,))
        tasks.append((loop(model, rows(x, y)), copy.deepcopy(model).cpu().double().state_dict()))
        ewc.consolidate([(x, y)], kind="empirical")
        assert ewc.penalty() == 0 or mode == "separate"
        shift(model)
    weights = {"replace": [0, 0, 1], "online": [0.25, 0.5, 1], "separate": [1, 1, 1]}[mode]
    expected = sum(
        weight * (f[name] * (p.cpu() - (a if mode == "separate" else tasks[2][1])[name]) ** 2).sum()
        for weight, (f, a) in zip(weights, tasks)
        for name, p in model.named_parameters()
    )
    assert ewc.penalty().item() == pytest.approx(expected.item(), rel=1e-5)
    assert ewc.fisher_info == {"method": "diagonal_fisher", "kind": "empirical", "samples": 6}


def grow(model):
    head = nn.Linear(8, 5).to(model[0].weight)
    with torch.no_grad():
        head.weight.fill_(0.5)[:3], head.bias.fill_(0.5)[:3] = model[3].weight, model[3].bias
    model[3] = head
    model.append(nn.LayerNorm(5).to(head.weight))


@on_each_backend
@pytest.mark.parametrize("mode", ["replace", "online"])
def test_a_grown_head_stays_protected_and_new_entries_are_free(kit, mode):
    t = Twins(3.0, kit.device, mode=mode, **kit.options)
    grow(t.model), grow(t.twin)
    torch.testing.assert_close(t.ewc.penalty(), t.penalty(t.twin))
    t.ewc.attach(ours := optim.Adam(t.model.parameters()))
    step(ours, t.loss(t.model, 0))
    step(optim.Adam(t.twin.parameters()), t.loss(t.twin, 0) + t.penalty(t.twin))
    t.assert_equal()
    t.ewc.consolidate([t.x[0]])
    assert t.ewc.fisher["3.weight"][3:].any() and "4.weight" in t.ewc.fisher


def test_a_parameter_frozen_for_one_task_keeps_its_fisher():
    t = Twins()
    t.model[3].requires_grad_(False)
    t.ewc.consolidate([t.x[0]])
    assert torch.equal(t.ewc.fisher["3.weight"], t.fisher["3.weight"])


def test_a_shrunk_or_vanished_parameter_is_an_error():
    t = Twins()
    t.model[3] = nn.Linear(8, 2).double()
    for call in t.ewc.penalty, lambda: t.ewc.consolidate([t.x[0]]):
        with pytest.raises(ValueError, match=r'"3.weight"\] has shape \(2, 8\).*not shrink'):
            call()
    del t.model[3]
    with pytest.raises(ValueError, match=r"3\.weight has vanished"):
        t.ewc.penalty()


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_the_model_may_move(device, dtype):
    t = Twins(dtype=torch.float32)
    t.ewc.penalty()
    t.model.to(device, dtype)
    t.ewc.attach(optimizer := optim.SGD(t.model.parameters(), 0.0), proximal=False)
    optimizer.step()
    moved = copy.deepcopy(t.model).to("cpu", torch.float64)
    assert t.ewc.penalty().item() == pytest.approx(t.penalty(moved).item(), rel=1e-5)
    expected = 3 * t.fisher["0.bias"] * (moved[0].bias - t.anchor["0.bias"])
    torch.testing.assert_close(t.model[0].bias.grad, expected.to(device, dtype))


@pytest.mark.gpu
def test_the_state_follows_a_change_of_device():
    t, last = Twins(device="cuda"), torch.device("cuda", torch.cuda.device_count() - 1)
    online, expected = OnlineEWC(t.model, 1.0, detector=Alarms()), t.penalty(t.model).item()
    for device in last, torch.device("cpu"):
        t.model.to(device)
        assert (t.ewc.penalty().item(), online.penalty()) == (pytest.approx(expected), 0)
        assert {a.device for x in (t.ewc, online) for a in x.fisher.values()} == {device}


def test_compiled_models_and_losses():
    t = Twins()
    ewc = EWC(torch.compile(t.model, backend="eager"), 0.0)
    ewc.load_state_dict(t.ewc.state_dict())
    loss = torch.compile(lambda: t.loss(t.model, 0) + ewc.penalty(), backend="eager")()
    torch.testing.assert_close(loss, t.loss(t.twin, 0) + t.penalty(t.twin))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda f: {**f, "other": f["0.bias"]}, ValueError, "'other', which is no parameter"),
        (lambda f: {"0.bias": f["0.bias"]}, ValueError, "lacks '0.weight'"),
        (lambda f: {**f, "0.bias": f["3.bias"]}, ValueError, r'"0.bias"\] has shape \(3,\)'),
        (lambda f: {**f, "0.bias": -f["0.bias"]}, ValueError, "negative"),
        (lambda f: {k: 0 * v for k, v in f.items()}, ValueError, "zero everywhere"),
        (lambda f: list(f.values()), TypeError, "dict of tensors"),
        (lambda f: None, TypeError, "either batches"),
    ],
)
def test_a_bad_fisher_changes_nothing(change, error, message):
    t = Twins(mode="replace")
    before = t.ewc.penalty()
    with pytest.raises(error, match=message):
        t.ewc.consolidate(fisher=change(t.fisher))
    assert t.ewc.penalty() == before


@pytest.mark.parametrize("options", [{"mode": "all"}, {"decay": 2}, {"ewc_lambda": -1}])
def test_a_bad_setting_fails_at_construction(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        EWC(mlp(), **{"ewc_lambda": 1} | options)


def test_checkpoints(device, tmp_path):
    t = Twins(dtype=torch.bfloat16, mode="separate", fisher_dtype=torch.bfloat16)
    t.ewc.consolidate([t.x[0]])
    shift(t.model)
    t.ewc.save(path := tmp_path / "ewc.safetensors")
    loaded, core = EWC(copy.deepcopy(t.model).to(device), 0.0), ElasticWeightConsolidation(0)
    loaded.load(path), core.load(path)
    assert loaded.penalty().item() == t.ewc.penalty().item()
    assert core.penalty(t.model.state_dict()) == pytest.approx(t.ewc.penalty().item())
    assert loaded.fisher_info["kind"] == "exact"
    assert {f.dtype for f in loaded.fisher.values()} == {torch.bfloat16}
    smaller = EWC(mlp(hidden=7), 1.0)
    with pytest.raises(ValueError, match=r"\(8, 6\) in the checkpoint but has shape \(7, 6\)"):
        smaller.load(path)
    assert (smaller.is_active, smaller.ewc_lambda) == (False, 1)


@on_each_backend
@pytest.mark.parametrize("proximal", [False, True])
@pytest.mark.parametrize("hold", [False, True])
def test_online_steps_follow_the_formulas(kit, hold, proximal):
    t = Twins(device=kit.device, dtype=torch.float32)
    ewc = OnlineEWC(
        t.model, 5.0, fisher_alpha=0.5, hold_fisher=hold, detector=Alarms(), **kit.options
    )
    optimizer = optim.SGD(groups(t.model), 0.1, weight_decay=0.2, fused=True)
    ewc.attach(optimizer, proximal=proximal)
    scaler = torch.amp.GradScaler(kit.device)
    running = {name: torch.zeros_like(p) for name, p in t.twin.named_parameters()}
    anchor = held = None
    for i in range(6):
        t.model.zero_grad(), t.twin.zero_grad()
        scaler.scale(t.loss(t.model, i) * (torch.inf if i == 4 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        t.loss(t.twin, i).backward()
        for name, p in t.twin.named_parameters() if i != 4 else ():
            running[name] = (running[name] + p.grad**2) / 2
            k = 0.5 * (held if hold else running)[name] if anchor else 0
            change = 0.1 * (p.grad + 0.2 * p.data) + (k * (p.data - anchor[name]) if anchor else 0)
            p.data -= change / (1 + k * proximal)
        if i == 1:
            ewc.consolidate()
            anchor, held = copy.deepcopy(t.twin.state_dict()), dict(running)
            running = {name: f * (not hold) for name, f in running.items()}
    t.assert_equal()
    assert_matches(ewc.fisher, {name: f.cpu().double() for name, f in running.items()})


def test_online_consolidates_before_the_change_and_resumes_identically(device, tmp_path):
    def train(model, ewc, steps):
        ewc.attach(optimizer := optim.SGD(model.parameters(), 0.05))
        for i in steps:
            loss = (model(x) - (0 if i < 200 else 3)).square().mean()
            step(optimizer, loss)
            if ewc.update(loss) is DriftSignal.DRIFT:
                signals.append(i)

    x, signals, first = torch.randn(8, 6, device=device), [], mlp().to(device).eval()
    unbroken = OnlineEWC(first, 1e9, detector=Alarms(90, 260))
    train(first, unbroken, range(230))
    unbroken.save(tmp_path / "state")
    second = copy.deepcopy(first)
    resumed = OnlineEWC(second, 0.0, detector=Alarms(90, 260))
    resumed.load(tmp_path / "state")
    train(first, unbroken, range(230, 340)), train(second, resumed, range(230, 340))
    assert signals == [299, 299]
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
    assert first(x).abs().max() < 0.3  # The penalty has pulled it back to the old task.
    assert resumed.report()[0].importance > 0


def test_online_protects_layers_that_grow_or_are_added():
    t = Twins()
    ewc = OnlineEWC(t.model, 1.0, detector=Alarms(), snapshot_every=8)

    def train():
        with ewc.attach(optimizer := optim.Adam(t.model.parameters())):
            for i in range(20):
                step(optimizer, loss := t.loss(t.model, i))
                ewc.update(loss)

    train(), ewc.consolidate(), train()
    held, before = ewc.held_fisher["3.weight"].clone(), ewc.penalty()
    grow(t.model)
    assert ewc.penalty() == pytest.approx(before)
    assert torch.equal(ewc.held_fisher["3.weight"], nn.functional.pad(held, (0, 0, 0, 2)))
    train(), ewc.consolidate()
    assert ewc.held_fisher["3.weight"][3:].any() and ewc.held_fisher["4.weight"].all()
    t.model[3] = nn.Linear(8, 1).double()
    with pytest.raises(ValueError, match="not shrink"):
        ewc.penalty()


def test_untying_a_protected_weight_is_an_error_until_it_is_consolidated():
    model = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].weight = model[0].weight
    ewc = EWC(model, 1.0)
    ewc.consolidate([torch.randn(4, 3)])
    model[1].weight = nn.Parameter(model[0].weight.detach().clone())
    with pytest.raises(ValueError, match=r"1\.weight was tied to 0\.weight"):
        ewc.penalty()
    ewc.consolidate([torch.randn(4, 3)])
    assert ewc.penalty() == 0 and "1.weight" in ewc.fisher


def test_an_unconsolidated_estimate_is_not_dropped_silently():
    t, core = Twins(), ElasticWeightConsolidation(1.0)
    core.set_fisher(t.fisher)
    with pytest.raises(ValueError, match="never consolidated"):
        t.ewc.load_state_dict(core.state_dict())
    assert t.ewc.is_active

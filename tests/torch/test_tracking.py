"""An anchor stays with its own layer, in `EWC` and `OnlineEWC` alike."""

import copy
import random
import warnings

import pytest
import torch
from torch import nn, optim

from gpu_ewc.torch import EWC, OnlineEWC

from ..test_monitor import Alarms
from .training import shift

each_kind = pytest.mark.parametrize("kind", [EWC, OnlineEWC])


def empty(kind, model):
    return EWC(model, 2.0) if kind is EWC else kind(model, 2.0, fisher_alpha=0, detector=Alarms())


def protected(kind, model):
    """With a random Fisher on the trainable parameters. Returns each one's F and anchor too."""
    named = {name: p for name, p in model.named_parameters() if p.requires_grad}
    ewc, fisher = empty(kind, model), {name: torch.rand_like(p) for name, p in named.items()}
    if kind is EWC:
        ewc.consolidate(fisher=fisher)
    else:
        for name, parameter in named.items():
            parameter.grad = fisher[name].sqrt()
        ewc.add_gradient(), ewc.consolidate(), model.zero_grad()
    return ewc, {p: (fisher[name], p.detach().clone()) for name, p in named.items()}


def layer(outputs=2):
    return nn.Linear(2, outputs, bias=False)


def insert(model, terms, draw):
    model.insert(draw.randint(0, len(model)), draw.choice([layer, nn.ReLU])())


def reverse(model, terms, draw):
    for index, module in enumerate(list(model)[::-1]):
        model[index] = module


def wrap(model, terms, draw):
    index = draw.randrange(len(model))
    model[index] = nn.Sequential(nn.ReLU(), model[index])


def grow(model, terms, draw):
    name, old = draw.choice([x for x in model.named_modules() if isinstance(x[1], nn.Linear)])
    model.set_submodule(name, new := layer(len(old.weight) + 1))
    if old.weight in terms:
        terms[new.weight] = terms.pop(old.weight)


def swap_weights(model, terms, draw):
    a, b = draw.sample([x for x in model.modules() if isinstance(x, nn.Linear)], 2)
    a.weight, b.weight = b.weight, a.weight


def freeze(model, terms, draw):
    draw.choice(list(model.parameters())[1:]).requires_grad_(False)


@each_kind
@pytest.mark.parametrize("seed", range(12))
def test_any_sequence_of_changes_and_resumptions(kind, seed, tmp_path):
    draw, model = random.Random(seed), nn.Sequential(layer(), layer(), layer())
    ewc, terms = protected(kind, model)
    for change in draw.choices([insert, reverse, wrap, grow, swap_weights, freeze], k=10):
        ewc.save(tmp_path / "state")
        change(model, terms, draw), shift(model)
        if change in (grow, freeze) and any(p.requires_grad for p in model.parameters()):
            ewc = empty(kind, model)  # The checkpoint is from before the change.
            ewc.load(tmp_path / "state")
        expected = sum((f * (p[: len(f)] - a) ** 2).sum() for p, (f, a) in terms.items())
        assert float(torch.as_tensor(ewc.penalty()).detach()) == pytest.approx(expected.item())


@each_kind
def test_a_copy_follows_its_own_model(kind):
    ewc = copy.deepcopy(protected(kind, nn.Sequential(layer(), layer()))[0])
    ewc.model.insert(0, layer())
    assert ewc.penalty() == 0 and {"1.weight", "2.weight"} <= ewc.anchor.keys()


@each_kind
@pytest.mark.parametrize("also_insert", [False, True])
def test_a_layer_that_cannot_be_found_is_an_error(kind, also_insert):
    model = nn.Sequential(layer(), layer())
    ewc, _ = protected(kind, model)
    del model[0]
    if also_insert:
        model.insert(0, layer()), model.insert(0, layer())
    with pytest.raises(ValueError, match=r"0\.weight has vanished"):
        ewc.penalty()


@each_kind
def test_ties_are_saved(kind, tmp_path):
    model = nn.Sequential(layer(), layer())
    model[1].weight = model[0].weight
    ewc, _ = protected(kind, model)
    ewc.save(tmp_path / "state")
    resumed = empty(kind, model)
    resumed.load(tmp_path / "state")
    model[1].weight = nn.Parameter(model[0].weight.detach().clone())
    for call in resumed.penalty, ewc.penalty, lambda: empty(kind, model).load(tmp_path / "state"):
        with pytest.raises(ValueError, match=r"1\.weight was tied to 0\.weight"):
            call()


@each_kind
def test_parameters_on_one_storage_are_two_parameters(kind):
    model = nn.Sequential(layer(), layer())
    model[1].weight.data = model[0].weight.data
    ewc, terms = protected(kind, model)
    model[0].weight.data += 1
    ewc.add_gradient()
    for parameter, (fisher, _) in terms.items():
        torch.testing.assert_close(parameter.grad, 2 * fisher)


@each_kind
def test_a_float64_checkpoint_resumes_on_a_float32_model(kind):
    model = nn.Sequential(layer()).double()
    ewc, _ = protected(kind, model)
    shift(model)
    expected, resumed = ewc.penalty(), empty(kind, copy.deepcopy(model).float())
    resumed.load_state_dict(ewc.state_dict())
    torch.testing.assert_close(resumed.penalty(), expected, rtol=1e-5, atol=0, check_dtype=False)


@each_kind
@pytest.mark.parametrize("resume", [False, True])
def test_a_weight_that_starts_training_with_no_fisher_is_named_once(kind, resume):
    model = nn.Sequential(layer().requires_grad_(False), layer())
    ewc, _ = protected(kind, model)
    if resume:
        state, ewc = ewc.state_dict(), empty(kind, model)
        ewc.load_state_dict(state)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ewc.attach(optimizer := optim.SGD(model.append(layer()).parameters()))
        optimizer.step()
        assert not caught  # A new layer has nothing to forget.
        model[0].requires_grad_()
        optimizer.step(), optimizer.step()
    assert ["the weight '0.weight'," in str(warning.message) for warning in caught] == [True]


def test_the_active_head_may_be_switched():
    model = nn.ModuleDict({"heads": nn.ModuleList([layer(), layer()])})
    model["active"] = model["heads"][0]
    ewc = EWC(model, 2.0)
    ewc.consolidate(fisher={name: torch.ones_like(p) for name, p in model.named_parameters()})
    model["active"] = model["heads"][1]
    model["heads"][0].weight.data += 1
    assert ewc.penalty().item() == pytest.approx(4)


def test_a_new_adapter_and_a_quantised_layer_are_named():
    peft, model = pytest.importorskip("peft"), nn.Sequential(layer(), layer(), layer())
    ewc = EWC(model, 1.0)
    first = peft.get_peft_model(model, peft.LoraConfig(r=1, target_modules=["0"]))
    ewc.consolidate([torch.randn(4, 2)])
    peft.get_peft_model(first.merge_and_unload(), peft.LoraConfig(r=1, target_modules=["1"]))
    with pytest.warns(UserWarning, match="weight '1.weight'"):
        ewc.attach(optim.Adam(model.parameters()))
    packed = type("Params4bit", (nn.Parameter,), {})
    model[1].base_layer.weight = packed(torch.zeros(1, 1), requires_grad=False)
    with pytest.raises(TypeError, match="1 uses LoRA on a grouped or quantised"):
        ewc.penalty()

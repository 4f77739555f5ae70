"""Ordinary training loops get the penalty once, with no false error."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn, optim

from .test_once import gradients, halve, one_weight, with_an_old_head, write


@pytest.mark.parametrize("attach", [False, True])
@pytest.mark.parametrize("to_none", [False, True])
@pytest.mark.parametrize("skips", [False, True])
def test_an_old_head_is_clipped_after_a_step_that_moved_nothing(attach, to_none, skips):
    model, ewc = with_an_old_head()
    optimizer = optim.AdamW([model[0]], 0.0, fused=True)
    if attach:
        ewc.attach(optimizer)
    for _ in range(3):
        optimizer.zero_grad(to_none), (10 * model[0]).backward(), ewc.add_gradient(), halve(model)
        if not skips:
            optimizer.step()
        assert model[0].grad == 5.5
    assert model[1].grad == 0.125


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("in_place", [False, True])
def test_an_outer_step_after_an_unattached_inner_one(fused, in_place):
    model, ewc = with_an_old_head()
    ewc.attach(outer := optim.Adam(model, 0.0))
    inner = optim.SGD(model, 0.5, fused=fused)
    ewc.add_gradient(), inner.step(), inner.zero_grad(not in_place)
    if in_place:
        model[0].grad += 3
        model[1].grad += 4
    else:
        write(model, 3, 4)
    outer.step()
    assert gradients(model) == [3.5, 4.5]


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("clipping", [None, "in place", "by assignment"])
def test_two_unattached_optimizers_on_disjoint_parameters(fused, clipping):
    model, ewc = with_an_old_head()
    first, second = (optim.SGD([p], 0.5, fused=fused) for p in model)
    ewc.add_gradient()
    if clipping:
        halve(model, clipping == "in place")
    first.step(), ewc.add_gradient(), second.step()
    assert model[0] == model[1] == (0.75 if clipping else 0.5)


def test_an_optimizer_that_steps_seldom_on_assigned_gradients():
    model, ewc = with_an_old_head()
    often = optim.SGD([model[0]], 0.0)
    for _ in range(3):
        write(model, 3, 4), ewc.add_gradient(), often.step()
        assert gradients(model) == [4, 5]


@pytest.mark.parametrize("to_none", [False, True])
def test_logging_the_penaltys_gradient_after_the_step(to_none):
    weight, ewc, optimizer = one_weight()
    for _ in range(3):
        optimizer.zero_grad(to_none)
        (weight.grad,) = torch.autograd.grad(3 * weight, weight)
        expected = 3 + weight.item()
        optimizer.step(), torch.autograd.grad(ewc.penalty(), weight)
        assert weight.grad == expected


def test_gradients_that_are_summed_by_hand_with_the_penaltys_are_still_refused():
    weight, ewc, optimizer = one_weight()
    optimizer.zero_grad()
    parts = [torch.autograd.grad(loss, weight)[0] for loss in (ewc.penalty(), 3 * weight)]
    weight.grad = sum(parts)
    with pytest.raises(RuntimeError, match=r"logging, make it after step\(\) and before zero_grad"):
        optimizer.step()


class Sharpness(optim.Optimizer):
    """It steps an inner optimizer outside its own `step`, as SAM does."""

    def __init__(self, params):
        super().__init__(params, {})
        self.base = optim.Adam(self.param_groups, 0.0)
        self.param_groups = self.base.param_groups

    def second_step(self):
        self.base.step()

    def step(self):
        self.second_step()


@pytest.mark.parametrize("method", ["step", "second_step"])
@pytest.mark.parametrize("inner_too", [False, True])
def test_an_inner_optimizer_is_attached_with_the_outer_one(method, inner_too):
    def run():
        optimizer.zero_grad(), (10 * model[0] + model[1]).backward(), getattr(optimizer, method)()
        return gradients(model)

    model, ewc = with_an_old_head()
    with ewc.attach(optimizer := Sharpness(model)):
        if inner_too:
            ewc.attach(optimizer.base)
        assert run() == run() == [11, 2]
    assert run() == ([11, 2] if inner_too else [10, 1])


@pytest.mark.parametrize("explicit", [False, True])
def test_a_compiled_training_step(explicit):
    torch.compiler.reset()
    weight, ewc, optimizer = one_weight(attach=explicit)

    @torch.compile(backend="aot_eager")
    def train():
        optimizer.zero_grad()
        (3 * weight if explicit else 3 * weight + ewc.penalty()).backward()
        if explicit:
            ewc.add_gradient()
        optimizer.step()

    train(), train()
    assert weight == 0.0625


def test_hearing_steps_adds_no_graph_to_a_compiled_optimizer():
    def graphs():
        torch.compiler.reset()
        other, found = nn.Parameter(torch.ones(2)), []
        other.grad = torch.ones(2)
        optimizer = optim.SGD([other], 0.5)
        torch.compile(lambda: optimizer.step(), backend=lambda g, _: found.append(g) or g)()
        assert other.tolist() == [0.5, 0.5]
        return len(found)

    _, ewc, _ = one_weight(attach=False)
    ewc.add_gradient()
    assert graphs() == 1


def test_a_model_that_holds_its_penalty_is_freed():
    weight, ewc, _ = one_weight(attach=False)
    ewc.add_gradient()
    weight.owner = ewc
    alive = weakref.ref(ewc.model)
    del weight, ewc, _
    gc.collect()
    assert alive() is None


def test_conversion_by_swapping_after_a_step():
    weight, ewc, optimizer = one_weight(attach=False)
    ewc.add_gradient(), optimizer.step()
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        ewc.model.double()
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    assert weight.grad.dtype == torch.float64


def test_a_shallow_copy_that_outlives_the_model_says_so():
    model, ewc = with_an_old_head()
    ewc.add_gradient()
    shallow = copy.copy(model)
    del model, ewc
    gc.collect()
    with pytest.raises(ReferenceError, match="deepcopy"):
        shallow.zero_grad()

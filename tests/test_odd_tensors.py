"""A cached plan refuses what a first call would, so no kernel touches memory that is not there."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gpu_ewc import StreamingEWC

from .kits import only, read


def resized(size, offset=0):
    def change(tensor):
        view = tensor.repeat(2)[offset : offset + 4]
        view.untyped_storage().resize_(size)
        return view

    return change


def symbolic_zero(tensor):
    leaf = tensor.cpu().requires_grad_()
    return torch.autograd.grad(leaf.sgn().sum(), leaf)[0]


def escaped(tensor):
    found = []
    torch.vmap(lambda row: found.append(row) or row)(tensor[None])
    return found[0]


ODD = {
    "freed": resized(0),
    "freed view": resized(0, 4),
    "shrunk": resized(12),
    "shrunk view": resized(28, 4),
    "symbolic zero": symbolic_zero,
    "negated": torch._neg_view,
    "meta": lambda tensor: tensor.to("meta"),
    "sparse": lambda tensor: tensor.cpu().to_sparse(),
    "from vmap": escaped,
    "integer": lambda tensor: tensor.view(torch.int32),
    "shorter": lambda tensor: tensor[:3],
}
FINE = {
    "plain": lambda tensor: tensor,
    "view": lambda tensor: tensor.repeat(3)[4:8],
    "strided": lambda tensor: tensor.repeat_interleave(2)[::2],
    "just fits": resized(32, 4),
}


@only("torch", "torch-array_api", "gpu-torch")
@given(st.lists(st.tuples(st.sampled_from([*ODD, *[*FINE] * 3]), st.integers(0, 1)), min_size=8))
def test_any_sequence_of_tensors(kit, calls):
    ewc, fisher = StreamingEWC(kit([0] * 4), 1.0, 0.5, **kit.options), 0
    ewc.set_anchor(kit([0] * 4))
    for name, which in calls:
        arguments = [kit([1] * 4), kit([2] * 4)]
        arguments[which] = (ODD | FINE)[name](arguments[which])
        if name in ODD:
            with pytest.raises((TypeError, ValueError), match=["params", "gradients"][which]):
                ewc.pre_update(*arguments)
        else:
            fisher = fisher / 2 + 2
            assert read(ewc.pre_update(*arguments)) == pytest.approx([2 + fisher] * 4)
        assert read(ewc.fisher) == pytest.approx([fisher] * 4)


@only("torch", "gpu-torch")
@pytest.mark.parametrize("name", ODD)
def test_each_after_a_good_call(kit, name):
    ewc = StreamingEWC(kit([0] * 4))
    ewc.pre_update(kit([1] * 4), kit([2] * 4)), ewc.post_update(kit([1] * 4))
    odd = ODD[name](kit([2] * 4))
    for call in ewc.post_update, ewc.set_anchor, lambda odd: ewc.pre_update(kit([1] * 4), odd):
        with pytest.raises((TypeError, ValueError), match=r"params|gradients"):
            call(odd)


@only("torch", "gpu-torch")
def test_state_whose_storage_is_freed_or_moved(kit):
    ewc = StreamingEWC(kit([0] * 4), 1.0, 0.5)
    ewc.pre_update(kit([1] * 4), kit([2] * 4))
    ewc.fisher.untyped_storage().resize_(1 << 20)
    ewc.pre_update(kit([1] * 4), kit([2] * 4))
    assert ewc.fisher.tolist() == [3] * 4
    ewc.fisher.untyped_storage().resize_(0)
    with pytest.raises(TypeError, match=r"fisher is a Tensor, which has no memory"):
        ewc.pre_update(kit([1] * 4), kit([2] * 4))


def test_numpy_state_cannot_be_resized():
    with pytest.raises(ValueError, match="does not own"):
        StreamingEWC(np.zeros(9)).fisher.resize(1, refcheck=False)

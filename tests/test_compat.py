"""Each private name in `gpu_ewc/_compat` still means what we take it to mean."""

import copy
import ctypes
import inspect
import sys
from collections import OrderedDict
from types import SimpleNamespace

import numba
import numpy as np
import pytest
import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from gpu_ewc._compat import numba as for_numba
from gpu_ewc._compat import numpy as for_numpy
from gpu_ewc._compat import peft as for_peft
from gpu_ewc._compat import torch as for_torch
from gpu_ewc._compat import transformers as for_transformers

from .torch.models import hugging_face


def test_numpys_struct():
    assert for_numpy.addresses is for_numpy.addresses_from_struct
    arrays = [np.ones((3, 4)).T[1:], np.ones(5, "f2")[::-2], np.zeros(())]
    assert for_numpy.addresses(arrays) == for_numpy.public_addresses(arrays)


def test_numbas_compiler():
    def add_up(a, b):
        return a + b

    @numba.extending.intrinsic
    def sum_of(_, values, count):
        def generate(context, builder, signature, arguments):
            data = for_numba.array_data(context, builder, values, arguments[0])
            add = for_numba.callee(context, add_up, (numba.int64,) * 2)
            (length,) = for_numba.unpack_tuple(builder, arguments[1], 1)
            total = for_numba.alloca_once_value(builder, length.type(0))
            with for_numba.for_range(builder, length) as loop:
                item = builder.load(for_numba.gep(builder, data, loop.index))
                builder.store(add(builder, [builder.load(total), item]), total)
            return builder.load(total)

        return numba.int64(values, count), generate

    numba.extending.register_jitable(add_up)
    namespace = {"sum_of": sum_of}
    kernel = eval("lambda values: sum_of(values, (3,))", namespace)  # which cannot be cached
    assert for_numba.compiled(kernel, (numba.int64[::1],))(np.arange(1, 9)) == 6


def test_what_a_subclass_sees_of_attention_and_experts():
    class Spy(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function)
            with for_torch.without_subclass_hooks():
                return function(*args, **kwargs or {})

    seen, layer, x = [], nn.MultiheadAttention(4, 2), torch.randn(3, 2, 4)
    weights = layer.in_proj_weight.as_subclass(Spy), layer.in_proj_bias, None, None, False, 0.0
    found = for_torch.attention_step_by_step(x, x, x, 4, 2, *weights, *layer.out_proj.parameters())
    assert nn.functional.linear in seen and torch.equal(found[0], layer(x, x, x)[0])
    ends = torch.tensor([1, 3], dtype=torch.int32)
    nn.functional.grouped_mm(x[:, 0].clone(), torch.ones(2, 4, 4).as_subclass(Spy), offs=ends)
    assert seen[-1] is for_torch.grouped_mm


def test_tensors():
    x, leaf = torch.ones(2), torch.ones(2, requires_grad=True)
    for_torch.add_to_each([x], torch.tensor(5.0), alpha=1.0), for_torch.divide_each([x], 2)
    assert x.tolist() == [3, 3] and for_torch.version(x) > 0 == for_torch.version(leaf)
    for_torch.add_product_to_each([y := torch.ones(2)], [x], [x])
    assert y.tolist() == [10, 10]
    zero = torch.autograd.grad(leaf.sgn().sum(), leaf)[0]
    assert (for_torch.is_symbolic_zero(zero), for_torch.is_symbolic_zero(x)) == (True, False)
    guard = for_torch.layout_guard([x])
    others = x + 1, x[:1], x.double(), x.repeat(2)[::2], x.to("meta"), zero, torch._neg_view(x), 1
    assert [guard(other) for other in others] == [True] + [False] * 7
    with torch.autocast("cpu"), for_torch.no_autocast():
        assert (x[None] @ x[:, None]).dtype == torch.float32
    with for_torch.without_subclass_hooks():
        assert type(x.as_subclass(type("Other", (torch.Tensor,), {})) + 1) is torch.Tensor
    inside = torch.vmap(lambda row: row * for_torch.in_function_transform())(x)
    assert inside.all() and not for_torch.in_function_transform()


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have another OpenMP")
def test_openmp():
    calls = []
    for_torch.openmp_parallel()(ctypes.CFUNCTYPE(None)(lambda: calls.append(1)), None, 2, 0)
    assert calls == [1, 1]


def test_modules():
    layer = nn.BatchNorm2d(2)
    parameters, children = for_torch.members(nn.Sequential(layer))
    assert (dict(parameters), dict(children)) == ({}, {"0": layer})
    assert dict(for_torch.members(layer)[0]) == dict(layer.named_parameters())
    assert for_torch.buffers(layer) == dict(layer.named_buffers())
    assert isinstance(layer, for_torch.BatchNorm) and issubclass(
        nn.SyncBatchNorm, for_torch.BatchNorm
    )
    wrappers = torch.compile(layer), checkpoint_wrapper(layer)
    assert tuple(next(x.named_children())[0] for x in wrappers) == for_torch.WRAPPER_KEYS
    assert type(wrappers[0]).__name__ == for_torch.WRAPPERS[0] and for_torch.has_compiled()
    torch.distributed.fsdp._common_utils._set_fsdp_flattened(layer.bias)
    assert list(map(for_torch.is_flattened_by_fsdp1, layer.parameters())) == [False, True]


def test_autograd():
    leaf, answers = torch.ones(2, 3, requires_grad=True), []
    node = leaf.gather(-1, torch.zeros(2, 1).long()).grad_fn
    assert (list(for_torch.output_shape(node)), for_torch.saved_axes(node, 2)) == ([2, 1], [1])
    nodes = get_gradient_edge(leaf).node, node
    assert list(map(for_torch.operation, nodes)) == [for_torch.LEAF_NODE, "Gather"]
    parts = (
        leaf[1],
        leaf[:, 1:2],
        leaf.permute(1, 0),
        leaf.transpose(1, 0),
        leaf.split([1, 2], 1)[0],
    )
    found = [for_torch.saved_arguments(part.grad_fn) for part in parts]
    assert found == [(0, 1), (1, 1, 2, 1), ((1, 0),), (1, 0), (1, (1, 2))]
    leaf.register_hook(lambda _: answers.append(for_torch.will_accumulate(nodes[0])))
    leaf.sum().backward(), torch.autograd.grad(leaf.sum(), leaf)
    assert answers == [True, False]


def test_an_optimizers_hooks():
    optimizer, calls = torch.optim.SGD([torch.ones(1)]), []
    hooks = (OrderedDict({0: lambda *_, name=name: calls.append(name)}) for name in "ab")
    other = copy.copy(optimizer)
    other.__setstate__(for_torch.step_hooks_state(*hooks))
    other.step()
    assert calls == ["a", "b"]


def test_peft():
    peft, base = pytest.importorskip("peft"), nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    config = peft.LoraConfig(r=1, lora_alpha=3, target_modules=["0"], modules_to_save=["1"])
    model = peft.get_peft_model(base, config)
    roles = list(map(for_peft.role_of, (model, *base, base)))
    assert roles == [for_peft.MODEL, for_peft.TUNER, for_peft.SAVED, None]
    names = {
        for_peft.plain_name(name) for name, _ in model.named_parameters() if "lora" not in name
    }
    assert names == {"0.weight", "0.bias", "1.weight", "1.bias"}
    weight, [(left, right, scale)], transposed, _ = for_peft.lora_of("0", base[0])
    assert (weight.shape, left.shape, right.shape, scale, transposed) == (
        (2, 2),
        (2, 1),
        (1, 2),
        3,
        0,
    )
    assert for_peft.unused_modules(base[1]) == [base[1].original_module]
    before = list(map(for_peft.switches, base))
    with model.disable_adapter():
        assert all(a != b for a, b in zip(map(for_peft.switches, base), before))


def test_accelerate():
    AcceleratorState._reset_state(True)
    model, ids = hugging_face("llama").eval(), torch.ones(1, 2).long()
    expected = model(ids).logits
    assert for_torch.forward_without_autocast(model) is None
    Accelerator(cpu=True, mixed_precision="bf16").prepare(model)
    AcceleratorState._reset_state(True)
    assert not torch.equal(model(ids).logits, expected)
    assert torch.equal(for_torch.forward_without_autocast(model)(ids).logits, expected)
    assert model.config._attn_implementation == "sdpa"


def test_transformers(tmp_path):
    trainer = transformers.Trainer
    assert {*for_transformers.Run._fields[1:]} <= inspect.signature(trainer.train).parameters.keys()
    fake = SimpleNamespace(hp_search_backend=None, args=SimpleNamespace(output_dir=tmp_path))
    fake._get_output_dir = lambda trial: trainer._get_output_dir(fake, trial)
    assert for_transformers.Run(fake, None, None).folder == tmp_path
    output = hugging_face("llama")(torch.ones(1, 2).long(), use_cache=True)
    assert set(for_transformers.CACHE_NAMES) & set(output)
    with pytest.raises(RuntimeError, match=r"only inside transformers\.Trainer\.train"):
        for_transformers.current_run()

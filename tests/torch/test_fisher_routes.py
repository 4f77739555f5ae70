"""Which route a parameter takes, and that each one gives the numbers of a plain loop."""

import copy
import random

import numpy as np
import pytest
import torch
import transformers as hf
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributions import Categorical, Normal
from torch.utils.checkpoint import checkpoint

from gpu_ewc._arrays.libraries import NUMPY
from gpu_ewc._backends.numba.products import add_squared_products
from gpu_ewc.torch import diagonal_fisher
from gpu_ewc.torch.fisher import arrangement, pullback, terms
from gpu_ewc.torch.fisher.estimator import Estimator

from .models import BLOCKS, Net, classifier, hugging_face, mlp, shaken
from .reference import assert_matches, batched, loop, rows, slow
from .test_fisher import both_kinds, check, data, peak_bytes


def counted_calls(model):
    """The size of each batch that the model is then run on."""
    sizes = []
    model.register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))
    return sizes


# ---- Hugging Face models

SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 8}
SIZES |= {"vocab_size": 11, "intermediate_size": 8, "num_key_value_heads": 1}
EXPERTS = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 6, "moe_intermediate_size": 8},
    "gpt_oss": {"num_local_experts": 4},
}


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm", "batched_mm"])
@pytest.mark.parametrize("family", EXPERTS)
def test_experts(monkeypatch, family, implementation):
    monkeypatch.setattr(terms, "_WORTH_A_KERNEL", 0 if family == "qwen3_moe" else 1 << 30)
    options = {"num_experts_per_tok": 2, "initializer_range": 0.2, **SIZES, **EXPERTS[family]}
    model = shaken(hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(family, **options)))
    ids = torch.randint(11, (5, 6))
    model.set_experts_implementation("eager")
    expected = loop(model, [(lambda m, x=x: m(x[None]).logits[0, :-1], x[1:]) for x in ids])
    model.set_experts_implementation(implementation)
    fisher = diagonal_fisher(model, batched(3, ids, ids), kind="empirical")
    assert_matches(fisher, expected)
    assert not slow(fisher)


def test_whisper(device):
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
    sizes = {f"{side}_{key}": n for key, n in sizes.items() for side in ("encoder", "decoder")}
    sizes |= {f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")}
    config = hf.WhisperConfig(
        vocab_size=11, d_model=8, max_source_positions=4, init_std=0.2, **sizes
    )
    model = shaken(hf.WhisperForConditionalGeneration(config))
    x, y = torch.randn(4, 80, 8), torch.randint(2, 11, (4, 4))
    samples = [(lambda m, i=i: m(x[[i]].double(), labels=y[[i]]).logits, y[i]) for i in range(4)]
    expected, batch = loop(model, samples), {"input_features": x, "labels": y}
    fisher = diagonal_fisher(model.to(device), [batch], kind="empirical")
    assert_matches(fisher, expected)
    assert not slow(fisher)


def test_swins_table_of_position_biases():
    sizes = {"image_size": 8, "patch_size": 2, "window_size": 2, "embed_dim": 4}
    config = hf.SwinConfig(**sizes, depths=[2], num_heads=[2], num_labels=3, initializer_range=0.3)
    model, (x, y) = shaken(hf.SwinForImageClassification(config)), data(4, 3, 8, 8)
    samples = [(lambda m, i=i: m(x[[i]].double()).logits, y[i]) for i in range(4)]
    fisher = diagonal_fisher(model, [(x, y)], kind="empirical")
    assert_matches(fisher, loop(model, samples))
    assert not slow(fisher)


def test_t5s_position_bias_inside_checkpoints():
    model, ids = hugging_face("t5"), torch.randint(2, 11, (3, 5))
    batch = {"input_ids": ids, "attention_mask": ids != ids[0, -1], "labels": ids.flip(1)}
    batch["attention_mask"] = batch["attention_mask"].long().sort(descending=True).values
    plain = diagonal_fisher(model, [batch], kind="empirical")
    model.gradient_checkpointing_enable()
    fisher = diagonal_fisher(model, [batch], kind="empirical")
    assert_matches(fisher, {name: values.double() for name, values in plain.items()})
    assert not slow(fisher)


def test_peak_memory_is_that_of_a_training_step():
    config = hf.LlamaConfig(**SIZES | {"vocab_size": 8000})
    model, ids = hf.LlamaForCausalLM(config), torch.randint(8000, (2, 256))
    batch = {"input_ids": ids, "labels": ids}
    step = peak_bytes(lambda: model(**batch).loss.backward())
    assert peak_bytes(lambda: diagonal_fisher(model, [batch] * 2)) < 1.15 * step


# ---- Convolutions


@both_kinds
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.ConvTranspose2d(4, 6, (3, 2), (2, 3), (1, 0), (1, 2), groups=2), (4, 3, 2)),
        (lambda: nn.ConvTranspose3d(2, 3, 2, 2, bias=False, dilation=2), (2, 1, 2, 3)),
    ],
)
def test_transposed_convolutions(device, layer, shape, kind):
    x, y = data(5, *shape)
    model = nn.Sequential(layer(), nn.Tanh(), nn.Flatten(), nn.LazyLinear(3))
    model(x)
    assert not slow(check(model, x, y, 3, kind, device))


# ---- Rows in no regular order


@both_kinds
@pytest.mark.parametrize("way", ["padded", "in groups", "fused"])
def test_each_way_to_square_ragged_rows(device, monkeypatch, way, kind):
    if way == "in groups":
        monkeypatch.setattr(arrangement, "_GROUP_COST", {True: 0, False: 0})
    if way == "fused":
        monkeypatch.setattr(terms, "_WORTH_A_KERNEL", 0)
    model = classifier("experts", "stacked experts", "dense experts", "packed gru", "sorted")
    assert not slow(check(model, *data(12, 4, 5), 6, kind, device))


@settings(max_examples=25)
@given(sizes=st.tuples(*(st.integers(1, n) for n in (4, 6, 300, 400, 40))), seed=st.integers(0, 9))
def test_the_fused_kernel_on_any_shape(sizes, seed):
    (count, samples, rows, height, width), generator = sizes, np.random.default_rng(seed)
    left, right = (generator.normal(size=(rows, n)).astype("f4") for n in (height, width))
    # Rows past the last matrix belong to none, as those of sample -1 do.
    matrices, owners = (
        generator.integers(count + 1, size=rows),
        generator.integers(-1, samples, rows),
    )
    total, expected = np.ones((count, height, width), "f4"), np.ones((count, height, width))
    add_squared_products(NUMPY, (left, right), matrices, owners, total)
    for matrix, sample in np.ndindex(count, samples):
        own = (matrices == matrix) & (owners == sample)
        expected[matrix] += (left[own].T.astype("f8") @ right[own]) ** 2
    np.testing.assert_allclose(total, expected, rtol=1e-4)


def test_more_samples_than_one_marked_pass_tells_apart(device):
    assert not slow(check(classifier("experts"), *data(140, 4, 5), 70, "empirical", device))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_ragged_rows_and_recurrent_layers_in_16_bits(device, dtype):
    model, (x, y) = classifier("sorted", "gru", "relative bias"), data(6, 4, 5)
    expected = loop(model, rows(x, y))
    with torch.autocast(device, dtype):
        fisher = diagonal_fisher(model.to(device), [(x, y)], kind="empirical")
    assert_matches(fisher, expected, 0.08)
    assert not slow(fisher)


@pytest.mark.parametrize("copies", [2, 4, 8, 16, 32])
def test_a_row_that_equal_samples_share_is_no_one_samples(device, copies):
    def run(self, x):
        distinct, index = x.unique(dim=0, return_inverse=True)
        return self.a(distinct)[index]

    x, y = (tensor.repeat_interleave(copies, 0) for tensor in data(2, 5))
    assert slow(check(Net(run, a=nn.Linear(5, 3)), x, y, len(x), "empirical", device))


def test_a_shared_row_whose_gradients_cancel_is_no_one_samples():
    def values(model, batch):
        ids, weights = batch
        distinct, index = ids.unique(return_inverse=True)
        return (model.a(distinct)[index].sum(2) * weights).sum(1)

    model, ids = Net(None, a=nn.Embedding(5, 3)), torch.tensor([[0, 1], [0, 2], [0, 3]])
    weights = torch.tensor([[0.1, 1], [0.2, 1], [-0.3, 1]])
    fisher = diagonal_fisher(model, [(ids, weights)], log_likelihood=values)
    torch.testing.assert_close(fisher["a.weight"][0], torch.full((3,), 0.14 / 3))


def test_mixed_rows_are_found_in_bfloat16():
    def run(self, x):
        return self.b(x[x[:, 0].argsort()][x[:, 0].argsort().argsort()]) + self.a(x.new_ones(1, 5))

    for seed in range(30):
        torch.manual_seed(seed)
        model = Net(run, a=nn.Linear(5, 40), b=nn.Linear(5, 40)).bfloat16()
        assert slow(diagonal_fisher(model, [torch.randn(32, 5)])) == {"a.weight", "a.bias"}


MERGED_MOVES = {
    "flip": lambda h: h.flip(0),
    "slices": lambda h: torch.cat([h[3:], h[:3]]),
    "softmax": lambda h: h.softmax(0),
}


@pytest.mark.parametrize("name", MERGED_MOVES)
def test_a_proof_is_not_reused_where_the_data_can_move_merged_rows(name):
    def values(model, x):
        h = model.a(x.to(model.a.weight)).tanh().flatten(0, 1)
        moved = torch.where(x.max() > 9, MERGED_MOVES[name](h), h)
        return (moved.view(4, 3, 5) * model.a(x.to(h))).sum((1, 2))

    model, batches = Net(None, a=nn.Linear(5, 5)), torch.randn(2, 4, 3, 5)
    batches[1, 0, 0, 0] = 10
    samples = [(lambda m, x=x, i=i: values(m, x)[i], None) for x in batches for i in range(4)]
    fisher = diagonal_fisher(model, list(batches), log_likelihood=values)
    assert_matches(fisher, loop(model, samples, "values"))


@pytest.mark.parametrize("name", ["attention", "cross attention", "lstm", "gru", "relative bias"])
def test_common_layers_are_proved_only_once(monkeypatch, name):
    proofs, prove = [], Estimator._prove
    monkeypatch.setattr(Estimator, "_prove", lambda *args: proofs.append(prove(*args)))
    diagonal_fisher(classifier(name), batched(7, *data(21, 4, 5)), kind="sampled")
    assert len(proofs) == 1


# ---- Computed weights


def test_a_gaussian_policy_needs_no_loop(device):
    model, x = Net(lambda s, x: s.a(x), a=mlp(), log_std=torch.randn(3)), torch.randn(8, 6)
    sizes = counted_calls(model.to(device))
    fisher = diagonal_fisher(model, [x], distribution=lambda m, x: Normal(m(x), m.log_std.exp()))
    torch.testing.assert_close(fisher["log_std"].cpu(), torch.full((3,), 2.0))
    assert sizes == [8]


@pytest.mark.parametrize("vectorises", [False, True])
def test_computed_weights_a_few_samples_at_a_time(device, monkeypatch, vectorises):
    def fail(_):
        raise RuntimeError("no batching rule")

    monkeypatch.setattr(pullback, "_BUDGET", 100)
    if not vectorises:
        monkeypatch.setattr(torch, "vmap", fail)
    model = classifier("weight norm", "relative bias", "overlapping slices")
    assert not slow(check(model, *data(7, 4, 5), 7, "empirical", device))


def test_rows_that_all_samples_share_cost_a_loop_on_the_first_batch_only():
    model, (x, y) = classifier("shared rows"), data(15, 4, 5)
    check(model, x, y, 5, "exact")
    sizes = counted_calls(model)
    diagonal_fisher(model, batched(5, x, y))
    assert sizes.count(1) == 5


@pytest.mark.parametrize("straight_from_the_batch", [True, False])
def test_embeddings_of_the_samples_on_time_major_rows(straight_from_the_batch):
    def run(self, ids):
        gate = self.a(ids if straight_from_the_batch else ids + 0).sigmoid()
        return (self.b(gate).repeat(7, 1, 1).cumsum(0).tanh() * gate).sum(0)

    model, ids = Net(run, a=nn.Embedding(9, 3), b=nn.Linear(3, 3)), torch.randint(9, (12,))
    expected, sizes = loop(model, rows(ids, ids % 3), "exact"), counted_calls(model)
    assert_matches(diagonal_fisher(model, ids.split(4)), expected)
    assert sizes.count(1) == (0 if straight_from_the_batch else 4)


def hooked(weight):
    weight.register_hook(lambda gradient: 10 * gradient)
    return weight


@pytest.mark.parametrize(
    "use",
    [
        lambda p, x: x * hooked(p[:3]),
        lambda p, x: x * (2 * p[:3]).detach_().requires_grad_() + p[1:],
        lambda p, x: x.masked_fill(x > 0, p[0]),
        lambda p, x: x + p[:3].repeat(repeats=(len(x), 1)),
        lambda p, x: x * p[:3].double().type_as(x),
    ],
)
def test_unusual_calls_on_a_weight(use):
    model = Net(lambda s, x: use(s.p, s.a(x)), a=nn.Linear(6, 3), p=torch.randn(4))
    check(model, *data(6, 6), 3, "empirical")


def test_a_wider_scalar_leaves_the_forward_pass_as_it_is():
    def values(model, x):
        seen.append(model.a(x) * model.p.exp())
        return seen[-1].sum(1)

    seen, x = [], torch.randn(8, 6).bfloat16()
    model = Net(None, a=nn.Linear(6, 30).bfloat16(), p=torch.tensor(2.3))
    diagonal_fisher(model, [x], log_likelihood=values), values(model, x)
    assert seen[0].dtype is torch.bfloat16 and torch.equal(seen[0], seen[-1])


def test_checkpoints_whose_inputs_are_offloaded():
    def run(self, ids):
        with torch.autograd.graph.save_on_cpu():
            return checkpoint(lambda x: self.b(x.tanh() ** 2), self.a(ids + 0), use_reentrant=False)

    ids = torch.randint(5, (6,))
    check(Net(run, a=nn.Embedding(5, 4), b=nn.Linear(4, 3)), ids, ids % 3, 3, "empirical")


def test_a_gradient_of_a_parameter_inside_the_function():
    def adapted(model, x):
        x = x.to(model.weight)
        (slope,) = torch.autograd.grad(model(x).tanh().sum(), model.weight, create_graph=True)
        return (x @ (model.weight - slope).T).sum(1)

    model, x = nn.Linear(3, 2, bias=False), torch.randn(4, 3)
    samples = [(lambda m, i=i: adapted(m, x)[i], None) for i in range(4)]
    fisher = diagonal_fisher(model, [x], log_likelihood=adapted)
    assert_matches(fisher, loop(model, samples, "values"))


def test_what_the_model_keeps_is_a_plain_tensor_again():
    kept = []
    model = Net(lambda s, x: kept.append(s.p.exp()) or s.a(x) * kept[-1], a=mlp(), p=torch.ones(3))
    diagonal_fisher(model, [torch.randn(2, 6)])
    assert {(type(x), len(vars(x))) for x in kept} == {(torch.Tensor, 0)}


def test_a_parameter_of_another_class_is_never_unused():
    class Gain(nn.Parameter):
        pass

    model = Net(lambda s, x: s.a(x) * s.p.detach() * s.q, a=nn.Linear(6, 3))
    model.p, model.q = Gain(torch.ones(3)), Gain(torch.rand(3))
    routes = check(model, *data(6, 6), 3, "empirical").routes
    assert (routes["p"], routes["q"]) == ("no gradient", "per-sample")


# ---- The loop


@both_kinds
@pytest.mark.parametrize("most", [None, 7])
def test_long_samples_all_go_through_the_loop_and_skip_the_batch(kind, most):
    pool = Net(lambda _, x: x.mean(1))
    model = nn.Sequential(nn.Linear(5, 4), BLOCKS["bilinear"][0](), pool, nn.Linear(4, 3))
    x, y = data(9, 32, 5)
    expected, sizes = loop(model, rows(x[:most], y[:most]), kind), counted_calls(model)
    fisher = diagonal_fisher(model, batched(3, x, y), kind=kind, max_samples=most)
    assert_matches(fisher, expected)
    assert sizes.count(3) == 1 and slow(fisher) == {"1.a.weight", "1.a.bias"}


def test_a_later_batch_that_is_cut_wrongly_is_noticed():
    def values(model, batch):
        x, order = batch
        return model(x.to(model[0].weight)[order % len(x)])[:, 0]

    model, x = classifier("bilinear"), torch.randn(2, 3, 4, 5)
    batches = list(zip(x, torch.tensor([[0, 1, 2], [0, 2, 1]])))
    samples = [(lambda m, b=b, i=i: values(m, b)[i], None) for b in batches for i in range(3)]
    fisher = diagonal_fisher(model, batches, log_likelihood=values)
    assert_matches(fisher, loop(model, samples, "values"))


# ---- Random models, batches and options together

FORMS = {
    "pair": (lambda x: x, lambda x: x),
    "list": (list, torch.stack),
    "time-major": (lambda x: x.transpose(0, 1), lambda x: x.transpose(0, 1)),
    "boxes": (lambda x: {"rows": x.flatten(0, 1)}, lambda batch: batch["rows"].view(-1, 4, 5)),
}


@pytest.mark.parametrize("seed", range(40))
def test_random_models_on_random_batches(seed):
    choose = random.Random(seed)
    torch.manual_seed(seed)
    names = [name for name in sorted(BLOCKS) if "checkpoint" not in name and name != "pruned"]
    inner = classifier(*choose.choices(names, k=3))
    inner.insert(2, inner[choose.randint(1, 3)])  # A block that runs twice shares its parameters.
    for parameter in list(inner.parameters())[1:]:
        parameter.requires_grad_(choose.random() < 0.8)
    recomputes = choose.random() < 0.3
    model = Net(
        lambda s, x: checkpoint(s.a, x, use_reentrant=False) if recomputes else s.a(x), a=inner
    )
    sizes, most = choose.choices([1, 2, 4, 5], k=3), choose.choice([None, 3, 6])
    x, _ = data(sum(sizes), 4, 5)
    pack, unpack = FORMS[form := choose.choice(sorted(FORMS))]
    options = {"distribution": lambda m, batch: Categorical(logits=m(unpack(batch)))}
    before = copy.deepcopy(model.state_dict())
    batches = list(map(pack, x.split(sizes)))
    fisher = diagonal_fisher(
        model, batches, max_samples=most, **({} if form == "pair" else options)
    )
    assert_matches(fisher, loop(model, rows(x[:most], [None] * len(x)), "exact"))
    assert "unused" not in fisher.routes.values()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)

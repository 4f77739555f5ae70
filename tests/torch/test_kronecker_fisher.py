"""The factors, against their definition in float64."""

import copy

import pytest
import torch
import transformers as hf
from torch import nn
from torch.distributions import Independent, Normal
from torch.nn import functional

from gpu_ewc.torch import diagonal_fisher, kronecker_fisher
from gpu_ewc.torch.fisher.kronecker.covariance import Covariance
from gpu_ewc.torch.fisher.kronecker.factor import Factor

from .models import BLOCKS, Net, classifier, hugging_face, mlp
from .reference import batched
from .test_fisher import both_kinds, data, peak_bytes, state_of
from .test_fisher_hugging_face import collate, text


def damped(matrix):
    return matrix + 1e-3 * matrix.diagonal().mean() * torch.eye(len(matrix))


def brute_force(model, layers, samples, kind):
    """Each layer's (A, G). `samples` are (function from a model to logits, labels), unpadded."""
    model, seen = copy.deepcopy(model).cpu().double().eval(), []
    inputs, deltas, predictions = {name: [] for name in layers}, {name: [] for name in layers}, 0
    for name in layers:
        model.get_submodule(name).register_forward_hook(
            lambda layer, args, output, name=name: seen.append((name, layer, args[0], output))
        )
    for run, labels in samples:
        seen.clear()
        output = run(model)
        log_p = output.reshape(-1, output.shape[-1]).log_softmax(1)[labels.flatten() != -100]
        terms = [(1.0, log_p.gather(1, labels[labels != -100].view(-1, 1)).sum())]
        if kind == "exact":
            terms = [(value.exp().item(), value) for value in log_p.flatten()]
        predictions += len(log_p)
        for name, layer, x, y in seen:
            found = [w**0.5 * torch.autograd.grad(v, y, retain_graph=True)[0] for w, v in terms]
            found = torch.stack(found)
            if isinstance(layer, nn.Conv2d):
                x = functional.unfold(x, layer.kernel_size, 1, layer.padding, layer.stride).mT
                found = found.flatten(3).mT
            elif isinstance(layer, nn.Embedding):
                x = functional.one_hot(x, layer.num_embeddings).double()
            x, found = x.detach().flatten(0, -2), found.flatten(1, -2)
            if getattr(layer, "bias", None) is not None:
                x = torch.cat([torch.ones(len(x), 1), x], 1)
            inputs[name].append(x if isinstance(layer, nn.Conv2d) else x[found.any(2).any(0)])
            deltas[name].append(found.flatten(0, 1))
    stacked = {name: (torch.cat(inputs[name]), torch.cat(deltas[name])) for name in layers}
    return {
        name: (damped(a.T @ a / len(a)), damped(d.T @ d / predictions))
        for name, (a, d) in stacked.items()
    }


def close(factor, expected, tolerance=1e-4):
    found = factor.dense().cpu().double().squeeze(0)
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance * expected.max())


def check(fisher, expected):
    by_name = {block.name: factors for block, factors in fisher.blocks.items()}
    for name, pair in expected.items():
        for factor, matrix in zip(by_name[f"{name}.weight"], pair):
            close(factor, matrix)


def rows(x, y):
    x = x.double() if x.is_floating_point() else x
    return [(lambda model, i=i: model(x[[i]]), y[i]) for i in range(len(x))]


@both_kinds
@pytest.mark.parametrize("size", [1, 4])
def test_linear_layers_convolutions_and_embeddings(device, size, kind):
    model = nn.Sequential(
        nn.Embedding(7, 6),
        nn.Conv2d(2, 3, 2, (1, 2), 1),
        nn.Tanh(),
        hf.pytorch_utils.Conv1D(5, 4),
        nn.Flatten(),
        nn.Linear(60, 3, bias=False),
    )
    x, y = torch.randint(7, (9, 2, 3)), torch.randint(3, (9,))
    expected = brute_force(model, "0135", rows(x[:7], y[:7]), kind)
    fisher = kronecker_fisher(model.to(device), batched(size, x, y), kind=kind, max_samples=7)
    check(fisher, expected)
    counts = {"samples": 7, "predictions": 7, "products": 7 * (6 * 42 + 16 * 24 + 12 * 20 + 180)}
    assert fisher.info == {"method": "kronecker_fisher", "kind": kind, "rank": 64, **counts}


@both_kinds
@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_is_left_out_and_the_scale_is_one_predictions(device, side, kind):
    model, sequences = hugging_face("llama"), list(text("llama"))
    samples = [(lambda m, x=x: m(x[None]).logits[0, :-1], y[1:]) for x, y in sequences]
    layers = ["model.embed_tokens", "model.layers.0.mlp.up_proj", "lm_head"]
    expected = brute_force(model, layers, samples, kind)
    batches = [collate("llama", part, side) for part in (sequences[:3], sequences[3:])]
    check(kronecker_fisher(model.to(device), batches, kind=kind), expected)


def test_a_tied_weight_has_a_block_for_each_use():
    model = nn.Sequential(nn.Embedding(7, 4), nn.Tanh(), nn.Linear(4, 7, bias=False))
    model[2].weight, (x, y) = model[0].weight, torch.randint(7, (2, 6, 3))
    expected = brute_force(model, "02", rows(x, y), "empirical")
    for block, factors in kronecker_fisher(model, [(x, y)], kind="empirical").blocks.items():
        list(map(close, factors, expected["0" if block.lookup else "2"]))
        del expected["0" if block.lookup else "2"]
    assert not expected


@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
def test_each_expert_has_the_factors_of_its_own_rows(implementation):
    class Apart(nn.ModuleList):
        def forward(self, x, chosen, weights):
            out = torch.zeros_like(x)
            for k, (up, down) in enumerate(self):
                tokens, places = (chosen == k).nonzero(as_tuple=True)
                if len(tokens):
                    gate, value = up(x[tokens]).chunk(2, 1)
                    y = down(functional.silu(gate) * value) * weights[tokens, places, None]
                    out = out.index_add(0, tokens, y.to(out))
            return out

    model, ids = hugging_face("mixtral"), torch.randint(11, (6, 5))
    twin, experts = copy.deepcopy(model), model.model.layers[0].mlp.experts
    apart = Apart(nn.Sequential(nn.Linear(16, 48, False), nn.Linear(24, 16, False)) for _ in "abc")
    for k, (up, down) in enumerate(apart):
        up.weight.data, down.weight.data = experts.gate_up_proj.data[k], experts.down_proj.data[k]
    twin.model.layers[0].mlp.experts, prefix = apart, "model.layers.0.mlp.experts"
    samples = [(lambda m, x=x: m(x[None]).logits[0, :-1], x[1:]) for x in ids]
    expected = brute_force(twin, [f"{prefix}.{k}.0" for k in range(3)], samples, "empirical")
    model.set_experts_implementation(implementation)
    blocks = kronecker_fisher(model, [(ids, ids)], kind="empirical").blocks
    (factors,) = (x for block, x in blocks.items() if block.name == f"{prefix}.gate_up_proj")
    for k, pair in enumerate(expected.values()):
        for factor, matrix in zip(factors, pair):
            close(Factor(factor.directions[[k]], factor.diagonal[[k]]), matrix)


def test_curvlinops_kfac():
    curvlinops = pytest.importorskip("curvlinops")
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Tanh(), nn.Flatten(), nn.Linear(12, 4)).double()
    batches = batched(4, torch.randn(8, 2, 3, 3).double(), torch.randint(4, (8,)))
    blocks = kronecker_fisher(model, batches, kind="exact").blocks
    for block, factors in blocks.items():
        layer = model.get_submodule(block.name.partition(".")[0])
        options = {"fisher_type": "type-2", "separate_weight_and_bias": False}
        theirs = curvlinops.KFACLinearOperator(
            model, nn.CrossEntropyLoss(), [layer.weight, layer.bias], batches, **options
        )
        a, g = (x.dense()[0] for x in factors)
        a, g = (x - x.diagonal().mean() / 1001 * torch.eye(len(x)) for x in (a, g))
        change = torch.randn(len(g), len(a)).double()
        pull = theirs @ torch.cat([change[:, 1:].flatten(), change[:, 0]])
        ours = g @ change @ a
        torch.testing.assert_close(torch.cat([ours[:, 1:].flatten(), ours[:, 0]]), pull)


@pytest.mark.parametrize("name", BLOCKS)
def test_every_parameter_has_a_term_and_the_heads_trace_is_the_diagonals(name):
    model, (x, y) = classifier(name), data(5, 4, 5)
    before = state_of(model)
    fisher, diagonal = (f(model, batched(3, x, y)) for f in (kronecker_fisher, diagonal_fisher))
    assert state_of(model) == before
    served = {*fisher.diagonal, *(name for block in fisher.blocks for name in block.names)}
    assert served == set(diagonal) == set(fisher.shapes)
    last = str(len(model) - 1)
    (factors,) = (
        x for b, x in kronecker_fisher(model, [x[:1]]).blocks.items() if b.name[0] == last
    )
    trace = sum(f.sum() for n, f in diagonal_fisher(model, [x[:1]]).items() if n[0] == last)
    torch.testing.assert_close(
        factors.inputs.trace() * factors.outputs.trace(), 1.001**2 * trace[None]
    )


@pytest.mark.parametrize("name", ["weight norm", "bilinear", "relative bias", "wide layer norm"])
def test_other_parameters_keep_a_diagonal(device, name):
    model, (x, y) = classifier(name).to(device), data(7, 4, 5)
    fisher, plain = (
        f(model, batched(3, x, y), max_samples=5) for f in (kronecker_fisher, diagonal_fisher)
    )
    assert fisher.diagonal and all(key.startswith("1.") for key in fisher.diagonal)
    for key, values in fisher.diagonal.items():
        if "0.bias" not in key or name != "weight norm":  # A bias squares each row's gradient.
            torch.testing.assert_close(values, plain[key] + 1e-3 * plain[key].mean())


def test_a_distributions_batch_axes_count_its_predictions():
    model, x = nn.Linear(4, 3), torch.randn(5, 4)
    for wrap, each in (lambda d: d, 3), (lambda d: Independent(d, 1), 1):
        fisher = kronecker_fisher(
            model, [x], distribution=lambda m, x, f=wrap: f(Normal(m(x), 1.0))
        )
        (factors,) = fisher.blocks.values()
        close(factors.outputs, damped(torch.eye(3).double() / each))


@pytest.mark.parametrize("order", ["shuffled", "sorted"])
def test_wide_rows_are_streamed_nearly_as_well_as_they_could_be(device, order):
    width, rank = 300, 8
    sizes = torch.arange(1, width + 1) ** -0.7
    mixes = [torch.linalg.qr(torch.randn(width, width)).Q * sizes for _ in range(3)]
    x = torch.cat([torch.randn(1500, width) @ mix.T for mix in mixes])
    x = x[torch.randperm(len(x))] if order == "shuffled" else x
    covariance, true = Covariance(rank), (x.T @ x).double()
    for part in x.to(device).split(50):
        covariance.add(part[None])
    factor = Factor.sum([covariance.factor()], rank).to("cpu", torch.float64)
    values, vectors = torch.linalg.eigh(true)
    top = vectors[:, -rank:] * values[-rank:] @ vectors[:, -rank:].T
    best = (true - top).fill_diagonal_(0).norm()
    assert factor.directions.shape == (1, width, rank)
    assert (true - factor.dense()[0]).norm() < (1.02 if order == "shuffled" else 1.6) * best
    torch.testing.assert_close(factor.dense()[0].diagonal(), true.diagonal(), rtol=1e-4, atol=0)


def test_fewer_rows_than_directions_are_kept_exactly():
    x, covariance = torch.randn(1, 12, 200), Covariance(16)
    for part in x.split(3, 1):
        covariance.add(part)
    close(Factor.sum([covariance.factor()], 16), (x.mT @ x)[0].double(), 2e-3)


def test_memory_is_linear_in_a_layers_width():
    model, x = mlp(4, 6000, 3), torch.randn(16, 4)
    assert peak_bytes(lambda: kronecker_fisher(model, [x] * 8, rank=8)) < 6000**2 * 4 / 20


@pytest.mark.parametrize(
    ("model", "batch", "options", "message"),
    [
        (mlp(), torch.ones(4, 6), {"rank": 0}, "rank"),
        (mlp(), torch.ones(0, 6), {}, "no samples"),
        (mlp(), torch.ones(4, 6) * torch.nan, {}, "not finite"),
        (mlp(hidden=300), torch.ones(4, 6) * torch.nan, {"rank": 4}, "not finite"),
        (mlp(), (torch.ones(4, 6), torch.full((4,), -100)), {}, "zero everywhere"),
        (mlp().requires_grad_(False), torch.ones(4, 6), {}, "no trainable"),
        (Net(lambda s, x: s.a(x - x.mean(0)), a=mlp()), torch.randn(4, 6), {}, "affect each other"),
    ],
)
def test_mistakes_are_named(model, batch, options, message):
    with pytest.raises(ValueError, match=message):
        kronecker_fisher(model, [batch], **options)


@pytest.mark.parametrize("kind", ["exact", "empirical"])
def test_rows_that_all_samples_share_do_not_grow_with_the_batch(kind):
    vectors = torch.randn(3, 6)
    model = Net(lambda s, x: 0.3 * x @ s.a(vectors).T, a=nn.Linear(6, 6))
    x, y = torch.randn(2048, 6) + 1, torch.zeros(2048).long()
    (alone,), (together,) = (
        kronecker_fisher(model, batched(size, x[:count], y[:count]), kind=kind).blocks.values()
        for size, count in [(1, 256), (16, 2048)]
    )
    assert together.outputs.trace() == pytest.approx(alone.outputs.trace(), rel=0.3)


def test_a_convolutions_padding_is_left_out():
    def masked(self, x):
        return (self.a(x).tanh() * x.any(1, keepdim=True)).sum(2)

    model, x = Net(masked, a=nn.Conv1d(4, 5, 1)), torch.randn(8, 4, 3)
    (padded,), (plain,) = (
        kronecker_fisher(model, [nn.functional.pad(x, (0, n))]).blocks.values() for n in (9, 0)
    )
    torch.testing.assert_close([f.dense() for f in padded], [f.dense() for f in plain])

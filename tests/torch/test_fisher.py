import copy
import dataclasses
import io

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

from gpu_ewc.torch import diagonal_fisher, fisher_from_optimizer
from gpu_ewc.torch.fisher import terms, totals

from .models import BLOCKS, Net, classifier, mlp, shaken
from .reference import assert_matches, batched, loop, rows, slow

both_kinds = pytest.mark.parametrize("kind", ["exact", "empirical"])


def data(count, *shape):
    return torch.randn(count, *shape), torch.randint(3, (count,))


def check(model, x, y, size, kind, device="cpu"):
    expected = loop(model, rows(x, y), kind)
    fisher = diagonal_fisher(model.to(device), batched(size, x, y), kind=kind)
    assert_matches(fisher, expected)
    return fisher


@both_kinds
@pytest.mark.parametrize("size", [1, 7, 64])
def test_the_batch_size_changes_nothing(device, size, kind):
    fisher = check(mlp(), *data(100, 6), size, kind, device)
    assert set(fisher.routes.values()) == {"linear"}
    assert fisher.info == {"method": "diagonal_fisher", "kind": kind, "samples": 100}


@both_kinds
@pytest.mark.parametrize("name", BLOCKS)
def test_each_block(device, name, kind):
    # As many samples as positions and features, so that no shape gives the samples' axis away.
    fisher = check(classifier(name), *data(13, 4, 5), 4, kind, device)
    assert (not slow(fisher)) == BLOCKS[name][1]
    assert all(parameter.startswith("1.") for parameter in slow(fisher))


@given(
    names=st.lists(st.sampled_from(sorted(BLOCKS)), min_size=2, max_size=4),
    size=st.sampled_from([1, 2, 3, 4, 8]),
    kind=st.sampled_from(["exact", "empirical"]),
)
def test_random_compositions(names, size, kind):
    torch.manual_seed(size)
    check(classifier(*names), *data(9, 4, 5), size, kind)


@both_kinds
@pytest.mark.parametrize("tile", [1 << 21, 100])
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Conv2d(4, 6, (3, 2), (2, 1), (1, 2), (1, 2)), (4, 7, 6)),
        (lambda: nn.Conv2d(4, 8, 3, groups=4, padding="valid"), (4, 5, 5)),
        (lambda: nn.Conv3d(2, 3, 2, padding=1, stride=2), (2, 3, 4, 5)),
        (lambda: nn.Linear(33, 47), (3, 33)),
    ],
)
def test_convolutions_and_tiles(device, monkeypatch, layer, shape, tile, kind):
    monkeypatch.setattr(terms, "_TILE", {True: tile, False: tile})
    x, y = data(7, *shape)
    model = nn.Sequential(layer(), nn.ReLU(inplace=True), nn.Flatten(), nn.LazyLinear(3))
    model(x)
    assert not slow(check(model, x, y, 5, kind, device))


@pytest.mark.parametrize("size", [6, 3])
def test_large_tiles(device, size):
    model = nn.Sequential(nn.Linear(200, 300), nn.Flatten(), nn.Linear(600, 3))
    check(model, *data(6, 2, 200), size, "empirical", device)


@both_kinds
@pytest.mark.parametrize("tile", [1 << 21, 20])
@pytest.mark.parametrize("tied", [False, True])
def test_embeddings_with_repeats_and_padding(device, monkeypatch, tied, tile, kind):
    monkeypatch.setattr(terms, "_TILE", {True: tile, False: tile})
    model = nn.Sequential(nn.Embedding(7, 4, padding_idx=-1, sparse=not tied), nn.Linear(4, 7))
    if tied:
        model[1].weight = model[0].weight
    x, y = torch.randint(7, (2, 9, 5))
    y[::2, 1] = -100
    fisher = check(model, x, y, 4, kind, device)
    assert fisher.routes["0.weight"] == ("embedding + linear" if tied else "embedding")


def test_a_first_batch_that_happens_to_be_in_order_proves_nothing():
    model, (x, y) = classifier("sorted"), data(12, 4, 5)
    x[:4] = x[:4][model[0](x[:4]).sum((1, 2)).argsort()]
    check(model, x, y, 4, "empirical")


def test_a_first_batch_of_one_position_proves_nothing():
    def run(self, x):
        return self.a(x.transpose(0, 1).flatten(0, 1)).view(-1, len(x), 3).tanh().sum(0)

    model, parts = Net(run, a=nn.Linear(5, 3)), [data(4, length, 5) for length in (1, 3, 2, 4)]
    expected = loop(model, [row for part in parts for row in rows(*part)])
    assert_matches(diagonal_fisher(model, parts, kind="empirical"), expected)


def test_a_use_that_only_a_later_batch_takes():
    def run(self, x):
        return self.a(x) * (1 + self.a.weight.sum() * (x[:, :1] > 9) if x.max() > 9 else 1)

    x, y = data(8, 6)
    x[6, 0] = 10
    check(Net(run, a=nn.Linear(6, 3)), x, y, 4, "exact")


def test_sampled_converges_to_exact_and_exact_ignores_labels(device):
    model, (x, y) = mlp().to(device), data(10, 6)
    exact = diagonal_fisher(model, [x])
    assert exact.info["kind"] == "exact"
    assert_matches(
        diagonal_fisher(model, [(x, y)], kind="exact"), loop(model, rows(x, 2 - y), "exact")
    )

    def sampled(seed):
        generator = torch.Generator().manual_seed(seed)
        return diagonal_fisher(model, [x.repeat(4000, 1)], kind="sampled", generator=generator)

    assert_matches(sampled(0), {name: f.cpu().double() for name, f in exact.items()}, 0.03)
    assert torch.equal(sampled(0)["3.bias"], sampled(0)["3.bias"])
    assert not torch.equal(sampled(0)["3.bias"], sampled(1)["3.bias"])


def test_auto_samples_a_large_output_and_exact_refuses_a_huge_one():
    assert diagonal_fisher(mlp(classes=33), [torch.randn(2, 6)]).info["kind"] == "sampled"
    with pytest.raises(ValueError, match=r'9 positions × 5,000 classes.*kind="sampled"'):
        diagonal_fisher(mlp(classes=5000), [torch.randn(2, 9, 6)], kind="exact")


@both_kinds
@pytest.mark.parametrize("margin", [20.0, 30.0])
def test_a_confident_model(kind, margin):
    model, (x, _) = nn.Linear(6, 4), data(6, 6)
    model.bias.data = torch.tensor([0.0, margin, -1e4, -torch.inf])
    p = model(x).double().softmax(1).detach()
    # Of two live classes, in closed form: float64 autograd would itself round 1 − p.
    weight = p[:, 0] * p[:, 1] if kind == "exact" else p[:, 0] ** 2
    fisher = diagonal_fisher(model, [(x, torch.ones(6).long())], kind=kind)
    expected = (weight @ x.double() ** 2 / 6) * torch.tensor([1, 1, 0, 0])[:, None]
    torch.testing.assert_close(fisher["weight"].double(), expected, rtol=1e-4, atol=0)


def state_of(model):
    return (
        [(m.training, len(m._forward_hooks), getattr(m, "dropout", 0)) for m in model.modules()],
        [(type(p), p.requires_grad, id(p.grad), p.tolist()) for p in model.parameters()],
        [b.tolist() for b in model.buffers()],
    )


@pytest.mark.parametrize("fails", [False, True])
def test_the_model_is_left_as_it_was(fails):
    model, (x, y) = classifier("batch norm", "lstm", "reentrant checkpoint"), data(8, 4, 5)
    model.register_buffer("calls", torch.zeros(()))
    model.register_forward_pre_hook(lambda module, _: [module.calls.add_(1), None][1])
    model(x).sum().backward()
    model[0].eval().bias.grad = None
    before, gradient = state_of(model), model[0].weight.grad.clone()
    if fails:
        with pytest.raises(RuntimeError, match="shapes"):
            diagonal_fisher(model, [(x, y), (x[..., :2], y)])
    else:
        diagonal_fisher(model, [(x, y)])
    assert state_of(model) == before
    assert torch.equal(model[0].weight.grad, gradient)


def test_frozen_unused_and_chosen_parameters():
    model = Net(lambda s, x: s.a(x), a=mlp(), spare=nn.Linear(2, 2))
    model.a[0].weight.requires_grad_(False)
    x, y = data(9, 6)
    fisher = check(model, x, y, 4, "exact")
    assert (fisher.routes["spare.bias"], "a.0.weight" in fisher) == ("unused", False)
    chosen = diagonal_fisher(model, [x], parameters={"w": model.a[0].weight})
    assert not model.a[0].weight.requires_grad
    assert_matches(chosen, {"w": loop(model.requires_grad_(), rows(x, y), "exact")["a.0.weight"]})


@pytest.mark.parametrize(
    "form",
    [
        lambda x, y: (x, y, torch.zeros(len(x)), ["task"] * len(x)),
        lambda x, y: [x.double().numpy(), y.int().numpy()],
        lambda x, y: {"x": x, "labels": y, "id": ["a"] * len(x), "weight": y},
        lambda x, y: {"image": x, "label": y.tolist()},
    ],
)
def test_batches_in_other_forms(form):
    model, (x, y) = Net(lambda s, x: {"logits": s.a(x)}, a=mlp()), data(9, 6)
    expected = {f"a.{k}": v for k, v in loop(model.a, rows(x[:6], y[:6])).items()}
    batches = (form(*batch) for batch in [(x[:0], y[:0]), *batched(4, x, y)])
    assert_matches(diagonal_fisher(model, batches, kind="empirical", max_samples=6), expected)


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_without_gradients(context):
    model, (x, y) = classifier("bilinear"), data(6, 4, 5)
    with context():
        fisher = diagonal_fisher(model, [(x.clone(), y.clone())])
    assert_matches(fisher, loop(model, rows(x, y), "exact"))


@pytest.mark.parametrize("how", ["bfloat16", "autocast bfloat16", "autocast float16"])
def test_low_precision_accumulates_in_float32(device, how):
    model, (x, y) = classifier("layer norm", "conv1d", "weight norm"), data(600, 4, 5)
    dtype, x = getattr(torch, how.split()[-1]), x[:6].repeat(100, 1, 1)
    expected = loop(model, rows(x[:6], y[:6]), "exact")
    model.to(device, dtype if how == "bfloat16" else None)
    with torch.autocast(device, dtype, enabled=how != "bfloat16"):
        fisher = diagonal_fisher(model, x.split(6))
    assert {f.dtype for f in fisher.values()} == {torch.float32}
    assert not slow(fisher)
    assert_matches(fisher, expected, 0.06)


def test_sums_are_set_aside_in_long_runs(monkeypatch):
    monkeypatch.setattr(totals, "_SET_ASIDE", 3)
    check(classifier("bilinear", "linear"), *data(11, 4, 5), 2, "exact")


def test_wrappers_give_plain_names():
    model, (x, y) = mlp(), data(6, 6)
    expected = loop(model, rows(x, y), "exact")
    model[0] = torch.compile(model[0])
    assert_matches(diagonal_fisher(torch.compile(nn.DataParallel(model)), [x]), expected)


@dataclasses.dataclass
class Pair:
    x: torch.Tensor
    y: torch.Tensor


class Opaque:
    def __init__(self, x, y):
        self.x, self.y = x, y


@pytest.mark.parametrize("container", [Pair, Opaque])
def test_a_regression_through_log_likelihood(container):
    def gaussian(model, batch):
        return -0.5 * (model(batch.x) - batch.y).square().sum(1)

    model, x, y = classifier("bilinear"), torch.randn(9, 4, 5), torch.randn(9, 3)
    samples = [(lambda m, i=i: gaussian(m, Pair(x[[i]].double(), y[[i]])), 0) for i in range(9)]
    batches = [container(*batch) for batch in batched(4, x, y)]
    fisher = diagonal_fisher(model, batches, log_likelihood=gaussian)
    assert_matches(fisher, loop(model, samples, "values"))


def test_a_policy_may_sample_inside_log_likelihood():
    def policy(model, x):
        distribution = torch.distributions.Categorical(logits=model(x))
        return distribution.log_prob(distribution.sample())

    model, (x, y) = mlp(), data(5, 6)
    fisher = diagonal_fisher(model, [x.repeat(3000, 1)], log_likelihood=policy)
    assert_matches(fisher, loop(model, rows(x, y), "exact"), 0.05)


def test_a_model_that_squeezes_its_batch_away():
    check(Net(lambda s, x: s.a(x).squeeze(), a=classifier("bilinear")), *data(5, 4, 5), 4, "exact")


@pytest.mark.parametrize(
    ("layer", "cause"),
    [
        (
            lambda: nn.BatchNorm1d(4, track_running_stats=False),
            r"affect each other.*1 \(BatchNorm1d",
        ),
        (lambda: nn.TransformerEncoderLayer(4, 2, 8), r"affect each other.*1\.self_attn"),
        (lambda: Net(lambda s, x: x - x.detach().mean(0)), r"affect each other.*1 \(Net"),
        (lambda: Net(lambda s, x: x.cumsum(0)), "affect each other"),
        (lambda: Net(lambda s, x: x / len(x)), "affect each other"),
        (lambda: Net(lambda s, x: functional.dropout(x)), "random even in eval mode"),
    ],
)
def test_samples_that_affect_each_other_are_refused(layer, cause):
    model = shaken(nn.Sequential(nn.Linear(5, 4), layer(), nn.Flatten(), nn.Linear(16, 3)))
    with pytest.raises(ValueError, match=cause):
        diagonal_fisher(model, [data(6, 4, 5)])


X, Y = torch.ones(4, 6), torch.zeros(4).long()


@pytest.mark.parametrize(
    ("model", "batch", "options", "message"),
    [
        (mlp(), (X, X[:, :3]), {}, r"(?s)float32.*distribution=lambda model, batch: Normal"),
        (mlp(classes=1), X, {}, "one value for each sample"),
        (mlp(), (X, Y[:, None].expand(4, 2)), {}, r"targets have shape \(4, 2\)"),
        (mlp().append(nn.Softmax(1)), X, {}, "returns probabilities"),
        (mlp().append(nn.Softmax(1)).append(nn.ReLU()), X, {}, "returns probabilities"),
        (mlp(), X, {"kind": "empirical"}, "needs labels"),
        (mlp(), (X, Y + 3), {"kind": "empirical"}, "label is 3, but there are 3 classes"),
        (mlp(), (X, Y - 100), {}, "zero everywhere"),
        (mlp(), X * torch.nan, {}, "Fisher of .* is not finite"),
        (mlp(), X[:0], {}, "no samples"),
        (Net(lambda s, x: s.a(x).detach(), a=mlp()), X, {}, "detached"),
        (mlp().requires_grad_(False), X, {}, "no trainable"),
        (mlp(), X, {"kind": "true"}, "kind must be one of"),
        (mlp(), X, {"max_samples": 0}, "max_samples"),
        (mlp(), X, {"kind": "exact", "log_likelihood": len}, "needs logits"),
        (mlp(), X, {"log_likelihood": lambda m, x: m(x).sum()}, "one value for each of .* 4"),
        (mlp(), X, {"log_likelihood": lambda m, x: m(x)}, r"shape \(4, 3\)"),
    ],
)
def test_mistakes_are_named(model, batch, options, message):
    with pytest.raises(ValueError, match=message):
        diagonal_fisher(model, [batch], **options)


def peak_bytes(call):
    with torch.profiler.profile(profile_memory=True) as profile:
        call()
    events = [e for e in profile.profiler.kineto_results.events() if e.name() == "[memory]"]
    changes = [event.nbytes() for event in sorted(events, key=lambda event: event.start_ns())]
    return int(torch.tensor(changes).cumsum(0).max())


def test_memory_is_flat_and_far_below_batch_times_parameters():
    model = nn.Sequential(nn.Linear(1000, 1000), nn.Flatten(), nn.Linear(2000, 3))
    batch = data(64, 2, 1000)
    few, many = (
        peak_bytes(lambda n=n: diagonal_fisher(model, [batch] * n, kind="sampled")) for n in (2, 8)
    )
    assert many - 100 < few < 64 * model[0].weight.nbytes / 10


def test_the_result_loads_as_a_plain_dict():
    fisher = diagonal_fisher(mlp(), [X])
    torch.save(fisher, buffer := io.BytesIO())
    loaded = torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)
    assert all(torch.equal(loaded[name], fisher[name]) for name in fisher)


def test_fisher_from_optimizer():
    model = Net(lambda s, x: s.a(x), a=nn.Linear(6, 3), spare=nn.Linear(1, 1))
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.8))
    with pytest.raises(ValueError, match="no second moment"):
        fisher_from_optimizer(model, optimizer)
    squares = []
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.randn(4, 6)).square().mean().backward()
        squares.append(model.a.weight.grad.double() ** 2)
        optimizer.step()
    fisher = copy.copy(fisher_from_optimizer(model, optimizer))
    expected = (0.64 * squares[0] + 0.8 * squares[1] + squares[2]) / 2.44
    torch.testing.assert_close(fisher["a.weight"], expected.float())
    assert not fisher["spare.weight"].any()


def test_ragged_rows_are_traced_anew_in_every_batch():
    def run(self, inputs):
        x, n = inputs
        rows = self.a(x[torch.arange(6) < n[:, None]]).tanh()
        owners = torch.eye(len(n)).to(rows)[torch.arange(len(n)).repeat_interleave(n)]
        return owners.T @ rows

    model, (x, y), n = Net(run, a=nn.Linear(5, 3)), data(6, 6, 5), torch.tensor([4, 4, 4, 6, 2, 4])
    samples = [(lambda m, i=i: m((x[[i]].double(), n[[i]])), y[i]) for i in range(6)]
    batches = [((x, n), y) for x, n, y in batched(3, x, n, y)]
    assert_matches(diagonal_fisher(model, batches, kind="empirical"), loop(model, samples))


def test_packed_and_time_major_batches():
    model = Net(lambda s, x: s.b(s.a(x)[1][0]), a=nn.GRU(5, 4), b=nn.Linear(4, 3))
    x, y = data(3, 4, 5)
    samples = [(lambda m, i=i: m(x[i, :, None].double()), y[i]) for i in range(3)]
    expected, packed = loop(model, samples), nn.utils.rnn.pack_sequence(list(x))
    assert_matches(diagonal_fisher(model, [(packed, y)], kind="empirical"), expected)

    def by_hand(model, batch):
        return -functional.cross_entropy(model(batch[0]), batch[1], reduction="none")

    assert_matches(
        diagonal_fisher(model, [(x.transpose(0, 1), y)], log_likelihood=by_hand), expected
    )


def test_a_log_likelihood_that_takes_a_gradient_itself():
    def residual(model, x):
        x = x.to(model[0].weight).requires_grad_()
        return torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().sum(1)

    model, x = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 1)), torch.randn(5, 2)
    samples = [(lambda m, i=i: residual(m, x[[i]]), None) for i in range(5)]
    assert_matches(
        diagonal_fisher(model, [x], log_likelihood=residual), loop(model, samples, "values")
    )


@pytest.mark.parametrize("seed", range(20))
def test_a_policy_with_two_actions_is_never_refused_by_chance(seed):
    def policy(model, x):
        log_p = model(x).log_softmax(1)
        return log_p.gather(1, log_p.exp().multinomial(1, generator=generator))

    generator = torch.Generator().manual_seed(seed)
    model = nn.Sequential(nn.Linear(3, 4), BLOCKS["bilinear"][0](), nn.Linear(4, 2))
    assert diagonal_fisher(model, [torch.randn(5, 3)], log_likelihood=policy)["1.a.bias"].any()


def test_a_cache_goes_back_with_its_length_and_changed_weights_are_refused():
    def cached(self, x):
        if x.shape[1] > self.length:
            self.length, self.table = x.shape[1], torch.ones(x.shape[1], 1)
        return self.a(x * self.table[: x.shape[1]])

    model = Net(cached, a=nn.Linear(5, 3), length=1)
    model.register_buffer("table", torch.ones(1, 1))
    diagonal_fisher(model, [torch.randn(2, 4, 5)])
    assert (model.length, len(model.table)) == (1, 1)
    model = Net(lambda s, x: s.a(x + 0 * s.p.detach().mul_(0.5)), a=mlp(), p=torch.ones(()))
    with pytest.raises(ValueError, match="changed p when it ran"):
        diagonal_fisher(model, [X])

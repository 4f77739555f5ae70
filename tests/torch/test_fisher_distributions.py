"""`distribution=`, and the calls that refusals advise."""

import copy
import re

import pytest
import torch
import transformers as hf
from torch import distributions, nn
from torch.distributions import Bernoulli, Categorical, Independent, Normal, Poisson
from torch.nn import functional

from gpu_ewc.torch import diagonal_fisher

from .models import Net, mlp
from .reference import assert_matches, batched, loop, rows


def by_divergence(model, x, predict):
    """The Fisher as the Hessian's diagonal of KL(p ‖ q) at q = p, in float64."""
    model = copy.deepcopy(model).cpu().double().eval()
    fixed = predict(copy.deepcopy(model).requires_grad_(False), x.double())
    divergence = distributions.kl_divergence(fixed, predict(model, x.double())).sum() / len(x)
    expected = {}
    for name, parameter in model.named_parameters():
        (slopes,) = torch.autograd.grad(
            divergence, parameter, create_graph=True, materialize_grads=True
        )
        expected[name] = torch.zeros_like(parameter)
        for i, slope in enumerate(slopes.flatten()):
            (row,) = torch.autograd.grad(
                slope, parameter, retain_graph=True, materialize_grads=True
            )
            expected[name].view(-1)[i] = row.flatten()[i]
    return expected


def small(run=lambda self, x: self.b(self.a(x).tanh()), outputs=4, **members):
    return Net(run, a=nn.Linear(2, 3), b=nn.Linear(3, outputs), **members)


CLOSED = {
    "categorical": lambda m, x: Categorical(logits=m(x)),
    "categorical probs": lambda m, x: Categorical(probs=m(x).softmax(1)),
    "categorical positions": lambda m, x: Categorical(logits=m(x).view(-1, 2, 2).movedim(1, -1)),
    "bernoulli": lambda m, x: Bernoulli(logits=m(x)),
    "one bernoulli": lambda m, x: Bernoulli(probs=m(x)[:, 0].sigmoid()),
    "normal": lambda m, x: Normal(m(x), 0.3),
    "one normal": lambda m, x: Normal(m(x)[:, 0], 2.0),
    "predicted scale": lambda m, x: Normal(m(x)[:, :2], m(x)[:, 2:].exp()),
    "only a scale": lambda m, x: Normal(0.0, m(x).exp()),
    "independent": lambda m, x: Independent(Bernoulli(logits=m(x).view(-1, 2, 2)), 2),
    "policy": lambda m, x: Independent(Normal(m(x), m.log_std.exp()), 1),
}
GENERIC = {
    "poisson": lambda m, x: Poisson(m(x).exp()),
    "multivariate": lambda m, x: distributions.MultivariateNormal(
        m(x), scale_tril=x.new_ones(4, 4).tril()
    ),
}


def model_for(name):
    return small(**{"log_std": torch.randn(4) / 3} if name == "policy" else {})


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize("name", CLOSED)
def test_exact(device, name, size):
    model, x = model_for(name), torch.randn(9, 2)
    expected = by_divergence(model, x, CLOSED[name])
    fisher = diagonal_fisher(model.to(device), x.split(size), distribution=CLOSED[name])
    assert_matches(fisher, expected)
    assert (fisher.info["kind"], fisher.info["samples"]) == ("exact", 9)


@pytest.mark.parametrize("name", [*(name for name in CLOSED if name != "policy"), "poisson"])
def test_sampled_has_the_same_expectation(device, name):
    model, x, predict = small(), torch.randn(5, 2), (CLOSED | GENERIC)[name]
    expected = by_divergence(model, x, predict)
    fisher = diagonal_fisher(
        model.to(device),
        [x.repeat(2000, 1)],
        distribution=predict,
        kind="sampled",
        generator=torch.Generator().manual_seed(1),
    )
    assert_matches(fisher, expected, 0.1)
    assert fisher.info["kind"] == "sampled"


def test_a_distribution_with_events():
    model, x, predict = small(), torch.randn(5, 2), GENERIC["multivariate"]
    fisher = diagonal_fisher(model, [x.repeat(2000, 1)], distribution=predict)
    assert_matches(fisher, by_divergence(model, x, predict), 0.1)


def test_each_route_scores_the_same_draws(device):
    class Recorded(Normal):
        def sample(self):
            draws.append(super().sample())
            return draws[-1]

    def predict(model, x):
        # einsum has no fast rule.
        return Recorded(
            mean := model(x), torch.einsum("...j,j->...j", mean**0, model.log_std.exp())
        )

    model, x, draws = model_for("policy").to(device), torch.randn(8, 2), []
    fisher = diagonal_fisher(model, x.split(4), distribution=predict)
    samples = [
        (lambda m, x=row, y=y: predict(m, x.double()).log_prob(y), None)
        for row, y in zip(x, torch.cat(draws).cpu(), strict=True)
    ]
    assert_matches(fisher, loop(model, samples, "values"))
    assert (fisher.routes["log_std"], fisher.routes["a.weight"]) == ("per-sample", "linear")


def test_a_draw_is_a_constant_even_if_sample_leaves_a_graph():
    class Own:
        def __init__(self, mean):
            self.sample = lambda: mean + torch.randn_like(mean).sign()
            self.log_prob = lambda value: -((value - mean) ** 2) / 2

    model, x = small(outputs=1), torch.randn(6, 2)
    fisher = diagonal_fisher(model, [x], distribution=lambda m, x: Own(m(x)))
    assert_matches(fisher, by_divergence(model, x, lambda m, x: Normal(m(x), 1.0)))


@pytest.mark.parametrize("name", ["normal", "bernoulli", "poisson"])
def test_the_generator_decides_the_draws_and_the_global_one_is_left_alone(device, name):
    model, x = small().to(device), torch.randn(6, 2)
    state, options = torch.get_rng_state(), {"distribution": (CLOSED | GENERIC)[name]}
    first, again, other = (
        diagonal_fisher(
            model, [x], kind="sampled", generator=torch.Generator().manual_seed(seed), **options
        )["a.weight"].cpu()
        for seed in (1, 1, 2)
    )
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"distribution": GENERIC["poisson"], "kind": "exact"}, ValueError, "not Poisson"),
        ({"distribution": CLOSED["normal"], "kind": "empirical"}, ValueError, "data's labels"),
        ({"distribution": lambda m, x: m(x)}, TypeError, "not Tensor"),
        ({"distribution": lambda m, x: Categorical(logits=m(x)[0])}, ValueError, "no batch axis"),
        ({"distribution": Normal(0.0, 1.0)}, TypeError, "must be a function"),
        ({"distribution": max, "log_likelihood": max}, TypeError, "not both"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        diagonal_fisher(small(), [torch.randn(3, 2)], **options)


@pytest.mark.parametrize("size", [1, 4])
@pytest.mark.parametrize(
    "encode",
    [lambda y: functional.one_hot(y, 3), lambda y: torch.eye(3)[y], lambda y: y[:, None]],
    ids=["one-hot", "float one-hot", "column"],
)
def test_one_hot_and_column_labels(device, encode, size):
    model, x, y = mlp(), torch.randn(9, 6), torch.randint(3, (9,))
    expected = loop(model, rows(x, y))
    fisher = diagonal_fisher(model.to(device), batched(size, x, encode(y)), kind="empirical")
    assert_matches(fisher, expected)


# ---- Advice


def core(model, x):
    return model.b(model.a(x).tanh())


def classes(change=lambda z: z):
    return lambda m, x: Categorical(logits=change(core(m, x)))


def binary(m, x):
    return Bernoulli(logits=core(m, x))


def normal(m, x):
    return Normal(core(m, x), 1.0)


def grid(z):
    return z.view(-1, 2, 2)


def labels(x):
    return x, torch.zeros(len(x), dtype=torch.long)


LAST, AXIS_1 = classes(grid), classes(lambda z: grid(z).mT)
HALVES = [classes(lambda z: z[:, :2]), classes(lambda z: z[:, 2:])]
#: What the model does to its logits, the batch, and what each piece of advice has to mean.
REFUSED = {
    "softmax": (lambda z: z.softmax(1), labels, [classes()]),
    "softmax on axis 1": (lambda z: grid(z).softmax(1), lambda x: x, [AXIS_1]),
    "sigmoid": (torch.sigmoid, labels, [binary]),
    "reshaped sigmoid": (lambda z: grid(z).sigmoid().flatten(1), labels, [binary]),
    "one sigmoid": (
        lambda z: z[:, :1].sigmoid().squeeze(1),
        labels,
        [lambda m, x: Bernoulli(logits=core(m, x)[:, 0])],
    ),
    "one value": (
        lambda z: z[:, 0],
        labels,
        [
            lambda m, x: Bernoulli(logits=core(m, x)[:, 0]),
            lambda m, x: Normal(core(m, x)[:, 0], 1.0),
        ],
    ),
    "float targets": (lambda z: z, lambda x: (x, x.repeat(1, 2)), [normal, binary, classes()]),
    "float targets in a dict": (
        lambda z: {"logits": z},
        lambda x: {"features": x, "y": x.repeat(1, 2)},
        [normal, binary, classes()],
    ),
    "multi-hot": (
        lambda z: z,
        lambda x: {"x": x, "labels": torch.ones(len(x), 4, dtype=torch.long)},
        [classes(), binary],
    ),
    "names as targets": (lambda z: z, lambda x: (x, ["cat"] * len(x)), [classes(), normal]),
    "unknown class axis": (grid, lambda x: [x], [LAST, AXIS_1]),
    "heads": (lambda z: [z[:, :2], z[:, 2:]], labels, [*HALVES, classes()]),
    "named heads": (lambda z: {"out": z[:, :2], "aux": z[:, 2:]}, labels, HALVES),
}


def advised(model, batch):
    """The functions that the refusal of this batch shows, run as a user would paste them."""
    with pytest.raises(ValueError, match="distribution=lambda") as refusal:
        diagonal_fisher(model, [batch])
    names = {"torch": torch}
    exec(re.search("from torch.distributions import .*", str(refusal.value))[0], names)
    return [eval(code, names) for code in re.findall("distribution=(lambda.*)", str(refusal.value))]


def check_advice(model, batch, x, meanings):
    expected = [by_divergence(model, x, meaning) for meaning in meanings]
    for function, values in zip(advised(model, batch), expected, strict=True):
        assert_matches(diagonal_fisher(model, [batch], distribution=function), values)


@pytest.mark.parametrize("size", [1, 5])
@pytest.mark.parametrize("name", REFUSED)
def test_advice_runs_and_is_right(name, size):
    finish, collate, meanings = REFUSED[name]
    model, x = small(lambda self, x: finish(core(self, x))), torch.randn(size, 2)
    check_advice(model, collate(x), x, meanings)


class Tasks(Net):
    def forward(self, x, task=None):
        return core(self, x) * (1 if task is None else task)


class NeedsTask(Net):
    def forward(self, x, task):
        return {"logits": core(self, x) * task}


class OneOrTwo(Net):
    def forward(self, x, other=None):
        return core(self, x[0] - x[1] if other is None else x + other)


def test_advice_for_a_third_item(device):
    x, layers = torch.randn(5, 2), dict(small().to(device).named_children())
    batch, scaled = (*labels(x), torch.full((5, 1), 3.0)), classes(lambda z: 3 * z)
    check_advice(Tasks(None, **layers), batch, x, [scaled, classes()])
    check_advice(NeedsTask(None, **layers), batch, x, [scaled])


def test_advice_for_a_list_that_may_be_one_argument_or_two():
    x, model = torch.randn(5, 2), OneOrTwo(None, **dict(small().named_children()))
    meanings = [lambda m, x: classes()(m, 3 * x), classes()]
    check_advice(model, ([2 * x, x], labels(x)[1]), x, meanings)


@pytest.mark.parametrize(
    ("problem", "scale"), [("regression", 1.0), ("multi_label_classification", None)]
)
def test_advice_for_a_hugging_face_problem_type(problem, scale):
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1}
    config = hf.BertConfig(
        vocab_size=9, num_hidden_layers=1, num_labels=1, problem_type=problem, **sizes
    )
    model, ids = hf.BertForSequenceClassification(config), torch.randint(1, 9, (3, 4))
    batch = {"input_ids": ids, "labels": torch.rand(3), "source": ["wiki"] * 3}

    def score(m, row):
        z = m(row[None]).logits
        return z * (scale or (z.sigmoid() * (-z).sigmoid()).sqrt().detach())

    expected = loop(model, [(lambda m, row=row: score(m, row), None) for row in ids], "values")
    (function,) = advised(model, batch)
    assert_matches(diagonal_fisher(model, [batch], distribution=function), expected)


# ---- Advice for batches with padding, ignored labels or another dtype


class Tagger(Net):
    def forward(self, x, attention_mask=None):
        return self.run(core(self, x))


def tagger(finish):
    return Tagger(finish, **dict(small().named_children()))


MASK = torch.tensor([[1, 1, 1], [1, 0, 0], [1, 1, 0]])
TAGS = torch.tensor([[-100, 1, 0], [2, 0, 0], [1, -100, 0]])


def on(counted, meaning):
    """The meaning for these positions alone. `by_divergence` still divides by the samples."""
    return lambda m, x: meaning(m, x[counted])


REAL, TAGGED, BOTH = MASK == 1, TAGS != -100, (MASK == 1) & (TAGS != -100)
FIRST = [
    lambda m, x: Bernoulli(logits=core(m, x)[..., 0]),
    lambda m, x: Normal(core(m, x)[..., 0], 1.0),
]
#: What the model does to its logits, the batch's other fields, and what the advice has to mean.
MASKED = {
    "padding": (lambda z: z.softmax(2), {"attention_mask": MASK}, [on(REAL, classes())]),
    "ignored labels": (lambda z: z.softmax(2), {"labels": TAGS}, [on(TAGGED, classes())]),
    "both": (torch.sigmoid, {"attention_mask": MASK, "labels": TAGS}, [on(BOTH, binary)]),
    "classes on axis 1": (lambda z: z.softmax(2).mT, {"y": TAGS}, [on(TAGGED, classes())]),
    "float targets": (
        lambda z: z,
        {"attention_mask": MASK.bool(), "labels": torch.full((3, 3, 4), 0.3)},
        [on(REAL, normal), on(REAL, binary), on(REAL, classes()), None],
    ),
    "heads": (
        lambda z: z.split(2, 2),
        {"attention_mask": MASK, "labels": TAGS},
        [on(BOTH, meaning) for meaning in (*HALVES, classes())],
    ),
    "a column for each token": (
        lambda z: z[..., :1],
        {"attention_mask": MASK},
        [on(REAL, meaning) for meaning in FIRST],
    ),
    "a value for each token": (
        lambda z: z[..., 0].sigmoid(),
        {"attention_mask": MASK},
        [on(REAL, FIRST[0]), FIRST[0]],
    ),
    "ignored samples": (
        lambda z: z[:, 0].softmax(1),
        {"attention_mask": MASK, "labels": TAGS[:, 0]},
        [lambda m, x: classes()(m, x[1:, 0])],
    ),
}


@pytest.mark.parametrize("name", MASKED)
def test_advice_leaves_out_padding_and_ignored_labels(name):
    finish, fields, meanings = MASKED[name]
    model, x = tagger(finish), torch.randn(3, 3, 2)
    batch = {"x": x, **fields}
    for function, meaning in zip(advised(model, batch), meanings, strict=True):
        fisher = diagonal_fisher(model, [batch], distribution=function)
        if meaning:
            assert_matches(fisher, by_divergence(model, x, meaning))


@pytest.mark.parametrize(
    "collate",
    [lambda x: x, labels, lambda x: {"x": x}, lambda x: (x.numpy(), labels(x)[1])],
    ids=["bare", "pair", "dict", "numpy"],
)
def test_advice_casts_inputs_that_the_model_cannot_take(collate):
    model, x = small(lambda self, x: core(self, x).softmax(1)), torch.randn(4, 2)
    check_advice(model, collate(x.double()), x, [classes()])


def test_advice_casts_a_third_item_and_a_list():
    x, layers = torch.randn(5, 2), dict(small().named_children())
    batch = *labels(x.double()), torch.full((5, 1), 3.0).double()
    check_advice(Tasks(None, **layers), batch, x, [classes(lambda z: 3 * z), classes()])
    batch = [2 * x.double(), x.double()], labels(x)[1]
    check_advice(OneOrTwo(None, **layers), batch, x, [lambda m, x: classes()(m, 3 * x), classes()])


def test_the_refusal_of_a_third_item_shows_both_batches():
    model, x = Tasks(None, **dict(small().named_children())), torch.randn(5, 2)
    wording = r"\(\(inputs, task\), targets\).* alone\. To keep the batch as it is, say what"
    with pytest.raises(ValueError, match=wording):
        diagonal_fisher(model, [(*labels(x), x[:, :1])])


class Writer(Net):
    """A causal model whose output is probabilities."""

    def forward(self, input_ids, attention_mask=None, position_ids=None, labels=None):
        z = self.b(self.a(input_ids))
        if labels is None:
            return z.softmax(2)
        return functional.cross_entropy(z[:, :-1].mT, labels[:, 1:]), z.softmax(2)


def writer():
    return Writer(None, a=nn.Embedding(4, 3), b=nn.Linear(3, 4))


def test_advice_shifts_the_labels_of_a_causal_model():
    model, ids = writer(), torch.randint(4, (3, 3))
    batch = {"input_ids": ids, "attention_mask": MASK, "labels": ids.where(TAGGED, -100)}
    samples = [
        (lambda m, row=row: m.b(m.a(row[:-1])), row.where(kept, -100)[1:])
        for row, kept in zip(ids, BOTH)
    ]
    (function,) = advised(model, batch)
    fisher = diagonal_fisher(model, [batch], distribution=function)
    assert_matches(fisher, loop(model, samples, "exact"))


@pytest.mark.parametrize(
    ("fields", "limit"),
    [
        ({"attention_mask": MASK.flip(1)}, "leave padding where it is"),
        ({"position_ids": torch.tensor([[0, 1, 0]] * 3)}, "do not take packed rows apart"),
        ({"labels": TAGS.tolist()}, "count even where the label is -100"),
    ],
)
def test_advice_says_what_it_leaves_out_and_still_runs(fields, limit):
    model, batch = writer(), {"input_ids": torch.arange(9).view(3, 3) % 4, **fields}
    with pytest.raises(ValueError, match=limit):
        diagonal_fisher(model, [batch])
    (function,) = advised(model, batch)
    assert diagonal_fisher(model, [batch], distribution=function).info["samples"] == 3

"""What a budget keeps, and the drift on it, against a float64 KL over whole distributions."""

import collections
import copy
import dataclasses
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import distributions as d
from torch import nn
from transformers import BatchEncoding

from gpu_ewc.torch import EWC

from .models import Net, hugging_face, mlp
from .training import shift, step


def kl(old, new):
    return d.kl_divergence(*(d.Categorical(logits=x.detach().double()) for x in (old, new)))


def moved(model, batches, size=0.1, **options):
    """The EWC, and the model as it was."""
    ewc, old = EWC(model, budget=0.02), copy.deepcopy(model).eval()
    ewc.consolidate(batches, **options)
    assert ewc.drift() == pytest.approx(0, abs=1e-6)
    shift(model, size)
    model.eval()
    return ewc, old


def kept(ewc):
    return ewc.internals.budget.kept


def kept_rows(ewc):
    return torch.cat([pool.batch[1][0] for pool in kept(ewc).pools])


@settings(max_examples=15, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 9), min_size=1, max_size=4), st.integers(2, 64), st.booleans())
def test_the_drift_is_the_mean_kl(sizes, classes, labelled):
    model, x = mlp(classes=classes), torch.randn(sum(sizes), 6)
    batches = [
        (part, torch.zeros(len(part)).long()) if labelled else part for part in x.split(sizes)
    ]
    ewc, old = moved(model, iter(batches))
    assert ewc.drift() == pytest.approx(kl(old(x), model(x)).mean().item(), rel=1e-3)


@pytest.mark.parametrize("name", ["gpt2", "llama"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_language_models_is_for_each_token_that_counts(device, name, side):
    model, texts = hugging_face(name).to(device), [torch.randint(2, 11, (n,)) for n in (6, 3, 5)]
    ids = nn.utils.rnn.pad_sequence(texts, True, 0, side)
    ewc, old = moved(model, [{"input_ids": ids, "attention_mask": (ids > 0).long()}], 0.02)
    each = [kl(*(m(x[None].to(device)).logits[0, :-1] for m in (old, model))) for x in texts]
    assert ewc.drift() == pytest.approx(torch.cat(each).mean().item(), rel=2e-3)
    assert all(x.is_cpu for pool in kept(ewc).pools for x in pool.reference.values)


def test_packed_documents_see_only_themselves():
    model, ids = hugging_face("llama"), torch.randint(2, 11, (1, 7))
    positions = torch.tensor([[0, 1, 2, 0, 1, 2, 3]])
    ewc, old = moved(model, [{"input_ids": ids, "position_ids": positions}], 0.02)
    each = [kl(*(m(x).logits[0, :-1] for m in (old, model))) for x in ids.split([3, 4], 1)]
    assert ewc.drift() == pytest.approx(torch.cat(each).mean().item(), rel=2e-3)


@pytest.mark.parametrize("sharpness", [0.3, 3, 30])
def test_a_large_vocabulary_takes_little_memory_and_gives_no_bias(sharpness):
    model, x = nn.Linear(6, 5000), sharpness * torch.randn(1024, 6)
    ewc, old = moved(model, x.split(256), 0.1 / sharpness)
    assert ewc.drift() == pytest.approx(kl(old(x), model(x)).mean().item(), rel=0.05)
    assert sum(x.nbytes for x in ewc.state_dict()["kept"].values()) < 900 * len(x)


FAMILIES = {
    "normal": lambda y: d.Normal(y, 0.5),
    "learnt scale": lambda y: d.Independent(d.Normal(y[:, :2], y[:, 2:].exp()), 1),
    "bernoulli": lambda y: d.Bernoulli(logits=y),
    "masked classes": lambda y: d.Categorical(logits=y + y.new_tensor([0, 0, -torch.inf])),
    "poisson": lambda y: d.Poisson(y.exp()),
    "laplace": lambda y: d.Laplace(y[:, 0], 1.0),
}


@pytest.mark.parametrize("name", FAMILIES)
def test_any_distribution(device, name):
    model, x, family = mlp().to(device), torch.randn(1500, 6, device=device), FAMILIES[name]
    ewc, old = moved(model, x.split(500), distribution=lambda m, batch: family(m(batch)))
    expected = d.kl_divergence(family(old(x).double()), family(model(x).double())).mean().item()
    assert ewc.drift() == pytest.approx(
        expected, rel=0.03 if name in ("poisson", "laplace") else 1e-3
    )


Pair = collections.namedtuple("Pair", "x note")


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    x: torch.Tensor
    names: list


class Graph:
    def __init__(self, x):
        self.x = x


#: How a batch is made from inputs, and how the model's output comes from it.
OWN_BATCHES = {
    "time first": (lambda x: x.T, lambda m, b: m(b.T)),
    "rows that see each other": (lambda x: x, lambda m, b: m(b - b.mean(0))),
    "an index": (lambda x: (x, torch.arange(len(x)).flip(0)), lambda m, b: m(b[0][b[1]])),
    "named tuple": (lambda x: Pair(x, "text"), lambda m, b: m(b.x)),
    "dataclass": (lambda x: Record(x, ["a"] * len(x)), lambda m, b: m(b.x)),
    "a tokenizer's": (lambda x: BatchEncoding({"x": x}), lambda m, b: m(b.x)),
    "ordered dict": (lambda x: collections.OrderedDict({3: x}), lambda m, b: m(b[3])),
    "list": (list, lambda m, b: m(torch.stack(b))),
    "odd values": (
        lambda x: (x, x[:, :1].long() * 0 + 2**62 + 1, x / 0, x.bfloat16(), x > 0, x[:, :0]),
        lambda m, b: m(b[0] * (b[1] % 2) * b[2].isinf()),
    ),
    "numpy": (lambda x: (x, np.int64(3), np.array(["a"] * len(x))), lambda m, b: m(b[0] * b[1])),
    "changed in place": (lambda x: x.clone(), lambda m, b: m(b.mul_(2))),
    "object": (Graph, lambda m, b: m(b.x)),
}


@pytest.mark.parametrize("name", OWN_BATCHES)
def test_a_batch_of_ones_own_is_kept_and_saved_as_it_is(device, tmp_path, name):
    (make, run), model = OWN_BATCHES[name], mlp().to(device)
    parts = torch.randn(17, 6, device=device).split([6, 6, 5])

    def distribution(model, batch):
        return d.Categorical(logits=run(model, batch))

    ewc, old = moved(model, list(map(make, parts)), distribution=distribution)
    each = [kl(run(old, make(x)), run(model, make(x))) for x in parts]
    assert ewc.drift() == pytest.approx(torch.cat(each).mean().item(), rel=1e-3)
    if name == "object":
        with pytest.raises(TypeError, match="hold a Graph, which cannot be saved"):
            ewc.save(tmp_path / "ewc")
        return
    ewc.save(tmp_path / "ewc")
    with pytest.raises(ValueError, match=r"EWC\(model, budget=..., distribution=function\)"):
        EWC(model, budget=1.0).load(tmp_path / "ewc")
    (loaded := EWC(model, budget=1.0, distribution=distribution)).load(tmp_path / "ewc")
    assert (loaded.drift(), loaded.budget) == (ewc.drift(), 0.02)


def test_a_checkpoint_cannot_name_just_any_class():
    ewc, _ = moved(mlp(), [Pair(torch.randn(4, 6), torch.zeros(4).long())])
    state = ewc.state_dict()
    state["budget"]["pools"] = {"class": ["random", "Random"], "items": None, "state": {"dict": []}}
    with pytest.raises(ValueError, match=r"in a random\.Random"):
        ewc.load_state_dict(state)
    state = ewc.state_dict()
    state["kept"]["#0"] = state["kept"]["#0"][1:]
    with pytest.raises(ValueError, match="damaged"):
        ewc.load_state_dict(state)


def test_each_task_keeps_its_own_distribution():
    model, x = mlp(classes=4), torch.randn(2, 8, 6)
    heads = [lambda m, b, t=t: d.Categorical(logits=m(b)[:, 2 * t : 2 * t + 2]) for t in (0, 1)]
    ewc, _ = moved(model, [x[0]], distribution=heads[0])
    ewc.consolidate([x[1]], distribution=heads[1])
    old = copy.deepcopy(model)
    shift(model)
    each = [d.kl_divergence(head(old, b), head(model, b)) for head, b in zip(heads, x)]
    assert ewc.drift() == pytest.approx(torch.cat(each).mean().item(), rel=1e-3)
    with pytest.raises(ValueError, match="one for each of the 2 tasks"):
        EWC(model, budget=1.0, distribution=heads[0]).load_state_dict(ewc.state_dict())
    for loaded in ewc, EWC(model, budget=1.0, distribution=heads):
        loaded.load_state_dict(ewc.state_dict())
        assert loaded.drift() == pytest.approx(torch.cat(each).mean().item(), rel=1e-3)


@pytest.mark.parametrize("bound", [{"kept_samples": 120}, {"kept_bytes": 12_000}])
def test_the_sample_is_bounded_and_even(bound):
    ewc = EWC(mlp(), budget=0.02, **bound)
    for task, size in enumerate([4000, 400, 5]):  # The first input shows a row's task and place.
        x = torch.randn(size, 6)
        x[:, 0] = task + torch.arange(size) / size
        ewc.consolidate(x.split(4), kind="sampled")
        held = sum(x.nbytes for x in ewc.state_dict()["kept"].values())
        assert kept(ewc).samples == 120 if "kept_samples" in bound else 11_000 < held <= 12_000, (
            held
        )
    marks = kept_rows(ewc)[:, 0]
    first, second, third = marks.long().bincount().tolist()
    assert abs(first - second) <= 1 and third == 5
    assert marks[marks < 1].histc(3, 0, 1).min() > first / 6


def test_a_bound_that_holds_nothing_is_refused_and_changes_nothing():
    ewc = EWC(mlp(), budget=0.02, kept_bytes=10)
    with pytest.raises(ValueError, match="kept_bytes is 10"):
        ewc.consolidate([torch.randn(4, 6)])
    assert not ewc.is_active and ewc.drift() == 0


def test_a_task_that_is_left_with_no_sample_is_named():
    ewc, options = (
        EWC(mlp(), budget=0.02, kept_samples=8),
        {"distribution": lambda m, b: d.Normal(m(b.x), 1)},
    )
    ewc.consolidate([Graph(torch.randn(8, 6))], **options)
    with pytest.warns(UserWarning, match=r"tasks numbered \[0\]"):
        ewc.consolidate([Graph(torch.randn(8, 6))], **options)


@pytest.mark.parametrize("given", [False, True])
@pytest.mark.parametrize("is_tagger", [False, True])
def test_rows_whose_lengths_matter_stay_in_their_batches(given, is_tagger):
    def run(self, inputs):
        x, lengths = inputs if given else (inputs, inputs.any(2).sum(1))
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, True, not is_tagger)
        states, last = self.a(packed)
        return self.b(nn.utils.rnn.pad_packed_sequence(states, True)[0] if is_tagger else last[0])

    lengths = torch.tensor([2, 3, 5, 5] if is_tagger else [5, 5, 3, 2])
    parts = torch.randn(3, 4, 5, 2) * (torch.arange(5) < lengths[:, None])[..., None]
    model, inputs = (
        Net(run, a=nn.GRU(2, 3), b=nn.Linear(3, 3)),
        [(x, lengths) if given else x for x in parts],
    )
    ewc, old = moved(model, inputs, distribution=lambda m, b: d.Categorical(logits=m(b)))
    state, expected = ewc.internals, torch.stack([kl(old(x), model(x)) for x in inputs]).mean()
    found = [state.budget.drift(state, 1) for state.budget.pace.turn in range(60)]
    assert np.mean(found) == pytest.approx(expected.item(), rel=0.05)


@pytest.mark.parametrize(
    ("part", "name", "value"),
    [("steering", "drift", np.nan), ("steering", "first", 0), ("pace", "steps", None)],
)
def test_damaged_steering_is_refused(part, name, value):
    ewc, _ = moved(mlp(), [torch.randn(4, 6)])
    (state := ewc.state_dict())["budget"][part][name] = value
    with pytest.raises(ValueError, match="Cannot load"):
        ewc.load_state_dict(state)


def test_replace_keeps_the_latest_task_alone():
    ewc, x = EWC(mlp(), budget=0.02, mode="replace"), torch.randn(2, 4, 6)
    ewc.consolidate([x[0]]), ewc.consolidate([x[1]])
    assert torch.equal(kept_rows(ewc), x[1])


def test_a_loader_may_reuse_its_buffer():
    model, x, buffer = mlp(), torch.randn(3, 4, 6), torch.empty(4, 6)
    ewc, _ = moved(model, (buffer.copy_(part) for part in x))
    assert torch.equal(kept_rows(ewc), x.flatten(0, 1))


def test_the_estimates_from_a_few_samples_average_to_the_drift():
    model, x = mlp(), 5 * torch.randn(300, 6)
    ewc, _ = moved(model, x.split(64))
    state, found = ewc.internals, []
    for state.budget.pace.turn in range(200):
        found.append(state.budget.drift(state, 8))
    assert np.mean(found) == pytest.approx(ewc.drift(), rel=0.03) and np.std(found) > 0


def test_a_grown_head_is_compared_on_its_old_classes():
    model, x = nn.Sequential(nn.Linear(6, 3)), torch.randn(9, 6)
    ewc, old = moved(model, [x])
    head = nn.Linear(6, 5)
    head.weight.data[:3], head.bias.data[:3] = model[0].weight, model[0].bias
    model[0] = head
    assert ewc.drift() == pytest.approx(kl(old(x), model(x)[:, :3]).mean().item(), rel=1e-3)


def test_autocast_counts_only_if_consolidate_ran_under_it():
    model, x = mlp(), torch.randn(32, 6)
    ewc, _ = moved(model, [x], 0)
    with torch.autocast("cpu"):
        assert ewc.drift() == 0
        ewc.reset(), ewc.consolidate([x.bfloat16()])
    assert ewc.drift() == 0


def test_measuring_leaves_no_trace(device):
    def noisy(self, x):
        self.calls += 1
        self.seen = x
        torch.rand(1), torch.rand(1, device=x.device), random.random(), np.random.rand()
        return self.b(self.a(x))

    model = Net(noisy, a=nn.BatchNorm1d(6), b=mlp())
    model.register_buffer("calls", torch.zeros(()))
    model, x = model.to(device), torch.randn(64, 6, device=device)
    ewc = EWC(model, budget=0.02, hold_statistics=False)
    ewc.consolidate([x])
    step(torch.optim.SGD(model.parameters(), 0.1), model(x).square().mean())
    model.b[0].eval()

    def traces():
        streams = torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[2]
        tensors = [*model.state_dict().values(), *(p.grad for p in model.parameters())]
        modes = [module.training for module in model.modules()]
        return streams, [t.tolist() for t in tensors], modes, model.seen is x

    before = traces()
    assert ewc.drift() > 0
    assert traces() == before


def test_modes_come_back_even_if_the_users_function_sets_them():
    model = nn.Sequential(nn.Linear(6, 3)).eval()
    ewc = EWC(model, budget=0.02, distribution=lambda m, x: d.Categorical(logits=m.train()(x)))
    for call in lambda: ewc.consolidate([torch.randn(4, 6)]), ewc.drift:
        call()
        assert not any(module.training for module in model.modules())


def test_without_a_budget_no_input_is_kept():
    ewc = EWC(mlp(), 1.0, curvature="kronecker")
    ewc.consolidate([torch.randn(4, 6)])
    assert ewc.budget is None and not {"kept", "budget"} & ewc.state_dict().keys()
    with pytest.raises(RuntimeError, match="budget="):
        ewc.drift()

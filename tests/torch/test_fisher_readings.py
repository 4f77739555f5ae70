"""Batches of the user's own, packed rows, reused proofs, and what a call leaves behind."""

from collections.abc import MutableMapping

import pytest
import torch
import transformers as hf
from torch import nn
from torch.distributions import Categorical
from torch.nn import functional

from gpu_ewc.torch import diagonal_fisher
from gpu_ewc.torch.fisher.estimator import Estimator

from .models import Net, mlp
from .reference import assert_matches, batched, loop, rows, slow
from .test_fisher import both_kinds, check, data

# ---- Batches of the user's own


class Frames:
    def __init__(self, items):
        self.items = items

    def to(self, device):
        self.items = [item.to(device) for item in self.items]


class Record(MutableMapping):
    def __init__(self, **fields):
        self.fields = fields

    def __getitem__(self, key):
        return self.fields[key]

    def __setitem__(self, key, value):
        self.fields[key] = value

    def __delitem__(self, key):
        del self.fields[key]

    def __iter__(self):
        return iter(self.fields)

    def __len__(self):
        return len(self.fields)


class Album(list):
    def __init__(self, title, items):
        super().__init__(items)
        self.title = title


def features(model, x):
    """`gain` has no fast rule, so both routes are taken."""
    return torch.einsum("...i,i->...i", model.a(x), model.gain.exp()).tanh()


def of_list(model, items):
    return model.b(torch.stack([features(model, item).sum(0) for item in items]))


def of_boxes(model, batch):
    pooled = features(model, batch["first"])
    return model.b(pooled.index_add(0, batch["index"], features(model, batch["boxes"])))


def boxes(items):
    counts = torch.tensor([len(item) - 1 for item in items])
    return {
        "boxes": torch.cat([item[1:] for item in items]),
        "index": torch.repeat_interleave(counts),
        "first": torch.stack([item[0] for item in items]),
    }


RAGGED, EVEN = (1, 3, 2, 2, 1, 4, 2), (3,) * 7
#: The samples' lengths, how they are collated, and how the model gives a batch's logits.
OWN = {
    "list": (RAGGED, list, of_list),
    "list of equals": (EVEN, list, of_list),
    "list subclass": (RAGGED, lambda items: Album("holiday", items), of_list),
    "boxes": (RAGGED, boxes, of_boxes),
    "a box each": ((2,) * 7, boxes, of_boxes),
    "time-major": (EVEN, lambda x: torch.stack(x, 1), lambda m, x: m.b(features(m, x).sum(0))),
    "object": (RAGGED, Frames, lambda m, batch: of_list(m, batch.items)),
    "object without boxes": (
        RAGGED,
        lambda items: (Frames(items), torch.zeros(0, 4)),
        lambda m, batch: of_list(m, batch[0].items),
    ),
    "mapping": (
        EVEN,
        lambda items: Record(x=torch.stack(items)),
        lambda m, batch: m.b(features(m, batch["x"]).sum(1)),
    ),
}


def two_routes():
    return Net(None, a=nn.Linear(3, 3), b=nn.Linear(3, 3), gain=torch.randn(3) / 3)


@pytest.mark.parametrize(("size", "most"), [(1, None), (2, None), (3, None), (3, 4), (7, 5)])
@pytest.mark.parametrize("name", OWN)
def test_any_batch(device, name, size, most):
    (lengths, collate, logits), model = OWN[name], two_routes().to(device)
    items = [torch.randn(length, 3) for length in lengths]
    given = [collate(items[i : i + size]) for i in range(0, 7, size)]
    samples = [(lambda m, x=x: of_list(m, [x.double()]), None) for x in items[:most]]
    for kind, option in {
        "exact": {"distribution": lambda m, batch: Categorical(logits=logits(m, batch))},
        "empirical": {"log_likelihood": lambda m, batch: logits(m, batch).log_softmax(1)[:, 0]},
    }.items():
        fisher = diagonal_fisher(model, given, max_samples=most, **option)
        assert_matches(fisher, loop(model, samples, kind))
        assert fisher.info["samples"] == len(samples)


@pytest.mark.parametrize("most", [None, 6])
def test_a_contrastive_loss_gives_the_gradient_of_each_value(device, most):
    def values(model, batch):
        queries, keys = features(model, batch[0]), model.b(batch[1])
        return (queries @ keys.T).log_softmax(1).diagonal()

    model, given = two_routes(), batched(4, *torch.randn(2, 8, 3))
    samples = [
        (lambda m, batch=batch, i=i: values(m, [x.double() for x in batch])[i], None)
        for batch in given
        for i in range(4)
    ]
    expected = loop(model, samples[:most], "values")
    fisher = diagonal_fisher(model.to(device), given, log_likelihood=values, max_samples=most)
    assert_matches(fisher, expected)
    assert slow(fisher) == {"gain", "b.weight", "b.bias"}


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [RAGGED, (2,) * 7])
def test_a_gpu_never_gets_an_index_that_is_out_of_range(lengths):
    """There it is an assertion on the device, after which the process cannot use the GPU."""

    def values(model, batch):
        in_range.append(int(batch["index"].max()) < len(batch["first"]))
        return of_boxes(model, batch)[:, 0]

    in_range, batch = [], boxes([torch.randn(length, 3) for length in lengths])
    diagonal_fisher(two_routes().cuda(), [dict(reversed(batch.items()))], log_likelihood=values)
    diagonal_fisher(two_routes().cuda(), [batch], log_likelihood=values)
    assert in_range and all(in_range)


def test_a_function_may_reject_a_single_sample():
    def values(model, x):
        assert len(x) > 1
        return model.b(features(model, x))[:, 0]

    model, x = two_routes(), torch.randn(4, 3)
    samples = [(lambda m, i=i: values(m, x.double())[i], None) for i in range(4)]
    fisher = diagonal_fisher(model, [x], log_likelihood=values)
    assert_matches(fisher, loop(model, samples, "values"))


def test_a_squeezed_batch_of_one_is_not_read_as_several_samples():
    model, x = two_routes(), torch.randn(5, 3)
    with pytest.raises(ValueError, match="squeeze"):
        diagonal_fisher(
            model,
            x.split(4),
            distribution=lambda m, x: torch.distributions.Normal(m.a(x).squeeze(), 1.0),
        )


# ---- Packed rows


def llama():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = hf.LlamaConfig(vocab_size=7, num_hidden_layers=1, initializer_range=0.5, **sizes)
    return hf.LlamaForCausalLM(config)


def packed(documents, count=1):
    ids = torch.cat(documents).view(count, -1)
    positions = torch.cat([torch.arange(len(x)) for x in documents]).view(count, -1)
    return {"input_ids": ids, "position_ids": positions, "labels": ids.where(positions > 0, -100)}


def documents_of(*lengths):
    documents = [torch.randint(7, (length,)) for length in lengths]
    return documents, [(lambda m, x=x: m(x[None]).logits[0, :-1], x[1:]) for x in documents]


@both_kinds
@pytest.mark.parametrize(("count", "most"), [(1, None), (2, None), (2, 3)])
def test_each_packed_document_is_a_sample(device, count, most, kind):
    model, (documents, samples) = llama(), documents_of(2, 5, 4, 3)
    expected = loop(model, samples[:most], kind)
    batch = packed(documents, count)
    fisher = diagonal_fisher(model.to(device), [batch], kind=kind, max_samples=most)
    assert_matches(fisher, expected)
    assert fisher.info["samples"] == (most or 4)


def test_a_packed_row_may_start_within_a_document():
    model, (documents, samples) = llama(), documents_of(2, 6)
    batch = packed(documents)
    batch["position_ids"][0, :2] += 3
    assert_matches(diagonal_fisher(model, [batch], kind="empirical"), loop(model, samples))


@pytest.mark.parametrize("positions", [[0, 0, 0], [0, 1, 2]])
def test_the_padding_of_a_packed_row_is_not_a_sample(positions):
    model, (documents, samples) = llama(), documents_of(2, 4)
    padding = {"input_ids": [0] * 3, "position_ids": positions, "labels": [-100] * 3}
    batch = {k: torch.cat([x, torch.tensor([padding[k]])], 1) for k, x in packed(documents).items()}
    assert_matches(diagonal_fisher(model, [batch], kind="empirical"), loop(model, samples))


def test_packed_inputs_with_separate_targets():
    model, (documents, samples) = llama(), documents_of(3, 6, 5)
    inputs, targets = packed([x[:-1] for x in documents]), torch.cat([x[1:] for x in documents])
    del inputs["labels"]
    fisher = diagonal_fisher(model, [(inputs, targets[None])], kind="empirical")
    assert_matches(fisher, loop(model, samples))


def test_a_model_that_takes_no_mask_gets_no_padding():
    class Tagger(Net):
        def forward(self, input_ids, position_ids=None):
            hidden = self.table(input_ids)
            return self.head(hidden + hidden.mean(1, keepdim=True))

    model = Tagger(None, table=nn.Embedding(7, 3), head=nn.Linear(3, 7))
    documents = documents_of(5, 4, 5)[0]
    batch = packed(documents) | {"labels": 6 - torch.cat(documents)[None]}
    expected = loop(model, [(lambda m, x=x: m(x[None]), 6 - x) for x in documents])
    assert_matches(diagonal_fisher(model, [batch], kind="empirical"), expected)


NUMBERS = torch.tensor([[1, 1, 1, 2, 2, 2, 2, 3, 3]])
SEES = (NUMBERS.T == NUMBERS).tril()[None, None]
POSITIONS = {"position_ids": torch.tensor([[0, 1, 2, 0, 1, 2, 3, 0, 1]])}
MARKS = {
    "offsets": {"cu_seq_lens_q": torch.tensor([0, 3, 7, 9]).int(), "max_length_q": 4},
    "numbers": {"seq_idx": NUMBERS - 1},
    "numbered mask": {"attention_mask": NUMBERS},
    "block mask": {"attention_mask": SEES} | POSITIONS,
    "additive block mask": {"attention_mask": torch.where(SEES, 0.0, -1e9)} | POSITIONS,
}


@pytest.mark.parametrize("name", MARKS)
def test_other_ways_to_mark_packed_documents(device, name):
    model, (documents, samples) = llama(), documents_of(3, 4, 2)
    batch, expected = packed(documents), loop(model, samples)
    del batch["position_ids"]
    fisher = diagonal_fisher(model.to(device), [batch | MARKS[name]], kind="empirical")
    assert_matches(fisher, expected)


class Conditioned(Net):
    def forward(self, input_ids, position_ids=None, attention_mask=None, style=None):
        return self.head(self.table(input_ids) * style[:, None])


def conditioned():
    return Conditioned(None, table=nn.Embedding(7, 3), head=nn.Linear(3, 7))


@pytest.mark.parametrize("most", [None, 3])
def test_a_packed_field_with_an_entry_for_each_document(device, most):
    model, documents, styles = conditioned(), documents_of(2, 5, 4, 5)[0], torch.randn(4, 3)
    batch = packed(documents) | {"style": styles, "row_number": torch.tensor([8])}
    batch["targets"] = 6 - batch.pop("labels").clamp(min=0)
    samples = [
        (lambda m, x=x, style=style: m(x[None], style=style[None].double()), y)
        for x, style, y in zip(documents, styles, batch["targets"][0].split([2, 5, 4, 5]))
    ]
    expected = loop(model, samples[:most])
    fisher = diagonal_fisher(model.to(device), [batch], kind="empirical", max_samples=most)
    assert_matches(fisher, expected)


@pytest.mark.parametrize("entries", [1, 2])
def test_a_packed_field_that_fits_no_document_is_refused(entries):
    batch = packed(documents_of(4, 4, 4)[0]) | {"style": torch.randn(entries, 3)}
    with pytest.raises(ValueError, match=f"3 documents .* 'style' has length {entries}"):
        diagonal_fisher(conditioned(), [batch])


# ---- Mistakes in a batch

IDS = torch.tensor([[2, 5, 3], [6, 4, 0]])


@pytest.mark.parametrize(
    ("build", "batch", "message"),
    [
        (llama, (IDS, (IDS > 0).long()), "looks like an attention mask"),
        (llama, {"input_ids": IDS.tolist()}, 'not a tensor.*return_tensors="pt"'),
        (llama, {"input_ids": IDS[0]}, r"shape \(3,\).*DataLoader"),
        (llama, [{"input_ids": row} for row in IDS], "2 separate samples"),
        (mlp, [(torch.ones(6), 1)] * 3, "3 separate samples"),
        (mlp, {"image": torch.ones(2, 6), "class": IDS[:, 2]}, r"'class'\] is among .*'input'"),
    ],
)
def test_a_mistake_in_the_batch_is_named(build, batch, message):
    with pytest.raises(ValueError, match=message):
        diagonal_fisher(build(), [batch])


def test_token_ids_under_another_name_have_their_labels_shifted():
    model, (documents, samples) = llama(), documents_of(4, 4)
    batch = {"tokens": torch.stack(documents), "labels": None, "targets": torch.stack(documents)}
    assert_matches(diagonal_fisher(model, [batch], kind="empirical"), loop(model, samples))


# ---- Proofs


def matrix(order, like):
    return torch.eye(len(order), dtype=like.dtype, device=like.device)[order]


def scattered(h, order):
    return torch.zeros_like(h).scatter(0, order.argsort()[:, None].expand_as(h), h)


#: Ways to write h[order], where `order` is the identity or its reverse.
MOVES = {
    "index": lambda h, order: h[order],
    "index_select": lambda h, order: h.index_select(0, order),
    "gather": lambda h, order: h.gather(0, order[:, None].expand_as(h)),
    "gather of columns": lambda h, order: h.T.gather(1, order.expand_as(h.T)).T,
    "scatter": scattered,
    "unbind": lambda h, order: torch.stack([h[i] for i in order.tolist()]),
    "product": lambda h, order: matrix(order, h) @ h,
    "transposed product": lambda h, order: (h.T.contiguous() @ matrix(order, h).T).T,
    "einsum": lambda h, order: torch.einsum("ij,jk->ik", matrix(order, h), h),
    "mask": lambda h, order: (matrix(order, h)[..., None] * h).sum(1),
    "transposed mask": lambda h, order: (h.T[:, None] * matrix(order, h)).sum(2).T,
    "flip": lambda h, order: torch.where(order[0] > 0, h.flip(0), h),
    "slices": lambda h, order: torch.where(order[0] > 0, torch.cat(h.split(1)[::-1]), h),
    "embedding": lambda h, order: functional.embedding(order, h),
}


@pytest.mark.parametrize("name", MOVES)
def test_a_proof_is_not_reused_where_the_data_can_move_rows(name):
    def run(self, x):
        order = x[:, 0].argsort()
        moved = MOVES[name](self.a(x[order]).tanh(), order.argsort())
        return self.b(moved * self.a(x))  # Two uses are summed, so their rows have to line up.

    x, y = data(8, 6)
    x[:, 0] = torch.tensor([0.0, 1, 2, 3, 3, 2, 1, 0])
    check(Net(run, a=nn.Linear(6, 5), b=nn.Linear(5, 3)), x, y, 4, "empirical")


@pytest.mark.parametrize("name", ["mlp", "llama"])
def test_an_ordinary_model_is_proved_only_once(monkeypatch, name):
    proofs, prove = [], Estimator._prove
    monkeypatch.setattr(Estimator, "_prove", lambda *args: proofs.append(prove(*args)))
    if name == "mlp":  # Its hidden layer is as wide as the batch is long.
        diagonal_fisher(mlp(), batched(8, *data(24, 6)))
    else:
        diagonal_fisher(llama(), [{"input_ids": ids} for ids in torch.randint(7, (3, 3, 5))])
    assert len(proofs) == 1


# ---- What is reported, and what is left behind


@pytest.mark.parametrize(
    "use",
    [
        lambda self, x: self.gate(x).argmax(1, keepdim=True),
        lambda self, x: self.gate(x).detach()[:, :1],
        lambda self, x: self.gate.weight.data.sum(),
        lambda self, x: self.gate.weight.max(1).indices.sum(),
        lambda self, x: self.gate.weight.tolist()[0][0],
        lambda self, x: torch.cat([self.gate.weight, x[:0]]).detach().sum(),
        lambda self, x: torch.sum(input=self.gate.weight).detach(),
    ],
    ids=["argmax", "detach", "data", "tuple", "tolist", "list", "keyword"],
)
def test_a_parameter_that_affects_the_output_is_never_unused(use):
    def run(self, x):
        return self.a(x) * (self.spare.shape[0] + use(self, x))

    model = Net(run, a=nn.Linear(6, 3), gate=nn.Linear(6, 2, bias=False), spare=torch.ones(2))
    routes = check(model, *data(6, 6), 3, "empirical").routes
    assert (routes["gate.weight"], routes["spare"]) == ("no gradient", "unused")


def test_batches_of_one_are_checked_for_randomness():
    model = Net(lambda self, x: self.a(functional.dropout(x)), a=nn.Linear(6, 3))
    with pytest.raises(ValueError, match="random even in eval mode"):
        diagonal_fisher(model, batched(1, *data(3, 6)))


def test_a_first_batch_of_one_does_not_excuse_later_ones():
    model = Net(lambda self, x: self.a(x + x.mean(0)), a=nn.Linear(6, 3))
    with pytest.raises(ValueError, match="affect each other"):
        diagonal_fisher(model, [data(1, 6), data(4, 6)])


@pytest.mark.parametrize("size", [1, 3])
def test_a_cache_neither_goes_stale_nor_outlives_the_call(device, size):
    def run(self, x):
        if self.last is None:
            self.last = self.table.exp()
        return self.a(x) * self.cache.setdefault("gain", self.last.tanh())

    x, y = data(6, 6)
    plain = Net(lambda s, x: s.a(x) * s.table.exp().tanh(), a=nn.Linear(6, 3), table=torch.randn(3))
    expected = loop(plain, rows(x, y), "exact")
    model = Net(run, a=plain.a, table=plain.table.data, cache={}, last=None).to(device)
    assert_matches(diagonal_fisher(model, batched(size, x, y)), expected)
    assert (model.cache, model.last) == ({}, None)


@pytest.mark.parametrize("fails", [False, True])
def test_buffers_come_back(device, fails):
    def run(self, x):
        self.calls += 1
        self.peak = x.max()
        return self.a(x).detach() if fails else self.a(x)

    model = Net(run, a=mlp())
    model.register_buffer("calls", torch.tensor(5))
    model.register_buffer("peak", torch.tensor(2.0))
    peak = model.to(device).peak
    if fails:
        with pytest.raises(ValueError, match="detached"):
            diagonal_fisher(model, [data(4, 6)])
    else:
        diagonal_fisher(model, [data(4, 6)])
    assert model.peak is peak and (int(model.calls), float(peak), model.training) == (5, 2.0, True)

import pytest
import torch
import transformers

from gpu_ewc.torch import diagonal_fisher

from .models import CAUSAL, hugging_face
from .reference import assert_matches, loop, slow
from .test_fisher import both_kinds, peak_bytes

LENGTHS = 5, 2, 4, 5, 3


def text(name):
    """Unpadded token ids and labels."""
    for length in LENGTHS:
        ids = torch.randint(2, 11, (length,))
        labels = ids.clone() if name in CAUSAL else torch.randint(2, 11, (length,))
        if length == 5 and name not in ("bart", "t5"):
            labels[2] = -100
        yield ids, torch.randint(2, ()) if "classifier" in name else labels


def collate(name, sequences, side):
    def pad(tensors, value, side=side):
        return torch.nn.utils.rnn.pad_sequence(list(tensors), True, value, side)

    ids, labels = zip(*sequences)
    # Padding keeps real-looking labels wherever the mask alone should rule it out.
    if "classifier" in name:
        labels = torch.stack(labels)
    else:
        labels = pad(labels, -100, "right") if name in ("bart", "t5") else pad(labels, 3)
    mask = pad(map(torch.ones_like, ids), 0)
    fields = {"input_ids": pad(ids, 0), "attention_mask": mask, "labels": labels}
    return transformers.BatchEncoding({**fields, "source": ["wiki"] * len(ids)})


def expected(name, model, sequences, kind):
    def sample(ids, labels):
        if name in CAUSAL:
            return lambda m: m(ids[None]).logits[0, :-1], labels[1:]
        extra = {"labels": labels[None]} if name in ("bart", "t5") else {}
        return lambda m: m(ids[None], **extra).logits, labels

    return loop(model, [sample(*sequence) for sequence in sequences], kind)


@pytest.mark.parametrize(("kind", "side"), [("empirical", "left"), ("exact", "right")])
@pytest.mark.parametrize(
    "name",
    [*CAUSAL, "bert", "roberta", "unshifted", "bart", "t5", "bert classifier", "llama classifier"],
)
def test_text_models(device, name, kind, side):
    model, sequences = hugging_face(name), list(text(name))
    reference = expected(name, model, sequences, kind)
    batches = [collate(name, part, side) for part in (sequences[:3], sequences[3:])]
    fisher = diagonal_fisher(model.to(device), batches, kind=kind)
    assert_matches(fisher, reference)
    assert not slow(fisher)


@both_kinds
@pytest.mark.parametrize("name", ["vit", "resnet", "convnext"])
def test_image_models(device, name, kind):
    model, x, y = hugging_face(name), torch.randn(5, 3, 16, 16), torch.randint(3, (5,))
    samples = [(lambda m, i=i: m(x[[i]].double()).logits, y[i]) for i in range(5)]
    reference = loop(model, samples, kind)
    batches = [{"pixel_values": x[:3], "labels": y[:3]}, (x[3:], y[3:])]
    fisher = diagonal_fisher(model.to(device), batches, kind=kind)
    assert_matches(fisher, reference)
    assert not slow(fisher)


def test_a_causal_model_takes_bare_ids_and_either_kind_of_targets():
    model, ids = hugging_face("gpt2"), torch.randint(11, (3, 4))
    sequences = list(zip(ids, ids))
    assert_matches(
        diagonal_fisher(model, [ids], kind="exact"), expected("gpt2", model, sequences, "exact")
    )
    for batch in (ids, ids), (ids[:, :-1], ids[:, 1:]):
        fisher = diagonal_fisher(model, [batch], kind="empirical")
        assert_matches(fisher, expected("gpt2", model, sequences, "empirical"))


def test_padding_does_not_change_the_sampled_labels():
    model, sequences = hugging_face("gpt2"), list(text("gpt2"))
    left, right = (
        diagonal_fisher(model, batches, kind="sampled", generator=torch.Generator().manual_seed(0))
        for batches in (
            [collate("gpt2", sequences, "left")],
            [collate("gpt2", [s], "right") for s in sequences],
        )
    )
    assert_matches(left, {name: values.double() for name, values in right.items()})


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_stays_on(reentrant):
    model, batch = hugging_face("gpt2"), torch.randint(11, (8, 200))
    results = []

    def run():
        results.append(diagonal_fisher(model, [(batch, batch)], kind="empirical"))

    plain = peak_bytes(run)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert peak_bytes(run) < 0.8 * plain
    assert_matches(results[1], {name: values.double() for name, values in results[0].items()})
    assert not slow(results[1]) and "forward" not in vars(model.transformer.h[0])


def test_checkpointing_under_a_function_that_leaves_the_cache_on():
    def last_logit(model, batch):
        return model(**batch).logits[:, -1, 0]

    model, batch = hugging_face("llama"), collate("llama", list(text("llama")), "left")
    del batch["source"]
    plain = diagonal_fisher(model, [batch], log_likelihood=last_logit)
    model.gradient_checkpointing_enable()
    fisher = diagonal_fisher(model, [batch], log_likelihood=last_logit)
    assert_matches(fisher, {name: values.double() for name, values in plain.items()})
    assert model.config.use_cache


@pytest.mark.parametrize("problem", ["regression", "multi_label_classification"])
def test_other_problem_types_are_refused(problem):
    model = hugging_face("bert classifier")
    model.config.problem_type = problem
    with pytest.raises(ValueError, match=f"(?s){problem}.*distribution=lambda"):
        diagonal_fisher(model, [torch.ones(2, 3).long()])


class Wrapper(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, **kwargs):
        return self.inner(**kwargs).to_tuple()


class LastToken(transformers.GPT2LMHeadModel):
    def forward(self, input_ids, **kwargs):
        return super().forward(input_ids, **kwargs).logits[:, -1]


def test_a_wrapper_keeps_the_shift_and_the_padding_rules():
    model, sequences = hugging_face("gpt2"), list(text("gpt2"))
    batch = collate("gpt2", sequences, "left")
    del batch["source"]
    reference = {
        f"inner.{k}": v for k, v in expected("gpt2", model, sequences, "empirical").items()
    }
    assert_matches(diagonal_fisher(Wrapper(model), [batch], kind="empirical"), reference)


def test_a_subclass_that_pools_the_last_position():
    model, sequences = LastToken(hugging_face("gpt2").config), list(text("classifier"))
    samples = [(lambda m, ids=ids: m(ids[None]), label) for ids, label in sequences]
    batch = collate("classifier", sequences, "left")
    assert_matches(diagonal_fisher(model, [batch], kind="empirical"), loop(model, samples))


def test_targets_padded_at_the_start():
    model, sequences = hugging_face("bart"), list(text("bart"))
    batch = collate("bart", sequences, "left")
    batch["labels"] = torch.stack([row.roll(5 - n) for row, n in zip(batch["labels"], LENGTHS)])
    reference = expected("bart", model, sequences, "empirical")
    assert_matches(diagonal_fisher(model, [batch], kind="empirical"), reference)


def test_a_mask_in_the_place_of_targets_is_refused():
    ids = torch.randint(2, 11, (3, 4))
    with pytest.raises(ValueError, match="looks like an attention mask"):
        diagonal_fisher(hugging_face("gpt2"), [(ids, torch.ones_like(ids), ids)])

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from gpu_ewc.torch import EWC
from gpu_ewc.transformers import generated_batches

from .torch.conftest import device, seeded  # noqa: F401
from .torch.models import hugging_face, shaken

WORDS = ["<pad>", "<s>", "</s>", "user", "assistant", *"abcdef"]
TEMPLATE = (
    "{% for m in messages %}<s> {{ m.role }} {{ m.content }} </s> {% endfor %}"
    "{% if add_generation_prompt %}<s> assistant {% endif %}"
)


def tokenizer(template=None):
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token="</s>", chat_template=template
    )


def writer(name="llama", end=2):
    model = hugging_face(name)
    model.config.eos_token_id = model.generation_config.eos_token_id = end
    return model


def rows(batches):
    """Each one's tokens, and those that are labelled."""
    return [
        (ids[mask.bool()].tolist(), labels[labels >= 0].tolist())
        for batch in batches
        for ids, mask, labels in zip(*batch.values())
    ]


@pytest.mark.parametrize("prompts", [None, [[1], [1, 5, 7]]])
def test_text_follows_the_models_distribution(device, prompts):  # noqa: F811
    model, generator = writer("gpt2", None).to(device), torch.Generator().manual_seed(0)
    options = {"batch_size": 20_000, "generator": generator, "prompts": prompts}
    found = rows(generated_batches(model, 20_000, 3, **options))
    assert model.training
    for prompt in prompts or [[1]]:
        pairs = torch.tensor([written for ids, written in found if ids[:-2] == prompt])
        assert len(pairs) == 20_000 / len(prompts or "1")
        ids = torch.tensor([[*prompt, i] for i in range(11)], device=device)
        p = model.eval()(ids).logits.softmax(2).cpu()
        counts = (11 * pairs[:, 0] + pairs[:, 1]).bincount(minlength=121)
        expected = (p[0, -2, :, None] * p[:, -1]).flatten()
        torch.testing.assert_close(counts / len(pairs), expected, atol=0.008, rtol=0)


def test_a_state_space_model_writes_what_it_predicts():
    config = transformers.MambaConfig(
        vocab_size=11, hidden_size=8, num_hidden_layers=1, eos_token_id=None
    )
    model, seen = shaken(transformers.MambaForCausalLM(config)), []
    hook = model.register_forward_hook(lambda *call: seen.append(call[2].logits[:, -1]))
    (batch,) = generated_batches(model, 3, 6)
    hook.remove()
    torch.testing.assert_close(
        torch.stack(seen, 1), model.eval()(batch["input_ids"]).logits[:, :-1]
    )


def test_long_prompts_cost_one_pass_and_one_row_of_logits():
    model, seen = writer(end=None), []
    model.register_forward_hook(lambda *call: seen.append(call[2].logits.shape[1]))
    generated_batches(model, 4, 3, prompts=[[1], [5] * 20])
    assert seen == [1] * 4


def test_a_row_stops_at_the_end_of_its_text():
    model = writer()
    found = rows(batches := generated_batches(model, 40, 12))
    assert all(2 not in ids[:-1] and (ids[-1] == 2 or len(ids) == 12) for ids, _ in found)
    assert len({len(ids) for ids, _ in found}) > 2
    (ewc := EWC(model, budget=0.02)).consolidate(batches)
    assert ewc.fisher_info["predictions"] == sum(len(written) for _, written in found)


def test_prompts_follow_the_chat_template():
    messages = [{"role": "user", "content": "c"}, {"role": "assistant", "content": "d"}]
    options = {"prompts": ["a b", messages, torch.tensor([9])], "tokenizer": tokenizer(TEMPLATE)}
    found = rows(generated_batches(writer(), 3, 4, **options))
    given = [" ".join(WORDS[i] for i in ids[: -len(written)]) for ids, written in found]
    assert given == [
        "e",
        "<s> user a b </s> <s> assistant",
        "<s> user c </s> <s> assistant d </s> <s> assistant",
    ]
    ((ids, written),) = rows(
        generated_batches(writer(), 1, 4, prompts=["a b"], tokenizer=tokenizer())
    )
    assert ids == [5, 6, *written]


def test_with_a_template_and_no_prompts_every_row_reaches_an_answer():
    for batch in generated_batches(writer(), 32, 15, tokenizer=tokenizer(TEMPLATE)):
        for ids, labels in zip(batch["input_ids"].tolist(), batch["labels"].tolist()):
            end = ids.index(2)
            assert ids[:2] == [1, 3] and ids[end : end + 3] == [2, 1, 4] and end <= 7
            assert labels[end : end + 4] == [-100, -100, -100, ids[end + 3]]


def test_the_global_random_stream_gives_new_text_each_time():
    model = writer()
    first, second = (rows(generated_batches(model, 8, 8)) for _ in range(2))
    assert first != second


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("bert", {}, TypeError, "not a causal language model"),
        ("llama", {"prompts": "a"}, TypeError, "in a list"),
        ("llama", {"prompts": ["a"]}, TypeError, "need tokenizer="),
        ("llama", {"prompts": [[]]}, ValueError, "no token to start with"),
        ("gpt2", {"length": 10**6}, ValueError, "positions"),
    ],
)
def test_bad_input(name, options, error, message):
    with pytest.raises(error, match=message):
        generated_batches(hugging_face(name), **options)

"""The batches of TRL's SFTTrainer, in which a row may hold several documents."""

import pytest
import tokenizers
import torch
import transformers

from gpu_ewc.torch import diagonal_fisher

from .reference import assert_matches, loop

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")

WORDS = ["<pad>", "<eos>", *"abcdefghij"]
TEXTS = ["a b c d e f", "j i", "c c h a", "g", "b e h d f a j", "i d b", "e a g", "f h"]
LAYOUTS = {
    "defaults": {},
    "padding_free": {"padding_free": True, "max_length": None},
    "packing": {"packing": True, "max_length": 12},  # The texts fill three rows exactly.
}


def tokens(text):
    """The trainer ends each document with <eos>."""
    return torch.tensor([WORDS.index(word) for word in [*text.split(), "<eos>"]])


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<eos>"
    )


def llama():
    config = transformers.LlamaConfig(
        vocab_size=len(WORDS),
        hidden_size=16,
        intermediate_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.2,  # so that a token which sees another document changes a lot
    )
    return transformers.LlamaForCausalLM(config)


def trainer_of(model, folder, **layout):
    arguments = trl.SFTConfig(
        str(folder),
        use_cpu=True,
        per_device_train_batch_size=3,
        max_steps=1,
        learning_rate=0.01,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
        **layout,
    )
    data = datasets.Dataset.from_dict({"text": TEXTS})
    return trl.SFTTrainer(model, arguments, train_dataset=data, processing_class=tokenizer())


def expected(model, kind):
    """On a copy of the weights, since the trainer replaces the model's `forward`."""
    plain = llama()
    plain.load_state_dict(model.state_dict())
    documents = [
        (lambda m, ids=ids: m(ids[None]).logits[0, :-1], ids[1:]) for ids in map(tokens, TEXTS)
    ]
    return loop(plain, documents, kind)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_document_is_a_sample_before_and_after_bf16_training(layout, tmp_path):
    model = llama()
    trainer = trainer_of(model, tmp_path, **LAYOUTS[layout])
    rows = sum(len(batch["input_ids"]) for batch in trainer.get_train_dataloader())
    assert (rows == len(TEXTS)) == (layout == "defaults")

    for kind in "empirical", "exact":
        fisher = diagonal_fisher(model, trainer.get_train_dataloader(), kind=kind)
        assert fisher.info["samples"] == len(TEXTS)
        assert_matches(fisher, expected(model, kind))

    assert trainer.args.bf16
    trainer.train()  # From here on, the model runs under autocast.
    fisher = diagonal_fisher(model, trainer.get_train_dataloader(), kind="empirical")
    assert fisher.info["samples"] == len(TEXTS)
    assert_matches(fisher, expected(model, "empirical"), tolerance=0.05)


@pytest.mark.parametrize("layout", ["padding_free", "packing"])
def test_the_padding_of_a_packed_row_is_not_a_sample(layout, tmp_path):
    model = llama()
    trainer = trainer_of(model, tmp_path, **LAYOUTS[layout], pad_to_multiple_of=32)
    fisher = diagonal_fisher(model, trainer.get_train_dataloader(), kind="empirical")
    assert fisher.info["samples"] == len(TEXTS)
    assert_matches(fisher, expected(model, "empirical"))


def test_max_samples_counts_documents(tmp_path):
    model = llama()
    loader = trainer_of(model, tmp_path, **LAYOUTS["packing"]).get_train_dataloader()
    assert diagonal_fisher(model, loader, max_samples=5).info["samples"] == 5

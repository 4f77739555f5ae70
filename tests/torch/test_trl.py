"""The batches of TRL's SFTTrainer, in which a row may hold several documents."""

import copy

import pytest
import torch
import transformers

from gpu_ewc.torch import diagonal_fisher

from .reference import assert_matches, loop

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")
pytest.importorskip("PIL")

from . import multimodal  # noqa: E402
from .multimodal import WORDS, tokenizer  # noqa: E402

TEXTS = ["a b c d e f", "j i", "c c h a", "g", "b e h d f a j", "i d b", "e a g", "f h"]
LAYOUTS = {
    "defaults": {},
    "padding_free": {"padding_free": True, "max_length": None},
    "packing": {"packing": True, "max_length": 12},  # The texts fill three rows exactly.
}


def tokens(text):
    """The trainer ends each document with <eos>."""
    return torch.tensor([WORDS.index(word) for word in [*text.split(), "<eos>"]])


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


def trainer_of(model, folder, records=None, processor=None, **layout):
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
    data = datasets.Dataset.from_list(records or [{"text": text} for text in TEXTS])
    processor = processor or tokenizer()
    return trl.SFTTrainer(model, arguments, train_dataset=data, processing_class=processor)


def plain_copy(model):
    """The trainer replaces the model's `forward`, and only eager experts run in float64."""
    plain = type(model)(copy.deepcopy(model.config))
    plain.set_experts_implementation("eager")
    plain.load_state_dict(model.state_dict())
    return plain


def expected(model, kind):
    documents = [
        (lambda m, ids=ids: m(ids[None]).logits[0, :-1], ids[1:]) for ids in map(tokens, TEXTS)
    ]
    return loop(plain_copy(model), documents, kind)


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


def check_before_and_after_training(model, trainer, reference, samples):
    for tolerance in 1e-4, 0.1:
        fisher = diagonal_fisher(model, trainer.get_train_dataloader(), kind="empirical")
        assert fisher.info["samples"] == samples
        values = reference()
        for name in [name for name in values if name.endswith("k_proj.bias") and "vision" in name]:
            del fisher[name], values[name]  # Softmax cancels it, which leaves only rounding errors.
        assert_matches(fisher, values, tolerance)
        if tolerance < 0.1:
            trainer.train()  # From here on, the model runs under bfloat16 autocast.


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


EXPERTS = {
    "Mixtral": {"num_local_experts": 3},
    "Qwen3Moe": {"num_experts": 3, "moe_intermediate_size": 16, "head_dim": 8},
}


@pytest.mark.parametrize(
    ("name", "implementation", "router_logits", "layout"),
    [
        ("Mixtral", "grouped_mm", True, "packing"),
        ("Qwen3Moe", "eager", False, "defaults"),
        slow("Mixtral", "eager", False, "packing"),
        slow("Mixtral", "batched_mm", True, "defaults"),
        slow("Mixtral", "grouped_mm", False, "defaults"),
        slow("Qwen3Moe", "eager", True, "packing"),
        slow("Qwen3Moe", "batched_mm", False, "packing"),
        slow("Qwen3Moe", "grouped_mm", True, "defaults"),
    ],
)
def test_experts(name, implementation, router_logits, layout, tmp_path):
    options = EXPERTS[name] | {"num_experts_per_tok": 2, "output_router_logits": router_logits}
    config = getattr(transformers, f"{name}Config")(**multimodal.TEXT, **options)
    model = getattr(transformers, f"{name}ForCausalLM")(config)
    model.set_experts_implementation(implementation)
    trainer = trainer_of(model, tmp_path, **LAYOUTS[layout])
    check_before_and_after_training(
        model, trainer, lambda: expected(model, "empirical"), len(TEXTS)
    )


@pytest.mark.parametrize(
    "name", [x if x in ("gemma3", "qwen3_vl") else slow(x) for x in multimodal.MODELS]
)
def test_vision_language_models(name, tmp_path):
    model, processor = multimodal.MODELS[name][0]()
    records = multimodal.examples(name, ["a # b # c", "j i d e f", "# c h", "g # a", "b e h"])
    samples = multimodal.alone(processor, records)
    trainer = trainer_of(model, tmp_path, records, processor, remove_unused_columns=False)
    check_before_and_after_training(
        model, trainer, lambda: loop(plain_copy(model), samples), len(records)
    )


def test_a_vision_language_model_on_packed_text(tmp_path):
    """TRL packs only data that has no images."""
    model, processor = multimodal.MODELS["qwen2_5_vl"][0]()
    trainer = trainer_of(model, tmp_path, None, processor, **LAYOUTS["packing"])
    check_before_and_after_training(
        model, trainer, lambda: expected(model, "empirical"), len(TEXTS)
    )

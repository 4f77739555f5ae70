"""Tiny vision-language models, with their own processors."""

import numpy as np
import pytest
import tokenizers
import torch
import transformers as hf
from PIL import Image

SPECIAL = {
    "pad_token": "<pad>",
    "eos_token": "<eos>",
    "unk_token": "<unk>",
    "image_token": "<image>",
    "video_token": "<video>",
    "boi_token": "<boi>",
    "eoi_token": "<eoi>",
}
WORDS = [*SPECIAL.values(), *"abcdefghij"]
IMAGE, VIDEO, BEGIN, END = (WORDS.index(x) for x in ("<image>", "<video>", "<boi>", "<eoi>"))
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
# Large weights, so that a token which sees another document or image changes a lot.
TEXT = SIZES | {"vocab_size": 24, "num_hidden_layers": 1, "num_key_value_heads": 2}
TEXT |= {"initializer_range": 0.2, "pad_token_id": 0, "bos_token_id": None, "eos_token_id": 1}
VISION = SIZES | {"num_hidden_layers": 1, "image_size": 8, "patch_size": 4}
SQUARE = {"height": 8, "width": 8}


def tokenizer():
    vocabulary = {word: i for i, word in enumerate(WORDS)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    plain = {name: SPECIAL[name] for name in list(SPECIAL)[:3]}
    extra = {name: SPECIAL[name] for name in list(SPECIAL)[3:]}
    return hf.PreTrainedTokenizerFast(tokenizer_object=words, extra_special_tokens=extra, **plain)


def llava(kind="Llava", **options):
    config = getattr(hf, f"{kind}Config")(
        text_config=hf.LlamaConfig(**TEXT),
        vision_config=hf.CLIPVisionConfig(**VISION | {"num_hidden_layers": 2}),
        image_token_index=IMAGE,
        **options,
    )
    sizes = {"size": {"shortest_edge": 8}, "crop_size": SQUARE}
    processor = getattr(hf, f"{kind}Processor")(
        getattr(hf, f"{kind}ImageProcessorPil")(**sizes, **options),
        tokenizer(),
        patch_size=4,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
    )
    return getattr(hf, f"{kind}ForConditionalGeneration")(config), processor


def gemma3():
    config = hf.Gemma3Config(
        text_config=TEXT | {"head_dim": 8},
        vision_config=VISION | {"vision_use_head": False},
        mm_tokens_per_image=4,
        image_token_index=IMAGE,
        boi_token_index=BEGIN,
        eoi_token_index=END,
    )
    model = hf.Gemma3ForConditionalGeneration(config)
    torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.2)
    images = hf.Gemma3ImageProcessorPil(size=SQUARE)
    return model, hf.Gemma3Processor(images, tokenizer(), image_seq_length=4)


def idefics3():
    if isinstance(hf.Idefics3ImageProcessorPil, hf.utils.DummyObject):
        pytest.skip("In this version of transformers, the processor needs torchvision.")
    config = hf.Idefics3Config(
        text_config=TEXT | {"model_type": "llama"},
        vision_config=VISION,
        image_token_id=IMAGE,
        pad_token_id=0,
        scale_factor=2,
    )
    size = {"longest_edge": 8}
    images = hf.Idefics3ImageProcessorPil(size=size, max_image_size=size, do_image_splitting=False)
    processor = hf.Idefics3Processor(images, tokenizer(), image_seq_len=1)
    return hf.Idefics3ForConditionalGeneration(config), processor


def qwen(kind, **vision):
    class Processor(getattr(hf, f"{kind}Processor")):
        def check_argument_for_proper_class(self, name, argument):
            """There is no video processor, which would need torchvision."""

    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}
    vision |= {"hidden_size": 16, "intermediate_size": 16, "out_hidden_size": 16}
    config = getattr(hf, f"{kind}Config")(
        text_config=TEXT | {"rope_parameters": rope, "head_dim": 8},
        vision_config=vision | {"depth": 1, "num_heads": 2, "patch_size": 2},
        image_token_id=IMAGE,
        video_token_id=VIDEO,
        vision_start_token_id=BEGIN,
        vision_end_token_id=END,
    )
    images = hf.Qwen2VLImageProcessorPil(
        patch_size=2, size={"shortest_edge": 16, "longest_edge": 256}
    )
    return getattr(hf, f"{kind}ForConditionalGeneration")(config), Processor(images, tokenizer())


#: How to build each model and its processor, and what stands for an image in its texts.
MODELS = {
    "llava": (llava, "<image>"),
    "llava_next": (lambda: llava("LlavaNext", image_grid_pinpoints=[[8, 8], [8, 16]]), "<image>"),
    "gemma3": (gemma3, "<boi>"),
    "idefics3": (idefics3, "<image>"),
    "qwen2_5_vl": (lambda: qwen("Qwen2_5_VL", fullatt_block_indexes=[0]), "<boi><image><eoi>"),
    "qwen3_vl": (
        lambda: qwen("Qwen3VL", deepstack_visual_indexes=[0], num_position_embeddings=16),
        "<boi><image><eoi>",
    ),
}


def examples(name, texts):
    """Records of a dataset. Each # in a text is an image, and they are of different sizes."""
    random = np.random.default_rng(0)

    def image():
        shape = 8, 4 * int(random.integers(1, 5)), 3
        return Image.fromarray(random.integers(256, size=shape, dtype=np.uint8))

    return [
        {"text": text.replace("#", MODELS[name][1]), "images": [image() for x in text if x == "#"]}
        for text in texts
    ]


def encoded(processor, records, **options):
    images = [record["images"] for record in records]
    batch = processor(
        text=[record["text"] for record in records],
        images=images if any(images) else None,
        return_tensors="pt",
        padding=True,
        **options,
    )
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    return batch


def alone(processor, records):
    """The samples for `reference.loop`: each record is processed with no other."""

    def logits(model, fields):
        inputs = {k: x.double() if x.is_floating_point() else x for k, x in fields.items()}
        return model(**inputs, use_cache=False).logits[0, :-1]

    samples = []
    for record in records:
        fields = dict(encoded(processor, [record]))
        labels = fields.pop("labels")[0, 1:]
        samples.append((lambda model, fields=fields: logits(model, fields), labels))
    return samples

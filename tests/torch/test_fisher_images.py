"""Vision-language batches, in which image i need not belong to sample i."""

import functools

import pytest
import torch

from gpu_ewc.torch import diagonal_fisher

from .reference import assert_matches, loop

pytest.importorskip("PIL")

from . import multimodal

#: As many images as texts, but not one each. The third text starts with its image.
TEXTS = ["a # b # c", "j i d e f g h b a c d", "# c h", "g # a"]


def models(*quick):
    return [x if x in quick else pytest.param(x, marks=pytest.mark.slow) for x in multimodal.MODELS]


@functools.cache
def case(name):
    """A model, its processor, records, and their Fisher by the number of samples."""
    torch.manual_seed(0)
    model, processor = multimodal.MODELS[name][0]()
    records = multimodal.examples(name, TEXTS)
    samples = multimodal.alone(processor, records)
    return model, processor, records, {n: loop(model, samples[:n]) for n in (3, 4)}


def check(model, batch, expected, most):
    fisher = diagonal_fisher(model, [batch], kind="empirical", max_samples=most)
    assert fisher.info["samples"] == (most or 4)
    assert_matches(fisher, expected[most or 4])


@pytest.mark.parametrize(("side", "most"), [("left", None), ("right", 3)])
@pytest.mark.parametrize("name", models("llava", "idefics3", "qwen2_5_vl"))
def test_each_sample_has_its_own_images(device, name, side, most):
    model, processor, records, expected = case(name)
    check(
        model.to(device), multimodal.encoded(processor, records, padding_side=side), expected, most
    )


def test_a_model_that_has_never_run_collects_each_hidden_state_once():
    model, processor = multimodal.llava()
    records = multimodal.examples("llava", TEXTS)
    expected = {4: loop(model, multimodal.alone(processor, records))}
    check(model, multimodal.encoded(processor, records), expected, None)
    output = model.model.vision_tower(torch.zeros(1, 3, 8, 8), output_hidden_states=True)
    assert len(output.hidden_states) == 3


def packed(model, batch):
    """One row, with the images as the processor has listed them."""
    real = batch.pop("attention_mask").bool()
    positions = real.cumsum(1) - 1
    if "image_grid_thw" in batch:  # Time, height and width, after the text's own positions.
        names = "input_ids", "mm_token_type_ids", "image_grid_thw"
        axes, _ = model.model.get_rope_index(**{k: batch[k] for k in names}, attention_mask=real)
        positions = torch.cat([positions[None], axes])
    row = {k: x[real][None] if x.shape == real.shape else x for k, x in batch.items()}
    if row["pixel_values"].ndim == 5 and "image_sizes" not in row:
        row |= {k: x.flatten(0, 1)[None] for k, x in row.items() if k.startswith("pixel")}
    return row | {"position_ids": positions[..., real].unsqueeze(-2)}


@pytest.mark.parametrize("most", [None, 3])
@pytest.mark.parametrize("name", models("llava", "idefics3", "qwen2_5_vl"))
def test_each_packed_document_has_its_own_images(device, name, most):
    model, processor, records, expected = case(name)
    batch = packed(model, multimodal.encoded(processor, records))
    check(model.to(device), batch, expected, most)


def test_images_that_cannot_be_told_apart_stay_in_order_or_are_refused():
    """LLaVA-NeXT's images take different numbers of tokens, and here two of them touch."""
    model, processor = multimodal.MODELS["llava_next"][0]()
    records = multimodal.examples("llava_next", ["a ## b", "c d", "# e"])
    batch = multimodal.encoded(processor, records, padding_side="left")
    fisher = diagonal_fisher(model, [batch], kind="empirical", max_samples=2)
    assert_matches(fisher, loop(model, multimodal.alone(processor, records[:2])))
    with pytest.raises(ValueError, match=r"which images in .*pixel_values.* belong to which"):
        diagonal_fisher(model, [packed(model, batch)])

"""Kronecker curvature under LoRA and QLoRA, where nothing of a weight's size may exist."""

import copy

import pytest
import torch
import transformers as hf
from torch import nn, optim

from gpu_ewc.torch import EWC, kronecker_fisher
from gpu_ewc.transformers import EWCCallback

from .models import hugging_face
from .test_fisher import peak_bytes
from .test_kronecker import dense_penalty
from .test_lora import CASES, IDS, adapted, merged
from .training import shift, step

peft = pytest.importorskip("peft")


def effective(model):
    """Each weight by name, with peft's own formula for its change."""
    found = {}
    for prefix, layer in model.named_modules():
        prefix = prefix.removeprefix("base_model.model.").replace(".modules_to_save.default", "")
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            change = 0 if layer.merged else layer.get_delta_weight("default")
            found[f"{prefix}.weight"] = layer.weight + change
        for key, parameter in layer.named_parameters(recurse=False):
            found.setdefault(f"{prefix}.{key}".replace(".base_layer", ""), parameter)
    return found


def snapshot(model):
    return {name: weight.detach().clone() for name, weight in effective(model).items()}


def check(ewc, anchor, tied=None, **tolerances):
    now = effective(ewc.model)

    def change(name, lookup):
        name = name if lookup else (tied or {}).get(name, name)
        return now[name] - anchor[name]

    expected = ewc.ewc_lambda * dense_penalty(ewc.fisher, change)
    parameters = [p for p in ewc.model.parameters() if p.requires_grad]
    slopes = torch.autograd.grad(expected, parameters, materialize_grads=True) if parameters else ()
    ewc.model.zero_grad(), ewc.add_gradient()
    found = [torch.zeros_like(p) if p.grad is None else p.grad for p in parameters]
    torch.testing.assert_close(
        [ewc.penalty(), *found], [expected, *slopes], check_dtype=False, **tolerances
    )
    ewc.model.zero_grad()
    assert expected > 0


def protected(model, batch=IDS):
    ewc = EWC(model, 7.0, curvature="kronecker", rank=3)
    ewc.consolidate([batch], kind="exact")
    return ewc, snapshot(model)


@pytest.mark.parametrize("trained_before", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_the_penalty_is_that_of_the_merged_model(device, name, trained_before):
    model, batch = adapted(name, device)
    if trained_before:
        shift(model)
    ewc, anchor = protected(model, batch)
    own, whole = (kronecker_fisher(m, [batch], kind="exact").blocks for m in (model, merged(model)))
    outputs = {block.name: factors.outputs.dense() for block, factors in whole.items()}
    for block, factors in own.items():
        torch.testing.assert_close(factors.outputs.dense(), outputs[block.name])
    assert ewc.penalty() == 0 and all("classifier" in key for key in ewc.anchor)
    shift(model)
    check(ewc, anchor)


@pytest.mark.parametrize("name", ["gpt2", "bert classifier"])
def test_a_trained_bias_and_a_base_that_starts_to_train(name):
    model, _ = adapted(name, bias="lora_only")
    ewc, anchor = protected(model)
    shift(model), check(ewc, anchor)
    for layer in (m for m in model.modules() if isinstance(m, peft.tuners.lora.LoraLayer)):
        layer.weight.requires_grad_()
    check(ewc, anchor), shift(model), check(ewc, anchor)


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize("targets", [["wte"], ["lm_head"], ["wte", "lm_head"]])
def test_adapters_on_a_tied_embedding_or_head(targets):
    model, _ = adapted("gpt2", target_modules=targets, fan_in_fan_out=False)
    with pytest.raises(TypeError, match=r'tied.*curvature="kronecker"'):
        EWC(model, 1.0)
    shift(model)
    ewc, anchor = protected(model)
    shift(model)
    check(ewc, anchor, {"transformer.wte.weight": "lm_head.weight"})


def wrapped(base):
    return peft.get_peft_model(base, peft.LoraConfig(r=2, lora_alpha=6, **CASES["llama"]))


@pytest.mark.parametrize("trains_on", [False, True])
def test_merging_between_tasks_changes_nothing(tmp_path, trains_on):
    base = hugging_face("llama").double().eval()
    model = wrapped(base)
    shift(model)
    ewc = EWC(base, 7.0, curvature="kronecker", rank=3)
    ewc.consolidate([IDS]), ewc.save(tmp_path / "ewc")
    anchor = snapshot(base)
    if trains_on:
        shift(model)
    before = ewc.penalty()
    for change in model.merge_adapter, model.unmerge_adapter, model.merge_and_unload:
        change()
        torch.testing.assert_close(ewc.penalty(), before)
    shift(wrapped(base))
    check(ewc, anchor)
    assert not ewc.anchor
    loaded = EWC(base, 0.0)
    if trains_on:
        with pytest.raises(ValueError, match="not the one that was consolidated"):
            loaded.load(tmp_path / "ewc")
        ewc.save(tmp_path / "ewc")
    loaded.load(tmp_path / "ewc")
    check(loaded, anchor)


def test_a_whole_models_state_lets_go_of_the_weights_that_get_adapters():
    base = hugging_face("llama").double().eval()
    fisher, (ewc, anchor) = kronecker_fisher(base, [IDS], kind="exact", rank=3), protected(base)
    shift(model := wrapped(base))
    check(ewc, anchor)
    assert "model.embed_tokens.weight" not in ewc.anchor
    given = EWC(model, 7.0, curvature="kronecker", rank=3)
    given.consolidate(fisher=fisher)
    assert len(given.fisher.blocks) == 3 and not given.anchor


@pytest.mark.parametrize("strength", [1e3, 1e9])
def test_sgd_is_stable(strength):
    model, _ = adapted("gpt2")
    ewc, _ = protected(model.float())
    ewc.ewc_lambda = strength
    shift(model)
    ewc.attach(optimizer := optim.SGD(model.parameters(), 0.1, momentum=0.9))
    start = ewc.penalty()
    for _ in range(30):
        step(optimizer, model(IDS, labels=IDS).loss)
    assert ewc.penalty() < start / 2


def test_nothing_of_a_weights_size_is_formed():
    layers = nn.Sequential(nn.Linear(3000, 3000, bias=False), nn.Tanh(), nn.Linear(3000, 3))
    model, x = (
        peft.get_peft_model(layers, peft.LoraConfig(target_modules=["0"])),
        torch.randn(8, 3000),
    )
    ewc, optimizer = EWC(model, 1.0, curvature="kronecker", rank=8), optim.SGD(model.parameters())

    def run():
        ewc.attach(optimizer)
        for _ in range(2):
            ewc.consolidate([x]), step(optimizer, model(x).sum() + ewc.penalty()), ewc.report()

    assert peak_bytes(run) < 3000 * 3000 * 4 / 3


def small(dtype=torch.float32, **options):
    base, x = nn.Sequential(nn.Linear(32, 32, bias=False)).to(dtype), torch.randn(9, 32).to(dtype)
    config = peft.LoraConfig(r=2, target_modules=["0"], **options)
    model, ewc = peft.get_peft_model(base, config), EWC(base, 1.0, curvature="kronecker")
    ewc.consolidate([x])
    return model, ewc, config, x


def test_a_base_that_is_put_back_or_changed_in_place_is_noticed():
    model, ewc, _, _ = small()
    anchor = ewc.model[0].weight.detach().clone()
    shift(model)
    weight = model.merge_and_unload()[0].weight
    assert ewc.penalty() > 1e-4
    weight.copy_(anchor)
    assert ewc.penalty() == 0
    weight.normal_()
    with pytest.raises(ValueError, match="not the one that was consolidated"):
        ewc.penalty()


def test_a_change_that_could_be_rounding_is_not_silent():
    model, ewc, config, _ = small(torch.bfloat16)
    state = ewc.state_dict()
    shift(model, 0.001)
    peft.get_peft_model(model.merge_and_unload(), config)
    with pytest.warns(UserWarning, match="cannot follow"):
        ewc.load_state_dict(state)


@pytest.mark.parametrize("start", ["pissa", "olora"])
def test_merging_and_then_adapters_that_are_taken_out_of_the_base(start):
    model, ewc, config, x = small(init_lora_weights=start)
    shift(model)
    ewc.consolidate([x])
    peft.get_peft_model(model.merge_and_unload(), config)
    assert ewc.penalty() < 1e-3  # OLoRA's adapters are large, and so is their rounding.


# ---- QLoRA


def quantised(folder, bits):
    pytest.importorskip("bitsandbytes")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2}
    config = hf.LlamaConfig(vocab_size=11, num_hidden_layers=1, initializer_range=0.1, **sizes)
    hf.LlamaForCausalLM(config).save_pretrained(folder)
    options = hf.BitsAndBytesConfig(**{f"load_in_{bits}bit": True}, bnb_4bit_quant_type="nf4")
    return hf.LlamaForCausalLM.from_pretrained(
        folder, quantization_config=options, device_map="cpu"
    )


def with_adapters(base):
    return peft.get_peft_model(
        base, peft.LoraConfig(r=2, lora_alpha=6, target_modules="all-linear")
    )


def changes(model):
    layers = ((n, m) for n, m in model.named_modules() if isinstance(m, peft.tuners.lora.LoraLayer))
    return {f"{name}.weight": layer.get_delta_weight("default") for name, layer in layers}


@pytest.mark.filterwarnings("ignore:(MatMul8bitLt|Merge lora)")
@pytest.mark.parametrize("bits", [4, 8])
def test_qlora_over_two_tasks(tmp_path, bits):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    base = quantised(tmp_path, bits)
    plain = copy.deepcopy(base).dequantize().float().requires_grad_()
    model, ewc = with_adapters(base), EWC(base, 7.0, curvature="kronecker", rank=200)
    with pytest.raises(TypeError, match=r'quantised.*curvature="kronecker"'):
        EWC(model, 1.0)
    ewc.consolidate([IDS], kind="exact")
    expected = kronecker_fisher(plain, [IDS], kind="exact", rank=200).blocks
    assert len(ewc.fisher.blocks) == 7 and not ewc.anchor
    for block, factors in ewc.fisher.blocks.items():
        for ours, theirs in zip(factors, expected[block]):
            error = (ours.dense() - theirs.dense()).norm() / theirs.dense().norm()
            assert error < (0.15 if bits == 8 else 0.03)

    for merges in False, True:
        anchor = {name: change.detach() for name, change in changes(base).items()}
        trainable = [p for p in model.parameters() if p.requires_grad]
        with ewc.attach(
            optimizer := bitsandbytes.optim.AdamW8bit(trainable, 0.02, min_8bit_size=1)
        ):
            for _ in range(3):
                step(optimizer, model.train()(IDS, labels=IDS).loss)
        moved = {name: change - anchor[name] for name, change in changes(base).items()}
        expected = 7 * dense_penalty(ewc.fisher, lambda name, _, moved=moved: moved[name])
        torch.testing.assert_close(ewc.penalty(), expected.float(), rtol=1e-3, atol=0)
        ewc.consolidate([IDS])
        if merges:
            model = with_adapters(model.merge_and_unload())
        assert ewc.penalty() < 1e-6 * expected


def test_qlora_under_a_budget(tmp_path):
    model, ids = with_adapters(quantised(tmp_path, 4)), torch.randint(11, (2, 16, 6))
    (ewc := EWC(model, budget=0.02)).consolidate(ids[0].split(8))
    ewc.attach(optimizer := optim.Adam([p for p in model.parameters() if p.requires_grad], 1e-3))
    for _ in range(160):
        step(optimizer, model.train()(ids[1], labels=ids[1]).loss)
    assert 0.005 < ewc.drift() < 0.03  # The steering has few samples here.


def test_the_trainer_resumes_with_qlora(tmp_path):
    def train(resume):
        torch.manual_seed(0)
        model = with_adapters(quantised(tmp_path / "base", 4))
        ewc = EWC(model, 100.0, curvature="kronecker", rank=4)
        if not resume:
            ewc.consolidate([IDS])
        arguments = hf.TrainingArguments(
            tmp_path, max_steps=4, save_steps=2, learning_rate=0.01, use_cpu=True, report_to=[]
        )
        data = [{"input_ids": row, "labels": row} for row in IDS]
        trainer = hf.Trainer(model, arguments, train_dataset=data, callbacks=[EWCCallback(ewc)])
        trainer.train(resume and str(tmp_path / "checkpoint-2"))
        return ewc.penalty()

    assert train(None) == train(True) > 0

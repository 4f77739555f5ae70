import copy

import pytest
import torch
from torch import nn, optim

from gpu_ewc.torch import EWC, AdamW, diagonal_fisher

from .models import hugging_face
from .reference import assert_matches
from .test_fisher import peak_bytes
from .training import shift, step

peft = pytest.importorskip("peft")

IDS = torch.randint(2, 11, (4, 5), generator=torch.Generator().manual_seed(0))
CASES = {
    "gpt2": {"target_modules": ["c_attn", "c_fc"], "fan_in_fan_out": True, "lora_dropout": 0.5},
    "llama": {"target_modules": ["q_proj", "embed_tokens"], "use_rslora": True},
    "bert classifier": {"target_modules": ["query"], "modules_to_save": ["classifier"]},
    "resnet": {"target_modules": ["convolution"]},
}


def adapted(name="llama", device="cpu", **changes):
    base = hugging_face(name).double().eval()
    config = peft.LoraConfig(r=2, lora_alpha=6, **CASES[name] | changes)
    batch = torch.randn(4, 3, 16, 16) if name == "resnet" else IDS
    return peft.get_peft_model(base, config).to(device).eval(), batch


def merged(model):
    return copy.deepcopy(model).merge_and_unload().requires_grad_()


def merged_penalty(model, ewc):
    """Differentiable, through peft's own formula for each layer's change."""
    weights = {
        name.removeprefix("base_model.model.") + ".weight": layer.weight
        + layer.get_delta_weight("default")
        for name, layer in model.named_modules()
        if isinstance(layer, peft.tuners.lora.LoraLayer)
    }
    if "classifier.weight" in ewc.fisher:
        head = model.classifier.modules_to_save["default"]
        weights |= {"classifier.weight": head.weight, "classifier.bias": head.bias}
    assert weights.keys() == ewc.fisher.keys()
    terms = ((ewc.fisher[n] * (w - ewc.anchor[n]) ** 2).sum() for n, w in weights.items())
    return ewc.ewc_lambda / 2 * sum(terms)


@pytest.mark.parametrize("name", CASES)
def test_the_penalty_is_that_of_the_merged_model(device, name):
    model, batch = adapted(name, device)
    shift(model)
    ewc, whole = EWC(model, 7.0), merged(model)
    ewc.consolidate([batch], kind="exact")
    expected = diagonal_fisher(whole, [batch], kind="exact")
    assert_matches(ewc.fisher, {key: expected[key].cpu() for key in ewc.fisher})
    torch.testing.assert_close(ewc.anchor, {key: whole.get_parameter(key) for key in ewc.anchor})
    shift(model)
    trainable = [p for p in model.parameters() if p.requires_grad]
    ours, theirs = ewc.penalty(), merged_penalty(model, ewc)
    torch.testing.assert_close(ours, theirs)
    slopes = torch.autograd.grad(3 * theirs, trainable)
    torch.testing.assert_close(torch.autograd.grad(3 * ours, trainable), slopes)
    ewc.add_gradient()
    torch.testing.assert_close(tuple(3 * p.grad for p in trainable), slopes)
    assert sum(row.penalty for row in ewc.report()) == pytest.approx(ours.item())


def test_a_base_models_fisher_and_state_fit(tmp_path):
    base = hugging_face("llama").double()
    fisher, before = diagonal_fisher(base, [IDS], kind="exact"), EWC(base, 2.0)
    before.consolidate(fisher=fisher)
    model = peft.get_peft_model(base, peft.LoraConfig(r=2, **CASES["llama"]))
    after = EWC(model, 2.0)
    after.consolidate(fisher=fisher)
    assert (len(after.fisher), after.penalty()) == (3, 0)
    shift(model)
    torch.testing.assert_close(before.penalty(), after.penalty())
    after.save(tmp_path / "state")
    on_merged = EWC(merged(model), 0.0)
    on_merged.load(tmp_path / "state")
    torch.testing.assert_close(on_merged.penalty(), after.penalty())
    model.merge_and_unload()
    torch.testing.assert_close(on_merged.penalty(), after.penalty())


@pytest.mark.parametrize("fused", [False, True])
def test_training_equals_the_penalised_loss(fused):
    model, _ = adapted()
    ewc = EWC(model, 5.0)
    ewc.consolidate([IDS])
    twin = copy.deepcopy(model)
    ours = (
        AdamW(model.parameters(), 0.01, ewc=ewc) if fused else optim.AdamW(model.parameters(), 0.01)
    )
    theirs = optim.AdamW(twin.parameters(), 0.01)
    ewc.attach(ours)
    for _ in range(3):
        step(ours, model(IDS).logits.square().mean())
        step(theirs, twin(IDS).logits.square().mean() + merged_penalty(twin, ewc))
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_sgd_is_stable_at_any_strength():
    model, _ = adapted()
    ewc = EWC(model, 1e9)
    ewc.consolidate([IDS])
    shift(model)
    before = ewc.penalty()
    ewc.attach(optimizer := optim.SGD(model.parameters(), 0.1))
    for _ in range(30):
        step(optimizer, model(IDS).logits.square().mean())
    assert ewc.penalty() < before / 10


def test_one_layers_product_exists_at_a_time():
    layers = nn.Sequential(*(nn.Linear(300, 300) for _ in range(8)))
    model = peft.get_peft_model(layers, peft.LoraConfig(r=2, target_modules=list("01234567")))
    ewc = EWC(model, 1.0)
    ewc.consolidate([torch.randn(2, 300)])
    for call in ewc.add_gradient, lambda: ewc.penalty().backward():
        assert peak_bytes(call) < 1.5 * 4 * 300 * 300


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (peft.LoraConfig(use_dora=True), "DoRA"),
        (peft.LoraConfig(lora_bias=True, target_modules=["c_attn"]), "lora_bias"),
        (peft.LoraConfig(target_modules=["wte"]), "tied to another weight"),
        (peft.IA3Config(), "ia3"),
        (peft.AdaLoraConfig(total_step=9), "adalora"),
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "PromptTuning"),
    ],
)
def test_other_adapters_are_refused_by_name(config, message):
    with pytest.raises(TypeError, match=message):
        EWC(peft.get_peft_model(hugging_face("gpt2"), config), 1.0)

"""Small models, many of them built to trip a Fisher estimator up."""

import torch
import transformers as hf
from torch import nn
from torch.nn import functional
from torch.nn.utils.parametrizations import weight_norm
from torch.utils.checkpoint import checkpoint


class Net(nn.Module):
    """A model from a function of (self, x), and its members."""

    def __init__(self, run, **members):
        super().__init__()
        self.run = run
        for name, member in members.items():
            setattr(self, name, nn.Parameter(member) if torch.is_tensor(member) else member)

    def forward(self, x):
        return self.run(self, x)


def mlp(inputs=6, hidden=8, classes=3):
    layers = nn.Linear(inputs, hidden), nn.ReLU(inplace=True), nn.Dropout(0.3)
    return nn.Sequential(*layers, nn.Linear(hidden, classes))


def shaken(model):
    """Move biases, gains and running statistics off the defaults that would hide a mistake."""
    with torch.no_grad():
        for tensor in [*model.parameters(), *model.buffers()]:
            if tensor.is_floating_point() and tensor.ndim <= 1:
                tensor.add_(0.3 * torch.rand_like(tensor))
    return model


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return functional.linear(x, weight)

    @staticmethod
    def backward(ctx, delta):
        x, weight = ctx.saved_tensors
        return delta @ weight, delta.flatten(0, -2).T @ x.flatten(0, -2)


def experts(self, x):
    flat = x.flatten(0, 1)
    gates, out = self.gate(flat).softmax(1), torch.zeros_like(flat)
    for k, expert in enumerate([self.a, self.b]):
        (chosen,) = (gates.argmax(1) == k).nonzero(as_tuple=True)
        out = out.index_add(0, chosen, expert(flat[chosen]) * gates[chosen, k, None])
    return out.view_as(x)


def sorted_rows(self, x):
    order = x.detach().sum((1, 2)).argsort()
    return self.a(x[order])[order.argsort()]


def add_in_place(self, x):
    x = x * 2
    x.add_(self.p)
    return x


def in_checkpoint(reentrant):
    def run(self, x):
        def block(x):
            return self.a(x).tanh() @ self.a.weight.T * self.p.exp()

        return checkpoint(block, x, use_reentrant=reentrant)

    return Net(run, a=nn.Linear(4, 4), p=torch.randn(4))


def channels(layer):
    return Net(lambda s, x: s.a(x.mT).mT, a=layer)


def linear(run, **more):
    return Net(run, a=nn.Linear(4, 4), **more)


def positions(run):
    return Net(lambda s, x: run(x, s.a(torch.arange(4, device=x.device))), a=nn.Embedding(6, 4))


#: Blocks from and to [samples, 4, 4], and whether fast rules must serve all of their parameters.
BLOCKS = {
    "linear": (lambda: nn.Linear(4, 4), True),
    "GPT-2 Conv1D": (lambda: hf.pytorch_utils.Conv1D(4, 4), True),
    "layer norm": (lambda: nn.LayerNorm(4), True),
    "wide layer norm": (lambda: nn.LayerNorm((4, 4)), True),
    "rms norm": (lambda: nn.RMSNorm(4), True),
    "Gemma norm": (lambda: Net(lambda s, x: x * (1.0 + s.p.to(x.dtype)), p=torch.randn(4)), True),
    "group norm": (lambda: channels(nn.GroupNorm(2, 4)), True),
    "batch norm": (lambda: channels(nn.BatchNorm1d(4)), True),
    "conv1d": (lambda: channels(nn.Conv1d(4, 4, 2, padding="same", dilation=3, groups=2)), True),
    "circular": (lambda: channels(nn.Conv1d(4, 4, 3, padding=1, padding_mode="circular")), True),
    "used twice": (lambda: linear(lambda s, x: s.a(s.a(x).tanh())), True),
    "transposed too": (lambda: linear(lambda s, x: s.a(x) @ s.a.weight + x @ s.a.weight.T), True),
    "weight as a gain": (
        lambda: linear(lambda s, x: s.a(x) * s.a.weight + s.a.bias[:, None]),
        True,
    ),
    "flattened": (lambda: linear(lambda s, x: s.a(x.flatten(0, 1)).view_as(x)), True),
    "time-major": (lambda: linear(lambda s, x: s.a(x.transpose(0, 1)).transpose(0, 1)), True),
    "flat time-major": (
        lambda: linear(
            lambda s, x: s.a(x.transpose(0, 1).flatten(0, 1)).view(4, -1, 4).swapaxes(0, 1)
        ),
        True,
    ),
    "folded frames": (
        lambda: Net(lambda s, x: s.a(x.reshape(-1, 1, 4)).view_as(x), a=nn.Conv1d(1, 1, 3, 1, 1)),
        True,
    ),
    "positions": (lambda: positions(torch.add), True),
    "in place": (lambda: Net(add_in_place, p=torch.randn(1, 4, 4)), True),
    "scalar": (lambda: Net(lambda s, x: s.p * x, p=torch.tensor(0.7)), True),
    "scaled positions": (lambda: positions(lambda x, p: x + p.mul_(3)), False),
    "shared rows": (lambda: linear(lambda s, x: x + s.a(torch.eye(4).to(x))), False),
    "reversed": (lambda: linear(lambda s, x: s.a(x.flip(0)).flip(0)), False),
    "sorted": (lambda: linear(sorted_rows), False),
    "used outside": (lambda: linear(lambda s, x: s.a(x) * s.a.weight.sum().cos()), False),
    "custom function": (lambda: linear(lambda s, x: s.a(Scale.apply(x, s.a.weight))), False),
    "weight norm": (lambda: weight_norm(nn.Linear(4, 4)), False),
    "prelu": (nn.PReLU, False),
    "experts": (lambda: linear(experts, b=nn.Linear(4, 4), gate=nn.Linear(4, 2)), False),
    "lstm": (
        lambda: Net(lambda s, x: s.a(x)[0], a=nn.LSTM(4, 4, 2, batch_first=True, dropout=0.5)),
        False,
    ),
    "attention": (lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), False),
    "checkpoint": (lambda: in_checkpoint(False), False),
    "reentrant checkpoint": (lambda: in_checkpoint(True), False),
}


def classifier(*names):
    blocks = [nn.Sequential(BLOCKS[name][0](), nn.Tanh()) for name in names]
    return shaken(nn.Sequential(nn.Linear(5, 4), *blocks, nn.Flatten(), nn.Linear(16, 3)))


_SMALL = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
_TEXT = {**_SMALL, "vocab_size": 11, "intermediate_size": 24, "initializer_range": 0.2}
_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1}
_BART = {f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in
         {"layers": 1, "ffn_dim": 24, "attention_heads": 2}.items()}  # fmt: skip
_BART |= {"vocab_size": 11, "d_model": 16, "init_std": 0.2, **_IDS}
HUGGING_FACE = {
    "gpt2": lambda: hf.GPT2LMHeadModel(
        hf.GPT2Config(vocab_size=11, n_embd=16, n_layer=2, n_head=2, initializer_range=0.2, **_IDS)
    ),
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**_TEXT, num_key_value_heads=1)),
    "gemma": lambda: hf.GemmaForCausalLM(
        hf.GemmaConfig(**_TEXT, num_key_value_heads=1, head_dim=8)
    ),
    "opt": lambda: hf.OPTForCausalLM(
        hf.OPTConfig(**_SMALL, vocab_size=11, ffn_dim=8, init_std=0.2)
    ),
    "mixtral": lambda: hf.MixtralForCausalLM(
        hf.MixtralConfig(
            **_TEXT, num_key_value_heads=1, num_local_experts=3, experts_implementation="eager"
        )
    ),
    "bert": lambda: hf.BertForMaskedLM(hf.BertConfig(**_TEXT)),
    "roberta": lambda: hf.RobertaForTokenClassification(hf.RobertaConfig(**_TEXT, num_labels=11)),
    "unshifted": lambda: hf.BartForCausalLM(hf.BartConfig(**_BART)),
    "bart": lambda: hf.BartForConditionalGeneration(hf.BartConfig(**_BART)),
    "t5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(
            vocab_size=11, d_model=16, d_kv=4, d_ff=8, num_layers=1, decoder_start_token_id=0
        )
    ),
    "bert classifier": lambda: hf.BertForSequenceClassification(hf.BertConfig(**_TEXT)),
    "llama classifier": lambda: hf.LlamaForSequenceClassification(hf.LlamaConfig(**_TEXT, **_IDS)),
    "vit": lambda: hf.ViTForImageClassification(
        hf.ViTConfig(**_SMALL, intermediate_size=24, image_size=16, patch_size=8, num_labels=3)
    ),
    "resnet": lambda: hf.ResNetForImageClassification(
        hf.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1], num_labels=3)
    ),
    "convnext": lambda: hf.ConvNextForImageClassification(
        hf.ConvNextConfig(num_stages=2, hidden_sizes=[4, 8], depths=[1, 1], num_labels=3)
    ),
}
CAUSAL = "gpt2", "llama", "gemma", "opt", "mixtral"


def hugging_face(name):
    return shaken(HUGGING_FACE[name]())

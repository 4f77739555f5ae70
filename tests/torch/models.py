"""Small models, many of them built to trip a Fisher estimator up."""

import torch
import transformers as hf
from torch import nn
from torch.nn import functional
from torch.nn.utils import prune, rnn
from torch.nn.utils.parametrizations import spectral_norm, weight_norm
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


def weights(run, *shape):
    return Net(lambda s, x: run(s.p, x), p=torch.randn(shape) / 2)


def steps_of(x):
    return torch.arange(x.shape[1], device=x.device)


def relative_bias(table, x):
    steps = steps_of(x)
    bias = functional.embedding(steps - steps[:, None] + 3, table, 1).permute(2, 0, 1)[None]
    heads = x.unflatten(2, (2, 2)).transpose(1, 2)
    mixed = functional.scaled_dot_product_attention(heads, heads, heads, bias)
    return mixed.transpose(1, 2).flatten(2)


def stacked_experts(stack, x):
    flat = x.flatten(0, 1)
    out = torch.zeros_like(flat)
    for k, matrix in enumerate(stack):
        (chosen,) = (flat[:, k] > 0).nonzero(as_tuple=True)
        out = out.index_add(0, chosen, functional.linear(flat[chosen], matrix))
    return out.view_as(x)


def recurrent(kind, *args, **options):
    return Net(lambda s, x: s.a(x)[0], a=kind(4, *args, batch_first=True, **options))


def packed(kind):
    def run(self, x):
        lengths = 1 + (x[:, 0, :3] > 0).sum(1).cpu()
        states, last = self.a(rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False))
        last = torch.cat(list(sum(last) if kind is nn.LSTM else last), 1)
        return rnn.pad_packed_sequence(states, True, total_length=4)[0] + last[:, None]

    return Net(run, a=kind(4, 2, bidirectional=True))


def first_state(self, x):
    return self.a(x, tuple(p.expand(1, len(x), 4).contiguous() for p in self.p))[0]


def cells(self, x):
    a, b, states = None, None, []
    for step in x.unbind(1):
        a = self.a(step, a)
        states.append(self.c(step, b := self.b(a[0], b)))
    return torch.stack(states, 1)


def attention(inputs, **options):
    layer = nn.MultiheadAttention(4, 2, batch_first=True, **options)
    return Net(lambda s, x: s.a(*inputs(x))[0], a=layer)


#: Blocks from and to [samples, 4, 4], and whether fast rules must serve all of their parameters.
BLOCKS = {
    "linear": (lambda: nn.Linear(4, 4), True),
    "GPT-2 Conv1D": (
        lambda: Net(lambda s, x: s.a(x.contiguous()), a=hf.pytorch_utils.Conv1D(4, 4)),
        True,
    ),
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
    "scaled positions": (lambda: positions(lambda x, p: x + p.mul_(3)), True),
    "time-major positions": (
        lambda: positions(lambda x, p: (x.transpose(0, 1) + p[:, None]).transpose(0, 1)),
        True,
    ),
    "sliced table": (lambda: weights(lambda p, x: x + p[:, 1:5], 1, 6, 4), True),
    "strided table": (lambda: weights(lambda p, x: x + p[::2], 8, 4), True),
    "overlapping slices": (lambda: weights(lambda p, x: (x @ p[:4]).tanh() @ p[2:].T, 6, 4), True),
    "indexed by data": (lambda: weights(lambda p, x: x + p[(x > 0).sum(2) - 2], 5, 4), True),
    "scaled large table": (lambda: weights(lambda p, x: x + 2 * p[steps_of(x) * 3], 40, 4), True),
    "lstm on embeddings": (
        lambda: Net(
            lambda s, x: x + s.a(s.b((x > 0).sum(2)))[0],
            a=nn.LSTM(4, 4, batch_first=True),
            b=nn.Embedding(5, 4),
        ),
        True,
    ),
    "looked-up bias": (lambda: weights(lambda p, x: x + p[(x > 0).sum(2)], 5, 1), True),
    "vector indexed": (lambda: weights(lambda p, x: x * p[(x > 0).long()], 2), True),
    "relative bias": (lambda: weights(relative_bias, 7, 2), True),
    "class token": (
        lambda: weights(lambda p, x: torch.cat([p.repeat(len(x), 1, 1), x[:, 1:]], 1), 1, 1, 4),
        True,
    ),
    "log_std": (lambda: weights(lambda p, x: (x - p) ** 2 / (2 * p.exp()) - p, 4), True),
    "sliced scale": (lambda: weights(lambda p, x: x * p[:4].exp(), 6), True),
    "exponent": (lambda: weights(lambda p, x: (x.abs() + 1) ** p.sigmoid(), 4), True),
    "chosen": (lambda: weights(lambda p, x: torch.where(x > 0, x, p).lerp(x, p.tanh()), 4), True),
    "low rank": (lambda: weights(lambda p, x: x @ (p[:4] @ p[4:].T), 8, 2), True),
    "pruned": (lambda: prune.random_unstructured(nn.Linear(4, 4), "weight", 0.3), True),
    "weight norm": (lambda: weight_norm(nn.Linear(4, 4)), True),
    "spectral norm": (lambda: channels(spectral_norm(nn.Conv1d(4, 4, 3, padding=1))), True),
    "used outside": (lambda: linear(lambda s, x: s.a(x) * s.a.weight.sum().cos()), True),
    "prelu": (lambda: nn.PReLU(4), True),
    "instance norm": (lambda: nn.InstanceNorm1d(4, affine=True), True),
    "transposed conv": (
        lambda: channels(nn.ConvTranspose1d(4, 4, 2, 1, 2, 1, 2, dilation=3)),
        True,
    ),
    "reversed": (lambda: linear(lambda s, x: s.a(x.flip(0)).flip(0)), True),
    "sorted": (lambda: linear(sorted_rows), True),
    "experts": (lambda: linear(experts, b=nn.Linear(4, 4), gate=nn.Linear(4, 2)), True),
    "stacked experts": (lambda: weights(stacked_experts, 3, 4, 4), True),
    "dense experts": (
        lambda: weights(
            lambda p, x: (x.reshape(-1, 4).repeat(2, 1, 1) @ p).tanh().sum(0).view_as(x), 2, 4, 4
        ),
        True,
    ),
    "lstm": (lambda: recurrent(nn.LSTM, 4, 2, dropout=0.5), True),
    "projected lstm": (lambda: recurrent(nn.LSTM, 3, 2, proj_size=2, bidirectional=True), True),
    "gru": (lambda: recurrent(nn.GRU, 2, 2, bidirectional=True), True),
    "rnn": (lambda: recurrent(nn.RNN, 4, bias=False), True),
    "relu rnn": (lambda: recurrent(nn.RNN, 4, nonlinearity="relu"), True),
    "packed lstm": (lambda: packed(nn.LSTM), True),
    "packed gru": (lambda: packed(nn.GRU), True),
    "learnt first state": (
        lambda: Net(first_state, a=nn.LSTM(4, 4, batch_first=True), p=torch.randn(2, 1, 1, 4)),
        True,
    ),
    "cells": (
        lambda: Net(cells, a=nn.LSTMCell(4, 4), b=nn.GRUCell(4, 4), c=nn.RNNCell(4, 4, False)),
        True,
    ),
    "attention": (lambda: nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), True),
    "cross attention": (lambda: attention(lambda x: (x, *[x[:, 1:].tanh()] * 2)), True),
    "three inputs": (lambda: attention(lambda x: (x, x.tanh(), x.cos()), add_bias_kv=True), True),
    "other widths": (
        lambda: attention(lambda x: (x, x[..., :3], x[..., 2:]), kdim=3, vdim=2),
        True,
    ),
    "checkpoint": (lambda: in_checkpoint(False), True),
    "reentrant checkpoint": (lambda: in_checkpoint(True), True),
    "shared rows": (lambda: linear(lambda s, x: x + s.a(torch.eye(4).to(x))), False),
    "custom function": (lambda: linear(lambda s, x: s.a(Scale.apply(x, s.a.weight))), False),
    "bilinear": (lambda: Net(lambda s, x: s.a(x, x), a=nn.Bilinear(4, 4, 4)), False),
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

"""A model for each common kind of layer, with random weights and random batches."""

import dataclasses
import functools
from collections.abc import Callable
from itertools import pairwise

import torch
import transformers
from torch import nn
from torch.distributions import Categorical, Normal
from torch.nn import functional

from .models import mlp

WIDTH = 256


def log_likelihoods(logits, labels):
    """One value for each sample: the sum over its positions."""
    each = functional.cross_entropy(logits.flatten(0, -2), labels.flatten(), reduction="none")
    return -each.view(len(labels), -1).sum(1)


def of_classes(model, batch):
    return log_likelihoods(model(batch[0]), batch[1])


def of_next_tokens(model, batch):
    logits = model(batch["input_ids"], use_cache=False).logits
    # Shifting the labels spares a copy of the logits.
    return log_likelihoods(logits, functional.pad(batch["labels"][:, 1:], (0, 1), value=-100))


def of_decoded_tokens(model, batch):
    inputs = {key: value for key, value in batch.items() if key != "labels"}
    return log_likelihoods(model(**inputs, use_cache=False).logits, batch["labels"])


def of_pixels(model, batch):
    return -functional.cross_entropy(model(batch[0]), batch[1], reduction="none").sum((1, 2))


def of_actions(model, batch):
    return actions(model, batch).log_prob(batch[1]).sum(1)


def pixel_classes(model, batch):
    return Categorical(logits=model(batch[0]).movedim(1, -1))


def actions(model, batch):
    return Normal(model(batch[0]), model.log_std.exp())


@dataclasses.dataclass
class Task:
    """A model, its batches, and what it predicts."""

    model: nn.Module
    batches: list
    #: `log_likelihood(model, batch)` of the batch's own labels, one value for each sample.
    log_likelihood: Callable = of_classes
    #: For `diagonal_fisher`, where the output is not logits with the classes last.
    distribution: Callable | None = None


class Encoder(nn.Module):
    """A text classifier."""

    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(8192, WIDTH), nn.Embedding(128, WIDTH)
        layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, batch_first=True)
        self.encoder, self.head = nn.TransformerEncoder(layer, 4), nn.Linear(WIDTH, 10)

    def forward(self, x):
        positions = torch.arange(x.shape[1], device=x.device).expand_as(x)
        return self.head(self.encoder(self.tokens(x) + self.positions(positions)).mean(1))


class Recurrent(nn.Module):
    """Classifies a series by the state after its last step."""

    def __init__(self, layer):
        super().__init__()
        self.layers, self.head = layer(128, WIDTH, 2, batch_first=True), nn.Linear(WIDTH, 10)

    def forward(self, x):
        return self.head(self.layers(x)[0][:, -1])


class Policy(nn.Module):
    """The mean of a Gaussian over actions, whose scale is learnt and the same in every state."""

    def __init__(self, states, width, actions):
        super().__init__()
        self.mean = mlp(states, width, width, actions)
        self.log_std = nn.Parameter(torch.full((actions,), -0.5))

    def forward(self, x):
        return self.mean(x)


class _Affine(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight, bias):
        context.save_for_backward(x, weight)
        return functional.linear(x, weight, bias)

    @staticmethod
    def backward(context, gradient):
        x, weight = context.saved_tensors
        rows = gradient.flatten(0, -2)
        return gradient @ weight, rows.T @ x.flatten(0, -2), rows.sum(0)


class Opaque(nn.Module):
    """A linear layer with a backward pass of its own, which no rule can assume anything about."""

    def __init__(self, inputs, outputs):
        super().__init__()
        self.weight, self.bias = nn.Linear(inputs, outputs).parameters()

    def forward(self, x):
        return _Affine.apply(x, self.weight, self.bias)


class OpaqueBlocks(nn.Module):
    """A transformer's feed-forward blocks, with every weight inside a custom autograd function."""

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(Opaque(WIDTH, 4 * WIDTH), nn.GELU(), Opaque(4 * WIDTH, WIDTH))
            for _ in range(4)
        )
        self.head = Opaque(WIDTH, 10)

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return self.head(x.mean(1))


def _labelled(inputs, classes, *positions):
    return list(zip(inputs, torch.randint(classes, (*inputs.shape[:2], *positions))))


def _encoder(count):
    return Task(Encoder(), _labelled(torch.randint(8192, (count, 8, 128)), 10))


def _decoding(model, key, inputs, length):
    """Batches for an encoder and a decoder, which is fed the labels one position late."""
    tokens = torch.randint(2, model.config.vocab_size, (*inputs.shape[:2], length + 1))
    tokens[..., 0] = model.config.decoder_start_token_id
    batches = [
        {key: x, "decoder_input_ids": y[:, :-1].clone(), "labels": y[:, 1:].clone()}
        for x, y in zip(inputs, tokens)
    ]
    return Task(model, batches, of_decoded_tokens)


def _t5(count):
    config = transformers.T5Config(
        d_model=WIDTH, d_ff=4 * WIDTH, num_heads=4, num_layers=2, decoder_start_token_id=0
    )
    inputs = torch.randint(2, config.vocab_size, (count, 8, 64))
    return _decoding(transformers.T5ForConditionalGeneration(config), "input_ids", inputs, 32)


def _whisper(count):
    """Clips of three seconds."""
    sizes = {"layers": 2, "attention_heads": 4, "ffn_dim": 4 * WIDTH}
    sizes = {f"{side}_{key}": n for key, n in sizes.items() for side in ("encoder", "decoder")}
    config = transformers.WhisperConfig(d_model=WIDTH, max_source_positions=150, **sizes)
    model = transformers.WhisperForConditionalGeneration(config)
    return _decoding(model, "input_features", torch.randn(count, 8, 80, 300), 16)


def _language_model(family, shape, count, **sizes):
    config = transformers.AutoConfig.for_model(
        family,
        hidden_size=WIDTH,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=64,
        intermediate_size=896,
        **sizes,
    )
    tokens = torch.randint(config.vocab_size, (count, *shape))
    batches = [{"input_ids": x, "labels": x} for x in tokens]
    return Task(transformers.AutoModelForCausalLM.from_config(config), batches, of_next_tokens)


def _experts(family, **sizes):
    """The vocabulary is small so that, as at full size, the experts hold most of the weight."""
    return functools.partial(_language_model, family, (8, 128), vocab_size=4096, **sizes)


def _decoder(count):
    """From 4 × 4 features to one of 21 classes for each of 64 × 64 pixels."""
    steps = [nn.ConvTranspose2d(a, b, 4, 2, 1) for a, b in pairwise((WIDTH, 128, 64, 32, 21))]
    model = nn.Sequential(*[m for step in steps for m in (step, nn.ReLU())][:-1])
    batches = _labelled(torch.randn(count, 32, WIDTH, 4, 4), 21, 64, 64)
    return Task(model, batches, of_pixels, pixel_classes)


def _recurrent(layer, count):
    return Task(Recurrent(layer), _labelled(torch.randn(count, 32, 64, 128), 10))


def _policy(width, size, count):
    batches = list(zip(torch.randn(count, size, 17), torch.randn(count, size, 6)))
    return Task(Policy(17, width, 6), batches, of_actions, actions)


def _opaque(count):
    return Task(OpaqueBlocks(), _labelled(torch.randn(count, 16, 64, WIDTH), 10))


OPAQUE, LONG = "custom autograd function", "50,000 classes, 2 × 1,024 tokens"
#: Each takes the number of batches.
ARCHITECTURES = {
    "toy": functools.partial(_policy, 4, 3),
    "TransformerEncoder": _encoder,
    "T5": _t5,
    "Whisper": _whisper,
    "Mixtral": _experts("mixtral"),
    "Qwen3-MoE": _experts("qwen3_moe", num_experts=64, moe_intermediate_size=96),
    "transposed convolutions": _decoder,
    "GRU": functools.partial(_recurrent, nn.GRU),
    "LSTM": functools.partial(_recurrent, nn.LSTM),
    "Gaussian policy, 64 wide": functools.partial(_policy, 64, 256),
    "Gaussian policy, 256 wide": functools.partial(_policy, 256, 256),
    OPAQUE: _opaque,
    LONG: functools.partial(_language_model, "llama", (2, 1024), vocab_size=50_000),
}


def architecture(name, device="cpu", count=8):
    """The task of that name, with `count` batches and its model in eval mode."""
    torch.manual_seed(0)
    with torch.device(device):
        task = ARCHITECTURES[name](count)
    task.model.eval()
    return task

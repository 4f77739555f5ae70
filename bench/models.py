"""Networks with random weights, and random batches for them. Nothing is downloaded."""

from itertools import pairwise

import torch
import transformers
from torch import nn

from .workloads import llama_config


class Logits(nn.Module):
    """A Hugging Face model as a plain function from a tensor to logits."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        if x.is_floating_point():
            return self.model(x).logits
        # Opacus needs a row of positions for each sample.
        positions = torch.arange(x.shape[1], device=x.device).expand_as(x)
        return self.model(x, position_ids=positions, use_cache=False).logits


def mlp(*sizes):
    layers = [m for a, b in pairwise(sizes) for m in (nn.Linear(a, b), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def cnn():
    def block(a, b):
        return nn.Conv2d(a, b, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)

    return nn.Sequential(*block(1, 32), *block(32, 64), nn.Flatten(), *mlp(3136, 128, 10))


def gpt2(**changes):
    """By default, distilgpt2's architecture."""
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**{"n_layer": 6} | changes))


def resnet18():
    sizes = {"hidden_sizes": [64, 128, 256, 512], "depths": [2, 2, 2, 2]}
    config = transformers.ResNetConfig(**sizes, layer_type="basic", num_labels=1000)
    return transformers.ResNetForImageClassification(config)


def vit():
    sizes = {"hidden_size": 192, "num_attention_heads": 3, "intermediate_size": 768}
    return transformers.ViTForImageClassification(transformers.ViTConfig(**sizes, num_labels=100))


#: A constructor, the shape of a batch, and the classes. Batches with two axes of LMs are tokens.
NETWORKS = {
    "toy": (lambda: mlp(4, 4, 3), (3, 4), 3),
    "MLP, batch 512": (lambda: mlp(784, 400, 400, 10), (512, 784), 10),
    "MLP, batch 128": (lambda: mlp(784, 400, 400, 10), (128, 784), 10),
    "CNN": (cnn, (128, 1, 28, 28), 10),
    "ResNet-18": (resnet18, (8, 3, 224, 224), 1000),
    "ViT-Tiny": (vit, (8, 3, 224, 224), 100),
    "distilgpt2, 16 × 32 tokens": (gpt2, (16, 32), 50257),
    "distilgpt2, 4 × 128 tokens": (gpt2, (4, 128), 50257),
    "distilgpt2, 16 × 128 tokens": (gpt2, (16, 128), 50257),
    "Llama 135M, 4 × 64 tokens": (
        lambda: transformers.LlamaForCausalLM(llama_config("Llama 135M")),
        (4, 64),
        49152,
    ),
}


def network(name, device, count):
    """The model in eval mode, and `count` batches of inputs and targets that line up."""
    torch.manual_seed(0)
    make, shape, classes = NETWORKS[name]
    with torch.device(device):
        model, text = make().eval(), "tokens" in name
        inputs = torch.randint(classes, (count, *shape)) if text else torch.randn(count, *shape)
        targets = torch.randint(classes, inputs.shape[: 2 + text])
    return model, list(zip(inputs, targets))

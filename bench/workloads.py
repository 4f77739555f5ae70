"""The tensor shapes that the core operations are timed on."""

import functools
import math

import numpy as np
import torch
import transformers

#: SmolLM2-135M and Llama 3.2 1B.
LLAMAS = {
    "Llama 135M": (49152, 576, 1536, 30, 9, 3),
    "Llama 1B": (128256, 2048, 8192, 16, 32, 8),
    "toy Llama": (8, 4, 4, 1, 1, 1),
}


def llama_config(name, **changes):
    fields = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads"
    settings = dict(zip([*fields.split(), "num_key_value_heads"], LLAMAS[name]))
    return transformers.LlamaConfig(**settings | changes, tie_word_embeddings=True)


@functools.cache
def shapes(name):
    """`name` is a model, "600 tensors", "300 tiny tensors", or a size such as "5e7"."""
    if name[0].isdigit() and " " not in name:
        return [(int(float(name)),)]
    if name == "300 tiny tensors":
        return [(4, 4)] * 300
    if name == "600 tensors":  # 5e7 elements, in sizes over four orders of magnitude
        sizes = 10 ** np.random.default_rng(0).uniform(0, 4, 600)
        return [(int(size),) for size in sizes * 5e7 / sizes.sum()]
    configs = {"ResNet-50": transformers.ResNetConfig, "GPT-2": transformers.GPT2Config}
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(configs.get(name, lambda: llama_config(name))())
    return [tuple(p.shape) for p in model.parameters()]


FLAT = "1e9", "5e8", "2e8", "1e8", "5e7", "2e7", "1e7"


def fits(name, bytes_per_element, device):
    """Whether the GPU's free memory holds this workload, and 2 GB for the memory's own timing."""
    needed = bytes_per_element * sum(map(math.prod, shapes(name))) + 2e9
    return device == "cpu" or needed <= torch.cuda.mem_get_info()[0]


def fitting(names, bytes_per_element, device):
    """The first of these workloads that fits, or else the last."""
    return next((name for name in names if fits(name, bytes_per_element, device)), names[-1])

"""Each kind of `diagonal_fisher` on well-known networks, beside other ways to the same numbers."""

import functools

from .architectures import Task, log_likelihoods
from .contest import BATCHES, contest
from .models import Logits, network
from .peers import PEERS

GPT2 = "distilgpt2, 16 × 32 tokens"
#: The networks with ten classes, on which every kind is timed.
TEN_CLASSES = "MLP, batch 512", "CNN"


def _of_hugging_face(model, batch):
    return log_likelihoods(Logits(model)(batch[0]), batch[1])


def fisher(name, kind, candidates, device):
    task = Task(*network(name, device, BATCHES))
    if heavy := hasattr(task.model, "config"):
        task.log_likelihood = _of_hugging_face
    return contest(name, task, kind, device, candidates, rounds=2 if heavy else 9)


def cases(device, quick):
    large = "distilgpt2, 4 × 128 tokens", "Llama 135M, 4 × 64 tokens", "ResNet-18", "ViT-Tiny"
    jobs = [
        *((name, "empirical", PEERS) for name in (*TEN_CLASSES, "MLP, batch 128", GPT2)),
        # No other peer has the exact kind, and a loop would take a pass for each sample and class.
        *((name, "exact", ["BackPACK"]) for name in TEN_CLASSES),
        *((name, "sampled", []) for name in (*TEN_CLASSES, *large)),
    ]
    jobs = [("toy", "empirical", PEERS)] if quick else jobs
    return {f"{job[1]} {job[0]}": functools.partial(fisher, *job, device) for job in jobs}

"""What holding a budget adds to training, beside the same steps at a fixed λ."""

import copy
import functools

import torch

from gpu_ewc.torch import EWC

from .architectures import log_likelihoods
from .budget import BUDGET, cnn
from .kronecker import adapted
from .models import Logits, gpt2, mlp
from .runner import OURS, Case

FIXED = "fixed λ"
#: A constructor, the shape of a batch, and the steps in a round, which span whole measurements.
JOBS = {
    "MLP 196-100-100-10, batch 64": (lambda: mlp(196, 100, 100, 10), (64, 196), 100),
    "BatchNorm CNN, batch 64": (cnn, (64, 196), 100),
    "distilgpt2, LoRA, 4 × 32 tokens": (lambda: adapted(gpt2()), (4, 32), 14),
    "toy": (lambda: mlp(4, 4, 10), (64, 4), 5),
}


def steps(name, device):
    """Each round goes on from the last. On a small model, the first are the warm-up."""
    torch.manual_seed(0)
    (make, shape, count), is_text = JOBS[name], "tokens" in name
    with torch.device(device):
        start, x = make(), torch.randint(50257, (8, *shape)) if is_text else torch.randn(32, *shape)
        y = x[0] if is_text else torch.randint(10, shape[:1])

    def contestant(**options):
        model = copy.deepcopy(start)
        ewc, function = (
            EWC(model, curvature="kronecker", **options),
            Logits(model) if is_text else model,
        )
        ewc.consolidate(list(x[1:]), kind="sampled", progress=False)
        trained = [p for p in model.parameters() if p.requires_grad]
        ewc.attach(optimizer := torch.optim.AdamW(trained, 1e-3, fused=True))

        def train():
            for _ in range(count):
                (-log_likelihoods(function(x[0]), y).mean()).backward()
                optimizer.step(), optimizer.zero_grad()

        return train

    contestants = {OURS: contestant(budget=BUDGET), FIXED: contestant(ewc_lambda=50.0)}
    options = {"yardsticks": tuple(contestants), "rounds": 4 if is_text else 15, "long": is_text}
    return Case("steps under a budget", f"{name}, {count} steps", contestants, **options)


def cases(device, quick):
    return {
        name: functools.partial(steps, name, device) for name in JOBS if (name == "toy") == quick
    }

"""What protection adds to an AdamW step, and to a whole training step."""

import functools

import torch
from torch import nn

from gpu_ewc.torch import EWC, AdamW

from . import core
from .architectures import log_likelihoods
from .models import Logits, network
from .runner import OURS, Case
from .workloads import FLAT, fitting

RATE, DECAY, BETA1, BETA2, EPS = 1e-3, 1e-2, 0.9, 0.999, 1e-8
BARE, IDLE = "fused AdamW, no EWC", "gpu_ewc, before any task"


def protected(model):
    ewc = EWC(model, core.STRENGTH)
    ewc.consolidate(fisher={name: torch.rand_like(p) for name, p in model.named_parameters()})
    return ewc


def by_hand(p, g, f, a, mean, square, corrections):
    g = g + core.STRENGTH * f * (p - a)
    mean.lerp_(g.to(mean.dtype), 1 - BETA1)
    square.copy_(BETA2 * square + (1 - BETA2) * g * g)
    p.copy_(p * (1 - RATE * DECAY) - corrections[0] * mean / (square.sqrt() * corrections[1] + EPS))


def optimizer_step(workload, dtype, device, compile_peers=True):
    """All contestants share one set of tensors, moments included."""
    data = core.Model(workload, dtype, device)
    model = nn.ParameterList(nn.Parameter(a.clone()) for a in data.anchor)
    ewc = EWC(model, core.STRENGTH)
    ewc.consolidate(fisher=dict(zip(model.state_dict(), data.fisher)))
    data.params = [p.detach() for p in model]
    data.fisher, data.anchor = list(ewc.fisher.values()), list(ewc.anchor.values())
    means, squares = ([torch.zeros_like(p) for p in data.params] for _ in range(2))
    for parameter, gradient in zip(model, data.gradients):
        parameter.grad = gradient
    counters = []

    def stepper(optimizer, before=lambda: None):
        for parameter, mean, square in zip(model, means, squares):
            counters.append(
                torch.zeros((), device=device if optimizer.defaults["fused"] else "cpu")
            )
            optimizer.state[parameter] = {
                "step": counters[-1],
                "exp_avg": mean,
                "exp_avg_sq": square,
            }
        return lambda: (before(), optimizer.step(), means + data.params)[2]

    def reset(checking):
        data.reset(checking)
        if checking:
            for tensor in *counters, *means, *squares:
                tensor.zero_()

    fused = functools.partial(torch.optim.AdamW, list(model), RATE, fused=True)
    ewc.attach(attached := fused())
    contestants = {
        OURS: stepper(AdamW(model.parameters(), RATE, ewc=ewc)),
        BARE: stepper(fused()),
        IDLE: stepper(AdamW(model.parameters(), RATE)),
        "attach": stepper(attached),
        "autograd": stepper(fused(), core.autograd_penalty(data)),
    }
    if compile_peers:
        contestants["torch.compile pass"] = stepper(
            fused(), core.compiled(core.add_pull, data.columns)
        )
        corrections = torch.tensor([RATE / (1 - BETA1), (1 - BETA2) ** -0.5], device=device)
        whole = core.compiled(by_hand, (*data.columns, means, squares, [corrections] * len(means)))
        contestants["hand-fused, compiled"] = lambda: (whole(), means + data.params)[1]
    moved = data.size * (8 * data.itemsize + 4)
    tolerance = 1e-5 if dtype == torch.float32 else 2e-2
    name = core.label(workload, dtype)
    return Case("AdamW step", name, contestants, moved, reset, tolerance, (BARE, IDLE), rounds=25)


def training_step(name, device):
    model, [(x, y)] = network(name, device, 1)
    function = Logits(model) if hasattr(model, "config") else model
    ewc = protected(model)
    fused = functools.partial(torch.optim.AdamW, list(model.parameters()), 1e-6, fused=True)
    ewc.attach(attached := fused())

    def step(optimizer):
        (-log_likelihoods(function(x), y).sum()).backward()
        optimizer.step()
        optimizer.zero_grad()

    optimizers = {OURS: AdamW(model.parameters(), 1e-6, ewc=ewc), BARE: fused(), "attach": attached}
    contestants = {key: functools.partial(step, value) for key, value in optimizers.items()}
    return Case("training step", name, contestants, yardsticks=tuple(contestants), rounds=35)


def cases(device, quick):
    f32, gpu = torch.float32, device == "cuda"
    moments = 16  # bytes for each element, on top of a core case's
    big = fitting(FLAT[1:], core.FLAT_BYTES + moments, device) if gpu else "5e7"
    llama = fitting(["Llama 1B"] * gpu + ["Llama 135M"], core.MODEL_BYTES + moments, device)
    steps = [(big, f32, core.can_compile(device)), ("GPT-2", f32, not gpu)]
    steps += [(llama, torch.bfloat16, False), ("1e4", f32, False)]
    networks = ["distilgpt2, 4 × 128 tokens", "MLP, batch 128"]
    if quick:
        steps, networks = [("1e3", f32, False)], ["toy"]
    found = {f"AdamW {w}": functools.partial(optimizer_step, w, d, device, c) for w, d, c in steps}
    return found | {f"training {n}": functools.partial(training_step, n, device) for n in networks}

"""`diagonal_fisher` beside a plain gradient pass and the other ways to the same numbers."""

import copy
import functools
import importlib.util

import torch
from torch.nn import functional

from gpu_ewc.torch import diagonal_fisher
from gpu_ewc.torch.fisher.estimator import Estimator
from gpu_ewc.torch.fisher.evaluation import evaluating
from gpu_ewc.torch.fisher.objective import OfLogits

from .models import Logits, network
from .runner import OURS, Case

BATCHES = 10
PLAIN, STEADY = "plain gradient", "gpu_ewc without set-up"


def loss_of(logits, targets):
    return functional.cross_entropy(logits.flatten(0, -2), targets.flatten(), reduction="sum")


def plain_gradient(model, batches):
    for x, y in batches:
        loss_of(model(x), y).backward()
        model.zero_grad()


def mean_of(squares, model, batches):
    """Add up what `squares(x, y)` yields for each batch, one tensor for each parameter."""
    totals = [torch.zeros_like(p) for p in model.parameters()]
    for batch in batches:
        torch._foreach_add_(totals, squares(*batch))
    torch._foreach_div_(totals, sum(len(x) for x, _ in batches))
    return totals


def per_sample_loop(model, batches):
    parameters = list(model.parameters())
    totals = [torch.zeros_like(p) for p in parameters]
    for x, y in batches:
        for i in range(len(x)):
            gradients = torch.autograd.grad(loss_of(model(x[i : i + 1]), y[i]), parameters)
            torch._foreach_addcmul_(totals, gradients, gradients)
    torch._foreach_div_(totals, sum(len(x) for x, _ in batches))
    return totals


def with_vmap(model, batches):
    values = {name: p.detach() for name, p in model.named_parameters()}

    def loss(values, x, y):
        return loss_of(torch.func.functional_call(model, values, x[None]), y)

    each = torch.func.vmap(torch.func.grad(loss), in_dims=(None, 0, 0))
    return mean_of(
        lambda x, y: [g.square_().sum(0) for g in each(values, x, y).values()], model, batches
    )


def with_opacus(model):
    import opacus

    wrapped = opacus.GradSampleModule(copy.deepcopy(model), loss_reduction="sum", strict=False)
    wrapped.train()  # Its hooks need train mode, so dropout is turned off by hand.
    for module in wrapped.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0.0

    def squares(x, y):
        loss_of(wrapped(x), y).backward()
        result = [p.grad_sample.square_().sum(0) for p in wrapped.parameters()]
        wrapped.zero_grad(set_to_none=True)
        return result

    return functools.partial(mean_of, squares, model)


def with_backpack(model, kind):
    import backpack

    model = backpack.extend(copy.deepcopy(model))
    loss = backpack.extend(torch.nn.CrossEntropyLoss(reduction="sum"))
    extensions = backpack.extensions
    extension = extensions.DiagGGNExact() if kind == "exact" else extensions.SumGradSquared()

    def squares(x, y):
        model.zero_grad()
        with backpack.backpack(extension):
            loss(model(x), y).backward()
        return [getattr(p, extension.savefield) for p in model.parameters()]

    return functools.partial(mean_of, squares, model)


def steady_state(model, batches, kind):
    """Further batches for an estimator that has already checked the model."""
    parameters = dict(model.named_parameters())
    estimator = Estimator(OfLogits(model, kind, None), parameters)

    def add(batches):
        with evaluating(model, parameters.values()):
            estimator.run(batches)

    add(batches[:1])
    return functools.partial(add, batches)


def fisher(name, kind, device, peers):
    """Slow peers do one batch of the ten, each as ours does it, and their time is multiplied."""
    model, batches = network(name, device, BATCHES)
    function = Logits(model) if hasattr(model, "config") else model

    def ours(batches):
        return diagonal_fisher(model, batches, kind=kind, progress=False)

    others = {"per-sample loop": functools.partial(per_sample_loop, function)}
    others["vmap"] = functools.partial(with_vmap, function)
    if "Opacus" in peers and importlib.util.find_spec("opacus"):
        others["Opacus"] = with_opacus(function)
    if "BackPACK" in peers and importlib.util.find_spec("backpack"):
        others["BackPACK"] = with_backpack(model, kind)
    heavy = hasattr(model, "config")
    part = batches[:1] if heavy else batches
    contestants = {OURS: functools.partial(ours, batches)}
    contestants[PLAIN] = functools.partial(plain_gradient, function, batches)
    contestants[STEADY] = steady_state(model, batches[: 3 if heavy else None], kind)
    contestants |= {peer: functools.partial(others[peer], part) for peer in peers if peer in others}
    scales = dict.fromkeys(peers, BATCHES / len(part)) | {STEADY: BATCHES / 3 if heavy else 1}
    size = sum(4 * p.numel() for p in model.parameters())
    return Case(
        f"{kind} Fisher",
        name,
        contestants,
        tolerance=2e-2 if device == "cuda" else 1e-3,
        yardsticks=(OURS, PLAIN, STEADY),
        expected=functools.partial(ours, part) if peers else None,
        rounds=3 if heavy else 9,
        scales=scales,
        notes={"fisher_bytes": size},
    )


def cases(device, quick):
    loop, gpt2 = "per-sample loop", "distilgpt2, 16 × 32 tokens"
    jobs = [
        ("MLP, batch 512", "empirical", [loop, "BackPACK"]),
        ("MLP, batch 128", "empirical", [loop, "BackPACK"]),
        (gpt2, "empirical", [loop, "vmap", "Opacus"]),
        *((name, "exact", ["BackPACK"]) for name in ("MLP, batch 512", "CNN")),
        ("CNN", "empirical", ["BackPACK"]),
        *(
            (name, "sampled", [])
            for name in (
                "MLP, batch 512",
                "distilgpt2, 4 × 128 tokens",
                "Llama 135M, 4 × 64 tokens",
            )
        ),
        *((name, "sampled", []) for name in ("ResNet-18", "ViT-Tiny")),
    ]
    jobs = [("toy", "empirical", [loop, "vmap"])] if quick else jobs
    return {
        f"{job[1]} {job[0]}": functools.partial(fisher, *job[:2], device, job[2]) for job in jobs
    }

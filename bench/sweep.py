"""Every public call through every interface, at three sizes, beside the plain way to do it."""

import functools
import importlib
import itertools
import tempfile
import types
from pathlib import Path

import safetensors.torch
import torch
from torch import nn

from gpu_ewc import ElasticWeightConsolidation, StreamingEWC
from gpu_ewc.torch import EWC, OnlineEWC, diagonal_fisher

from .architectures import Task
from .contest import PLAIN, plain_gradient
from .optimizer import protected
from .runner import OURS, Case

#: Layers and their width. None is a round number, and none was used for tuning.
SIZES = {"tiny": (3, 19), "usual": (23, 451), "ten times usual": (57, 907)}


def layers(size, device):
    count, width = SIZES[size]
    torch.manual_seed(0)
    blocks = ((nn.Linear(width, width), nn.LayerNorm(width)) for _ in range(count))
    return nn.Sequential(*itertools.chain(*blocks), nn.Linear(width, 5)).to(device)


def stream_step(params, gradients, fisher, anchor):
    for p, g, f, a in zip(params, gradients, fisher, anchor):
        f *= 0.99
        f += 0.01 * g * g
        g += f * (p - a)


def arrays(model, device, container):
    xp = importlib.import_module("cupy" if device == "cuda" else "numpy")
    columns = [[xp.from_dlpack(p.detach().clone()) for p in model.parameters()] for _ in range(4)]
    given = [container(column) for column in columns[:2]]
    ewc = StreamingEWC(given[0])
    ewc.set_anchor(given[0])
    return 24, lambda: ewc.pre_update(*given), {"plain loop": lambda: stream_step(*columns)}


def denormal(model, device):
    """A weight that gets no gradient: plain code's Fisher ends at a subnormal number, and stays."""
    size = sum(p.numel() for p in model.parameters())
    params, gradients, anchor = torch.zeros(3, size, device=device)
    ewc, fisher = StreamingEWC(params), torch.full_like(params, 5e-44)
    ewc.set_anchor(anchor)
    ewc.fisher.copy_(fisher)
    normal = StreamingEWC(params, fisher_alpha=1.0)
    normal.set_anchor(anchor)
    normal.fisher.fill_(1.0)
    peers = {"plain loop": lambda: stream_step([params], [gradients], [fisher], [anchor])}
    peers["gpu_ewc, normal Fisher"] = lambda: normal.pre_update(params, gradients)
    return 24, lambda: ewc.pre_update(params, gradients), peers


def samples(model, device, container):
    rows = [
        torch.randn(sum(p.numel() for p in model.parameters()), device=device) for _ in range(8)
    ]
    ewc = ElasticWeightConsolidation(1.0)

    def plain():
        total = torch.zeros_like(rows[0])
        for row in rows:
            total.addcmul_(row, row)
        return total.div_(8)

    return 36, lambda: ewc.compute_fisher(container(rows)), {"plain loop": plain}


def batch_dict(model, device):
    batch = {n: torch.randn(8, *p.shape, device=device) for n, p in model.named_parameters()}
    ewc = ElasticWeightConsolidation(1.0)
    plain = {"plain loop": lambda: [(g * g).mean(0) for g in batch.values()]}
    return 36, lambda: ewc.compute_fisher(batch), plain


def plain_penalty(model, ewc):
    terms = [(p, ewc.fisher[n], ewc.anchor[n]) for n, p in model.named_parameters()]
    return lambda: sum((f * (p - a) ** 2).sum() for p, f, a in terms) / 2


class Idle(torch.optim.SGD):
    """An optimizer that does nothing, so that only the hook is timed."""

    def step(self):
        pass


def with_gradients(model):
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
    return Idle(model.parameters())


def attach(model, device):
    ewc, optimizer = protected(model), with_gradients(model)
    ewc.attach(optimizer)
    penalty = plain_penalty(model, ewc)
    return 20, optimizer.step, {"autograd": lambda: penalty().backward()}


def backward(model, device):
    ewc = protected(model)
    penalty = plain_penalty(model, ewc)
    return 28, lambda: ewc.penalty().backward(), {"autograd": lambda: penalty().backward()}


def online(model, device):
    never = types.SimpleNamespace(update=lambda _: None, drift_detected=False)
    ewc, optimizer = OnlineEWC(model, 1.0, detector=never), with_gradients(model)
    for parameter in model.parameters():
        parameter.grad.normal_()
    ewc.attach(optimizer), optimizer.step(), ewc.consolidate()
    columns = [[p.detach().clone() for p in model.parameters()] for _ in range(4)]
    return (
        28,
        lambda: (optimizer.step(), ewc.update(1.0)),
        {"plain loop": lambda: stream_step(*columns)},
    )


def lora(model, device):
    import peft

    fisher = {name: torch.rand_like(p) for name, p in model.named_parameters()}
    names = [name for name, module in model.named_children() if isinstance(module, nn.Linear)]
    model = peft.inject_adapter_in_model(peft.LoraConfig(r=8, target_modules=names), model)
    ewc, optimizer = EWC(model, 1.0), with_gradients(model)
    ewc.consolidate(fisher=fisher)
    ewc.attach(optimizer, proximal=False)
    terms = [(model.get_submodule(name), fisher[f"{name}.weight"]) for name in names]

    def plain():
        for layer, f in terms:
            (f * layer.get_delta_weight("default") ** 2).sum().backward()

    return 12, optimizer.step, {"autograd": plain}


def fisher_kind(model, device, kind):
    x = torch.randn(4, 48, model[0].in_features, device=device)
    batches = list(zip(x, torch.randint(5, (4, 48), device=device)))
    ours = functools.partial(diagonal_fisher, model, batches, kind=kind, progress=False)
    return None, ours, {PLAIN: lambda: plain_gradient(Task(model, batches))}


def consolidate(model, device):
    ewc = protected(model)
    fisher, named = {n: f.clone() for n, f in ewc.fisher.items()}, dict(model.named_parameters())
    plain = {"plain loop": lambda: [(f + f, named[n].detach().clone()) for n, f in fisher.items()]}
    return 20, lambda: ewc.consolidate(fisher=fisher), plain


def checkpoint(model, device, action):
    ewc, folder = protected(model), tempfile.TemporaryDirectory()
    state = {f"{k}{n}": t for k, x in enumerate((ewc.fisher, ewc.anchor)) for n, t in x.items()}
    ours, theirs = (Path(folder.name, name) for name in "ab")
    ewc.save(ours), safetensors.torch.save_file(state, theirs)

    def plain(keep_alive=folder):
        if action == "save":
            return safetensors.torch.save_file(state, theirs)
        return [t.to(device, copy=True) for t in safetensors.torch.load_file(theirs).values()]

    return None, lambda: getattr(ewc, action)(ours), {"safetensors, unchecked": plain}


def callback(model, device):
    """Twenty steps of a Trainer."""
    import transformers

    from gpu_ewc.transformers import EWCCallback

    class WithLoss(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = model

        def forward(self, x):
            return {"loss": self.inner(x).square().mean()}

    def train(callbacks):
        with tempfile.TemporaryDirectory() as folder:
            quiet = {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
            quiet |= {"use_cpu": device == "cpu", "per_device_train_batch_size": 48}
            arguments = transformers.TrainingArguments(folder, max_steps=20, report_to=[], **quiet)
            arguments._n_gpu = min(arguments.n_gpu, 1)  # With more, it would use DataParallel.
            trainer = transformers.Trainer(
                wrapped, arguments, train_dataset=data, callbacks=callbacks
            )
            trainer.remove_callback(transformers.PrinterCallback)
            trainer.train()

    wrapped, data = WithLoss(), [{"x": torch.randn(model[0].in_features)}] * 960
    ewc = protected(wrapped)
    return None, lambda: train([EWCCallback(ewc)]), {"no EWC": lambda: train([])}


JOBS = {
    "pre_update, list of arrays": functools.partial(arrays, container=list),
    "pre_update, dict of arrays": functools.partial(arrays, container=lambda x: dict(enumerate(x))),
    "pre_update, subnormal Fisher": denormal,
    "compute_fisher, list": functools.partial(samples, container=list),
    "compute_fisher, generator": functools.partial(samples, container=iter),
    "compute_fisher, dict": batch_dict,
    "attach": attach,
    "penalty().backward()": backward,
    "OnlineEWC": online,
    "attach, LoRA": lora,
    **{
        f"diagonal_fisher, {kind}": functools.partial(fisher_kind, kind=kind)
        for kind in ("empirical", "sampled", "exact")
    },
    "consolidate": consolidate,
    "save": functools.partial(checkpoint, action="save"),
    "load": functools.partial(checkpoint, action="load"),
    "EWCCallback": callback,
}


def case(name, size, device):
    """The tests compare these calls' answers. Here each is timed beside a yardstick."""
    model = layers(size, device)
    count = sum(p.numel() for p in model.parameters())
    moved, ours, peers = JOBS[name](model, device)
    contestants = {OURS: ours, **peers}
    options = {"yardsticks": tuple(contestants), "rounds": 3 if name == "EWCCallback" else 7}
    return Case(
        name, size, contestants, moved and moved * count, notes={"parameters": count}, **options
    )


def cases(device, quick):
    pairs = itertools.product(["tiny"] if quick else SIZES, JOBS)
    return {f"{name} {size}": functools.partial(case, name, size, device) for size, name in pairs}

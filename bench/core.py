"""The core operations beside their peers."""

import functools
import importlib
import importlib.util
import itertools
import subprocess
import sys

import torch

from gpu_ewc import ElasticWeightConsolidation, StreamingEWC

from .runner import OURS, Case
from .workloads import FLAT, fits, fitting, shapes

STRENGTH, ALPHA = 1.0, 0.99
BETA = 1 - ALPHA
#: The most that a case holds for each element, contestants' temporaries included: in one float32
#: array, and in a bfloat16 model of many tensors.
FLAT_BYTES, MODEL_BYTES = 72, 40


class Model:
    """Parameters, gradients, Fisher and anchor, which all contestants share."""

    def __init__(self, workload, dtype, device):
        torch.manual_seed(0)
        self.anchor = [torch.randn(s, device=device).to(dtype) for s in shapes(workload)]
        self.noise = [torch.randn_like(a) for a in self.anchor]
        self.params, self.gradients = ([a.clone() for a in self.anchor] for _ in range(2))
        self.fisher = [torch.rand_like(a, dtype=torch.float32) for a in self.anchor]
        self.size, self.itemsize = sum(a.numel() for a in self.anchor), dtype.itemsize
        self.flat = len(self.anchor) == 1 and dtype == torch.float32
        self.xp = importlib.import_module("cupy" if device == "cuda" else "numpy")
        self.plain = "CuPy" if device == "cuda" else "NumPy"

    def give(self, tensors):
        """One flat float32 tensor as a NumPy or CuPy array, and anything else as it is."""
        return self.xp.from_dlpack(tensors[0]) if self.flat else tensors

    def reset(self, checking):
        # Far from the anchor a wrong penalty shows. Near it, repeated steps stay finite.
        for p, g, a, noise in zip(self.params, self.gradients, self.anchor, self.noise):
            torch.add(a, noise, alpha=1 if checking else 1e-4, out=p)
            g.copy_(noise)

    @property
    def columns(self):
        return self.params, self.gradients, self.fisher, self.anchor


def can_compile(device):
    return device == "cpu" or importlib.util.find_spec("triton") is not None


def compiled(function, columns):
    """`function` of one tensor of each column, under torch.compile, over the whole model.

    On a GPU one graph holds every tensor, so that launches are merged. On a CPU that gains little
    and takes minutes to compile, so one kernel serves each tensor in turn.
    """
    rows = [[t.view(-1) for t in row] for row in zip(*columns)]
    if rows[0][0].is_cuda:
        options = {"combo_kernels": len(rows) > 1}
        whole = torch.compile(lambda rows: [function(*row) for row in rows], options=options)
        return lambda: whole(rows)
    each = torch.compile(function, dynamic=len(rows) > 1)
    return lambda: [each(*row) for row in rows]


def three_lines(p, g, f, a):
    f *= ALPHA
    f += BETA * g * g
    g += STRENGTH * f * (p - a)
    return g


def add_pull(p, g, f, a):
    g += STRENGTH * f * (p - a)
    return g


def autograd_penalty(model):
    """The penalty as Avalanche writes it, differentiated into the existing gradients."""
    leaves = [p.detach().requires_grad_() for p in model.params]
    for leaf, gradient in zip(leaves, model.gradients):
        leaf.grad = gradient

    def backward():
        terms = zip(leaves, model.fisher, model.anchor)
        (STRENGTH / 2 * sum((f * (p - a).pow(2)).sum() for p, f, a in terms)).backward()
        return model.gradients

    return backward


def step(operation, workload, dtype, device, compile_peer=True):
    """`pre_update` or `add_gradient`."""
    model, streaming = Model(workload, dtype, device), operation == "pre_update"
    params, gradients, fisher, anchor = model.columns
    p, g, f, a = map(model.give, model.columns)
    if streaming:
        ewc = StreamingEWC(p, STRENGTH, ALPHA)
        ewc.set_anchor(a)
        own = [torch.from_dlpack(ewc.fisher)] if model.flat else ewc.fisher
    else:
        ewc, own = consolidated(f, a), []

    def reset(checking):
        model.reset(checking)
        for tensor in own + fisher if streaming else ():
            tensor.fill_(0.5)

    def average():
        if streaming:
            torch._foreach_mul_(fisher, ALPHA)
            torch._foreach_addcmul_(fisher, gradients, gradients, BETA)

    def foreach():
        average()
        torch._foreach_addcmul_(gradients, fisher, torch._foreach_sub(params, anchor), STRENGTH)
        return gradients

    def in_place(xp=model.xp):
        if streaming:
            xp.multiply(f, ALPHA, out=f)
            xp.add(f, xp.multiply(xp.square(g, out=scratch), BETA, out=scratch), out=f)
        xp.multiply(xp.subtract(p, a, out=scratch), f, out=scratch)
        return xp.add(g, xp.multiply(scratch, STRENGTH, out=scratch), out=g)

    formula, backward = three_lines if streaming else add_pull, autograd_penalty(model)
    contestants = {OURS: functools.partial(getattr(ewc, operation), p, g)}
    if model.flat:
        scratch = model.xp.empty_like(p)
        contestants[model.plain] = functools.partial(formula, p, g, f, a)
        contestants[f"{model.plain} in place"] = in_place
        if device == "cuda":
            contestants["cupy.fuse"] = functools.partial(model.xp.fuse(formula), p, g, f, a)
    contestants["_foreach"] = foreach
    if compile_peer:
        contestants["torch.compile"] = compiled(formula, model.columns)
    contestants["autograd"] = lambda: (average(), backward())[1]
    moved = model.size * (4 * model.itemsize + (8 if streaming else 4))
    tolerance = 1e-5 if dtype == torch.float32 else 2e-2
    return Case(operation, label(workload, dtype), contestants, moved, reset, tolerance)


def consolidated(fisher, anchor):
    ewc = ElasticWeightConsolidation(STRENGTH)
    ewc.set_fisher(fisher)
    ewc.consolidate(anchor)
    return ewc


def label(workload, dtype):
    return workload + ("" if dtype == torch.float32 else f" {str(dtype).removeprefix('torch.')}")


def penalty(workload, dtype, device, compile_peer=True):
    model = Model(workload, dtype, device)
    model.reset(True)
    p, _, f, a = map(model.give, model.columns)
    contestants = {OURS: functools.partial(consolidated(f, a).penalty, p)}

    def term(p, g, f, a):
        return (f * (p - a) ** 2).sum()

    def foreach():
        distances = torch._foreach_sub(model.params, model.anchor)
        weighted = torch._foreach_mul(model.fisher, distances)
        return [w.view(-1) @ d.view(-1).float() for w, d in zip(weighted, distances)]

    def total(terms):
        return lambda: STRENGTH / 2 * float(torch.stack(terms()).sum())

    if model.flat:
        contestants[model.plain] = lambda: STRENGTH / 2 * float(term(p, None, f, a))
        if device == "cuda":
            fused = model.xp.fuse(kernel_name="terms")(lambda p, f, a: f * (p - a) ** 2)
            contestants["cupy.fuse"] = lambda: STRENGTH / 2 * float(fused(p, f, a).sum())
    contestants["_foreach"] = total(foreach)
    if compile_peer:
        contestants["torch.compile"] = total(compiled(term, model.columns))
    moved = model.size * (2 * model.itemsize + 4)
    return Case("penalty", label(workload, dtype), contestants, moved, tolerance=1e-2)


def other(operation, workload, device):
    """The operations that allocate, beside the plain expression."""
    model = Model(workload, torch.float32, device)
    model.reset(True)
    (p, _, f, a), xp = map(model.give, model.columns), model.xp
    batch, stream = consolidated(f, a), StreamingEWC(p)

    def copy_if_finite():
        assert xp.isfinite(p).all()
        xp.copyto(a, p)
        return a

    moved, ours, plain = {
        "gradient": (16, lambda: batch.gradient(p), lambda: STRENGTH * f * (p - a)),
        "set_anchor": (12, lambda: stream.set_anchor(p) or stream.anchor, copy_if_finite),
        "consolidate": (12, lambda: batch.consolidate(p) or batch.anchor, copy_if_finite),
    }[operation]
    return Case(operation, workload, {OURS: ours, model.plain: plain}, moved * model.size)


def compute_fisher(count, size, device):
    tensor = torch.randn(count, size, device=device)
    xp = importlib.import_module("cupy" if device == "cuda" else "numpy")
    samples, ewc = xp.from_dlpack(tensor), ElasticWeightConsolidation(1.0)
    contestants = {
        OURS: lambda: ewc.compute_fisher(samples) or ewc.fisher,
        "CuPy" if device == "cuda" else "NumPy": lambda: (samples * samples).mean(0),
        "einsum": lambda: xp.einsum("np,np->p", samples, samples) / count,
    }
    if can_compile(device):
        mean_square = torch.compile(lambda g: (g * g).mean(0))
        contestants["torch.compile"] = functools.partial(mean_square, tensor)
    moved = 4 * size * (count + 1)
    return Case("compute_fisher", f"{count:,} × {size:,}", contestants, moved, tolerance=1e-2)


def host_time(device):
    """A step on tensors too small to matter, with every gradient at a new address each time."""
    params = [torch.nn.Parameter(torch.ones(s, device=device)) for s in shapes("300 tiny tensors")]
    gradients = itertools.cycle([[torch.zeros_like(p) for p in params] for _ in range(7)])
    ewc = StreamingEWC(params)
    ewc.set_anchor(params)
    contestants = {OURS: lambda: ewc.pre_update(params, next(gradients))}
    return Case("host time", "300 tiny tensors", contestants, yardsticks=(OURS,), host_only=True)


def start_up():
    def run(code):
        return lambda: subprocess.run([sys.executable, "-c", code], check=True)

    first_step = "gpu_ewc.StreamingEWC(3).pre_update([0, 0, 0], numpy.ones(3))"
    contestants = {
        OURS: run("import numpy, gpu_ewc"),
        "NumPy alone": run("import numpy"),
        "import and a first step": run(f"import numpy, gpu_ewc; {first_step}"),
    }
    return Case("import", "a new process", contestants, yardsticks=tuple(contestants))


def cases(device, quick):
    """Every case, with the ones that have targets first."""
    f32, bf16, gpu = torch.float32, torch.bfloat16, device == "cuda"
    big = fitting(FLAT, FLAT_BYTES, device) if gpu else "5e7"
    llama = fitting(["Llama 1B"] * gpu + ["Llama 135M"], MODEL_BYTES, device)
    loads = [(big, f32), ("GPT-2", f32), (llama, bf16), (big, bf16), ("600 tensors", f32)]
    loads += [(name, f32) for name in ("ResNet-50", "1e3", "1e4", "1e5", "1e6", "1e7", "1e8")]
    loads += [(big, torch.float16)]
    loads = [x for x in loads if fits(x[0], MODEL_BYTES if " " in x[0] else FLAT_BYTES, device)]
    batches = [
        (8, int(float(big)) // 10 if gpu else 10**7),
        (10**6, 100),
        (32, 4 * 10**6),
        (64, 1000),
    ]
    if quick:
        big, loads, batches = "1e3", [("1e3", f32), ("300 tiny tensors", bf16)], [(4, 8)]
    found = {"host time": functools.partial(host_time, device)}
    for shape in batches:
        found[f"compute_fisher {shape}"] = functools.partial(compute_fisher, *shape, device)
    for workload, dtype in loads:
        # A whole-model graph takes long to compile, and a GPU run is short of time.
        whole = workload in ("600 tensors", "ResNet-50", "Llama 1B", "300 tiny tensors")
        arguments = workload, dtype, device, can_compile(device) and not (whole and (gpu or quick))
        name = "flat " * ((workload, dtype) == (big, f32)) + label(workload, dtype)
        for operation in "pre_update", "add_gradient":
            found[f"{operation} {name}"] = functools.partial(step, operation, *arguments)
        found[f"penalty {name}"] = functools.partial(penalty, *arguments)
    for name, workload in itertools.product(
        ("gradient", "set_anchor", "consolidate"), (big, "1e3")
    ):
        found[f"{name} {workload}"] = functools.partial(other, name, workload, device)
    return found | {"import": start_up}

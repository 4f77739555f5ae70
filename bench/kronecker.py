"""What Kronecker curvature costs: the estimate, a training step, and the state under LoRA."""

import copy
import functools
import importlib.util

import peft
import torch
import transformers
from torch import nn

from gpu_ewc.torch import EWC, kronecker_fisher

from . import frontier
from .architectures import log_likelihoods
from .contest import BATCHES, PLAIN
from .models import Logits, gpt2, network
from .runner import OURS, Case

BARE, LLAMA_7B = "no EWC", "one of Llama 7B's 32 layers"
METHODS = "distilgpt2, 4 × 64 tokens"


def with_curvlinops(function, parameters, batches):
    from curvlinops import KFACLinearOperator

    flat = nn.Sequential(function, nn.Flatten(0, -2))
    data = [(x, y.flatten()) for x, y in batches]
    options = {"check_deterministic": False, "separate_weight_and_bias": False}
    options |= {"num_per_example_loss_terms": batches[0][1][0].numel()}
    options |= {"num_data": sum(len(x) for x, _ in batches)}

    def estimate():
        loss = nn.CrossEntropyLoss()
        KFACLinearOperator(flat, loss, parameters, data, **options).compute_kronecker_factors()

    return estimate


def with_kronfluence(function, parameters, batches):
    """Its covariances, without the `Analyzer` around them, which writes files."""
    from kronfluence import FactorArguments, prepare_model
    from kronfluence.module import utils
    from kronfluence.module.tracked_module import ModuleMode

    class Layers:
        def get_influence_tracked_modules(self):
            weights = ((n, getattr(m, "weight", None)) for n, m in function.named_modules())
            return [name for name, weight in weights if any(weight is p for p in parameters)]

        enable_post_process_per_sample_gradient = False

    model = prepare_model(copy.deepcopy(function), Layers())
    utils.update_factor_args(model, FactorArguments(strategy="kfac"))

    def estimate():
        utils.set_mode(model, ModuleMode.COVARIANCE, release_memory=True)
        for x, _ in batches:
            logits = model(x)
            labels = (
                logits.detach().flatten(0, -2).softmax(1).multinomial(1).view(logits.shape[:-1])
            )
            log_likelihoods(logits, labels).sum().backward()

    return estimate


def estimate(name, device, with_peers):
    """The peers keep whole factors, which a vocabulary rules out, so all skip it beside them."""
    model, batches = network(name, device, 2 if name == "toy" else BATCHES)
    is_text = hasattr(model, "config")
    function = Logits(model) if is_text else model
    for key, parameter in model.named_parameters():
        parameter.requires_grad_(not (is_text and with_peers) or "_proj" in key)
    parameters = [p for p in model.parameters() if p.requires_grad]

    def plain():
        for x, y in batches:
            log_likelihoods(function(x), y).sum().backward()
            model.zero_grad()

    ours = functools.partial(kronecker_fisher, model, batches, kind="sampled", progress=False)
    contestants = {OURS: ours, PLAIN: plain}
    for peer, prepare in ("curvlinops", with_curvlinops), ("kronfluence", with_kronfluence):
        if with_peers and importlib.util.find_spec(peer):
            contestants[peer] = prepare(function, parameters, batches)
    rounds = 2 if is_text else 9
    return Case(
        "estimate", name, contestants, yardsticks=tuple(contestants), rounds=rounds, long=is_text
    )


def adapted(model):
    options = {"fan_in_fan_out": isinstance(model, transformers.GPT2LMHeadModel)}
    return peft.get_peft_model(model, peft.LoraConfig(r=16, target_modules="all-linear", **options))


def training_step(name, device, lora):
    model, [(x, y)] = network(name, device, 1)
    model = adapted(model) if lora else model
    function = Logits(model) if hasattr(model, "config") else model
    ewc = EWC(model, 100.0, curvature="kronecker")
    ewc.consolidate([(x[:4], y[:4])], progress=False)
    trained = [p for p in model.parameters() if p.requires_grad]
    ours, bare = (torch.optim.AdamW(trained, 1e-6, fused=True) for _ in range(2))
    ewc.attach(ours)

    def step(optimizer):
        (-log_likelihoods(function(x), y).mean()).backward()
        optimizer.step(), optimizer.zero_grad()

    step(ours), step(bare)  # which makes their moments
    contestants = {OURS: functools.partial(step, ours), BARE: functools.partial(step, bare)}
    long = x.numel() > 1000 and not x.is_floating_point()
    operation = "LoRA step" if lora else "training step"
    return Case(
        operation,
        name,
        contestants,
        yardsticks=tuple(contestants),
        rounds=4 if long else 9,
        long=long,
    )


def methods(device):
    """A step of each method in the frontier experiment, on distilgpt2's shapes under LoRA."""
    torch.manual_seed(0)
    with torch.device(device):
        start, rows = gpt2().eval(), torch.randint(50257, (4, 64))
    factors = kronecker_fisher(adapted(copy.deepcopy(start)), [rows], progress=False)
    (ewc := EWC(adapted(copy.deepcopy(start)), 1.0)).consolidate([rows], progress=False)
    fishers = {frontier.KRONECKER: factors, frontier.DIAGONAL: ewc.fisher, frontier.BOTH: factors}

    def four_steps(method):
        model = adapted(copy.deepcopy(start))
        step, _ = frontier.stepper(model, start, rows, method, 1, 1e-4, fishers.get(method), False)
        step(rows)
        return lambda: [step(rows) for _ in range(4)]

    contestants = {OURS: four_steps(frontier.KRONECKER), BARE: four_steps(frontier.NONE)}
    others = frontier.DIAGONAL, frontier.REPLAY, frontier.SPARSE_REPLAY, frontier.BOTH
    contestants |= {method: four_steps(method) for method in others}
    options = {"yardsticks": tuple(contestants), "rounds": 4, "long": True}
    return Case("four LoRA steps", METHODS, contestants, **options)


def state(device):
    """Every layer's state has the same size."""
    config = transformers.LlamaConfig(num_hidden_layers=1, vocab_size=256)
    with torch.device(device):
        model, batch = adapted(transformers.LlamaForCausalLM(config)), torch.randint(256, (2, 64))
    ewc = EWC(model, 1.0, curvature="kronecker")
    ewc.consolidate([batch], progress=False)
    sections = [x for x in ewc.state_dict().values() if isinstance(x, dict)]
    size = sum(x.nbytes for each in sections for x in each.values() if torch.is_tensor(x))
    notes = {
        "state_bytes": size,
        "weights": sum(map(torch.Size.numel, map(torch.Size, ewc.fisher.shapes.values()))),
    }
    return Case("penalty", LLAMA_7B, {OURS: ewc.penalty}, yardsticks=(OURS,), notes=notes)


def cases(device, quick):
    text = "distilgpt2, 4 × 128 tokens"
    estimates = [("MLP, batch 512", True), ("Llama 135M, 4 × 64 tokens", True), (text, False)]
    steps = [(text, True), ("distilgpt2, 16 × 128 tokens", False), ("MLP, batch 128", False)]
    if quick:
        estimates, steps = [("toy", True)], [("toy", False)]
    found = {f"estimate {n}": functools.partial(estimate, n, device, x) for n, x in estimates}
    found |= {f"step {n}": functools.partial(training_step, n, device, x) for n, x in steps}
    others = () if quick else (methods, state)
    return found | {case.__name__: functools.partial(case, device) for case in others}

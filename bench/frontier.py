"""How far a language model drifts on English while it learns Python, under each way to hold it."""

import copy
import functools
import itertools
import re
import sysconfig
from pathlib import Path
from typing import NamedTuple

import peft
import torch
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer

from examples import finetune_lm as example
from gpu_ewc.torch import EWC, kronecker_fisher
from gpu_ewc.transformers import generated_batches

from . import mnist


class Setup(NamedTuple):
    model: str
    lora: bool
    rate: float
    steps: int
    #: The values of λ for the diagonal and for Kronecker factors.
    diagonal: tuple[float, ...]
    kronecker: tuple[float, ...]
    #: Whether the first seed also tries generated text, and exact top directions.
    variants: bool = False


GPT2, SMOL = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
SETUPS = {
    "distilgpt2, LoRA": Setup(GPT2, True, 2e-3, 60, (3, 20), (100, 400), variants=True),
    "distilgpt2, full": Setup(GPT2, False, 1e-4, 60, (3, 20), (30, 200)),
    "SmolLM2, LoRA": Setup(SMOL, True, 1e-3, 60, (3, 20), (100, 400), variants=True),
    "distilgpt2, LoRA, 240 steps": Setup(GPT2, True, 2e-3, 240, (1, 10), (50, 400)),
}
SEEDS = 0, 1
NONE, SHRINK = "lower learning rate", "shrinking the update"
REPLAY, SPARSE_REPLAY, BOTH = "replay", "replay on every fourth step", "Kronecker and replay"
DIAGONAL, KRONECKER, EXACT = "diagonal", "Kronecker", "Kronecker, exact directions"
GENERATED = ", generated text"


def settings(setup, seed):
    """Each method with a share of the learning rate, a λ, or the weight of replay's KL."""
    (diagonal, *_), (kronecker, *_) = setup.diagonal, setup.kronecker
    yield from ((NONE, share) for share in (1, 0.3))
    yield from ((DIAGONAL, strength) for strength in setup.diagonal)
    yield from ((KRONECKER, strength) for strength in setup.kronecker)
    yield from [(REPLAY, 1), (SPARSE_REPLAY, 1), (BOTH, kronecker)]
    if setup.variants and seed == SEEDS[0]:
        yield EXACT, kronecker
        for method, value in (DIAGONAL, diagonal), (KRONECKER, kronecker), (REPLAY, 1):
            yield method + GENERATED, value


def python_source():
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    torch.manual_seed(0)
    return "".join(files[i].read_text("utf-8") for i in torch.randperm(len(files))[:60])


def predictions(model, rows):
    logits = model(rows, use_cache=False).logits[:, :-1].flatten(0, 1)
    return logits.log_softmax(1, dtype=torch.float32)


def divergence(now, before):
    """KL(before ‖ now), in nats for each token."""
    return functional.kl_div(now, before, reduction="batchmean", log_target=True)


class Problem:
    """A model as it starts, with the texts, and what is estimated on it."""

    def __init__(self, path, name, lora, device, quick):
        tokenizer, self.lora = AutoTokenizer.from_pretrained(name), lora
        texts = Path(path).read_text("utf-8"), python_source()
        (old, old_held), (self.new, new_held) = (example.sequences(x, tokenizer) for x in texts)
        count, held = (2, 2) if quick else (example.FISHER_SAMPLES, example.HELD_OUT)
        self.start = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device)
        self._old, self.new_held = old[:count].to(device), new_held[:held]
        with torch.no_grad():
            parts = old_held[:held].to(device).split(8)
            self.before = [(rows, predictions(self.start.eval(), rows)) for rows in parts]
        self.old, self.fisher = functools.cache(self._source), functools.cache(self._estimate)

    def model(self, seed):
        torch.manual_seed(seed)
        model = copy.deepcopy(self.start)
        options = {"target_modules": "all-linear", "fan_in_fan_out": "gpt2" in model.name_or_path}
        config = peft.LoraConfig(r=16, lora_alpha=32, task_type="CAUSAL_LM", **options)
        return peft.get_peft_model(model, config) if self.lora else model

    def _source(self, generated):
        if not generated:
            return self._old
        torch.manual_seed(0)
        batches = generated_batches(self.start, len(self._old), example.LENGTH, batch_size=64)
        return torch.cat([batch["input_ids"] for batch in batches]).to(self._old.device)

    def _estimate(self, method, generated):
        batches, model = self.old(generated).split(8), self.model(0)
        if method == DIAGONAL:
            (ewc := EWC(model, 1.0)).consolidate(batches, progress=False)
            return ewc.fisher
        # Sums of up to four times the rank in width are kept whole, and EWC cuts them down.
        return kronecker_fisher(model, batches, rank=768 if method == EXACT else 64, progress=False)

    @torch.no_grad()
    def scores(self, model):
        drifts = [divergence(predictions(model.eval(), rows), was) for rows, was in self.before]
        new = example.held_out_loss(model, self.new_held)
        return {"drift": float(torch.stack(drifts).mean()), "new": new}


problem_for = functools.lru_cache(maxsize=1)(Problem)


def stepper(model, start, old, method, value, rate, fisher):
    """A function that takes one training step on some rows. Replay compares with `start`."""
    trained = [p for p in model.parameters() if p.requires_grad]
    rate *= value if method == NONE else 1
    optimizer, steps = (
        torch.optim.AdamW(trained, rate, weight_decay=0, fused=True),
        itertools.count(),
    )
    if fisher:
        ewc = EWC(model, value, curvature="diagonal" if DIAGONAL in method else "kronecker")
        ewc.consolidate(fisher=fisher), ewc.attach(optimizer)
    weight, every = 1 if fisher else value, 4 if method == SPARSE_REPLAY else 1

    def step(rows):
        turn, skips = divmod(next(steps), every)
        with torch.autocast(rows.device.type, torch.bfloat16):
            loss = model.train()(rows, labels=rows, use_cache=False).loss
            if REPLAY in method and not skips:
                row = old[turn % len(old)][None]
                with torch.no_grad():
                    before = predictions(start, row)
                loss = loss + weight * divergence(predictions(model.eval(), row), before)
        loss.backward(), optimizer.step(), optimizer.zero_grad()

    return step


def run(path, device, quick, setup, seed, method, value):
    """The run's scores. The unprotected one also has those of its update, scaled down."""
    plan, generated = SETUPS[setup], method.endswith(GENERATED)
    problem = problem_for(path, plan.model, plan.lora, device, quick)
    curvature = next((x for x in (EXACT, KRONECKER, DIAGONAL) if method.startswith(x)), None)
    fisher, old = curvature and problem.fisher(curvature, generated), problem.old(generated)
    model = problem.model(seed)
    trained = [p for p in model.parameters() if p.requires_grad]
    initial = [p.detach().clone() for p in trained]
    step = stepper(model, problem.start, old, method, value, plan.rate, fisher)
    order = torch.randperm(len(problem.new), generator=torch.Generator().manual_seed(seed))
    for rows in order.split(example.BATCH)[: 1 if quick else plan.steps]:
        step(problem.new[rows].to(device))
    result = {**problem.scores(model), "shrunk": []}
    if (method, value) == (NONE, 1):
        final = [p.detach().clone() for p in trained]
        for share in 0.85, 0.7, 0.5:
            # An adapter's change is B·A with B = 0 at first, so only B is scaled.
            for parameter, first, last in zip(trained, initial, final):
                scales = not plan.lora or not first.any()
                parameter.data.copy_(first.lerp(last, share if scales else 1))
            result["shrunk"].append({"value": share, **problem.scores(model)})
    return result


def main(path, device, quick, only="", earlier=()):
    """With `only`, runs whose "setup; seed; method; value" does not match it stay as they were."""
    keys = "setup", "seed", "method", "value"
    jobs = [
        dict(zip(keys, (name, seed, *setting)))
        for (name, setup), seed in itertools.product(SETUPS.items(), SEEDS)
        for setting in settings(setup, seed)
    ]

    def chosen(job):
        return re.search(only, "; ".join(str(job[key]) for key in keys))

    one = functools.partial(run, path, device, quick)
    runs = mnist.in_parallel(one, list(filter(chosen, jobs[:9:2] if quick else jobs)))
    return {"runs": [run for run in earlier if not chosen(run)] + runs}

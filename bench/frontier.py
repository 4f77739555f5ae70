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
    budget: float
    #: Whether the first seed also tries generated text, and exact top directions.
    variants: bool = False


GPT2, SMOL = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"
SETUPS = {
    "distilgpt2, LoRA": Setup(GPT2, True, 1e-3, 60, (2, 15), (50, 400, 1600), 0.05, variants=True),
    "distilgpt2, full": Setup(GPT2, False, 1e-4, 60, (2, 15), (30, 200, 2500), 0.05),
    "SmolLM2, LoRA": Setup(SMOL, True, 1e-3, 60, (2, 15), (50, 400), 0.035),
    "distilgpt2, LoRA, 240 steps": Setup(GPT2, True, 1e-3, 240, (0.5, 4), (30, 200, 600), 0.08),
}
SEEDS = 0, 1
NONE, SHRINK = "lower learning rate", "shrinking the update"
REPLAY, SPARSE_REPLAY, BOTH = "replay", "replay on every fourth step", "Kronecker and replay"
DIAGONAL, KRONECKER, EXACT = "diagonal", "Kronecker", "Kronecker, exact directions"
BUDGET, GENERATED = "Kronecker under a budget", ", generated text"


def settings(setup, seed):
    """Each method with a share of the learning rate, a λ, a budget or the weight of replay's KL."""
    (diagonal, *_), (kronecker, *_) = setup.diagonal, setup.kronecker
    yield from ((KRONECKER, strength) for strength in setup.kronecker)
    yield from ((DIAGONAL, strength) for strength in setup.diagonal)
    yield from [(REPLAY, 0.5), (REPLAY, 2), (BUDGET, setup.budget)]
    if seed == SEEDS[0]:
        yield from [(NONE, 1), (NONE, 0.3), (SPARSE_REPLAY, 1), (BOTH, kronecker)]
    if seed == SEEDS[0] and setup.variants:
        yield EXACT, kronecker
        for method, value in (DIAGONAL, diagonal), (KRONECKER, kronecker), (REPLAY, 0.5):
            yield method + GENERATED, value


def python_source():
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    torch.manual_seed(0)
    return "".join(files[i].read_text("utf-8") for i in torch.randperm(len(files))[:60])


def predictions(model, rows):
    return model(rows, use_cache=False).logits[:, :-1].flatten(0, 1).log_softmax(1)


def divergence(now, before):
    """KL(before ‖ now), in nats for each token."""
    return functional.kl_div(now, before, reduction="batchmean", log_target=True)


class Problem:
    """A model as it starts, with the texts, and what is estimated on it."""

    def __init__(self, path, name, lora, device, quick):
        self._tokenizer = tokenizer = AutoTokenizer.from_pretrained(name)
        self.lora = lora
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
        tokens, options = [], {"batch_size": 64, "tokenizer": self._tokenizer}
        while len(tokens) < self._old.numel():  # They are joined and cut, like the real text.
            (batch,) = generated_batches(self.start, 64, example.LENGTH, **options)
            tokens += batch["input_ids"][batch["attention_mask"].bool()].tolist()
        return self._old.new_tensor(tokens[: self._old.numel()]).view_as(self._old)

    def _estimate(self, method, generated, value):
        batches, model = self.old(generated).split(8), self.model(0)
        if method == DIAGONAL:
            (ewc := EWC(model, 1.0)).consolidate(batches, progress=False)
            return ewc.fisher
        if method == BUDGET:
            (ewc := EWC(model, budget=value)).consolidate(batches, progress=False)
            return ewc.state_dict()
        # Sums of up to four times the rank in width are kept whole, and EWC cuts them down.
        return kronecker_fisher(model, batches, rank=768 if method == EXACT else 64, progress=False)

    @torch.no_grad()
    def scores(self, model):
        drifts = [divergence(predictions(model.eval(), rows), was) for rows, was in self.before]
        new = example.held_out_loss(model, self.new_held)
        return {"drift": float(torch.stack(drifts).mean()), "new": new}


problem_for = functools.lru_cache(maxsize=1)(Problem)


def stepper(model, start, old, method, value, rate, fisher, rounds=True):
    """A function that trains on some rows, and its EWC. Replay compares with `start`.

    With `rounds`, the new task runs in bfloat16. Replay never does, as rounding would blur its KL.
    """
    trained = [p for p in model.parameters() if p.requires_grad]
    rate *= value if method == NONE else 1
    optimizer, steps = (
        torch.optim.AdamW(trained, rate, weight_decay=0, fused=True),
        itertools.count(),
    )
    ewc = EWC(model, value, curvature="diagonal" if DIAGONAL in method else "kronecker")
    if fisher:
        ewc.load_state_dict(fisher) if method == BUDGET else ewc.consolidate(fisher=fisher)
        ewc.attach(optimizer)
    weight, every = 1 if fisher else value, 4 if method == SPARSE_REPLAY else 1

    def step(rows):
        turn, skips = divmod(next(steps), every)
        with torch.autocast(rows.device.type, torch.bfloat16, rounds):
            loss = model.train()(rows, labels=rows, use_cache=False).loss
        if REPLAY in method and not skips:
            row = old[turn % len(old)][None]
            with torch.no_grad():
                before = predictions(start, row)
            loss = loss + weight * divergence(predictions(model.eval(), row), before)
        loss.backward(), optimizer.step(), optimizer.zero_grad()

    return step, ewc


def run(path, device, quick, setup, seed, method, value):
    """The run's scores. The unprotected one also has those of its update, scaled down."""
    plan, generated = SETUPS[setup], method.endswith(GENERATED)
    problem = problem_for(path, plan.model, plan.lora, device, quick)
    curvature = next(
        (x for x in (EXACT, BUDGET, KRONECKER, DIAGONAL) if method.startswith(x)), None
    )
    fisher = curvature and problem.fisher(curvature, generated, method == BUDGET and value)
    model, old = problem.model(seed), problem.old(generated)
    trained = [p for p in model.parameters() if p.requires_grad]
    initial = [p.detach().clone() for p in trained]
    step, ewc = stepper(model, problem.start, old, method, value, plan.rate, fisher)
    order = torch.randperm(len(problem.new), generator=torch.Generator().manual_seed(seed))
    for rows in order.split(example.BATCH)[: 1 if quick else plan.steps]:
        step(problem.new[rows].to(device))
    result = {**problem.scores(model), "shrunk": []}
    if method == BUDGET:
        result |= {"kept": ewc.drift(), "history": ewc.report().history}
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

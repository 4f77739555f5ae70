"""What distilgpt2 forgets of English while it learns Python, under each way to hold it back."""

import copy
import functools
import re
import sysconfig
from pathlib import Path

import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from examples import finetune_lm as example
from gpu_ewc.torch import EWC, diagonal_fisher
from gpu_ewc.transformers import EWCCallback, generated_batches

MODEL, STEPS = "distilbert/distilgpt2", 60
#: Method, learning rate and λ.
RUNS = [
    *(("lower learning rate", rate, 0) for rate in (2e-4, 5e-5, 2e-5)),
    *(("L2", 2e-4, strength) for strength in (0.01, 0.1)),
    *(("EWC", 2e-4, strength) for strength in (3, 10, 100)),
    *(("EWC, lower rate", 7e-5, strength) for strength in (3, 10, 30)),
    *(("EWC, generated text", 2e-4, strength) for strength in (10, 100)),
    *(("LoRA", rate, 0) for rate in (2e-3, 5e-4)),
    *(("LoRA with EWC", 2e-3, strength) for strength in (3, 30)),
]


def python_source():
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    torch.manual_seed(0)
    return "".join(files[i].read_text("utf-8") for i in torch.randperm(len(files))[:60])


def main(path, device, quick, only="", earlier=()):
    """With `only`, the methods that do not match it keep their `earlier` runs."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    old, old_held = example.sequences(Path(path).read_text("utf-8"), tokenizer)
    new, new_held = example.sequences(python_source(), tokenizer)
    start = AutoModelForCausalLM.from_pretrained(MODEL).to(device)

    def losses(model):
        return {
            k: example.held_out_loss(model, x) for k, x in (("old", old_held), ("new", new_held))
        }

    count = 2 if quick else example.FISHER_SAMPLES
    written = generated_batches(start, count, example.LENGTH, batch_size=64)
    real = diagonal_fisher(start, old[:count].split(8))

    @functools.cache
    def fisher(method):
        if method == "L2":
            return {name: torch.ones(()).expand_as(values) for name, values in real.items()}
        if "generated" in method:
            return diagonal_fisher(start, torch.cat([b["input_ids"] for b in written]).split(8))
        return real

    runs = [run for run in earlier if not re.search(only, run["method"])]
    for method, rate, strength in RUNS[::5] if quick else RUNS:
        if not re.search(only, method):
            continue
        torch.manual_seed(0)
        model, callbacks = copy.deepcopy(start), []
        if "LoRA" in method:
            options = {"target_modules": "all-linear", "fan_in_fan_out": True, "lora_alpha": 32}
            model = peft.get_peft_model(
                model, peft.LoraConfig(r=16, task_type="CAUSAL_LM", **options)
            )
        if strength:
            ewc = EWC(model, strength)
            ewc.consolidate(fisher=fisher(method))
            callbacks.append(EWCCallback(ewc))
        example.fine_tune(model, new, 1 if quick else STEPS, rate, callbacks)
        runs.append({"method": method, "rate": rate, "strength": strength, **losses(model)})
        print(runs[-1], flush=True)
    return {"steps": STEPS, "start": losses(start), "runs": runs}

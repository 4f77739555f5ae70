"""Fine-tune a language model on new text, with and without EWC, and see what it forgets.

Each file's last tenth is held out. The rest of the old text gives the Fisher, and the rest of the
new text is trained on.
"""

import argparse
import copy
import tempfile
from pathlib import Path

import matplotlib.pyplot as plt
import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)

from gpu_ewc.torch import EWC
from gpu_ewc.transformers import EWCCallback

LENGTH, BATCH, FISHER_SAMPLES, HELD_OUT = 64, 4, 128, 32


def sequences(text, tokenizer):
    """Shuffled rows of tokens to learn from, and held-out ones."""
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"])
    rows = tokens[: len(tokens) // LENGTH * LENGTH].view(-1, LENGTH)
    if len(rows) < 10:
        raise SystemExit(f"A text has {len(tokens)} tokens, but needs at least {10 * LENGTH}.")
    generator, split = torch.Generator().manual_seed(0), len(rows) * 9 // 10
    seen, held = (
        x[torch.randperm(len(x), generator=generator)] for x in (rows[:split], rows[split:])
    )
    return seen, held[:HELD_OUT]


@torch.no_grad()
def held_out_loss(model, rows):
    was_training, rows = model.training, rows.to(model.device)
    total = sum(len(x) * model.eval()(x, labels=x).loss.item() for x in rows.split(8))
    model.train(was_training)
    return total / len(rows)


def fine_tune(model, rows, steps, rate, callbacks=()):
    with tempfile.TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=steps,
            learning_rate=rate,
            lr_scheduler_type="constant",
            per_device_train_batch_size=BATCH,
            save_strategy="no",
            logging_strategy="no",
            report_to=[],
            dataloader_pin_memory=False,
        )
        data = [{"input_ids": row, "labels": row} for row in rows]
        Trainer(model, arguments, train_dataset=data, callbacks=list(callbacks)).train()


class Curve(TrainerCallback):
    """Held-out losses at the start and at every quarter of the run."""

    def __init__(self, *held_out):
        self.held_out, self.points = held_out, {}

    def on_step_end(self, args, state, control, model, **kwargs):
        if state.global_step in {state.max_steps * quarter // 4 for quarter in range(5)}:
            self.points[state.global_step] = [held_out_loss(model, x) for x in self.held_out]

    on_train_begin = on_step_end


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old", type=Path, help="text that the model should keep knowing")
    parser.add_argument("new", type=Path, help="text to fine-tune on")
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--ewc-lambda", type=float, default=10.0)
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--learning-rate", type=float, default=2e-4)
    parser.add_argument("--plot", default="finetune_lm.png", help="where to save the plot")
    args = parser.parse_args()
    texts = [path.read_text(encoding="utf-8-sig") for path in (args.old, args.new)]
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    (old, old_held), (new, new_held) = (sequences(text, tokenizer) for text in texts)
    start = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)

    curves = {}
    for name in "no EWC", "EWC":
        model = copy.deepcopy(start).to("cuda" if torch.cuda.is_available() else "cpu")
        callbacks = [curve := Curve(old_held, new_held)]
        if name == "EWC":
            ewc = EWC(model, args.ewc_lambda)
            ewc.consolidate(old.split(8), max_samples=FISHER_SAMPLES)
            callbacks.append(EWCCallback(ewc))
        fine_tune(model, new, args.steps, args.learning_rate, callbacks)
        curves[name] = curve.points

    print(f"\n{'held-out loss':<14}{'old':>8}{'new':>8}")
    ends = {name: points[args.steps] for name, points in curves.items()}
    for name, losses in {"start": curves["EWC"][0], **ends}.items():
        print(f"{name:<14}{losses[0]:8.3f}{losses[1]:8.3f}")
    figure, panels = plt.subplots(1, 2, figsize=(8, 3), layout="constrained")
    for column, (panel, title) in enumerate(zip(panels, ("old text", "new text"))):
        for name, points in curves.items():
            panel.plot(
                list(points), [losses[column] for losses in points.values()], "o-", label=name
            )
        panel.set(title=title, xlabel="step", ylabel="held-out loss")
    panels[0].legend()
    figure.savefig(args.plot, dpi=110)
    print(f"\nSaved {args.plot}")


if __name__ == "__main__":
    main()

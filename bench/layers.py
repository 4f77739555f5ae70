"""The sampled Fisher on each common kind of layer, beside the best peer that gets it right."""

import functools

from .architectures import ARCHITECTURES, LONG, architecture
from .contest import BATCHES, contest
from .peers import PEERS

TRAINING = "training step"


def training_steps(task):
    """With the model's own loss, and no optimizer, whose state would add to the memory."""
    for batch in task.batches:
        task.model(**batch, use_cache=False).loss.backward()
        task.model.zero_grad()


def layers(name, device):
    if name == LONG:  # It is here for its memory, which two batches show.
        task, yardstick = architecture(name, device, 2), (TRAINING, training_steps)
        return contest(name, task, "sampled", device, PEERS, 2, yardstick)
    task = architecture(name, device, 2 if name == "toy" else BATCHES)
    return contest(name, task, "sampled", device, PEERS, rounds=9 if "policy" in name else 4)


def cases(device, quick):
    names = [name for name in ARCHITECTURES if (name == "toy") == quick]
    return {name: functools.partial(layers, name, device) for name in names}

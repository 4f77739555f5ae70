"""Refusals that show calls which work on the very batch that was refused."""

from typing import NamedTuple


class Reading(NamedTuple):
    """One way to read the model's output."""

    when: str
    distribution: str  # Python, in which {} stands for the output


CLASSES = Reading("softmax logits, classes last", "Categorical(logits={})")
CHANNELS = Reading("softmax logits, classes on axis 1", "Categorical(logits={}.movedim(1, -1))")
PROBABILITIES = Reading("probabilities of one class out of several", "Categorical(probs={})")
CHANNEL_PROBABILITIES = Reading(
    "probabilities of one class out of those on axis 1", "Categorical(probs={}.movedim(1, -1))"
)
BINARY = Reading("logits of independent yes-or-no answers", "Bernoulli(logits={})")
BINARY_PROBABILITIES = Reading("probabilities of yes-or-no answers", "Bernoulli(probs={})")
REGRESSION = Reading("a regression under squared error", "Normal({}, 1.0)")


def refusal(cause: str, *choices: tuple[Reading, str]) -> ValueError:
    """Each choice is a reading, and Python that gives the output from `model` and `batch`."""
    names = sorted({reading.distribution.partition("(")[0] for reading, _ in choices})
    lines = [
        f"    # For {reading.when}:\n"
        f"    distribution=lambda model, batch: {reading.distribution.format(output)}"
        for reading, output in choices
    ]
    return ValueError(
        f"{cause} Say what the model predicts, with one of these options (or with "
        f"log_likelihood):\n\n    from torch.distributions import {', '.join(names)}\n\n"
        + "\n".join(lines)
    )

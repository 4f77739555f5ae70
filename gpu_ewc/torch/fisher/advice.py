"""Refusals that show calls which work on the very batch that was refused."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpu_ewc.torch.fisher import batches
from gpu_ewc.torch.fisher.padding import IGNORED, is_ragged


class Reading(NamedTuple):
    """One way to read the model's output."""

    when: str
    distribution: str  # Python, in which {} stands for the output
    class_axis: int | None = None


CLASSES = Reading("softmax logits, classes last", "Categorical(logits={})", -1)
CHANNELS = Reading("softmax logits, classes on axis 1", "Categorical(logits={}.movedim(1, -1))", 1)
PROBABILITIES = Reading("probabilities of one class out of several", "Categorical(probs={})", -1)
CHANNEL_PROBABILITIES = Reading(
    "probabilities of one class out of those on axis 1", "Categorical(probs={}.movedim(1, -1))", 1
)
BINARY = Reading("logits of independent yes-or-no answers", "Bernoulli(logits={})")
BINARY_PROBABILITIES = Reading("probabilities of yes-or-no answers", "Bernoulli(probs={})")
REGRESSION = Reading("a regression under squared error", "Normal({}, 1.0)")

_CASTS = {torch.float16: "half", torch.bfloat16: "bfloat16", torch.float64: "double"}


class Part(NamedTuple):
    """A part of the batch, with the Python that gives it from `batch`."""

    code: str
    value: Any
    keyword: str | None = None  # under which the model takes it


class Output(NamedTuple):
    """Python that gives a tensor from `model` and `batch`, and its shape if that is known."""

    code: str
    shape: tuple[int, ...] | None


class Adviser:
    """Writes `distribution=` options for one batch, from what the reader has found in it."""

    def __init__(self) -> None:
        self.arguments: list[Part] = []
        self.labels: Part | None = None
        self.mask: Part | None = None
        #: What floating inputs are rounded to, if the model cannot take them as they are.
        self.dtype: torch.dtype | None = None
        #: Whether position t predicts label t + 1. None if that could not be found out.
        self.shifts: bool | None = False
        self.packed = False

    def call(self, arguments: list[Part] | None = None) -> str:
        words = []
        for code, value, keyword in self.arguments if arguments is None else arguments:
            code = self._cast(code, value)
            if keyword is not None:
                code = (
                    f"{keyword}={code}" if keyword.isidentifier() else f"**{{{keyword!r}: {code}}}"
                )
            words.append(code)
        return f"model({', '.join(words)})"

    def _cast(self, code: str, value: Any) -> str:
        value = value.joined() if isinstance(value, batches.Uneven) else value
        floats = (x for x in batches.leaves(value) if torch.is_tensor(x) and x.is_floating_point())
        if self.dtype is None or all(x.dtype == self.dtype for x in floats):
            return code
        if isinstance(value, Mapping):
            items = (f"{k!r}: {self._cast(f'{code}[{k!r}]', x)}" for k, x in value.items())
            return f"{{{', '.join(items)}}}"
        if isinstance(value, list | tuple):
            return f"[{', '.join(self._cast(f'{code}[{i}]', x) for i, x in enumerate(value))}]"
        return f"{code}.{_CASTS.get(self.dtype, 'float')}()" if torch.is_tensor(value) else code

    def refusal(self, cause: str, *choices: tuple[Reading, Output], ask: str = "Say") -> ValueError:
        """`ask` starts the sentence that introduces the options."""
        names = sorted({reading.distribution.partition("(")[0] for reading, _ in choices})
        lines = []
        for reading, output in choices:
            for when, code in self._options(reading, output):
                call = reading.distribution.format(code)
                lines += [f"# For {when}:", f"distribution=lambda model, batch: {call}"]
        imports = ["import torch"] * any("torch." in line for line in lines)
        imports.append(f"from torch.distributions import {', '.join(names)}")
        blocks = ("\n".join(f"    {line}" for line in block) for block in (imports, lines))
        opening = (
            f"{cause} {ask} what the model predicts, with one of these options (or with "
            "log_likelihood):"
        )
        return ValueError("\n\n".join([opening, *blocks, *self._limits()]))

    def _options(self, reading: Reading, output: Output) -> list[tuple[str, str]]:
        """Positions that do not count are replaced by a constant, which has no gradient."""
        code, shape, axis = output.code, output.shape or (), reading.class_axis
        mask, labels = self.mask, self._ignoring()
        conditions, when = [], reading.when
        by_label = labels and _spread(tuple(labels.value.shape), shape, axis)
        by_mask = mask and _spread(tuple(mask.value.shape), shape, axis)
        now, ahead = "", ""
        if self.shifts and axis != 1 and len(shape) == 3:
            now, ahead = "[:, :-1]", "[:, 1:]"
        if mask and by_mask is not None:
            conditions += [
                f"({mask.code}{cut} != 0){by_mask}" for cut in dict.fromkeys((now, ahead))
            ]
        if labels and by_label is not None:
            conditions.append(f"({labels.code}{ahead} != {IGNORED}){by_label}")
        elif labels:
            when += f", counting even where the label is {IGNORED}"
        if mask and by_mask is None and len(shape) > 2 and not mask.value.all():
            when += ", counting every position, since the mask does not fit the output"

        def counted(conditions: list[str]) -> str:
            return code + now + (f".where({' & '.join(conditions)}, 0.5)" if conditions else "")

        if by_mask is not None and len(shape) == 2:  # The two lengths may be equal by chance.
            return [
                (f"{when}, with a value for each token", counted(conditions)),
                (f"{when}, with values for the whole sequence", counted(conditions[1:])),
            ]
        return [(when, counted(conditions))]

    def _ignoring(self) -> Part | None:
        """The labels, if they are a tensor that rules some predictions out."""
        labels = self.labels
        return labels if labels and torch.is_tensor(labels.value) and self._has_ignored() else None

    def _has_ignored(self) -> bool:
        values = None if self.labels is None else self.labels.value
        if isinstance(values, Tensor):
            return values.dtype.is_signed and bool((values == IGNORED).any())
        return any(isinstance(x, list | tuple) and IGNORED in x for x in batches.leaves(values))

    def _limits(self) -> list[str]:
        """What the options leave out, of that which is done for softmax logits."""
        limits = {
            "These options do not take packed rows apart: a row is one sample, and its documents "
            "may see each other. Give each document a row of its own.": self.packed,
            "These options leave padding where it is. Before a row's last token it can change "
            "the model's output, so pad at the end.": self.mask and is_ragged(self.mask.value),
            f"These options count even where the label is {IGNORED}, since the labels are not a "
            "tensor.": self._has_ignored() and not self._ignoring(),
            "These options do not shift the labels. If position t predicts token t + 1, take "
            "[:, :-1] of the output, and [:, 1:] of the labels and the mask.": self.shifts is None,
        }
        return [text for text, applies in limits.items() if applies]


def _spread(own: tuple[int, ...], shape: tuple[int, ...], class_axis: int | None) -> str | None:
    """The index that lines a mask of shape `own` up with the output, or None if none does."""
    if class_axis is None and own == shape:
        return ""
    for axis in (len(shape) - 1, 1) if class_axis is None else (class_axis % max(len(shape), 1),):
        if 0 < axis < len(shape) and own == (*shape[:axis], *shape[axis + 1 :]):
            return "[..., None]" if axis == len(shape) - 1 else "[:, None]"
        if 0 < axis < len(shape) and own == (*shape[:axis], 1, *shape[axis + 1 :]):
            return ""
    if len(own) == 1 and own == shape[:1]:
        return f"[:{', None' * (len(shape) - 1)}]"
    return None

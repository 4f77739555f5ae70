"""Reading a model's output as softmax logits, where nothing else would be as likely."""

from typing import Any

from torch import Tensor

from gpu_ewc._compat import deepspeed
from gpu_ewc._compat import torch as compat
from gpu_ewc.torch.fisher import advice
from gpu_ewc.torch.fisher.padding import IGNORED, Example
from gpu_ewc.torch.fisher.reader import Reader

_COPIES = {"View", "UnsafeView", "ReshapeAlias", "ToCopy", "Clone", *deepspeed.NODES}
# Nodes that leave the last axis what it was, if they leave its length.
_KEEPS_LAST_AXIS = _COPIES | {"Add", "Mul", "Div", "Tanh", "LogSoftmax", "Slice"}
_REARRANGES = _COPIES | {"Squeeze", "Unsqueeze", "Permute", "Transpose", "Select"}


def as_logits(
    output: Tensor, example: Example, reader: Reader, first: bool
) -> tuple[Tensor | None, Tensor | None]:
    """The class at each position, and which positions count. None is for none, and for all."""
    shape, labels = tuple(output.shape), example.labels

    def refusal(cause: str, *readings: advice.Reading) -> ValueError:
        return reader.refusal(cause, *readings)

    if first and _is_squashed(output):
        cause = "The model returns probabilities, where logits were expected."
        raise refusal(cause, *_readings_of_probabilities(output))
    if len(shape) < 2 or shape[-1] == 1:
        cause = f"The output has shape {shape}, with one value for each sample."
        raise refusal(cause, advice.BINARY, advice.REGRESSION)
    several = [advice.CLASSES, *[advice.CHANNELS] * (len(shape) > 2)]
    if labels is not None and labels.shape == shape and _is_one_hot(labels):
        labels = labels.argmax(-1)
    elif labels is not None and labels.is_floating_point():
        cause = f"The targets are {labels.dtype}, and neither class indices nor one-hot."
        raise refusal(cause, advice.REGRESSION, advice.BINARY, *several)
    elif labels is not None and labels.shape == (*shape[:-1], 1):
        labels = labels[..., 0]
    if labels is not None and labels.shape != shape[:-1]:
        cause = (
            f"The targets have shape {tuple(labels.shape)}, but an output of shape {shape}, "
            f"classes last, needs {shape[:-1]}."
        )
        raise refusal(cause, *several[::-1], advice.BINARY)
    labels_tell = labels is not None and shape[:-1] != (shape[0], *shape[2:])
    is_text = reader.is_hugging_face and len(shape) == 3
    if first and len(shape) > 2 and not (labels_tell or is_text or _ends_in_product(output)):
        raise refusal(
            f"The output has shape {shape}, and nothing shows which axis has the classes.", *several
        )
    return labels, _counted(output, example.counted, labels)


def _is_one_hot(labels: Tensor) -> bool:
    return bool(((labels == 0) | (labels == 1)).all() & (labels.sum(-1) == 1).all())


def _last_operation(output: Tensor) -> str:
    """The last one that did more than rearrange or copy values."""
    node: Any = output.grad_fn
    while compat.operation(node) in _REARRANGES:
        node = node.next_functions[0][0]
    return compat.operation(node)


def _readings_of_probabilities(output: Tensor) -> list[advice.Reading]:
    axes = {1: advice.CHANNEL_PROBABILITIES, output.ndim - 1: advice.PROBABILITIES}
    if output.ndim < 2 or _last_operation(output) == "Sigmoid":
        axes = {}
    found = [x for axis, x in axes.items() if ((output.detach().sum(axis) - 1).abs() < 1e-2).all()]
    return found or [advice.BINARY_PROBABILITIES]


def _is_squashed(output: Tensor) -> bool:
    if _last_operation(output) in ("Softmax", "Sigmoid"):
        return True
    rows = output.detach().reshape(-1, output.shape[-1])[:64].float()
    return len(rows) > 2 and bool((rows >= 0).all() & ((rows.sum(1) - 1).abs() < 1e-2).all())


def _ends_in_product(output: Tensor) -> bool:
    """Whether the last axis is that of a linear layer's outputs."""
    node: Any = output.grad_fn
    while node is not None and tuple(compat.output_shape(node)[-1:]) == output.shape[-1:]:
        name, rule = compat.operation(node), getattr(getattr(node, "tapped", None), "rule", None)
        if rule == "linear" or name in ("Addmm", "Mm"):
            return True
        if rule != "elementwise" and name not in _KEEPS_LAST_AXIS:
            return False
        node = next((parent for parent, _ in node.next_functions if parent is not None), None)
    return False


def _counted(logits: Tensor, counted: Tensor | None, labels: Tensor | None) -> Tensor | None:
    shape = tuple(logits.shape)
    if counted is not None and counted.shape != shape[:-1]:
        if len(shape) > 2 and labels is None and not counted.all():
            raise ValueError(
                f"The mask has shape {tuple(counted.shape)} but the logits have {shape}, so "
                "nothing says which of them are padding. Add labels, with -100 there."
            )
        counted = None
    counted = None if counted is None else counted.to(logits.device)
    if labels is None or (counted is None and int(labels.min()) >= 0):
        return counted
    wanted = labels.to(logits.device) != IGNORED
    return wanted if counted is None else counted & wanted

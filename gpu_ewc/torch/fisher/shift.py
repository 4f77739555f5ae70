"""Finding out from a model's own loss whether it shifts its labels, as causal models do."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from gpu_ewc.torch.fisher import batches

_PROBED = 8  # tokens
#: Runs the model on keyword arguments.
Run = Callable[[dict[str, Any]], Any]


def _trials(kwargs: dict[str, Any], tokens: Tensor) -> Iterator[tuple[dict[str, Any], Tensor]]:
    """Parts of the batch, the cheapest first. Images may not be divisible, or a length be fixed."""
    try:
        _, row = batches.take((tokens, kwargs), [0])
    except ValueError:
        return
    if isinstance(row.get("attention_mask"), Tensor):
        row["attention_mask"] = torch.ones_like(row["attention_mask"])
    tensors = {name: x for name, x in row.items() if isinstance(x, Tensor)}
    uneven = any(isinstance(x, batches.Uneven) and not x.is_empty for x in row.values())
    if not uneven and all(x.shape[:2] == (1, tokens.shape[1]) for x in tensors.values()):
        # One label moves the mean loss of a long row by less than rounding does.
        yield (
            row | {n: x[:, :_PROBED].contiguous() for n, x in tensors.items()},
            tokens[:1, :_PROBED],
        )
    yield row, tokens[:1]


def probe(logits_of: Run, loss_of: Run, kwargs: dict[str, Any], tokens: Tensor) -> bool | None:
    """Whether the model's own loss ignores the label in column 0, if that can be told."""
    for part, own in _trials(kwargs, tokens):
        with contextlib.suppress(RuntimeError, ValueError, IndexError):
            return _ignores_first_label(logits_of, loss_of, part, own)
    return _ignores_first_label(logits_of, loss_of, kwargs, tokens)


@torch.no_grad()
def _ignores_first_label(
    logits_of: Run, loss_of: Run, kwargs: dict[str, Any], tokens: Tensor
) -> bool | None:
    """A GPU does not repeat a loss exactly, so column 0's effect is set against column 1's."""
    if (logits := logits_of(kwargs)).ndim != 3:
        return False
    # Of the two columns, the one that position 0 predicts moves the loss by its whole range.
    best, worst = logits[0, 0].argmax(), logits[0, 0].argmin()
    losses = []
    for columns in slice(0), slice(0, 1), slice(1, 2):
        labels = best.repeat(tokens.shape[:2])
        labels[0, columns] = worst
        losses.append(loss_of(kwargs | {"labels": labels}))
    if losses[0] is None:
        return None
    first, second = (abs(float((loss - losses[0]).sum())) for loss in losses[1:])
    return True if first < 0.1 * second else False if first > 0.2 * second else None

"""Rows that hold several documents, as ordinary batches with a row for each document."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gpu_ewc.torch.fisher.padding import IGNORED

#: What a collator says of the packing to fused attention kernels.
_OF_PACKING = "cu_seq_lens", "max_length_", "seq_idx", "seq_lengths", "packed_seq_lengths"
_WASTE = 1.25  # the most that padding may add to a batch's tokens


def _documents(
    positions: Tensor, mask: Any, labels: Any, ids: Any
) -> list[tuple[int, int, int]] | None:
    """Each document's row, start and length, or None unless some row's positions start again."""
    real = torch.ones_like(positions, dtype=torch.bool) if mask is None else mask.bool()
    counted = real if labels is None else labels != IGNORED
    ids = torch.zeros_like(positions) if ids is None else ids
    found, packed = [], False
    for row, columns in enumerate(torch.stack([positions, real, counted, ids], 2).tolist()):
        own = [(t, position) for t, (position, is_real, _, _) in enumerate(columns) if is_real]
        lowest = min((position for _, position in own), default=0)
        starts = [t for t, position in own if position == lowest or t == own[0][0]]
        packed |= len(starts) > 1
        for start, end in zip(starts, [*starts[1:], own[-1][0] + 1] if own else ()):
            # Collators pad a packed row with one unlabelled token, in one stretch or in many.
            _, _, labelled, tokens = zip(*columns[start:end])
            if any(labelled) or len(set(tokens)) > 1:
                found.append((row, start, end - start))
    return found if packed else None


def unpacked(batch: Any, most: int | None, pad: bool) -> list[Any]:
    """Batches of the first `most` documents, if `position_ids` shows that rows hold several.

    Documents of different lengths share a batch only if the model can be told of the `pad`.
    """
    if isinstance(batch, list | tuple) and batch and isinstance(batch[0], Mapping):
        inputs = {**batch[0], "labels": batch[1]} if len(batch) > 1 else batch[0]
        parts = unpacked(inputs, most, pad)
        if len(parts) == 1 and parts[0] is inputs:
            return [batch]
        return [(part, part.pop("labels")) for part in parts] if len(batch) > 1 else parts
    positions = batch.get("position_ids") if isinstance(batch, Mapping) else None
    if not isinstance(positions, Tensor) or positions.ndim != 2:
        return [batch]
    mask, labels = batch.get("attention_mask"), batch.get("labels")
    if mask is not None and mask.shape != positions.shape:  # It says itself who sees whom.
        return [batch]
    per_token = isinstance(labels, Tensor) and labels.shape == positions.shape
    fields = {name: x for name, x in batch.items() if not str(name).startswith(_OF_PACKING)}
    tensors = {name: x for name, x in fields.items() if isinstance(x, Tensor) and x.ndim}
    ids = tensors.get("input_ids", tensors.get("inputs_embeds", positions))
    if ids.shape[:2] != positions.shape:
        return [batch]  # One row of positions serves all, as in a model with blocks of its own.
    documents = _documents(positions, mask, labels if per_token else None, tensors.get("input_ids"))
    if documents is None:
        return [batch]
    if labels is not None and not per_token:
        raise ValueError(
            "position_ids starts again within a row, as in packed documents, but the labels are "
            "not one for each token. Give each document a row of its own."
        )
    if any(x.shape[:2] != positions.shape for x in tensors.values()):
        return [_padded(fields, documents)]  # Images go with their tokens by order.
    groups: list[list[tuple[int, int, int]]] = []
    tokens, waste = 0, _WASTE if pad else 1
    for document in sorted(documents[:most], key=lambda document: -document[2]):
        tokens += document[2]
        if not groups or groups[-1][0][2] * (len(groups[-1]) + 1) > waste * tokens:
            groups.append([])
            tokens = document[2]
        groups[-1].append(document)
    return [_padded(fields, group) for group in groups]


def _padded(fields: dict[str, Any], documents: list[tuple[int, int, int]]) -> dict[str, Any]:
    positions = fields["position_ids"]
    rows, starts, lengths = torch.tensor(documents, device=positions.device).T[..., None]
    steps = torch.arange(max(length for _, _, length in documents), device=positions.device)
    real = steps < lengths
    columns = starts + torch.where(real, steps, 0)  # Padding repeats a token that is surely valid.
    batch = {
        name: x[rows, columns] if isinstance(x, Tensor) and x.shape[:2] == positions.shape else x
        for name, x in fields.items()
    }
    if batch.get("labels") is not None:
        batch["labels"] = batch["labels"].masked_fill(~real, IGNORED)
    batch["position_ids"] = batch["position_ids"][:, :1] + steps  # never starting again
    return batch | {"attention_mask": batch.get("attention_mask", real.long()) * real}

"""Rows that hold several documents, as ordinary batches with a row for each document."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gpu_ewc.torch.fisher import batches
from gpu_ewc.torch.fisher.padding import IGNORED, LABEL_KEYS

#: What a collator says of the packing to fused attention kernels.
_OF_PACKING = "cu_seq_lens", "max_length_", "seq_idx", "seq_lengths", "packed_seq_lengths"
_WASTE = 1.25  # the most that padding may add to a batch's tokens
#: A document's row, start and length.
Span = tuple[int, int, int]


class Documents(dict[str, Any]):
    """A batch with a row for each of some documents, which came in packed rows."""

    #: The fields that were made here, and that the user's batch does not have.
    added: tuple[str, ...] = ()


class Unassigned(batches.Irregular):
    """A field of packed rows that is not per token. What it means depends on the model.

    `spans` are this batch's documents, and `documents` are all those of the packed `input_ids`.
    """

    def __init__(
        self, value: Any, input_ids: Any, documents: list[Span], spans: list[Span]
    ) -> None:
        self.value, self.input_ids, self._documents, self.spans = value, input_ids, documents, spans

    def to(self, device: torch.device) -> "Unassigned":
        value = batches.to_device(self.value, device)
        return Unassigned(value, self.input_ids, self._documents, self.spans)

    def by_document(self, name: str) -> Any:
        """The entries of this batch's documents, if there is one entry for each document."""
        count, rows = len(self._documents), len({row for row, _, _ in self._documents})
        if len(self.value) != count or count == rows:
            raise ValueError(
                f"The batch has {count} documents packed in {rows} row(s), but {name!r} has "
                f"length {len(self.value)}, so nothing says what of it belongs to which document. "
                "Give it an entry for each document or for each token, or give each document a "
                "row of its own."
            )
        places = [self._documents.index(span) for span in self.spans]
        if isinstance(self.value, Tensor):
            return self.value[places]
        return [self.value[place] for place in places]


def _documents(positions: Tensor, mask: Any, labels: Any, ids: Any) -> list[Span] | None:
    """The documents, or None unless some row's positions start again."""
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
    """Batches of the first `most` documents, if the batch shows that rows hold several.

    Documents of different lengths share a batch only if the model can be told of the `pad`.
    """
    paired = isinstance(batch, list | tuple) and len(batch) > 0
    inputs = batch[0] if paired else batch
    if not isinstance(inputs, Mapping):
        return [batch]
    if paired and len(batch) > 1:
        parts = _parts({**inputs, "labels": batch[1]}, most, pad)
        return [batch] if parts is None else [(part, part.pop("labels")) for part in parts]
    parts = _parts(inputs, most, pad)
    return [batch] if parts is None else [(part,) if paired else part for part in parts]


def _implied_positions(batch: Mapping[str, Any]) -> Tensor | None:
    """Positions from whatever else marks the documents: their numbers, or their offsets."""
    ids, offsets = batch.get("input_ids"), batch.get("cu_seq_lens_q")
    if not isinstance(ids, Tensor) or ids.ndim != 2:
        return None
    steps = torch.arange(ids.shape[1], device=ids.device).expand_as(ids)
    numbers, mask = batch.get("seq_idx"), batch.get("attention_mask")
    if numbers is None and isinstance(offsets, Tensor) and len(ids) == 1:
        numbers = torch.bucketize(steps.contiguous(), offsets.to(steps), right=True)
    elif numbers is None and isinstance(mask, Tensor) and mask.ndim == 2 and (mask > 1).any():
        numbers = mask
    if not isinstance(numbers, Tensor) or numbers.shape != ids.shape:
        return None
    return steps - (steps * (numbers != numbers.roll(1, 1))).cummax(1).values


def _keeps_apart(mask: Any, positions: Tensor) -> bool:
    """Whether this says who sees whom, and lets no token see another document."""
    rows, length = positions.shape
    if not isinstance(mask, Tensor) or mask.ndim != 4:
        return False
    if (len(mask), *mask.shape[2:]) != (rows, length, length):
        return False
    numbers = (positions == positions.amin(1, keepdim=True)).cumsum(1)
    sees = (mask > -1e4 if mask.is_floating_point() else mask.bool()).any(1)
    return not (sees & (numbers[:, :, None] != numbers[:, None])).any()


def _parts(batch: Mapping[str, Any], most: int | None, pad: bool) -> list[Documents] | None:
    given, positions = batch, batch.get("position_ids")
    if positions is None and (positions := _implied_positions(batch)) is not None:
        batch = {**batch, "position_ids": positions}
    if not isinstance(positions, Tensor) or positions.ndim not in (2, 3):
        return None
    ids = next(
        x for x in map(batch.get, ("input_ids", "inputs_embeds", "position_ids")) if x is not None
    )
    if positions.ndim == 3:  # Time, height and width all start again with a document.
        positions = positions.amax(0)
    key = next((key for key in LABEL_KEYS if batch.get(key) is not None), "labels")
    mask, labels = batch.get("attention_mask"), batch.get(key)
    if not isinstance(ids, Tensor) or ids.shape[:2] != positions.shape:
        return None  # One row of positions serves all, as in a model with blocks of its own.
    if mask is not None and getattr(mask, "shape", None) != positions.shape:
        if not _keeps_apart(mask, positions):
            return None  # A row whose parts see each other is one sample.
        mask, pad = None, False
    per_token = isinstance(labels, Tensor) and labels.shape == positions.shape
    documents = _documents(positions, mask, labels if per_token else None, batch.get("input_ids"))
    if documents is None:
        return None
    if labels is not None and not per_token:
        raise ValueError(
            "The rows hold several packed documents, but the labels are "
            "not one for each token. Give each document a row of its own."
        )
    groups: list[list[Span]] = []
    tokens, waste = 0, _WASTE if pad else 1
    for document in sorted(documents[:most], key=lambda document: -document[2]):
        tokens += document[2]
        if not groups or groups[-1][0][2] * (len(groups[-1]) + 1) > waste * tokens:
            groups.append([])
            tokens = document[2]
        groups[-1].append(document)
    fields = {name: x for name, x in batch.items() if not str(name).startswith(_OF_PACKING)}
    parts = [_padded(fields, key, documents, group) for group in groups]
    for part in parts:
        part.added = tuple(x for x in ("attention_mask", "position_ids") if given.get(x) is None)
    return parts


def _padded(
    fields: dict[str, Any], label_key: str, documents: list[Span], spans: list[Span]
) -> Documents:
    """A row for each of the `spans`, which are some of the `documents`."""
    positions = fields["position_ids"]
    rows, starts, lengths = torch.tensor(spans, device=positions.device).T[..., None]
    steps = torch.arange(max(length for _, _, length in spans), device=positions.device)
    real = steps < lengths
    columns = starts + torch.where(real, steps, 0)  # Padding repeats a token that is surely valid.
    batch = Documents(fields)
    for name, x in fields.items():
        if name == "position_ids":  # It goes on counting in the padding, and never starts again.
            batch[name] = x[..., rows, columns] + torch.where(real, 0, steps)
        elif name == "attention_mask" and x is not None and x.ndim == 4:
            batch[name] = torch.stack([x[r, :, t : t + n, t : t + n] for r, t, n in spans])
        elif isinstance(x, Tensor) and x.shape[:2] == positions.shape[-2:]:
            batch[name] = x[rows, columns]
        elif isinstance(x, list | tuple) or (isinstance(x, Tensor) and x.ndim):
            batch[name] = Unassigned(x, fields.get("input_ids"), documents, spans)
    if batch.get(label_key) is not None:
        batch[label_key] = batch[label_key].masked_fill(~real, IGNORED)
    if (mask := batch.get("attention_mask")) is None or mask.ndim == 2:
        batch["attention_mask"] = (real if mask is None else real & mask.bool()).long()
    return batch

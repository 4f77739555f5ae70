"""Common mistakes in a batch, which the model would misread or report in its own terms."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor


def refuse_uncollated(batch: Any) -> None:
    """A list of records, or of three or more pairs, is samples and not (inputs, targets)."""
    if not isinstance(batch, list | tuple) or len(batch) < 2:
        return
    records = all(isinstance(x, Mapping) and x.keys() == batch[0].keys() for x in batch)
    pairs = all(isinstance(x, tuple) and len(x) == 2 and isinstance(x[0], Tensor) for x in batch)
    if records or (pairs and len(batch) > 2):
        raise ValueError(
            f"The batch is a list of {len(batch)} separate samples, but it has to hold tensors "
            "with a row for each. Collate them, as a DataLoader does, or pass distribution= or "
            "log_likelihood=, which take any batch."
        )


def refuse_loose_ids(ids: Any) -> None:
    """Hugging Face models need a tensor with an axis for the samples."""
    if ids is not None and getattr(ids, "ndim", 0) < 2:
        found = f"of shape {tuple(ids.shape)}" if isinstance(ids, Tensor) else "not a tensor"
        raise ValueError(
            f"input_ids is {found}, but has to be a tensor of shape (samples, tokens). Tokenize "
            'with padding=True and return_tensors="pt", or put the dataset in a DataLoader with '
            "a collator."
        )


def refuse_mask_as_targets(ids: Any, targets: Tensor) -> None:
    if not isinstance(ids, Tensor) or ids.shape != targets.shape or not ids.numel():
        return
    if targets.min() >= 0 and targets.max() == 1 and ids.max() > 1:
        raise ValueError(
            "The batch's second item is read as targets, but looks like an attention mask. "
            'Pass a dict with "input_ids", "attention_mask" and "labels".'
        )


def unknown_fields(fields: Mapping[str, Any], names: list[str], error: Exception) -> ValueError:
    """For a model that has failed on a whole mapping."""
    return ValueError(
        f"None of the batch's fields {list(fields)} is among forward's arguments {names}, so the "
        f"model was given the whole mapping, and raised {error!r}. Name the fields after the "
        'arguments and the targets "labels", or give (inputs, targets).'
    )

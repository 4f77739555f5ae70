"""Moving, measuring and slicing batches, whatever containers they come in."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

_SCALARS = str, bytes, int, float
#: How the names of a multimodal batch's fields start. The first match decides.
_MEDIA = {
    "video": ("video", "pixel_values_video", "second_per_grid"),
    "image": ("image", "pixel"),
    "audio": ("audio", "input_features", "feature_attention_mask"),
}


def medium_of(name: Any) -> str | None:
    """Whether a field's name says that it is about videos, images or audio."""
    return next((medium for medium, starts in _MEDIA.items() if str(name).startswith(starts)), None)


class Irregular:
    """A field that does not have a row for each sample."""


class Uneven(Irregular):
    """A field in which each sample has its own number of entries along `axis`, or none."""

    def __init__(self, parts: Sequence[Any], axis: int = 0, divided: bool = True) -> None:
        self._parts, self._axis, self._divided = parts, axis, divided

    @classmethod
    def undivided(cls, value: Any) -> "Uneven":
        """One in which it is not known which entries are whose."""
        return cls([value], divided=False)

    @property
    def is_empty(self) -> bool:
        return self._divided and not any(part.numel() for part in self._parts)

    def joined(self) -> Any:
        """The field as the model takes it."""
        return torch.cat(list(self._parts), self._axis) if self._divided else self._parts[0]

    def take(self, rows: list[int]) -> "Uneven":
        if not self._divided:
            raise ValueError("The field cannot be divided among the samples.")
        return Uneven([self._parts[row] for row in rows], self._axis)


def joined(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The fields as the model takes them. Samples without images have no field for them."""
    kept = {k: x for k, x in fields.items() if not (isinstance(x, Uneven) and x.is_empty)}
    return {k: x.joined() if isinstance(x, Uneven) else x for k, x in kept.items()}


def _own_copy(mapping: MutableMapping[Any, Any]) -> MutableMapping[Any, Any]:
    """A plain copy of a class that wraps a dict would still write to the user's dict."""
    twin = copy.copy(mapping)
    for name, value in list(getattr(twin, "__dict__", {}).items()):
        if isinstance(value, dict) and value is not mapping and value is not twin:
            vars(twin)[name] = copy.copy(value)
    return twin


def map_leaves(function: Callable[[Any], Any], batch: Any) -> Any:
    """A copy of the containers in `batch`, with `function` applied to all else in them."""
    if batch is None or isinstance(batch, (Tensor, PackedSequence)):
        return function(batch)
    if isinstance(batch, Mapping):
        mapping = _own_copy(batch) if isinstance(batch, MutableMapping) else {}
        for key, item in batch.items():
            mapping[key] = map_leaves(function, item)
        return mapping
    if isinstance(batch, list | tuple) and not all(isinstance(x, _SCALARS) for x in batch):
        items = [map_leaves(function, item) for item in batch]
        if isinstance(batch, list):
            sequence = copy.copy(batch)
            sequence[:] = items
            return sequence
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type):
        record = copy.copy(batch)
        for field in dataclasses.fields(batch):
            object.__setattr__(record, field.name, map_leaves(function, getattr(batch, field.name)))
        return record
    return function(batch)


def to_device(batch: Any, device: torch.device) -> Any:
    def move(leaf: Any) -> Any:
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biuf":
            leaf = torch.from_numpy(leaf.copy())
        if isinstance(leaf, Tensor):  # Autograd cannot keep what was made in inference mode.
            return leaf.detach().to(device, copy=leaf.is_inference())
        moved = leaf.to(device) if callable(getattr(leaf, "to", None)) else None
        return leaf if moved is None else moved  # Some move in place, and return nothing.

    return map_leaves(move, batch)


def leaves(batch: Any) -> list[Any]:
    found: list[Any] = []

    def keep(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    map_leaves(keep, batch)
    return found


def size_of(batch: Any) -> int | None:
    """The length of the first tensor, or None where the batch cannot be sliced."""
    found = leaves(batch)
    if any(isinstance(leaf, PackedSequence) for leaf in found):
        return None
    return next((len(x) for x in found if isinstance(x, Tensor) and x.ndim), None)


def is_empty(batch: Any) -> bool:
    """Whether it has tensors, none of them has any element, and nothing else could be a sample."""
    found = [x for x in leaves(batch) if x is not None and not isinstance(x, _SCALARS)]
    sizes = [leaf.numel() for leaf in found if isinstance(leaf, Tensor) and leaf.ndim]
    others = (leaf for leaf in found if not isinstance(leaf, Tensor))
    return (
        bool(sizes)
        and not any(sizes)
        and all(isinstance(x, list | tuple) and not x for x in others)
    )


def has_only_rows(batch: Any) -> bool:
    """Whether all its tensors have one length, and nothing suggests that this is by chance."""
    found = leaves(batch)
    lengths = {len(x) for x in found if isinstance(x, Tensor) and x.ndim}
    if len(lengths) != 1 or any(isinstance(x, Irregular) for x in found):
        return False
    fields = batch[0] if isinstance(batch, list | tuple) else batch
    if not isinstance(fields, Mapping) or "input_ids" not in fields or lengths == {1}:
        return True
    # Three images need not be one for each of three texts, nor three axes of positions.
    return not any(map(medium_of, fields)) and getattr(fields.get("position_ids"), "ndim", 0) < 3


def may_index_rows(batch: Any, size: int) -> bool:
    """Whether it has a vector of integers that could be the numbers of its samples."""
    vectors = (x for x in leaves(batch) if isinstance(x, Tensor) and x.shape == (size,))
    return any(x.dtype in (torch.int32, torch.int64) and int(x.max()) < size for x in vectors)


def take(batch: Any, rows: Any, size: int | None = None) -> Any:
    """The samples in a list or a vector. What does not have the batch's `size` is kept whole."""
    size = size or size_of(batch)
    is_vector = isinstance(rows, Tensor)

    def select(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            if not leaf.ndim or len(leaf) != size:
                return leaf
            return leaf.index_select(0, rows) if is_vector else leaf[rows]
        if isinstance(leaf, Uneven):
            return leaf.take(rows)
        if isinstance(leaf, list | tuple) and len(leaf) == size:  # of scalars
            return [leaf[row] for row in rows]
        return leaf

    return map_leaves(select, batch)

"""Moving, measuring and slicing batches, whatever containers they come in."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

_SCALARS = str, bytes, int, float


def _own_copy(mapping: MutableMapping[Any, Any]) -> MutableMapping[Any, Any]:
    """A plain copy of a class that wraps a dict would still write to the user's dict."""
    twin = copy.copy(mapping)
    for name, value in list(getattr(twin, "__dict__", {}).items()):
        if isinstance(value, dict) and value is not mapping and value is not twin:
            vars(twin)[name] = copy.copy(value)
    return twin


def map_leaves(function: Callable[[Any], Any], batch: Any) -> Any:
    """A copy of the containers in `batch`, with `function` applied to all else in them."""
    if isinstance(batch, PackedSequence):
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
    """Whether all its tensors have one length."""
    return len({len(x) for x in leaves(batch) if isinstance(x, Tensor) and x.ndim}) == 1


def may_index_rows(batch: Any, size: int) -> bool:
    """Whether it has a vector of integers that could be the numbers of its samples."""
    vectors = (x for x in leaves(batch) if isinstance(x, Tensor) and x.shape == (size,))
    return any(x.dtype in (torch.int32, torch.int64) and int(x.max()) < size for x in vectors)


def take(batch: Any, rows: list[int]) -> Any:
    """These samples. Whatever does not have the batch's length is kept whole."""
    size = size_of(batch)

    def select(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return leaf[rows] if leaf.ndim and len(leaf) == size else leaf
        if isinstance(leaf, list | tuple) and len(leaf) == size:  # of scalars
            return [leaf[row] for row in rows]
        return leaf

    return map_leaves(select, batch)

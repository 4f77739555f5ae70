"""Kept samples as JSON and raw bytes. Reading them imports nothing, and calls no constructor."""

import collections
import dataclasses
import functools
import sys
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

_PLAIN: dict[str, Any] = {"list": list, "tuple": tuple, "size": torch.Size}


def encoded(value: Any, tensors: dict[str, Tensor]) -> Any:
    """JSON for a value, whose tensors' bytes are added to `tensors`."""
    kind, inner = type(value), functools.partial(encoded, tensors=tensors)
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Tensor) and value.layout is torch.strided:
        flat = value.new_empty(value.numel()).copy_(value.flatten())
        tensors[key := f"#{len(tensors)}"] = flat.view(torch.uint8)
        dtype = str(value.dtype).removeprefix("torch.")
        return {"tensor": key, "dtype": dtype, "shape": list(value.shape)}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufU":
        return {"numpy": value.tolist(), "dtype": value.dtype.str}
    if kind in _PLAIN.values():
        return {kind.__name__.lower(): list(map(inner, value))}
    if kind is dict:
        return {"dict": [[inner(key), inner(item)] for key, item in value.items()]}
    name = [kind.__module__, kind.__qualname__]
    if not _is_container(kind) or "<locals>" in name[1]:
        raise TypeError(
            f"The kept samples hold a {kind.__name__}, which cannot be saved. Give consolidate "
            "batches of dense tensors, numbers and texts, in lists, tuples, dicts, or named tuples "
            "and dataclasses that are defined at the top level of a module."
        )
    items = dict(value) if isinstance(value, dict) else tuple(value) if _is_named(kind) else None
    state = dict(getattr(value, "__dict__", {}))
    if dataclasses.is_dataclass(kind):
        state |= {field.name: getattr(value, field.name) for field in dataclasses.fields(kind)}
    elif isinstance(value, collections.UserDict):  # A tokenizer's also holds what cannot be saved.
        state = dict.fromkeys(state) | {"data": value.data}
    return {"class": name, "items": inner(items), "state": inner(state)}


def _is_named(kind: type) -> bool:
    return issubclass(kind, tuple) and hasattr(kind, "_fields")


def _is_container(kind: Any) -> bool:
    if not isinstance(kind, type) or hasattr(kind, "__del__"):
        return False
    is_mapping = issubclass(kind, dict | collections.UserDict)
    return is_mapping or _is_named(kind) or dataclasses.is_dataclass(kind)


def decoded(tree: Any, tensors: Mapping[str, Tensor]) -> Any:
    inner = functools.partial(decoded, tensors=tensors)
    if not isinstance(tree, Mapping):
        return tree
    if "tensor" in tree:
        raw, shape = tensors[tree["tensor"]], torch.Size(tree["shape"])
        dtype = getattr(torch, tree["dtype"], None)
        if not isinstance(dtype, torch.dtype) or raw.nbytes != shape.numel() * dtype.itemsize:
            raise ValueError("its kept samples are damaged.")
        return raw.view(dtype).view(shape) if len(raw) else raw.new_empty(shape, dtype=dtype)
    if "numpy" in tree:
        return np.array(tree["numpy"], tree["dtype"])[()]
    if "dict" in tree:
        return {inner(key): inner(item) for key, item in tree["dict"]}
    if "class" not in tree:
        ((name, items),) = tree.items()
        return _PLAIN[name](list(map(inner, items)))
    module, name = tree["class"]
    kind: Any = sys.modules.get(module)
    for part in name.split("."):
        kind = getattr(kind, "__dict__", {}).get(part)
    if not _is_container(kind):
        raise ValueError(f"its kept samples are in a {module}.{name}. Import that class first.")
    items = inner(tree["items"])
    if _is_named(kind):
        return tuple.__new__(kind, items)
    bases = collections.OrderedDict, dict, object
    base: Any = next(each for each in bases if issubclass(kind, each))
    value = base.__new__(kind)
    for key, item in (items or {}).items():
        base.__setitem__(value, key, item)
    for key, item in inner(tree["state"]).items():
        object.__setattr__(value, key, item)
    return value

"""Users' arrays, lists, tuples and dicts as flat lists of checked arrays, and back."""

import json
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from gpu_ewc._libraries import ITEMSIZE, NUMPY, Array, Layout, Library, library_of, wide

#: One array, or a list, tuple or dict of arrays.
Arrays = Any


def label(name: str, key: Hashable) -> str:
    """How the user would write this entry of the argument `name`."""
    if key is None:
        return name
    return f"{name}[{json.dumps(key, ensure_ascii=False) if isinstance(key, str) else repr(key)}]"


def _is_numbers(value: Any) -> bool:
    """Whether `value` starts as a number or as nested lists of numbers do."""
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return isinstance(value, int | float | np.generic)


def entries(value: Arrays, name: str) -> tuple[str, dict[Any, Any]]:
    """The kind of container that `value` is, and its items by key."""
    if isinstance(value, Mapping):
        return "dict", dict(value)
    if library_of(value) or _is_numbers(value):
        return "array", {None: value}
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | set):
        return "tuple" if isinstance(value, tuple) else "list", dict(enumerate(value))
    raise TypeError(
        f"{name} must be an array, or a list, tuple or dict of arrays, not {type(value).__name__}."
    )


def reusable(value: Arrays) -> Arrays:
    """`value`, or a list of its items if it can be read only once, as `model.parameters()` can."""
    return list(value) if hasattr(value, "__next__") else value


def container(kind: str, items: dict[Any, Any]) -> Arrays:
    """The inverse of `entries`."""
    if kind == "array":
        return items[None]
    if kind == "dict":
        return items
    return (tuple if kind == "tuple" else list)(items.values())


def from_numbers(value: Any, name: str, library: Library, like: Array | None) -> Array:
    """Plain numbers as an array beside `like`, or as float64 NumPy where there is none."""
    if isinstance(value, Mapping):
        raise TypeError(
            f"{name} is a dict, but must be an array. Flatten nested dicts to one level."
        )
    if not (_is_numbers(value) or value in ([], ())):
        raise TypeError(
            f"{name} must be an array or a list of numbers, not {type(value).__name__}."
        )
    try:
        values = np.asarray(value)
    except ValueError:
        raise ValueError(f"{name} has rows of different lengths, but must be regular.") from None
    if values.dtype.kind not in "iuf" and values.dtype.name != "bfloat16":
        raise TypeError(f"{name} must hold real numbers, not {values.dtype}.")
    if like is None:
        return values if values.dtype.name in ITEMSIZE else values.astype(np.float64)
    return library.from_numpy(values.astype(wide(library.layout(like).dtype)), like)


def checked_layout(array: Array, name: str, library: Library) -> Layout:
    """The layout of a usable floating-point array of `library`."""
    own = library_of(array)
    if own is not library:
        actual = f"a {own.name} array" if own else type(array).__name__
        raise TypeError(f"{name} must be a {library.name} array like the others, not {actual}.")
    if defect := library.defect(array):
        raise TypeError(f"{name} is {defect}.")
    layout = library.layout(array)
    if layout.dtype not in ITEMSIZE:
        raise TypeError(f"{name} has dtype {layout.dtype}, but must be {' or '.join(ITEMSIZE)}.")
    return layout


@dataclass
class Structure:
    """A container without its arrays. `ties` maps each repeat of an array to its first key."""

    kind: str
    all_keys: list[Any]
    ties: dict[Any, Any] = field(default_factory=dict)

    @cached_property
    def keys(self) -> list[Any]:
        """The key of each distinct array, in the order of every flat list."""
        return [key for key in self.all_keys if key not in self.ties]

    @property
    def described(self) -> str:
        return "one array" if self.kind == "array" else f"a {self.kind} of {len(self.all_keys)}"

    def flatten(
        self, value: Arrays, name: str, extra: bool = False, written: Library | None = None
    ) -> list[Any]:
        """The items of `value` in this order, with `extra` ones left out if they are allowed.

        `written` is the library of arrays that will be changed, where a tie must be one buffer.
        """
        if self.kind == "array":
            return [value]
        kind = type(value)
        items: Any = value
        if self.kind == "dict":
            if kind is not dict and not isinstance(value, Mapping):
                raise TypeError(f"{name} must be a dict like the parameters, not {kind.__name__}.")
            if list(value) == self.keys and not self.ties:
                return list(value.values())
            self._check_keys(value, name, extra)
        else:
            if kind is not list and kind is not tuple:
                if (
                    isinstance(value, Mapping | str)
                    or library_of(value)
                    or not isinstance(value, Iterable)
                ):
                    raise TypeError(
                        f"{name} must be a list or tuple like the parameters, not {kind.__name__}."
                    )
                items = list(value)
            expected = len(self.all_keys)
            if len(items) < expected or (len(items) > expected and not extra):
                raise ValueError(f"{name} has {len(items)} arrays, but there must be {expected}.")
            if not self.ties:
                return list(items[:expected])
        flat = {key: items[key] for key in self.keys}
        if written:
            for repeat, first in self.ties.items():
                if flat[first] is None:
                    flat[first] = items[repeat]
                elif items[repeat] is not None and not _same(written, flat[first], items[repeat]):
                    raise ValueError(
                        f"{label(name, first)} and {label(name, repeat)} are two arrays, but "
                        "for one tied parameter. Pass one array for both, or None for the second."
                    )
        else:
            for repeat, first in self.ties.items():
                if not _equal(flat[first], items[repeat]):
                    raise ValueError(
                        f"{label(name, first)} and {label(name, repeat)} differ, but were one tied "
                        "array when the state was made. If they are two parameters, use two."
                    )
        return list(flat.values())

    def _check_keys(self, value: Mapping[Any, Any], name: str, extra: bool) -> None:
        known = set(self.all_keys)
        missing = [key for key in self.all_keys if key not in value]
        unknown = [] if extra else [key for key in value if key not in known]
        if missing or unknown:
            lacks = [f"lacks {_some(missing)}"] if missing else []
            adds = [f"has the unexpected {_some(unknown)}"] if unknown else []
            raise ValueError(f"{name} {' and '.join(lacks + adds)}. Dicts are matched by key.")

    def by_key(self, arrays: Sequence[Any]) -> dict[Any, Any]:
        """A flat list under all the keys, repeats included."""
        distinct = dict(zip(self.keys, arrays))
        return {key: distinct[self.ties.get(key, key)] for key in self.all_keys}

    def rebuild(self, value: Arrays, arrays: Sequence[Any]) -> Arrays:
        """A container like `value`, with `arrays` in place of the items that `flatten` took."""
        if self.kind == "array":
            return arrays[0]
        if isinstance(value, Mapping):
            return {**value, **self.by_key(arrays)}
        items = {**dict(enumerate(value)), **self.by_key(arrays)}
        if hasattr(value, "_fields"):
            return type(value)(*items.values())
        return container("tuple" if isinstance(value, tuple) else "list", items)


def _some(keys: list[Any]) -> str:
    more = f" and {len(keys) - 5} more" if len(keys) > 5 else ""
    return f"key{'s' * (len(keys) > 1)} {', '.join(map(repr, keys[:5]))}{more}"


def _equal(a: Any, b: Any) -> bool:
    library = library_of(a)
    if library is None or library_of(b) is not library:
        return a is b or (library is library_of(b) and np.array_equal(a, b))
    return _same(library, a, b) or np.array_equal(library.to_numpy(a), library.to_numpy(b))


def _same(library: Library, a: Any, b: Any) -> bool:
    """Whether two objects are views of exactly the same elements."""
    return a is b or (
        library_of(a) is library_of(b) is library
        and library.pointers([a]) == library.pointers([b])
        and library.layout(a) == library.layout(b)
    )


@dataclass
class Buffers:
    """A model's worth of checked arrays: one library, each distinct array once."""

    structure: Structure
    library: Library
    arrays: list[Array]
    #: False for values that came from plain numbers or a file, and so belong to no library yet.
    placed: bool = True

    @classmethod
    def of(
        cls, value: Arrays, name: str, *, ties: bool = False, beside: "Buffers | None" = None
    ) -> "Buffers":
        """Check `value`. With `ties`, an array that is listed twice is kept once.

        Plain numbers take their library, and their reading as one array or several, from `beside`.
        """
        kind, items = entries(value, name)
        if beside and beside.structure.kind != "array" and isinstance(value, list | tuple):
            kind, items = ("list", dict(enumerate(value))) if kind == "array" else (kind, items)
        if not items:
            raise ValueError(f"{name} is empty, but must hold at least one array.")
        default = beside.arrays[0] if beside and beside.placed else None
        like = next((item for item in items.values() if library_of(item)), default)
        library = library_of(like) or NUMPY
        structure, arrays = Structure(kind, list(items)), []
        seen: dict[Hashable, Any] = {}
        for key, item in items.items():
            if not library_of(item):
                item = from_numbers(item, label(name, key), library, like)
            layout = checked_layout(item, label(name, key), library)
            # Immutable arrays are values: two parameters may start as the same object.
            if ties and library.mutable and layout.size:
                first = seen.setdefault((library.pointers([item])[0], layout[:4]), key)
                if first != key:
                    structure.ties[key] = first
                    continue
            arrays.append(item)
        return cls(structure, library, arrays, like is not None)

    @cached_property
    def layouts(self) -> list[Layout]:
        return [self.library.layout(array) for array in self.arrays]

    def map(self, make: Callable[[Array, str], Array]) -> "Buffers":
        """New buffers of `make(array, dtype)`."""
        arrays = [make(array, layout.dtype) for array, layout in zip(self.arrays, self.layouts)]
        return Buffers(self.structure, self.library, arrays, self.placed)

    def wide_zeros(self) -> "Buffers":
        """Zeros in the dtype that a Fisher of these parameters has."""
        return self.map(lambda array, dtype: self.library.zeros(array, wide(dtype)))

    def by_key(self) -> dict[Any, Array]:
        return self.structure.by_key([self.library.plain(array) for array in self.arrays])

    def unflatten(self) -> Arrays:
        """The arrays, not copies, in the user's kind of container."""
        return container(self.structure.kind, self.by_key())

    @property
    def dtypes(self) -> list[str]:
        return [layout.dtype for layout in self.layouts]

    @property
    def shapes(self) -> dict[Any, tuple[int, ...]]:
        return self.structure.by_key([layout.shape for layout in self.layouts])

    def fill(self, values: "Buffers | float") -> None:
        """Overwrite the arrays, in place wherever the library allows it."""
        sources = [values] * len(self.arrays) if isinstance(values, float) else values.arrays
        self.arrays[:] = list(map(self.library.assign, self.arrays, sources))

    def subset(self, keys: Sequence[Any]) -> "Buffers":
        """The same arrays under these keys alone."""
        arrays = dict(zip(self.structure.keys, self.arrays))
        return Buffers(Structure("dict", list(keys)), self.library, [arrays[key] for key in keys])

    def copy(self) -> "Buffers":
        return self.map(self.library.copy)

    def laid_over(self, base: "Buffers") -> "Buffers":
        """`base`, with these values in its leading corners, widened where it would round them."""
        own, library, arrays = self.by_key(), base.library, []
        for key, array, dtype in zip(base.structure.keys, base.arrays, base.dtypes):
            if key in own:
                array = library.copy(array, holding(dtype, library.layout(own[key]).dtype))
                array = library.assign(array, own[key], tuple(map(slice, own[key].shape)))
            arrays.append(array)
        return Buffers(base.structure, library, arrays)

    def moved_beside(self, other: "Buffers", dtypes: Sequence[str] | None = None) -> "Buffers":
        """These values in the library, and each on the device and in the order, of its twin.

        An array that is already so is not copied.
        """
        library, twins, arrays = other.library, other.by_key(), []
        for i, (key, array) in enumerate(zip(self.structure.keys, self.arrays)):
            like = twins[key]
            if library is not self.library:
                array = library.from_numpy(self.library.to_numpy(array), like)
            have, want = library.layout(array), library.layout(like)
            dtype = dtypes[i] if dtypes else have.dtype
            shape = None if have.shape == want.shape else have.shape
            ordered = shape is not None or _axis_order(have) == _axis_order(want)
            if not (ordered and (have.dtype, have.device) == (dtype, want.device)):
                array = library.assign(library.empty(like, dtype, shape), array)
            arrays.append(array)
        return Buffers(self.structure, library, arrays, other.placed)


def _axis_order(layout: Layout) -> list[int]:
    axes = [axis for axis in range(len(layout.strides)) if layout.shape[axis] > 1]
    return sorted(axes, key=lambda axis: abs(layout.strides[axis]))


def holding(*dtypes: str) -> str:
    """The narrowest dtype that holds every value of each of these."""
    return dtypes[0] if len(set(dtypes)) == 1 else wide(*dtypes)

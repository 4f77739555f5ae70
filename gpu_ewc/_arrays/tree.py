"""Users' containers, nested or not, as flat lists and back. optree walks the nested ones."""

import json
from collections import OrderedDict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from gpu_ewc._arrays.libraries import Library, library_of

#: One array, or dicts, lists and tuples of arrays, nested to any depth.
Arrays = Any


class KeyPath(tuple[Hashable, ...]):
    """The key of an array inside a nested container. One at the top level has its plain key."""


def steps(key: Hashable) -> tuple[Hashable, ...]:
    return key if isinstance(key, KeyPath) else (key,)


def label(name: str, key: Hashable) -> str:
    """How the user would write this entry of the argument `name`."""
    for step in () if key is None else steps(key):
        name += f"[{json.dumps(step, ensure_ascii=False) if isinstance(step, str) else repr(step)}]"
    return name


def is_numbers(value: Any) -> bool:
    """Whether `value` starts as a number or as nested lists of numbers do."""
    while isinstance(value, list | tuple) and value:
        value = value[0]
    return isinstance(value, int | float | np.generic)


def _is_branch(value: Any) -> bool:
    return isinstance(value, list | tuple | Mapping) and not is_numbers(value)


def _leaves(value: Any) -> tuple[dict[Any, Any], Any]:
    """A nested container's items by key, and its optree description."""
    import optree

    paths, leaves, nesting = optree.tree_flatten_with_path(
        value, lambda item: item is not value and not _is_branch(item), none_is_leaf=True
    )
    if any(isinstance(x, Mapping) for x in leaves):  # of a type that optree does not enter
        return _leaves(nesting.unflatten(dict(x) if isinstance(x, Mapping) else x for x in leaves))
    return {p[0] if len(p) == 1 else KeyPath(p): x for p, x in zip(paths, leaves)}, nesting


def reusable(value: Arrays) -> Arrays:
    """`value`, or a list of its items if it can be read only once, as `model.parameters()` can."""
    return list(value) if hasattr(value, "__next__") else value


@dataclass
class Structure:
    """A container without its arrays. `ties` maps each repeat of an array to its first key."""

    kind: str  # of the outermost container: "array", "dict", "list" or "tuple"
    all_keys: list[Any]
    ties: dict[Any, Any] = field(default_factory=dict)
    nesting: Any = field(default=None, compare=False)

    @classmethod
    def of(cls, value: Arrays, name: str, several: bool = False) -> tuple["Structure", list[Any]]:
        """The structure and the items. With `several`, a list of numbers is not one array."""
        items: Any
        if isinstance(value, Mapping):
            kind, items = "dict", dict(value)
        elif library_of(value) or (
            is_numbers(value) and not (several and isinstance(value, list | tuple))
        ):
            return cls("array", [None]), [value]
        elif isinstance(value, Iterable) and not isinstance(value, str | bytes | set):
            kind, items = "tuple" if isinstance(value, tuple) else "list", dict(enumerate(value))
        else:
            raise TypeError(
                f"{name} must be an array, or a list, tuple or dict of arrays, "
                f"not {type(value).__name__}."
            )
        nesting = None
        named = kind == "tuple" and hasattr(value, "_fields")
        if named or any(_is_branch(item) for item in items.values() if not library_of(item)):
            items, nesting = _leaves(value if named else cls(kind, []).join(items))
        return cls(kind, list(items), {}, nesting), list(items.values())

    @cached_property
    def keys(self) -> list[Any]:
        """The key of each distinct array, in the order of every flat list."""
        return [key for key in self.all_keys if key not in self.ties]

    @cached_property
    def places(self) -> dict[Any, int]:
        """Where each key's array is in a flat list."""
        distinct = {key: index for index, key in enumerate(self.keys)}
        return {key: distinct[self.ties.get(key, key)] for key in self.all_keys}

    @property
    def described(self) -> str:
        return "one array" if self.kind == "array" else f"a {self.kind} of {len(self.all_keys)}"

    def by_key(self, arrays: Sequence[Any]) -> dict[Any, Any]:
        """A flat list under all the keys, repeats included."""
        return {key: arrays[index] for key, index in self.places.items()}

    def join(self, items: dict[Any, Any]) -> Arrays:
        """The container that holds these items, which are in the order of `all_keys`."""
        if self.nesting is not None:
            return self.nesting.unflatten(items.values())
        if self.kind == "array":
            return items[None]
        if self.kind == "dict":
            return items
        return (tuple if self.kind == "tuple" else list)(items.values())

    def flatten(
        self, value: Arrays, name: str, extra: bool = False, written: Library | None = None
    ) -> list[Any]:
        """The items of `value` in this order, with `extra` ones left out if they are allowed.

        `written` is the library of arrays that will be changed, where a tie must be one buffer.
        """
        if self.kind == "array":
            return [value]
        items = self._items(value, name, extra)
        return self._untied(items, name, written) if self.ties else items

    def _items(self, value: Arrays, name: str, extra: bool) -> list[Any]:
        """One item for each of `all_keys`."""
        kind = type(value)
        if self.kind == "dict":
            if kind is not dict and not isinstance(value, Mapping):
                raise TypeError(f"{name} must be a dict like the parameters, not {kind.__name__}.")
        elif kind is not list and kind is not tuple:
            unsuitable = isinstance(value, Mapping | str) or not isinstance(value, Iterable)
            if unsuitable or library_of(value):
                raise TypeError(
                    f"{name} must be a list or tuple like the parameters, not {kind.__name__}."
                )
            value = value if isinstance(value, tuple) else list(value)
        if self.nesting is not None:
            try:
                return self.nesting.flatten_up_to(value)  # type: ignore[no-any-return]
            except ValueError:  # It has other containers, or more or fewer items.
                return self._matched(self._by_path(value, name), name, extra)
        if self.kind == "dict":
            same = list(value) == self.all_keys
            return list(value.values()) if same else self._matched(value, name, extra)
        expected = len(self.all_keys)
        if len(value) < expected or (len(value) > expected and not extra):
            raise ValueError(f"{name} has {len(value)} arrays, but there must be {expected}.")
        return list(value[:expected])

    def _by_path(self, value: Arrays, name: str) -> dict[Any, Any]:
        """The items of `value` by key. None in place of a branch stands for each of its arrays."""
        found, items = Structure.of(value, name, several=True)
        given = {key: item for key, item in zip(found.all_keys, items) if item is not None}
        absent = {steps(key) for key in found.all_keys if key not in given}
        for key in self.all_keys if absent else ():
            path = steps(key)
            if any(path[: n + 1] in absent for n in range(len(path))):
                given[key] = None
        return given

    def _matched(self, value: Mapping[Any, Any], name: str, extra: bool) -> list[Any]:
        missing = [key for key in self.all_keys if key not in value]
        unknown = [] if extra else [key for key in value if key not in self.places]
        if missing or unknown:
            lacks = [f"lacks {some('key', missing)}"] if missing else []
            adds = [f"has the unexpected {some('key', unknown)}"] if unknown else []
            raise ValueError(f"{name} {' and '.join(lacks + adds)}. Dicts are matched by key.")
        return [value[key] for key in self.all_keys]

    def _untied(self, items: list[Any], name: str, written: Library | None) -> list[Any]:
        given = dict(zip(self.all_keys, items))
        for repeat, first in self.ties.items():
            a, b = given[first], given.pop(repeat)
            if written and a is None:
                given[first] = b
            elif written and b is not None and not _same(written, a, b):
                raise ValueError(
                    f"{label(name, first)} and {label(name, repeat)} are two arrays, but "
                    "for one tied parameter. Pass one array for both, or None for the second."
                )
            elif not written and not equal(a, b):
                raise ValueError(
                    f"{label(name, first)} and {label(name, repeat)} differ, but were one tied "
                    "array when the state was made. If they are two parameters, use two."
                )
        return list(given.values())

    def rebuild(self, value: Arrays, arrays: Sequence[Any]) -> Arrays:
        """A container like `value`, with `arrays` in place of the items that `flatten` took."""
        if self.kind == "array":
            return arrays[0]
        (own, items), new = Structure.of(value, "value", several=True), self.by_key(arrays)
        return own.join({key: new.get(key, item) for key, item in zip(own.all_keys, items)})

    def tied(self, ties: Iterable[Sequence[Any]]) -> "Structure":
        """The same with these pairs of a repeated key and the first, as JSON gives them back."""
        own = {key: key for key in self.all_keys}
        tied = replace(self, ties={own[_hashable(a)]: own[_hashable(b)] for a, b in ties})
        if tied.ties.keys() & tied.ties.values():
            raise ValueError("its ties do not lead to an array.")
        return tied

    def as_json(self) -> dict[str, Any]:
        described = {"kind": self.kind, "keys": self.all_keys, "ties": list(self.ties.items())}
        if self.nesting is not None:
            described["nesting"] = _outline(self.join(dict.fromkeys(self.all_keys)))
        return described

    @classmethod
    def from_json(cls, described: Mapping[str, Any]) -> "Structure":
        kind, keys = described["kind"], list(map(_hashable, described["keys"]))
        outline = described.get("nesting") or {kind: [[key, None] for key in keys]}
        skeleton = np.zeros(0) if kind == "array" else _skeleton(outline)
        structure, _ = cls.of(skeleton, "its keys")
        if not keys or (structure.kind, structure.all_keys) != (kind, keys):
            raise ValueError(f"its keys do not describe a {kind}.")
        return structure.tied(described["ties"])


def _outline(tree: Any) -> Any:
    """Containers of None as JSON: {kind: [[key, outline], ...]}."""
    if tree is None:
        return None
    kind = "dict" if isinstance(tree, dict) else "list" if isinstance(tree, list) else "tuple"
    pairs = tree.items() if kind == "dict" else enumerate(tree)
    if isinstance(tree, OrderedDict):  # optree keeps its order, and sorts any other dict's keys.
        kind = "ordered_dict"
    return {kind: [[key, _outline(item)] for key, item in pairs]}


def _skeleton(outline: Any) -> Any:
    """The inverse of `_outline`."""
    if outline is None:
        return None
    ((kind, pairs),) = dict(outline).items()
    items = {_hashable(key): _skeleton(item) for key, item in pairs}
    return OrderedDict(items) if kind == "ordered_dict" else Structure(kind, []).join(items)


def _hashable(key: Any) -> Any:
    return tuple(map(_hashable, key)) if isinstance(key, list) else key


def some(noun: str, keys: Sequence[Any]) -> str:
    """The first few of these, for a message."""
    more = f" and {len(keys) - 5} more" if len(keys) > 5 else ""
    return f"{noun}{'s' * (len(keys) > 1)} {', '.join(map(repr, keys[:5]))}{more}"


def equal(a: Any, b: Any) -> bool:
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

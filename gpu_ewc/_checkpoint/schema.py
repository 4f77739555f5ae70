"""What a checkpoint holds: settings, and sections of one array for each parameter."""

import contextlib
import enum
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np

from gpu_ewc._arrays.buffers import Buffers
from gpu_ewc._arrays.libraries import NUMPY, Array, Library, library_of
from gpu_ewc._arrays.tree import Structure, label
from gpu_ewc._ops import values
from gpu_ewc._ops.checks import fits

#: The version that is written. Every earlier one is read too.
FORMAT_VERSION = 2
_BLOCK = 1 << 20  # elements that are read at a time

#: The settings and counters as JSON values, and the sections.
Contents = tuple[dict[str, Any], dict[str, Buffers | None]]


class Stored(NamedTuple):
    """An array in a file or a state dict. `source[slices]` reads a part of it."""

    shape: tuple[int, ...]
    dtype: str
    library: Library
    source: Any
    #: Where it starts in `source`, if it is only a part of that.
    offsets: tuple[int, ...] = ()

    def blocks(self) -> Iterator[tuple[Any, Any]]:
        """Its values in NumPy a block at a time, each with its index."""
        size, offsets = math.prod(self.shape), self.offsets or (0,) * len(self.shape)
        if not self.shape:
            yield ..., self.library.to_numpy(self.source[...])
        elif size:
            rows = max(1, _BLOCK * self.shape[0] // size)
            for start in range(0, self.shape[0], rows):
                index = slice(start, min(start + rows, self.shape[0]))
                box = index, *(slice(0, n) for n in self.shape[1:])
                moved = tuple(slice(s.start + o, s.stop + o) for s, o in zip(box, offsets))
                yield box, self.library.to_numpy(self.source[moved])

    def read(self) -> Any:
        return self.read_into(NUMPY, np.empty(self.shape, NUMPY.dtype(self.dtype)))

    def read_into(self, library: Library, target: Array) -> Array:
        """Overwrite `target`, and return the array that holds the result."""
        if not library.mutable:  # Every block would copy all of it.
            return library.assign(target, library.from_numpy(self.read(), target))
        for index, block in self.blocks():
            library.assign(target, library.from_numpy(block, target), index)
        return target


class Section(NamedTuple):
    """One stored array for each parameter."""

    structure: Structure
    arrays: list[Stored]

    @classmethod
    def of(cls, buffers: Buffers) -> "Section":
        rows, library = zip(buffers.arrays, buffers.layouts), buffers.library
        return cls(buffers.structure, [Stored(x.shape, x.dtype, library, a) for a, x in rows])

    @property
    def shapes(self) -> dict[Any, tuple[int, ...]]:
        return self.structure.by_key([array.shape for array in self.arrays])

    @property
    def dtypes(self) -> list[str]:
        return [array.dtype for array in self.arrays]

    def read(self) -> Buffers:
        """A copy on the host, which will move to the first parameters that it meets."""
        return Buffers(self.structure, NUMPY, [array.read() for array in self.arrays], placed=False)

    def read_into(self, buffers: Buffers) -> None:
        pairs = zip(self.arrays, buffers.arrays)
        buffers.arrays[:] = [stored.read_into(buffers.library, array) for stored, array in pairs]


class Holds(enum.Enum):
    """What a section's values have to be."""

    FISHER = "finite and not negative"
    VALUES = "finite"
    BYTES = "uint8"


class Schema(NamedTuple):
    """The class that a checkpoint names, and the sections that it may have."""

    kind: str
    sections: dict[str, Holds]

    def header(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, "class": self.kind, **settings}

    def check_header(self, header: Mapping[str, Any]) -> None:
        version = header["format_version"]
        if version not in range(1, FORMAT_VERSION + 1):
            newer = isinstance(version, int) and version > FORMAT_VERSION
            raise ValueError(
                f"its format version is {version!r}, but this gpu_ewc reads up to {FORMAT_VERSION}."
                + " A newer one wrote it, so upgrade gpu_ewc." * newer
            )
        if header["class"] != self.kind:
            raise ValueError(f"it holds the state of {header['class']!r}, not of {self.kind!r}.")

    def check_values(self, sections: Mapping[str, Section]) -> None:
        for name, section in sections.items():
            if name not in self.sections:
                raise ValueError(f"it has a section {name!r}, which would be lost.")
            fisher = self.sections[name] is Holds.FISHER
            require = values.require_fisher if fisher else values.require_finite
            for key, array in zip(section.structure.keys, section.arrays):
                if self.sections[name] is Holds.BYTES:
                    if array.dtype != "uint8" or len(array.shape) != 1:
                        raise ValueError(f"{label(name, key)} must be a vector of uint8.")
                    continue
                for _, block in array.blocks():
                    require(Buffers.of(block, name), label(name, key), None)


class Restorable(Protocol):
    """State that a checkpoint can hold."""

    schema: Schema

    def export(self) -> Contents: ...

    def restore(self, settings: Mapping[str, Any], sections: Mapping[str, Section]) -> None:
        """Take on a state whose values are sound. Whatever happens, all of it or none."""


def require_shapes(
    saved: Mapping[Any, tuple[int, ...]], own: Mapping[Any, tuple[int, ...]], grow: bool = False
) -> None:
    """Require the same keys and shapes, or with `grow` that `own` could have grown from `saved`."""
    for key in [*saved, *(() if grow else own)]:
        a, b = saved.get(key), own.get(key)
        if a is None or b is None or not (fits(a, b) if grow else a == b):
            there, here = ("is absent" if x is None else f"has shape {x}" for x in (a, b))
            raise ValueError(f"{label('params', key)} {there} in the checkpoint but {here} here.")


@contextlib.contextmanager
def reading(what: str) -> Iterator[None]:
    """Whatever is wrong with a checkpoint, it is a ValueError that says which one."""
    try:
        yield
    except KeyError as error:
        raise ValueError(f"Cannot load {what}: it has no entry {error}.") from None
    except (TypeError, ValueError) as error:
        raise ValueError(f"Cannot load {what}: {error}") from None


def as_dict(schema: Schema, contents: Contents) -> dict[str, Any]:
    """A state dict, with copies of the arrays."""
    settings, sections = contents
    arrays = {name: _plain_copy(b) if b else None for name, b in sections.items()}
    ties = {name: _plain_pairs(b.structure.ties) for name, b in sections.items() if b}
    return {**schema.header(settings), **arrays, "ties": ties}


def _plain_copy(buffers: Buffers) -> Any:
    """In dicts, lists and tuples alone, since `torch.load` refuses other classes."""
    return Structure.from_json(buffers.structure.as_json()).join(buffers.copy().by_key())


def _plain_pairs(ties: Mapping[Any, Any]) -> list[list[Any]]:
    return [[tuple(k) if isinstance(k, tuple) else k for k in pair] for pair in ties.items()]


def raw(arrays: Mapping[str, Array]) -> Buffers:
    """A section of bytes."""
    library = library_of(next(iter(dict(arrays).values()))) or NUMPY
    return Buffers(Structure("dict", list(arrays)), library, list(arrays.values()))


def sections_of(state: Mapping[str, Any], schema: Schema) -> dict[str, Section]:
    """The arrays in a state dict."""
    sections = {}
    for name, holds in schema.sections.items():
        if holds is Holds.BYTES and state.get(name):
            sections[name] = Section.of(raw(state[name]))
        elif state.get(name) is not None:
            given = Buffers.of(state[name], name)
            structure = given.structure.tied(state["ties"].get(name, ()))
            arrays = structure.flatten(given.unflatten(), name)
            sections[name] = Section.of(Buffers(structure, given.library, arrays))
    return sections

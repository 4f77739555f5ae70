"""A model's worth of checked arrays."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from gpu_ewc._arrays.libraries import ITEMSIZE, NUMPY, Array, Layout, Library, library_of, wide
from gpu_ewc._arrays.tree import Arrays, Structure, is_numbers, label


def from_numbers(value: Any, name: str, library: Library, like: Array | None) -> Array:
    """Plain numbers as an array beside `like`, or as float64 NumPy where there is none."""
    if not (is_numbers(value) or value in ([], ())):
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


def checked_layout(array: Array, name: str, key: Hashable, library: Library) -> Layout:
    """The layout of a usable floating-point array of `library`, which is `name[key]`."""
    if (own := library_of(array)) is not library:
        actual = f"a {own.name} array" if own else type(array).__name__
        problem = f"must be a {library.name} array like the others, not {actual}"
    elif defect := library.defect(array):
        problem = f"is {defect}"
    elif (layout := library.layout(array)).dtype in ITEMSIZE:
        return layout
    else:
        problem = f"has dtype {layout.dtype}, but must be {' or '.join(ITEMSIZE)}"
    raise TypeError(f"{label(name, key)} {problem}.")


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
        several = bool(beside and beside.structure.kind != "array")
        structure, items = Structure.of(value, name, several)
        if not items:
            raise ValueError(f"{name} is empty, but must hold at least one array.")
        default = beside.arrays[0] if beside and beside.placed else None
        like = next((item for item in items if library_of(item)), default)
        library, arrays, layouts = library_of(like) or NUMPY, [], []
        seen: dict[Hashable, Any] = {}
        if not ties and (ordinary := library.ordinary_layouts(items)):
            buffers = cls(structure, library, items)
            buffers.layouts = ordinary
            return buffers
        for key, item in zip(structure.all_keys, items):
            if not library_of(item):
                item = from_numbers(item, label(name, key), library, like)
            layout = checked_layout(item, name, key, library)
            # Immutable arrays are values: two parameters may start as the same object.
            if ties and library.mutable and layout.size:
                first = seen.setdefault((library.pointers([item])[0], layout[:4]), key)
                if first != key:
                    structure.ties[key] = first
                    continue
            arrays.append(item)
            layouts.append(layout)
        buffers = cls(structure, library, arrays, like is not None)
        buffers.layouts = layouts
        return buffers

    @cached_property
    def layouts(self) -> list[Layout]:
        return self.library.layouts(self.arrays)

    def map(self, make: Callable[[Array, str], Array]) -> "Buffers":
        """New buffers of `make(array, dtype)`."""
        arrays = list(map(make, self.arrays, self.dtypes))
        return Buffers(self.structure, self.library, arrays, self.placed)

    def wide_zeros(self) -> "Buffers":
        """Zeros in the dtype that a Fisher of these parameters has."""
        return self.map(lambda array, dtype: self.library.zeros(array, wide(dtype)))

    def named(self, key: Any) -> Array:
        return self.arrays[self.structure.places[key]]

    def by_key(self) -> dict[Any, Array]:
        return self.structure.by_key([self.library.plain(array) for array in self.arrays])

    def unflatten(self) -> Arrays:
        """The arrays, not copies, in the user's kind of container."""
        return self.structure.join(self.by_key())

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
        places = self.structure.places
        arrays = [self.arrays[places[key]] for key in keys]
        return Buffers(Structure("dict", list(keys)), self.library, arrays, self.placed)

    def renamed(self, names: Mapping[Any, Any]) -> "Buffers":
        """A dict's arrays, with some of them under new keys."""
        keys = [names.get(key, key) for key in self.structure.keys]
        return Buffers(Structure("dict", keys), self.library, self.arrays, self.placed)

    def copy(self) -> "Buffers":
        return self.map(self.library.copy)

    def written_into(self, base: "Buffers") -> "Buffers":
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
        library, places, arrays = other.library, other.structure.places, []
        alike = library is self.library and self.structure == other.structure
        if alike and self.layouts == other.layouts and dtypes in (None, self.dtypes):
            return self if self.placed == other.placed else replace(self, placed=other.placed)
        for i, (key, array) in enumerate(zip(self.structure.keys, self.arrays)):
            like, want = other.arrays[places[key]], other.layouts[places[key]]
            if library is not self.library:
                array = library.from_numpy(self.library.to_numpy(array), like)
            have = library.layout(array)
            dtype = dtypes[i] if dtypes else have.dtype
            shape = None if have.shape == want.shape else have.shape
            ordered = shape is not None or _axis_order(have) == _axis_order(want)
            if not (ordered and (have.dtype, have.device) == (dtype, want.device)):
                with np.errstate(over="ignore"):  # The caller looks for infinity.
                    array = library.assign(library.empty(like, dtype, shape), array)
            arrays.append(array)
        return Buffers(self.structure, library, arrays, other.placed)


@lru_cache(maxsize=4096)
def _axis_order(layout: Layout) -> list[int]:
    axes = [axis for axis in range(len(layout.strides)) if layout.shape[axis] > 1]
    return sorted(axes, key=lambda axis: abs(layout.strides[axis]))


def holding(*dtypes: str) -> str:
    """The narrowest dtype that holds every value of each of these."""
    return dtypes[0] if len(set(dtypes)) == 1 else wide(*dtypes)

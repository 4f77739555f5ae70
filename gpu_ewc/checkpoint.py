"""Saving and loading state: as a dict, and as a safetensors file. See docs/checkpoints.md."""

import abc
import contextlib
import json
import math
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from gpu_ewc import ops
from gpu_ewc._buffers import Buffers, Structure, label
from gpu_ewc._libraries import NUMPY, Array, Library

FORMAT_VERSION = 1
_DTYPES = {"F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64"}
_BLOCK = 1 << 20  # elements that are read at a time

FilePath = str | os.PathLike[str]


class Stored(NamedTuple):
    """An array in a file or a state dict, which is read a block at a time."""

    shape: tuple[int, ...]
    dtype: str
    library: Library
    source: Any

    def blocks(self) -> Iterator[tuple[Any, Array]]:
        if not self.shape:
            yield ..., self.source
        elif size := math.prod(self.shape):
            rows, rest = (
                max(1, _BLOCK * self.shape[0] // size),
                (slice(None),) * len(self.shape[1:]),
            )
            for start in range(0, self.shape[0], rows):
                index = slice(start, min(start + rows, self.shape[0])), *rest
                yield index, self.source[index]

    def read_into(self, library: Library, target: Array) -> Array:
        """Overwrite `target`, and return the array that holds the result."""
        if not library.mutable:  # Every block would copy all of it.
            host = self.read_into(NUMPY, np.empty(self.shape, NUMPY.dtype(self.dtype)))
            return library.assign(target, library.from_numpy(host, target))
        for index, block in self.blocks():
            library.assign(target, library.from_numpy(self.library.to_numpy(block), target), index)
        return target


class Section(NamedTuple):
    """One stored array for each parameter."""

    structure: Structure
    arrays: list[Stored]

    @property
    def shapes(self) -> dict[Any, tuple[int, ...]]:
        return self.structure.by_key([array.shape for array in self.arrays])

    def read(self) -> Buffers:
        """A copy on the host, which will move to the first parameters that it meets."""
        arrays = [a.read_into(NUMPY, np.empty(a.shape, NUMPY.dtype(a.dtype))) for a in self.arrays]
        return Buffers(self.structure, NUMPY, arrays, placed=False)


def require_shapes(
    saved: Mapping[Any, tuple[int, ...]], own: Mapping[Any, tuple[int, ...]], grow: bool = False
) -> None:
    """Require the same keys and shapes, or with `grow` that `own` could have grown from `saved`."""
    for key in [*saved, *(() if grow else own)]:
        a, b = saved.get(key), own.get(key)
        if a is None or b is None or not (ops.fits(a, b) if grow else a == b):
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


class Checkpointed(abc.ABC):
    """The four checkpoint methods, for a class that says what its state is."""

    #: The name in the file, and the sections that the class may have.
    _KIND: ClassVar[str]
    _SECTIONS: ClassVar[tuple[str, ...]]

    @abc.abstractmethod
    def _export(self) -> tuple[dict[str, Any], dict[str, Buffers | None]]:
        """The settings and counters as JSON values, and the arrays."""

    @abc.abstractmethod
    def _restore(self, settings: Mapping[str, Any], sections: dict[str, Section]) -> None:
        """Take on a state whose values are sound. Raise before changing anything, or not at all."""

    def _header(self, settings: dict[str, Any]) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION, "class": self._KIND, **settings}

    def state_dict(self) -> dict[str, Any]:
        """A snapshot of the settings and the arrays, which later steps do not change."""
        settings, sections = self._export()
        arrays = {name: b.copy().unflatten() if b else None for name, b in sections.items()}
        ties = {
            name: list(map(list, b.structure.ties.items())) for name, b in sections.items() if b
        }
        return {**self._header(settings), **arrays, "ties": ties}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take on a copy of what `state_dict` returned, in any array library."""
        if not isinstance(state, Mapping):
            raise TypeError(f"state must be a dict from state_dict(), not {type(state).__name__}.")
        with reading("the state dict"):
            self._check_header(state)
            sections = sections_of(state, self._SECTIONS)
            self._check_values(sections)
            self._restore(state, sections)

    def save(self, path: FilePath) -> None:
        """Write a safetensors file. Whatever happens, `path` holds the old file or the new one."""
        from safetensors.numpy import save_file

        settings, sections = self._export()
        tensors, structures = {}, {}
        for name, buffers in sections.items():
            if buffers:
                s = buffers.structure
                structures[name] = {"kind": s.kind, "keys": s.all_keys, "ties": [*s.ties.items()]}
                for entry, array in zip(_entry_names(name, s), buffers.arrays):
                    tensors[entry] = np.asarray(buffers.library.to_numpy(array), order="C")
        try:
            header = json.dumps({**self._header(settings), "sections": structures})
        except TypeError as error:
            raise TypeError(f"Saved keys must be strings, numbers or tuples: {error}.") from None
        write_atomically(Path(path), lambda file: save_file(tensors, file, {"gpu_ewc": header}))

    def load(self, path: FilePath) -> None:
        """Take on the state and the settings in a file that `save` wrote."""
        import safetensors

        NUMPY.dtype("bfloat16")  # which teaches NumPy, and so safetensors, that name
        Path(path).open("rb").close()  # for the usual errors about a missing or unreadable file
        with reading(repr(os.fspath(path))):
            try:
                with safetensors.safe_open(path, framework="numpy") as file:
                    if "gpu_ewc" not in (file.metadata() or {}):
                        raise ValueError("it is a safetensors file, but gpu_ewc did not write it.")
                    header = dict(json.loads(file.metadata()["gpu_ewc"]))
                    self._check_header(header)
                    described = dict(header["sections"]).items()
                    sections = {name: _section(file, name, s) for name, s in described}
                    self._check_values(sections)
                    self._restore(header, sections)
            except safetensors.SafetensorError as error:
                raise ValueError(
                    f"it is truncated, damaged or not safetensors ({error})."
                ) from None

    def _check_header(self, header: Mapping[str, Any]) -> None:
        version = header["format_version"]
        if version != FORMAT_VERSION:
            newer = isinstance(version, int) and version > FORMAT_VERSION
            raise ValueError(
                f"its format version is {version!r}, but this gpu_ewc reads {FORMAT_VERSION}."
                + " A newer one wrote it, so upgrade gpu_ewc." * newer
            )
        if header["class"] != self._KIND:
            raise ValueError(f"it holds the state of {header['class']!r}, not of {self._KIND!r}.")

    def _check_values(self, sections: dict[str, Section]) -> None:
        for name, section in sections.items():
            require = ops.require_fisher if name.endswith("fisher") else ops.require_finite
            for key, array in zip(section.structure.keys, section.arrays):
                for _, block in array.blocks():
                    host = np.atleast_1d(array.library.to_numpy(block))
                    require(Buffers.of(host, name), label(name, key), None)


def sections_of(state: Mapping[str, Any], names: tuple[str, ...]) -> dict[str, Section]:
    """The arrays in a state dict."""
    sections = {}
    for name in names:
        if state.get(name) is not None:
            given = Buffers.of(state[name], name)
            library, kind, keys = given.library, given.structure.kind, given.structure.all_keys
            structure = _structure(kind, keys, state["ties"].get(name, ()))
            arrays = structure.flatten(given.unflatten(), name)
            stored = [
                Stored(x.shape, x.dtype, library, a) for a in arrays for x in [library.layout(a)]
            ]
            sections[name] = Section(structure, stored)
    return sections


def _key(value: Any) -> Any:
    return tuple(map(_key, value)) if isinstance(value, list) else value


def _structure(kind: str, keys: list[Any], ties: Any) -> Structure:
    structure = Structure(kind, list(map(_key, keys)), {_key(a): _key(b) for a, b in ties})
    expected = {"array": [None], "dict": structure.all_keys}.get(kind, list(range(len(keys))))
    if not structure.keys or structure.all_keys != expected:
        raise ValueError(f"its keys do not describe a {kind}.")
    structure.by_key(structure.keys)  # a KeyError for a tie to nothing
    return structure


def _entry_names(section: str, structure: Structure) -> list[str]:
    named = all(isinstance(key, str) for key in structure.keys)
    return [f"{section}/{key if named else i}" for i, key in enumerate(structure.keys)]


def _section(file: Any, name: str, described: Mapping[str, Any]) -> Section:
    structure, arrays = _structure(described["kind"], described["keys"], described["ties"]), []
    for entry in _entry_names(name, structure):
        source = file.get_slice(entry)
        shape, dtype = tuple(source.get_shape()), source.get_dtype()
        if dtype not in _DTYPES:
            raise ValueError(f"{entry!r} has dtype {dtype}, but must be floating point.")
        source = source if shape else file.get_tensor(entry)
        arrays.append(Stored(shape, _DTYPES[dtype], NUMPY, source))
    return Section(structure, arrays)


def write_atomically(path: Path, write: Callable[[Path], object]) -> None:
    """Let `write` fill a temporary file, and put that in place once it is on the disk."""
    import safetensors

    path = path.resolve()
    temporary = path.with_name(f".{os.urandom(8).hex()}.gpu_ewc.tmp")
    try:
        temporary.touch()
        mode = (path if path.exists() else temporary).stat().st_mode
        write(temporary)
        with temporary.open("r+b") as file:
            os.fsync(file.fileno())
        temporary.chmod(mode)
        temporary.replace(path)
    except (safetensors.SafetensorError, OSError) as error:
        kind = type(error) if isinstance(error, OSError) else OSError
        raise kind(f"Cannot save {os.fspath(path)!r}: {error}") from error
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()

"""Checkpoints as safetensors files."""

import contextlib
import json
import os
import stat
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from gpu_ewc._arrays.libraries import NUMPY
from gpu_ewc._arrays.tree import Structure
from gpu_ewc._checkpoint.schema import Contents, Schema, Section, Stored

_DTYPES = {"F16": "float16", "BF16": "bfloat16", "F32": "float32", "F64": "float64", "U8": "uint8"}

FilePath = str | os.PathLike[str]


def _entry_names(section: str, structure: Structure) -> list[str]:
    named = all(isinstance(key, str) for key in structure.keys)
    return [f"{section}/{key if named else i}" for i, key in enumerate(structure.keys)]


def write(path: Path, schema: Schema, contents: Contents) -> None:
    from safetensors.numpy import save_file

    (settings, sections), tensors, structures = contents, {}, {}
    for name, buffers in sections.items():
        if buffers:
            structures[name] = buffers.structure.as_json()
            for entry, array in zip(_entry_names(name, buffers.structure), buffers.arrays):
                tensors[entry] = np.asarray(buffers.library.to_numpy(array), order="C")
    try:
        header = json.dumps({**schema.header(settings), "sections": structures})
    except TypeError as error:
        raise TypeError(f"Saved keys must be strings, numbers or tuples: {error}.") from None
    write_atomically(path, lambda file: save_file(tensors, file, {"gpu_ewc": header}))


@contextlib.contextmanager
def opened(path: Path, schema: Schema) -> Iterator[tuple[dict[str, Any], dict[str, Section]]]:
    """A file's header, and sections that can be read until the block ends."""
    import safetensors

    NUMPY.dtype("bfloat16")  # which teaches NumPy, and so safetensors, that name
    path.open("rb").close()  # for the usual errors about a missing or unreadable file
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            if "gpu_ewc" not in (file.metadata() or {}):
                raise ValueError("it is a safetensors file, but gpu_ewc did not write it.")
            header = dict(json.loads(file.metadata()["gpu_ewc"]))
            schema.check_header(header)
            described = dict(header["sections"]).items()
            yield header, {name: _section(file, name, each) for name, each in described}
    except safetensors.SafetensorError as error:
        raise ValueError(f"it is truncated, damaged or not safetensors ({error}).") from None


def _section(file: Any, name: str, described: Mapping[str, Any]) -> Section:
    structure, arrays = Structure.from_json(described), []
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
        if not stat.S_ISREG(mode):
            raise FileExistsError("it exists and is not a regular file, so it is left alone.")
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

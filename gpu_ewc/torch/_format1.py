"""What format 1 has otherwise: the shards of a folder, and the names of Fabric's models.

torch.distributed.checkpoint wrote the shards. Its index is a pickle, and each piece is a
`torch.save`. They are read without running any code from them.
"""

import functools
import io
import pickle
from collections.abc import Callable, Container, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from gpu_ewc._arrays.libraries import library_of
from gpu_ewc._arrays.tree import Structure
from gpu_ewc._checkpoint.schema import Section
from gpu_ewc._compat.torch import FABRIC_PREFIX


class Piece(NamedTuple):
    """One rank's part of an array. `read(slices)` gives some of it in NumPy."""

    offsets: Sequence[int]
    shape: Sequence[int]
    read: Callable[[Any], Any]


class _Record:
    """Stands for every class and function that a pickle names. It only keeps what it is given."""

    arguments: tuple[Any, ...] = ()
    state: Any = None

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _Inert(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return type("Record", (_Record,), {})


def pieces(folder: Path) -> dict[tuple[str, str], list[Piece]]:
    """By section and name."""

    @functools.lru_cache(maxsize=2)
    def load(file: str, start: int, length: int) -> Any:
        try:
            with (folder / Path(file).name).open("rb") as stream:
                stream.seek(start)
                tensor = torch.load(io.BytesIO(stream.read(length)), "cpu", weights_only=True)
        except (OSError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
            raise ValueError(f"its shards are missing or damaged ({error}).") from None
        if not (library := library_of(tensor)):
            raise ValueError("its shards are damaged: one holds no tensor.")
        return library.to_numpy(tensor)

    def read(place: dict[str, Any], box: Any) -> Any:
        return load(place["relative_path"], place["offset"], place["length"])[box]

    found: dict[tuple[str, str], list[Piece]] = {}
    try:
        index = _Inert(io.BytesIO((folder / ".metadata").read_bytes())).load().state
        places = {
            (key.state["fqn"], key.state["offset"].arguments[0]): place.state
            for key, place in index["storage_data"].items()
        }
        for flat_name, tensor in index["state_dict_metadata"].items():
            section, _, name = flat_name.partition(".")
            for chunk in tensor.state["chunks"]:
                offsets, shape = (chunk.state[key].arguments[0] for key in ("offsets", "sizes"))
                reader = functools.partial(read, places[flat_name, offsets])
                found.setdefault((section, name), []).append(Piece(offsets, shape, reader))
    except (pickle.UnpicklingError, AttributeError, EOFError, LookupError, TypeError) as error:
        raise ValueError(f"the index of its shards is damaged ({error!r}).") from None
    return found


def without_fabric(sections: Mapping[str, Section], names: Container[str]) -> dict[str, Section]:
    """In format 1, Fabric's wrapper and any of DDP inside it showed in the names."""

    def plain(key: Any) -> Any:
        if key in names or not str(key).startswith(FABRIC_PREFIX):
            return key
        key = key.removeprefix(FABRIC_PREFIX)
        return key if key in names else key.removeprefix("module.")

    def renamed(section: Section) -> Section:
        keys = list(map(plain, section.structure.all_keys))
        same = keys == section.structure.all_keys
        return section if same else Section(Structure("dict", keys), section.arrays)

    return {name: renamed(section) for name, section in sections.items()}

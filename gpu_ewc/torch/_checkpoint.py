"""The checkpoint of sharded state: a folder.

It holds `gpu_ewc.json` and the subfolder that this names, in which each rank has a safetensors
file. A save writes a new subfolder and then replaces the JSON file, so the old checkpoint stays
whole until the new one is. Meanwhile an empty `.pending` file marks each of the two subfolders, so
that whichever is not needed can be removed even after the process has been killed.
"""

import contextlib
import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch.distributed as dist

from gpu_ewc._arrays.buffers import Buffers
from gpu_ewc._arrays.libraries import NUMPY
from gpu_ewc._arrays.tree import Structure
from gpu_ewc._checkpoint import files
from gpu_ewc._checkpoint.schema import Contents, Schema, Section, Stored, require_shapes
from gpu_ewc.torch import _format1
from gpu_ewc.torch._distributed import Ranks, Sharding
from gpu_ewc.torch._format1 import Piece

_HEADER = "gpu_ewc.json"
_SUBFOLDER = re.compile(r"shards-[0-9a-f]{16}")
_MARK = re.compile(rf"\.({_SUBFOLDER.pattern})\.pending")
_OWN_FILE = re.compile(
    r"rank-\d+\.safetensors"
    r"|\.[0-9a-f]{16}\.gpu_ewc\.tmp|\.tmp[0-9A-Za-z]{6}"  # half written, by us and by safetensors
    r"|\.metadata|__\d+_\d+\.distcp"  # format 1
)


def _read_header(path: Path) -> dict[str, Any]:
    with contextlib.suppress(FileNotFoundError, IsADirectoryError, KeyError, TypeError, ValueError):
        header: dict[str, Any] = json.loads((path / _HEADER).read_bytes())
        if "format_version" in header and _SUBFOLDER.fullmatch(header["shards"]):
            return header
    raise ValueError(f"it is a folder with no {_HEADER} that gpu_ewc wrote.")


def _current_subfolder(path: Path) -> str | None:
    return _read_header(path)["shards"] if os.path.lexists(path / _HEADER) else None


def _own_files(folder: Path) -> list[Path]:
    entries = () if folder.is_symlink() else folder.glob("*")
    return [file for file in entries if _OWN_FILE.fullmatch(file.name)]


def _remove_shards(folder: Path) -> None:
    """Whatever else has been put there stays."""
    with contextlib.suppress(OSError):
        for file in _own_files(folder):
            file.unlink()
        folder.rmdir()


def _remove_pending(path: Path) -> None:
    """Remove each marked subfolder that the header does not name, and the marks."""
    with contextlib.suppress(ValueError, OSError):
        current = _current_subfolder(path)
        for mark in filter(None, map(_MARK.fullmatch, os.listdir(path))):
            if mark[1] != current:
                _remove_shards(path / mark[1])
            if mark[1] == current or not _own_files(path / mark[1]):  # A rank may still be writing.
                (path / mark[0]).unlink()


def remove(path: Path) -> None:
    """Remove what a save recorded as its own, and then the folder if that leaves it empty."""
    _remove_pending(path)
    with contextlib.suppress(ValueError, OSError):
        _remove_shards(path / _read_header(path)["shards"])
        (path / _HEADER).unlink()
        path.rmdir()


def _make_subfolder(path: Path) -> str:
    """Mark a new subfolder and the one that it will replace, and then make the new one."""
    _remove_pending(path)
    new, failure = f"shards-{os.urandom(8).hex()}", f"Cannot save {os.fspath(path)!r}"
    try:
        earlier = _current_subfolder(path)
        path.mkdir(parents=True, exist_ok=True)
        for name in filter(None, (new, earlier)):
            (path / f".{name}.pending").touch()
        (path / new).mkdir()
    except ValueError:
        raise FileExistsError(
            f"{failure}: gpu_ewc did not write its {_HEADER}, so that is left alone."
        ) from None
    except OSError as error:
        raise type(error)(f"{failure}: {error}") from None
    return new


def save(
    path: Path, schema: Schema, contents: Contents, shardings: Mapping[str, Sharding], ranks: Ranks
) -> None:
    """`contents` has this rank's parts. Of ranks with the same part, the first writes it."""
    (settings, sections), rank, subfolder = contents, dist.get_rank(), None
    first = min(everyone := ranks.gathered(rank)) == rank
    tensors, own = {}, dict[str, Buffers | None]()
    for section, buffers in sections.items():
        if buffers:
            rows = list(zip(buffers.structure.keys, buffers.layouts))
            tensors[section] = {k: [shardings.get(k, x).shape, x.dtype] for k, x in rows}
            keys = [
                k for k, _ in rows if (shardings[k].is_first_copy() if k in shardings else first)
            ]
            own[section] = buffers.subset(keys) if keys else None
    offsets = {name: [axis.start for axis in each.box()] for name, each in shardings.items()}
    try:
        with ranks.together():
            subfolder = _make_subfolder(path) if first else None
        subfolder = next(filter(None, ranks.gathered(subfolder)))
        listing = {"shards": subfolder, "ranks": everyone, "tensors": tensors}
        with ranks.together():
            files.write(
                path / subfolder / f"rank-{rank}.safetensors", schema, ({"offsets": offsets}, own)
            )
        with ranks.together():
            if first:
                header = json.dumps(schema.header(settings) | listing)
                files.write_atomically(path / _HEADER, lambda file: file.write_text(header))
                _remove_pending(path)
    except BaseException:
        if first:  # No other rank can know that the header is not about to be replaced.
            _remove_pending(path)
        raise


class _Pieces:
    """A whole array that is read from the ranks' parts of it."""

    def __init__(self, shape: tuple[int, ...], dtype: str, pieces: list[Piece]) -> None:
        self._dtype, self._pieces = NUMPY.dtype(dtype), pieces
        inside = all(
            0 <= start <= start + n <= whole
            for offsets, sizes, _ in pieces
            for start, n, whole in zip(offsets, sizes, shape, strict=True)
        )
        if not inside or sum(math.prod(piece.shape) for piece in pieces) != math.prod(shape):
            raise ValueError("its shards are missing or damaged: they do not add up to a tensor.")

    def __getitem__(self, box: Any) -> Any:
        if box is ...:
            return self._pieces[0].read(box)
        result = np.full([axis.stop - axis.start for axis in box], np.nan, self._dtype)
        for offsets, shape, read in self._pieces:
            starts = np.maximum([axis.start for axis in box], offsets)
            stops = np.minimum([axis.stop for axis in box], np.add(offsets, shape))
            if (starts < stops).all():
                here, there = (
                    tuple(map(slice, (starts - origin).tolist(), (stops - origin).tolist()))
                    for origin in ([axis.start for axis in box], offsets)
                )
                result[here] = read(there)
        return result


class _Reshaped:
    """A stored array in another shape. A read takes the whole rows that it touches."""

    def __init__(self, stored: Stored, shape: tuple[int, ...]) -> None:
        self._stored, self._shape = stored, shape

    @classmethod
    def of(cls, stored: Stored, shape: tuple[int, ...]) -> Stored:
        return (
            stored
            if stored.shape == shape
            else Stored(shape, stored.dtype, NUMPY, cls(stored, shape))
        )

    def __getitem__(self, box: Any) -> Any:
        stored = self._stored
        if not (stored.shape and self._shape):
            return stored.read().reshape(self._shape)[box]
        row, stored_row = math.prod(self._shape[1:]), math.prod(stored.shape[1:])
        start, stop = box[0].start * row, box[0].stop * row
        first, last = start // stored_row, -(-stop // stored_row)
        rows = stored.source[slice(first, last), *(slice(0, n) for n in stored.shape[1:])]
        values = stored.library.to_numpy(rows).reshape(-1)[start - first * stored_row :]
        return values[: stop - start].reshape(-1, *self._shape[1:])[:, *box[1:]]


def _joined(shape: tuple[int, ...], dtype: str, pieces: list[Piece]) -> Stored:
    """Under ZeRO 3 the pieces are those of the flattened array."""
    split = (math.prod(shape),) if pieces and len(pieces[0].shape) == 1 else shape
    return _Reshaped.of(Stored(split, dtype, NUMPY, _Pieces(split, dtype, pieces)), shape)


@contextlib.contextmanager
def opened(path: Path, schema: Schema) -> Iterator[tuple[dict[str, Any], dict[str, Section]]]:
    """A folder's header, and whole sections of which any part can be read until the block ends."""
    schema.check_header(header := _read_header(path))
    folder, pieces = path / header["shards"], defaultdict[tuple[str, str], list[Piece]](list)
    with contextlib.ExitStack() as stack:
        try:
            if header["format_version"] == 1:
                pieces.update(_format1.pieces(folder))
            for rank in header.get("ranks", ()):
                file = folder / f"rank-{int(rank)}.safetensors"
                own, parts = stack.enter_context(files.opened(file, schema))
                for section, (structure, arrays) in parts.items():
                    for name, array in zip(structure.keys, arrays):
                        offsets = own["offsets"].get(name, [0] * len(array.shape))
                        piece = Piece(offsets, array.shape, array.source.__getitem__)
                        pieces[section, name].append(piece)
        except OSError as error:
            raise ValueError(f"its shards are missing or damaged ({error}).") from None
        sections = {}
        for section, tensors in dict(header["tensors"]).items():
            described = dict(tensors).items()
            arrays = [
                _joined(tuple(x), dtype, pieces[section, name]) for name, (x, dtype) in described
            ]
            sections[section] = Section(Structure("dict", list(tensors)), arrays)
        yield header, sections


def part_of(section: Section, shardings: Mapping[str, Sharding]) -> Section:
    """This rank's part of a whole section, of which nothing else will be read."""
    arrays = []
    for name, array in zip(section.structure.keys, section.arrays):
        if name in shardings:
            require_shapes({name: array.shape}, {name: tuple(shardings[name].shape)})
            box = shardings[name].box()
            shape, offsets = tuple(x.stop - x.start for x in box), tuple(x.start for x in box)
            array = _Reshaped.of(array, tuple(shardings[name].stored))._replace(
                shape=shape, offsets=offsets
            )
        arrays.append(array)
    return Section(section.structure, arrays)

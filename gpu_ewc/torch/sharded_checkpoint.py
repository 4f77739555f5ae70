"""The checkpoint of a sharded EWC: a folder, written through torch.distributed.checkpoint.

It holds `gpu_ewc.json` and the subfolder of shards that this names. A save writes a new subfolder
and then replaces the JSON file, so the old checkpoint stays whole until the new one is.
"""

import json
import os
import shutil
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist

from gpu_ewc.checkpoint import reading, require_shapes, sections_of, write_atomically
from gpu_ewc.torch import distributed
from gpu_ewc.torch.distributed import Sharding, local

if TYPE_CHECKING:
    from gpu_ewc.torch.ewc import EWC

_HEADER, _SHARDS, _SECTIONS = "gpu_ewc.json", "shards-", ("fisher", "anchor")


def is_sharded(state: Any) -> bool:
    anchor = state.get("anchor") if isinstance(state, Mapping) else None
    return isinstance(anchor, Mapping) and any(map(Sharding.of, anchor.values()))


def save(ewc: "EWC", path: Path) -> None:
    import torch.distributed.checkpoint as checkpoint

    state: dict[str, Any] = {"fisher": ewc.fisher, "anchor": ewc.anchor}
    world = distributed.Ranks([dist.group.WORLD], distributed.compute_device(ewc.model))
    folder = world.gathered(_SHARDS + os.urandom(8).hex())[0]
    tensors = {
        section: {name: [t.shape, str(t.dtype).removeprefix("torch.")] for name, t in named.items()}
        for section, named in state.items()
    }
    header = {**ewc._header(ewc._export()[0]), "shards": folder, "tensors": tensors}
    try:
        checkpoint.save(state, checkpoint_id=path / folder)  # type: ignore[attr-defined]
    except checkpoint.CheckpointException as error:  # type: ignore[attr-defined]
        shutil.rmtree(path / folder, ignore_errors=True)
        raise OSError(f"Cannot save {os.fspath(path)!r}: {error}") from None
    with world.together():
        if dist.get_rank() == 0:
            write_atomically(path / _HEADER, lambda file: file.write_text(json.dumps(header)))
            for stale in set(path.glob(f"{_SHARDS}*")) - {path / folder}:
                shutil.rmtree(stale, ignore_errors=True)


def load(ewc: "EWC", path: Path) -> None:
    import torch.distributed.checkpoint as checkpoint

    parameters = ewc._view().parameters
    shardings = distributed.shardings_of(parameters)
    with distributed.Ranks.sharding(ewc.model).together(), reading(repr(os.fspath(path))):
        if not (path / _HEADER).is_file():
            raise ValueError(f"it is a folder with no {_HEADER}, so gpu_ewc did not write it.")
        header = dict(json.loads((path / _HEADER).read_bytes()))
        ewc._check_header(header)
        state: dict[str, Any] = {section: {} for section in _SECTIONS}
        for section, tensors in state.items():
            described = dict(header["tensors"][section])
            _require_fit({name: tuple(shape) for name, (shape, _) in described.items()}, parameters)
            for name, (shape, dtype) in described.items():
                like = parameters[name] if name in shardings else torch.empty(shape, device="cpu")
                tensors[name] = torch.empty_like(like, dtype=vars(torch)[dtype])
        try:
            with warnings.catch_warnings():  # Each rank reads its own part, and is told so.
                warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
                folder = path / Path(header["shards"]).name
                checkpoint.load(state, checkpoint_id=folder, no_dist=True)  # type: ignore[attr-defined]
        except (checkpoint.CheckpointException, OSError) as error:  # type: ignore[attr-defined]
            raise ValueError(f"its shards are missing or damaged ({error}).") from None
    load_state_dict(ewc, {**header, **state, "ties": {}}, repr(os.fspath(path)))


def _require_fit(saved: Mapping[str, tuple[int, ...]], parameters: Mapping[str, Any]) -> None:
    require_shapes(saved, {name: tuple(p.shape) for name, p in parameters.items()}, grow=True)
    sharded = {n: tuple(parameters[n].shape) for n in saved if Sharding.of(parameters[n])}
    require_shapes({name: saved[name] for name in sharded}, sharded)


def load_state_dict(ewc: "EWC", state: Mapping[str, Any], what: str = "the state dict") -> None:
    """Take on tensors that are placed like the model's parameters, on every rank or on none."""
    parameters = ewc._view().parameters
    shardings = distributed.shardings_of(parameters)
    with distributed.Ranks.sharding(ewc.model).together(), reading(what):
        ewc._check_header(state)
        parts = {**state, "new_fisher": None}
        for section in _SECTIONS:
            _require_fit({name: tuple(t.shape) for name, t in state[section].items()}, parameters)
            if any(Sharding.of(t) != shardings.get(name) for name, t in state[section].items()):
                raise ValueError("its tensors are sharded otherwise than the model's parameters.")
            parts[section] = {name: local(t) for name, t in state[section].items()}
        sections = sections_of(parts, _SECTIONS)
        ewc._check_values(sections)
    with reading(what):
        ewc._adopt(state, sections, {n: s for n, s in shardings.items() if n in state["anchor"]})

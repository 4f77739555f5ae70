"""Converting a state to and from the checkpoints of the core's two classes."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from gpu_ewc import _settings
from gpu_ewc._arrays.buffers import Buffers
from gpu_ewc._arrays.tree import steps
from gpu_ewc._checkpoint.files import FilePath
from gpu_ewc._checkpoint.schema import Contents, Section, require_shapes
from gpu_ewc._front import Checkpointed
from gpu_ewc._state import running, tasks
from gpu_ewc._state.merging import Rule
from gpu_ewc.jax import _states, _trees
from gpu_ewc.jax._states import Part, StreamState, TaskState
from gpu_ewc.jax._trees import Tree


def _section(tree: Tree | None) -> Buffers | None:
    """The arrays on the host, under the keys that the core would give them."""
    if not (arrays := {path: np.asarray(x) for path, x in _trees.by_path(tree).items()}):
        return None
    nested: Any = arrays.pop((), {})
    for (*branches, key), array in arrays.items():
        node = nested
        for branch in branches:
            node = node.setdefault(branch, {})
        node[key] = array
    if isinstance(tree, list | tuple) and list(nested) == list(range(len(nested))):
        nested = list(nested.values())
    return Buffers.of(nested, "state")


def _read(section: Section, like: Tree, grows: bool, rest: Any = np.zeros_like) -> Tree:
    """A section in the structure and dtypes of `like`. What has grown gets `rest`."""
    stored = section.structure.by_key(section.arrays)
    stored = {_trees.name(() if key is None else steps(key)): x for key, x in stored.items()}
    own = {_trees.name(path): x for path, x in _trees.by_path(like).items()}
    there, here = ({name: x.shape for name, x in each.items()} for each in (stored, own))
    require_shapes(there, here, grows)
    if section.structure.ties:
        raise ValueError("it has tied arrays, each of which would count twice in a pytree.")
    leaves = []
    for name, array in own.items():
        leaves.append(values := rest(array))
        if name in stored:
            with np.errstate(over="ignore"):
                values[tuple(map(slice, stored[name].shape))] = stored[name].read()
            if not np.isfinite(values).all():
                raise ValueError(f"its values for {name} overflow {array.dtype}.")
    return _trees.with_leaves(like, leaves)


def _number(scalar: Any) -> float:
    """The shortest decimal that gives this value, so that 0.99 comes back as 0.99."""
    return float(str(np.asarray(scalar)[()]))


class _Converter:
    """One state, in the form that the core's checkpoints work on."""

    def __init__(self, state: Tree) -> None:
        part, *more = _states.parts_of(state)
        if more:
            raise ValueError(f"state holds {len(more) + 1} EWC states. Pass one at a time.")
        self.part = _states.unboxed(part)
        self.schema = tasks.SCHEMA if isinstance(part, TaskState) else running.SCHEMA

    def export(self) -> Contents:
        part = self.part
        strength, anchored = _number(part.ewc_lambda), bool(part.anchored)
        if isinstance(part, StreamState):
            saved = running.Saved(
                strength, _number(part.fisher_alpha), int(part.n_updates), anchored
            )
            return saved.as_json(), {x: _section(getattr(part, x)) for x in self.schema.sections}
        decay = 1.0 if part.decay is None else _number(part.decay)
        mode = "separate" if part.decay is None else "online" if decay else "replace"
        narrow = all(x.dtype.name == "bfloat16" for x in jax.tree.leaves(part.fisher))
        rule = Rule(mode, decay or 1.0, "bfloat16" if narrow else None)
        constant = 0.0 if part.constant is None else _number(part.constant)
        settings = tasks.Saved(strength, rule, constant, {"method": "given"} if anchored else None)
        sections = {"fisher": part.fisher, "anchor": part.anchor, "new_fisher": None}
        return settings.as_json() | {"n_updates": int(part.n_updates)}, {
            k: _section(x if anchored else None) for k, x in sections.items()
        }

    def restore(self, settings: Mapping[str, Any], sections: Mapping[str, Section]) -> None:
        part = self.part
        if isinstance(part, StreamState):
            new: Part = _restored_stream(part, settings, sections)
        else:
            new = _restored_tasks(part, settings, sections)
        typed = jax.tree.map(lambda x, old: np.asarray(x, old.dtype), new, part)
        self.part = _trees.placed_like(typed, part)


def _restored_stream(
    part: StreamState, settings: Mapping[str, Any], sections: Mapping[str, Section]
) -> StreamState:
    if (holds := "held_fisher" in sections) != (part.held_fisher is not None):
        raise ValueError(f"it needs a state from stream(hold_fisher={holds}).")
    trees = {name: _read(x, getattr(part, name), False) for name, x in sections.items()}
    strength, alpha, count, anchored = running.Saved.checked(settings)
    arrays = trees["fisher"], trees["anchor"], trees.get("held_fisher")
    return StreamState(*arrays, *map(np.asarray, (strength, alpha, anchored, count)))  # type: ignore[arg-type]


def _restored_tasks(
    part: TaskState, settings: Mapping[str, Any], sections: Mapping[str, Section]
) -> TaskState:
    _settings.choice("its curvature", settings.get("curvature", "diagonal"), ["diagonal"])
    strength, rule, constant, _ = tasks.Saved.checked(settings, sections)
    if "new_fisher" in sections:
        raise ValueError("it holds an estimate that was never consolidated, which would be lost.")
    if (separate := rule.mode == "separate") != (part.decay is None):
        raise ValueError(f'it needs a state from protect(mode="{rule.mode}").')
    fisher, anchor = jax.tree.map(np.zeros_like, part.fisher), part.anchor
    if "anchor" in sections:
        fisher = _read(sections["fisher"], part.fisher, True)
        anchor = _read(sections["anchor"], part.anchor, True, np.array)
    count = _settings.count("n_updates", settings.get("n_updates", int(part.n_updates)))
    merging: Any = (None, constant) if separate else (rule.decay * rule.accumulates, None)
    scalars: Any = strength, *merging, "anchor" in sections, count
    return TaskState(fisher, anchor, *scalars)


class _Checkpoint(Checkpointed[_Converter]):
    def __init__(self, state: Tree) -> None:
        self.internals = _Converter(state)


def state_dict(state: Tree) -> dict[str, Any]:
    """The EWC part of a state, as `ElasticWeightConsolidation` or `StreamingEWC` would give it.

    Parameters
    ----------
    state : pytree
        It has to hold one state of `protect` or `stream`.

    Returns
    -------
    dict
        The settings, and NumPy copies of the arrays in nested dicts.

    Raises
    ------
    ValueError
        If `state` holds none, or several.
    """
    return _Checkpoint(state).state_dict()


def load_state_dict(state: Tree, saved: Mapping[str, Any]) -> Tree:
    """Put a state dict, with its settings, into a state.

    Parameters
    ----------
    state : pytree
        As in `state_dict`. For `protect`, its arrays may have grown and others may have been added.
    saved : dict
        From `state_dict`, or from that method of the core's classes or of a diagonal `EWC`.

    Returns
    -------
    pytree
        A new state with the structure, dtypes and sharding of `state`.

    Raises
    ------
    TypeError, ValueError
        If `saved` is damaged or does not fit.
    """
    (checkpoint := _Checkpoint(state)).load_state_dict(saved)
    return _states.changed(state, lambda _: checkpoint.internals.part)


def save(state: Tree, path: FilePath) -> None:
    """Write the EWC part of a state as a safetensors file, which the core's classes can load.

    Parameters
    ----------
    state : pytree
        As in `state_dict`.
    path : str or os.PathLike

    Raises
    ------
    OSError
        If writing fails. `path` is then as it was.
    """
    _Checkpoint(state).save(path)


def load(state: Tree, path: FilePath) -> Tree:
    """As `load_state_dict`, from a file.

    Parameters
    ----------
    state : pytree
    path : str or os.PathLike

    Returns
    -------
    pytree

    Raises
    ------
    OSError
        If there is nothing to read at `path`.
    ValueError
        If the file is damaged or does not fit.
    """
    (checkpoint := _Checkpoint(state)).load(path)
    return _states.changed(state, lambda _: checkpoint.internals.part)

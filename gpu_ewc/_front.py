"""What the public classes have in common."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from gpu_ewc import _settings
from gpu_ewc._checkpoint import files, schema
from gpu_ewc._checkpoint.files import FilePath
from gpu_ewc._checkpoint.schema import Restorable


class _Weighted(Restorable, Protocol):
    strength: float


State = TypeVar("State", bound=Restorable)
WeightedState = TypeVar("WeightedState", bound=_Weighted)


class Checkpointed(Generic[State]):
    """The four checkpoint methods."""

    #: The object that does the work. It is for gpu_ewc's own modules, and may change at any time.
    internals: State

    def state_dict(self) -> dict[str, Any]:
        """Take a snapshot, which later steps do not change.

        Returns
        -------
        dict
            The settings, and copies of the arrays.

        Raises
        ------
        ValueError
            If a model has changed so that the state no longer fits it.
        """
        return self._state_dict()

    def _state_dict(self) -> dict[str, Any]:
        return schema.as_dict(self.internals.schema, self.internals.export())

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take on a copy of a snapshot, with its settings.

        Parameters
        ----------
        state : dict
            From `state_dict`, in any array library.

        Raises
        ------
        TypeError
            If `state` is not a dict.
        ValueError
            If it is damaged, is another class's or does not fit. Nothing has then changed.
        """
        if not isinstance(state, Mapping):
            raise TypeError(f"state must be a dict from state_dict(), not {type(state).__name__}.")
        self._load_state_dict(state)

    def _load_state_dict(self, state: Mapping[str, Any]) -> None:
        own = self.internals.schema
        with schema.reading("the state dict"):
            own.check_header(state)
            own.check_values(sections := schema.sections_of(state, own))
            self.internals.restore(state, sections)

    def save(self, path: FilePath) -> None:
        """Write a safetensors file or, for a sharded model, a folder.

        Whatever happens, `path` then holds the old checkpoint or the new one.

        Parameters
        ----------
        path : str or os.PathLike

        Raises
        ------
        OSError
            If writing fails, or `path` is something other than a regular file (or that folder).
        TypeError
            If a key is not a string, a number or a tuple of those.
        """
        self._save(Path(path))

    def _save(self, path: Path) -> None:
        files.write(path, self.internals.schema, self.internals.export())

    def load(self, path: FilePath) -> None:
        """Take on the state and the settings that `save` wrote, on any device.

        Parameters
        ----------
        path : str or os.PathLike

        Raises
        ------
        OSError
            If there is nothing to read at `path`.
        ValueError
            If it is damaged, is another class's or does not fit. Nothing has then changed.
        """
        self._load(Path(path))

    def _load(self, path: Path) -> None:
        own = self.internals.schema
        with schema.reading(repr(os.fspath(path))), files.opened(path, own) as (header, sections):
            own.check_values(sections)
            self.internals.restore(header, sections)


class WithStrength(Checkpointed[WeightedState]):
    """A class that has a penalty."""

    @property
    def ewc_lambda(self) -> float:
        """The strength λ. It can be set at any time."""
        return self.internals.strength

    @ewc_lambda.setter
    def ewc_lambda(self, value: float) -> None:
        self.internals.strength = _settings.real("ewc_lambda", value)

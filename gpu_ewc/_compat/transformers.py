"""What the Trainer does not tell a callback: who it is, and where it resumes from and saves to."""

import contextvars
import functools
import inspect
from pathlib import Path
from typing import Any, NamedTuple

from transformers import Trainer
from transformers.trainer_utils import get_last_checkpoint

#: The names under which a model returns its cache, by model and version.
CACHE_NAMES = "cache", "past_key_values"


class Run(NamedTuple):
    """One call of `Trainer.train`."""

    trainer: Any
    resume_from_checkpoint: Any
    trial: Any

    @property
    def resumed_from(self) -> Path | None:
        given = self.resume_from_checkpoint
        found = get_last_checkpoint(self.trainer.args.output_dir) if given is True else given
        return Path(found) if found else None

    @property
    def folder(self) -> Path:
        """Where its checkpoints go. A search for hyperparameters has one for each trial."""
        return Path(self.trainer._get_output_dir(self.trial))


_run: contextvars.ContextVar[Run | None] = contextvars.ContextVar("run", default=None)


@functools.cache
def record_runs() -> None:
    """Wrap `Trainer.train`, so that it notes its arguments. It does nothing else differently."""
    train = Trainer.train
    signature = inspect.signature(train)

    @functools.wraps(train)
    def recording(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        token = _run.set(Run(given["self"], *map(given.get, Run._fields[1:])))
        try:
            return train(*args, **kwargs)
        finally:
            _run.reset(token)

    Trainer.train = recording  # type: ignore[method-assign]


def current_run() -> Run:
    if (run := _run.get()) is None:
        raise RuntimeError(
            "EWCCallback works only inside transformers.Trainer.train. A subclass that overrides "
            "train has to call super().train(...)."
        )
    return run

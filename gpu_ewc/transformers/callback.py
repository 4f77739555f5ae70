"""EWC in the Hugging Face Trainer."""

import functools
import os
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback

from gpu_ewc._compat.transformers import current_run, record_runs
from gpu_ewc.torch import EWC, _checkpoint, _distributed
from gpu_ewc.torch._callback import Protection
from gpu_ewc.torch._distributed import Ranks
from gpu_ewc.transformers.generation import generated_batches

record_runs()


def _link(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # This file system has no hard links.
        shutil.copy2(source, target)


def _remove(path: Path) -> None:
    if path.is_dir():
        _checkpoint.remove(path)
    elif path.is_file():
        path.unlink()


def _split(batch: dict[str, torch.Tensor], size: int) -> list[dict[str, torch.Tensor]]:
    return [dict(zip(batch, x)) for x in zip(*(field.split(size) for field in batch.values()))]


class EWCCallback(TrainerCallback):
    """Protects a Trainer's steps, logs what it does and keeps the EWC state in its checkpoints.

    It logs `ewc_penalty` and, under a budget, `ewc_drift` and `ewc_lambda`. The penalty's gradient
    is added after clipping, except under DeepSpeed. While the state is unchanged, each checkpoint
    gets a hard link to one copy of it. Several callbacks keep their states apart, by their order.
    The methods are the Trainer's events.

    Parameters
    ----------
    ewc : EWC, optional
        On the Trainer's model. Without it the callback makes its own when training begins, from
        the options below, and keeps that as its attribute `ewc`.
    batches : iterable, optional
        Old data to consolidate on. By default the model generates text in its place.
    prompts, samples, length
        As in `generated_batches`, which also gets the Trainer's tokenizer. Several ranks share the
        samples among them.
    **options
        Those of `EWC`, such as `budget`.

    Raises
    ------
    TypeError
        If `ewc` is no `EWC` or comes with options, or if `EWC` refuses them. When training begins,
        if the engine is not supported, or the model has to generate and is no causal one.
    ValueError
        When training begins, if the ranks' Fishers differ or there is no state to resume with.

    Examples
    --------
    >>> callbacks = [EWCCallback(budget=0.02)]  # for a Trainer
    """

    def __init__(
        self,
        ewc: EWC | None = None,
        *,
        batches: Iterable[Any] | None = None,
        prompts: Sequence[Any] | None = None,
        samples: int = 128,
        length: int = 128,
        **options: Any,
    ) -> None:
        self._protection = Protection(ewc, options, batches is not None or prompts is not None)
        if batches is not None and prompts is not None:
            raise TypeError("Give either batches or prompts to generate from, not both.")
        self._batches, self._prompts = batches, prompts
        self._samples, self._length = samples, length
        self._name = "ewc"  # of its files
        self._saved: tuple[Path, Any] | None = None  # the copy to link to, and what it holds

    @property
    def ewc(self) -> Any:
        """The `EWC`. One that the callback makes is None until training begins."""
        return self._protection.ewc

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        run, optimizer = current_run(), kwargs["optimizer"]
        trainer, self._saved = run.trainer, None
        if trainer.is_deepspeed_enabled:  # Its step comes before any event that follows `backward`.
            optimizer = trainer.model_wrapped
        _distributed.refuse_unsupported(trainer.model_wrapped, optimizer)
        callbacks = trainer.callback_handler.callbacks
        place = [each for each in callbacks if isinstance(each, EWCCallback)].index(self) + 1
        self._name = "ewc" if place == 1 else f"ewc{place}"
        self._protection.begin(trainer.model)
        if state.global_step and (checkpoint := run.resumed_from):
            self._resume(checkpoint)
        old_data = functools.partial(self._old_data, trainer, args)
        seed = args.seed + args.process_index
        self._protection.protect(trainer.model_wrapped, [optimizer], seed, old_data)
        # Loggers come before users' callbacks, and would not see the penalty.
        callbacks.insert(place, callbacks.pop(callbacks.index(self)))  # after the Trainer's flow

    def _old_data(self, trainer: Any, args: Any, generator: torch.Generator) -> Iterable[Any]:
        if self._batches is not None:
            return self._batches
        prompts = self._prompts
        if prompts and not isinstance(prompts, str) and len(prompts) >= args.world_size:
            prompts = list(prompts)[args.process_index :: args.world_size]
        batches = generated_batches(
            self.ewc.model,
            -(-self._samples // args.world_size),
            self._length,
            prompts=prompts,
            tokenizer=trainer.processing_class,
            generator=generator,
        )
        # Rows are generated many at a time, but a backward pass has to fit in memory.
        return [part for batch in batches for part in _split(batch, args.train_batch_size)]

    def _paths(self, checkpoint: Path) -> list[Path]:
        """A checkpoint's state as a file and as a folder, and its mark for having none."""
        return [checkpoint / f"{self._name}{end}" for end in (".safetensors", "", ".inactive")]

    def _resume(self, checkpoint: Path) -> None:
        *places, inactive = self._paths(checkpoint)
        if inactive.exists():
            return
        # A kill between the Trainer's save and ours leaves the state beside the checkpoint.
        places += [checkpoint.parent / f".{path.name}" for path in places]
        path = next(filter(Path.exists, places), None)
        self._protection.resume(checkpoint, (lambda: self.ewc.load(path)) if path else None)

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if "loss" in kwargs["logs"]:
            figures = self._protection.figures()
            logs = {"ewc_penalty": kwargs["logs"].get("ewc_penalty", 0) + figures.pop("penalty")}
            logs |= {f"{self._name}_{key}": value for key, value in figures.items()}
            kwargs["logs"].update(logs)
            state.log_history[-1].update(logs)

    def _write(self, args: Any) -> Path:
        """Bring the one copy up to date. It lies outside the checkpoints, which get rotated."""
        fingerprint, sharded = self.ewc.internals.fingerprint(), self.ewc.internals.shardings()
        file, folder, _ = self._paths(current_run().folder)
        copy = file.with_name(f".{(folder if sharded else file).name}")
        if (
            self.ewc.is_active
            and (sharded or args.should_save)
            and self._saved != (copy, fingerprint)
        ):
            copy.parent.mkdir(parents=True, exist_ok=True)
            self.ewc.save(copy)
            self._saved = copy, fingerprint
        return copy

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if control.should_save:  # The Trainer deletes its older checkpoints before `on_save`.
            self._write(args)

    on_epoch_end = on_step_end

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        copy = self._write(args)
        file, folder, inactive = self._paths(copy.with_name(f"checkpoint-{state.global_step}"))
        with Ranks.sharding(self.ewc.model).together():
            if not args.should_save:
                return
            for path in file, folder, inactive:
                _remove(path)
            if not self.ewc.is_active:
                inactive.touch()
            elif copy.is_dir():
                shutil.copytree(copy, folder, copy_function=_link, dirs_exist_ok=True)
            else:
                _link(copy, file)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._saved and args.should_save:
            _remove(self._saved[0])
        self._protection.end()
        self._saved = None

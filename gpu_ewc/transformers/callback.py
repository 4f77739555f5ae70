"""EWC in the Hugging Face Trainer."""

import os
import shutil
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerCallback

from gpu_ewc._compat.transformers import current_run, record_runs
from gpu_ewc.torch import EWC, Attachment, _checkpoint, _distributed, _model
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
    is added after clipping. While the state is unchanged, each checkpoint gets a hard link to one
    copy of it. Several callbacks keep their states apart, by their order. The methods are the
    Trainer's events.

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
        if the engine is DeepSpeed or FSDP1, or the model has to generate and is no causal one.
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
        if ewc is None:
            EWC(torch.nn.Module(), **options)  # which checks them now
        elif not isinstance(ewc, EWC):
            raise TypeError(f"ewc must be a gpu_ewc.torch.EWC, not {type(ewc).__name__}.")
        elif options or batches is not None or prompts is not None:
            raise TypeError("EWCCallback takes either an EWC, or the options to make one.")
        if batches is not None and prompts is not None:
            raise TypeError("Give either batches or prompts to generate from, not both.")
        self.ewc: Any = ewc
        self._options, self._batches = None if ewc else options, batches
        self._prompts, self._samples, self._length = prompts, samples, length
        self._name = "ewc"  # of its files
        self._attachment: Attachment | None = None
        self._saved: tuple[Path, Any] | None = None  # the copy to link to, and what it holds

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        run, optimizer = current_run(), kwargs["optimizer"]
        trainer = run.trainer
        if args.deepspeed:
            raise TypeError("DeepSpeed ZeRO is not supported. Use DDP or FSDP2.")
        _distributed.refuse_unsupported(trainer.model_wrapped, optimizer)
        self._detach()
        callbacks = trainer.callback_handler.callbacks
        place = [each for each in callbacks if isinstance(each, EWCCallback)].index(self) + 1
        self._name = "ewc" if place == 1 else f"ewc{place}"
        model = _model.unwrap(trainer.model)
        if self._options is not None and not (self.ewc and self.ewc.model is model):
            self.ewc = EWC(model, **self._options)
        ewc = self.ewc
        if state.global_step and (checkpoint := run.resumed_from):
            self._resume(checkpoint)
        if self._options is not None and not ewc.is_active:
            self._consolidate(trainer, args)
        if not ewc.is_active:
            warnings.warn("EWCCallback protects nothing yet: call ewc.consolidate.", stacklevel=1)
        elif _distributed.replica_group(trainer.model_wrapped):
            self._require_equal_replicas(_distributed.replica_group(trainer.model_wrapped))
        if not ewc.internals.is_attached(optimizer):
            self._attachment = ewc.attach(optimizer)
        # Loggers come before users' callbacks, and would not see the penalty.
        callbacks.insert(place, callbacks.pop(callbacks.index(self)))  # after the Trainer's flow

    def _consolidate(self, trainer: Any, args: Any) -> None:
        """Each rank has its own random stream for this, so that training's is left alone."""
        generator = torch.Generator().manual_seed(args.seed + args.process_index)
        if (batches := self._batches) is None:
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
            batches = [part for batch in batches for part in _split(batch, args.train_batch_size)]
        group = _distributed.replica_group(trainer.model_wrapped)
        self.ewc.consolidate(batches, generator=generator, process_group=group)

    def _paths(self, checkpoint: Path) -> list[Path]:
        """A checkpoint's state as a file and as a folder, and its mark for having none."""
        return [checkpoint / f"{self._name}{end}" for end in (".safetensors", "", ".inactive")]

    def _resume(self, checkpoint: Path) -> None:
        *places, inactive = self._paths(checkpoint)
        if inactive.exists():
            return
        # A kill between the Trainer's save and ours leaves the state beside the checkpoint.
        places += [checkpoint.parent / f".{path.name}" for path in places]
        if path := next(filter(Path.exists, places), None):
            self.ewc.load(path)
        elif self.ewc.is_active:
            warnings.warn(
                f"{checkpoint} holds no EWC state, so the current one stays.", stacklevel=1
            )
        else:
            raise ValueError(f"{checkpoint} holds no EWC state. Consolidate or load one first.")

    def _require_equal_replicas(self, group: Any) -> None:
        sections = filter(None, map(self.ewc.internals.export()[1].get, ("fisher", "diagonals")))
        own = [float(x.sum(dtype=_model.wide(x))) for each in sections for x in each.arrays]
        ranks = Ranks([group], _distributed.compute_device(self.ewc.model))
        first, *others = map(torch.tensor, ranks.gathered(own))
        if any(x.shape != first.shape or not torch.allclose(x, first, 1e-3, 0) for x in others):
            raise ValueError(
                "The ranks hold different Fishers, so their weights would drift apart. Consolidate "
                "with process_group=torch.distributed.group.WORLD, which averages over all ranks."
            )

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if "loss" in kwargs["logs"]:
            penalty = kwargs["logs"].get("ewc_penalty", 0) + float(self.ewc.internals.value())
            logs = {"ewc_penalty": penalty}
            if budget := self.ewc.internals.budget:
                logs |= {f"{self._name}_drift": x.drift for x in budget.history[-1:]}
                logs[f"{self._name}_lambda"] = self.ewc.ewc_lambda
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
        self._detach()

    def _detach(self) -> None:
        if self._attachment:
            self._attachment.remove()
        self._attachment = self._saved = None

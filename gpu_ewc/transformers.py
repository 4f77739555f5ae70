"""EWC in the Hugging Face Trainer, and text for a Fisher when the old data is gone."""

import os
import shutil
import warnings
from pathlib import Path
from typing import Any

import torch
from tqdm.auto import trange
from transformers import TrainerCallback

from gpu_ewc import _settings
from gpu_ewc._compat.transformers import CACHE_NAMES, current_run, record_runs
from gpu_ewc.torch import EWC, Attachment, _checkpoint, _distributed, _model
from gpu_ewc.torch._distributed import Ranks
from gpu_ewc.torch.fisher.evaluation import evaluating

__all__ = ["EWCCallback", "generated_batches"]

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


class EWCCallback(TrainerCallback):
    """Protects a Trainer's steps, logs `ewc_penalty` and keeps the EWC state in its checkpoints.

    The penalty's gradient is added after clipping. While the state is unchanged, each checkpoint
    gets a hard link to one copy of it. Several callbacks keep their states apart, by their order.
    The methods are the Trainer's events.

    Parameters
    ----------
    ewc : EWC
        On the Trainer's model.

    Raises
    ------
    TypeError
        If `ewc` is no `EWC` or, when training begins, the engine is DeepSpeed or FSDP1.
    ValueError
        When training begins, if the ranks' Fishers differ or there is no state to resume with.

    Examples
    --------
    >>> callbacks = [EWCCallback(EWC(torch.nn.Linear(4, 3), ewc_lambda=100.0))]  # for a Trainer
    """

    def __init__(self, ewc: EWC) -> None:
        if not isinstance(ewc, EWC):
            raise TypeError(f"ewc must be a gpu_ewc.torch.EWC, not {type(ewc).__name__}.")
        self.ewc = ewc
        self._name = "ewc"  # of its files
        self._attachment: Attachment | None = None
        self._saved: tuple[Path, Any] | None = None  # the copy to link to, and what it holds

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        run, ewc, optimizer = current_run(), self.ewc, kwargs["optimizer"]
        trainer = run.trainer
        if args.deepspeed:
            raise TypeError("DeepSpeed ZeRO is not supported. Use DDP or FSDP2.")
        _distributed.refuse_unsupported(trainer.model_wrapped, optimizer)
        self._detach()
        callbacks = trainer.callback_handler.callbacks
        place = [each for each in callbacks if isinstance(each, EWCCallback)].index(self) + 1
        self._name = "ewc" if place == 1 else f"ewc{place}"
        if state.global_step and (checkpoint := run.resumed_from):
            self._resume(checkpoint)
        if not ewc.is_active:
            warnings.warn("EWCCallback protects nothing yet: call ewc.consolidate.", stacklevel=1)
        elif _distributed.replica_group(trainer.model_wrapped):
            self._require_equal_replicas(_distributed.replica_group(trainer.model_wrapped))
        if not ewc.internals.is_attached(optimizer):
            self._attachment = ewc.attach(optimizer)
        # Loggers come before users' callbacks, and would not see the penalty.
        callbacks.insert(place, callbacks.pop(callbacks.index(self)))  # after the Trainer's flow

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
            kwargs["logs"]["ewc_penalty"] = state.log_history[-1]["ewc_penalty"] = penalty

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


def generated_batches(
    model: Any,
    samples: int = 128,
    length: int = 128,
    *,
    batch_size: int = 16,
    start_token: int | None = None,
    generator: torch.Generator | None = None,
) -> list[dict[str, torch.Tensor]]:
    """Batches of text that a causal language model writes itself, for `EWC.consolidate`.

    Parameters
    ----------
    model : transformers.PreTrainedModel
    samples, length : int
        The number of sequences, and of tokens in each. They follow the model's plain distribution.
    batch_size : int
    start_token : int, optional
        The first token of each. By default the model's BOS, or else its EOS.
    generator : torch.Generator, optional
        The source of randomness.

    Returns
    -------
    list of dict
        Batches with "input_ids" and "labels", on the host.

    Raises
    ------
    TypeError
        If the model is not a causal language model.
    ValueError
        If it has no token to start with, or fewer positions than `length`.

    Examples
    --------
    >>> from transformers import GPT2Config, GPT2LMHeadModel
    >>> model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=4, n_head=1))
    >>> [batch["input_ids"].shape for batch in generated_batches(model, 3, 5, batch_size=2)]
    [torch.Size([2, 5]), torch.Size([1, 5])]
    """
    samples, length = _settings.count("samples", samples, 1), _settings.count("length", length, 2)
    batch_size, model = _settings.count("batch_size", batch_size, 1), _model.unwrap(model)
    if not getattr(model, "can_generate", bool)() or model.config.is_encoder_decoder:
        raise TypeError(f"{type(model).__name__} is not a causal language model.")
    config = model.config.get_text_config()
    starts = (
        start_token,
        getattr(config, "bos_token_id", None),
        getattr(config, "eos_token_id", None),
    )
    start = next((token for token in starts if token is not None), None)
    if start is None:
        raise ValueError("The model names no BOS or EOS token. Pass start_token.")
    start = start[0] if isinstance(start, list) else start
    if length > (limit := getattr(config, "max_position_embeddings", length)):
        raise ValueError(f"length is {length}, but the model has only {limit} positions.")
    batches = []
    with evaluating(model, (), checkpointing=False), torch.no_grad():
        for done in trange(0, samples, batch_size, desc="Generating", leave=False, delay=3):
            ids = torch.full((min(batch_size, samples - done), 1), start, device=model.device)
            cache: dict[str, Any] = {}
            while ids.shape[1] < length:
                new, mask = ids[:, -1:] if cache else ids, torch.ones_like(ids)
                output = model(new, attention_mask=mask, use_cache=True, **cache)
                cache = next(({name: output[name]} for name in CACHE_NAMES if name in output), {})
                odds = output.logits[:, -1].float()
                odds = odds.softmax(1).to(generator.device if generator else odds.device)
                ids = torch.cat([ids, odds.multinomial(1, generator=generator).to(ids.device)], 1)
            batches.append({"input_ids": ids.cpu(), "labels": ids.cpu()})
    return batches

"""EWC in Lightning's Trainer."""

from collections.abc import Iterable
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.strategies import DeepSpeedStrategy

from gpu_ewc.torch import EWC, _distributed
from gpu_ewc.torch._callback import Protection

__all__ = ["EWCCallback"]


def _on_host(value: Any) -> Any:
    """One rank writes a callback's state, so that one needs all shards."""
    if isinstance(value, dict):
        return {key: _on_host(item) for key, item in value.items()}
    return _distributed.whole(value).cpu() if isinstance(value, torch.Tensor) else value


class EWCCallback(Callback):
    """Protects a Trainer's steps, logs what it does and keeps the EWC state in its checkpoints.

    It logs `ewc_penalty` and, under a budget, `ewc_drift` and `ewc_lambda`. The penalty's gradient
    is added after clipping. The methods are Lightning's events.

    Parameters
    ----------
    ewc : EWC, optional
        On the LightningModule, or on a model inside it. Without it the callback makes its own on
        the LightningModule when fitting begins, and keeps that as its attribute `ewc`.
    batches : iterable, optional
        The old data that its own `EWC` consolidates on.
    name : str
        What its logged values begin with. Several callbacks on one Trainer need different names.
    **options
        Those of `EWC`, such as `budget`.

    Raises
    ------
    TypeError
        Unless it gets either an `EWC`, or `batches` and options that `EWC` takes. When fitting
        begins, if the strategy is DeepSpeed or FSDP1.
    ValueError
        When fitting begins, if the ranks' Fishers differ or there is no state to resume with.

    Examples
    --------
    >>> ewc = EWC(torch.nn.Linear(4, 3), budget=0.02)
    >>> callbacks = [EWCCallback(ewc)]  # for a Trainer
    """

    def __init__(
        self,
        ewc: EWC | None = None,
        *,
        batches: Iterable[Any] | None = None,
        name: str = "ewc",
        **options: Any,
    ) -> None:
        self._protection = Protection(ewc, options, batches is not None)
        if ewc is None and batches is None:
            raise TypeError("EWCCallback needs an EWC, or else old data to make one: batches=.")
        self._batches: Any = batches
        self._name, self._logged = name, 0
        self._saved: dict[str, Any] | None = None  # that a checkpoint has brought

    @property
    def ewc(self) -> Any:
        """The `EWC`. One that the callback makes is None until fitting begins."""
        return self._protection.ewc

    @property
    def state_key(self) -> str:
        return f"EWCCallback[{self._name}]"

    def state_dict(self) -> dict[str, Any]:
        active = self.ewc and self.ewc.is_active
        return {"ewc": _on_host(self.ewc.state_dict()) if active else None}

    def setup(self, *_: Any, **__: Any) -> None:
        self._saved = None  # `validate` and `test` may have read a checkpoint too.

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._saved = state_dict  # The model is not yet on its device.

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        protection, saved, self._saved = self._protection, self._saved, None
        wrapped: Any = trainer.strategy.model
        if isinstance(trainer.strategy, DeepSpeedStrategy):
            raise TypeError("Lightning's DeepSpeed strategy is not supported. Use DDP or FSDP2.")
        _distributed.refuse_unsupported(wrapped)
        protection.begin(pl_module)
        if saved and saved["ewc"]:
            protection.resume(trainer.ckpt_path, lambda: self.ewc.load_state_dict(saved["ewc"]))
        elif trainer.ckpt_path and not saved:
            protection.resume(trainer.ckpt_path, None)
        seed = (torch.initial_seed() + trainer.global_rank) % 2**63
        protection.protect(wrapped, trainer.optimizers, seed, lambda _: self._batches)
        self._logged = -1

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        every = trainer.log_every_n_steps  # type: ignore[attr-defined]
        if every and (turn := trainer.global_step // every) != self._logged:
            figures, self._logged = self._protection.figures(), turn
            pl_module.log_dict({f"{self._name}_{key}": x for key, x in figures.items()})

    def on_fit_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._protection.end()

    def on_exception(self, *_: Any) -> None:
        self._protection.end()

"""What the callbacks for Hugging Face's Trainer and for Lightning have in common."""

import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from gpu_ewc.torch import _distributed, _model
from gpu_ewc.torch._distributed import Ranks
from gpu_ewc.torch._step.guard import Attachment
from gpu_ewc.torch.ewc import EWC


class Protection:
    """An `EWC` through the runs of a trainer. It is the user's own, or is made from `options`."""

    def __init__(self, ewc: EWC | None, options: Mapping[str, Any], has_data: bool) -> None:
        if ewc is None:
            EWC(nn.Module(), **options)  # which checks them now
        elif not isinstance(ewc, EWC):
            raise TypeError(f"ewc must be a gpu_ewc.torch.EWC, not {type(ewc).__name__}.")
        elif options or has_data:
            raise TypeError("EWCCallback takes either an EWC, or the options to make one.")
        self.ewc: Any = ewc
        self._options = None if ewc else options
        self._attachments: list[Attachment] = []

    def begin(self, model: nn.Module) -> None:
        """Call this first in each run, and then `resume` if it resumes, and `protect`."""
        self.end()
        model = _model.unwrap(model)
        if self._options is not None and not (self.ewc and self.ewc.model is model):
            self.ewc = EWC(model, **self._options)

    def resume(self, checkpoint: object, load: Callable[[], None] | None) -> None:
        """The weights are now those of a checkpoint. `load` takes on its state, if it has one."""
        ewc = self.ewc
        if ewc.internals.is_where_consolidated():  # The run goes on to the next task.
            return
        if load:
            load()
        elif ewc.is_active:
            warnings.warn(
                f"{checkpoint} holds no EWC state, so the current one stays.", stacklevel=1
            )
        else:
            raise ValueError(f"{checkpoint} holds no EWC state. Consolidate or load one first.")

    def protect(
        self,
        wrapped: nn.Module,
        optimizers: Sequence[Any],
        seed: int,
        batches: Callable[[torch.Generator], Iterable[Any]],
    ) -> None:
        """Consolidate if that is left to us, on a random stream that is not training's. Attach."""
        ewc, group = self.ewc, _distributed.replica_group(wrapped)
        if self._options is not None and not ewc.is_active:
            generator = torch.Generator().manual_seed(seed)
            ewc.consolidate(batches(generator), generator=generator, process_group=group)
        if not ewc.is_active:
            warnings.warn("EWCCallback protects nothing yet: call ewc.consolidate.", stacklevel=1)
        elif group:
            self._require_equal_replicas(group)
        # Others may train other models, as in a GAN. If none trains this one, `attach` says so.
        if len(optimizers) > 1:
            optimizers = list(filter(ewc.internals.is_trained_by, optimizers)) or optimizers
        for optimizer in optimizers:
            if not ewc.internals.is_attached(optimizer):
                self._attachments.append(ewc.attach(optimizer))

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

    def figures(self) -> dict[str, float]:
        """What there is to log: the penalty and, under a budget, the drift and λ."""
        figures = {"penalty": float(self.ewc.internals.value())}
        if budget := self.ewc.internals.budget:
            figures |= {"drift": budget.history[-1].drift} if budget.history else {}
            figures["lambda"] = self.ewc.ewc_lambda
        return figures

    def end(self) -> None:
        while self._attachments:
            self._attachments.pop().remove()

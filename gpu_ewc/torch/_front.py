"""The public members that `EWC` and `OnlineEWC` share."""

from typing import Any, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from gpu_ewc._front import WithStrength
from gpu_ewc.report import LayerReport
from gpu_ewc.torch._protector import Protector
from gpu_ewc.torch._step.guard import Attachment

State = TypeVar("State", bound=Protector)


class OnModel(WithStrength[State]):
    """A penalty on a model."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.internals.owned = True

    @property
    def model(self) -> nn.Module:
        """The model, without any wrapper such as that of DDP or torch.compile."""
        return self.internals.model

    @property
    def hold_statistics(self) -> bool:
        """Whether normalisation layers keep their consolidated statistics."""
        return self.internals.hold_statistics

    def attach(self, optimizer: Optimizer, *, proximal: bool | None = None) -> Attachment:
        """Add the penalty's gradient in every `optimizer.step()`, after any clipping.

        Gradients that hold it already, from `add_gradient` or from a loss with the penalty in it,
        do not get it again.

        Parameters
        ----------
        optimizer : torch.optim.Optimizer
            Or Accelerate's or Fabric's wrapper around one. An optimizer that it holds on the
            same `param_groups`, as SAM does, is attached too. Under DeepSpeed pass the engine,
            whose clipping then comes after the penalty.
        proximal : bool, optional
            Whether SGD gets (g + λF(θ − θ*)) / (1 + lr·λF), which has the same minimum and is
            stable for every λ. It does by default.

        Returns
        -------
        Attachment
            A handle, whose `remove()` ends the protection.

        Raises
        ------
        TypeError
            If the optimizer is `SparseAdam`, or the engine has a feature that is not supported.
        ValueError
            If it holds none of the model's parameters, or is not SGD and `proximal` is True.
        RuntimeError
            If it is attached already.
        """
        return self.internals.attach(optimizer, proximal)

    def add_gradient(self) -> None:
        """Add the penalty's gradient to each `.grad` that lacks it, for example before clipping.

        Under a `GradScaler`, call this after `unscale_`.

        Raises
        ------
        TypeError
            If a gradient is sparse.
        ValueError
            If a protected parameter has shrunk, vanished or been untied.
        RuntimeError
            If a gradient may or may not hold the penalty's already, or DeepSpeed trains the model.
        """
        if torch.compiler.is_compiling():
            torch.compiler.disable(self.internals.add_gradient)()
        else:
            self.internals.add_gradient()

    def report(self) -> LayerReport:
        """What the penalty is doing.

        Returns
        -------
        LayerReport
            Each layer's importance, distance from the anchor and share of the penalty.

        Raises
        ------
        RuntimeError
            If nothing has been consolidated.
        """
        return LayerReport.of(self.internals.measures(), self.ewc_lambda)

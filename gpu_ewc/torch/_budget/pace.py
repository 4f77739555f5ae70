"""When to measure, and on how many samples. No clock is read, so that a run can be repeated."""

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor, nn

from gpu_ewc.torch._distributed import shape_of
from gpu_ewc.torch.fisher import batches
from gpu_ewc.torch.fisher.kronecker.blocks import KroneckerFisher

#: Inputs measured for each one that is trained on, at the cost of two or three forward passes.
SHARE = 0.09
#: A weight's update and Kronecker penalty cost about as much as training it on so many rows.
_ROWS = 150


class Meter:
    """Counts the elements of a model's first input, until it is closed."""

    def __init__(self, model: nn.Module, training: bool) -> None:
        self.elements, self._training, self._handle = 0, training, None
        if not isinstance(model, torch.jit.ScriptModule):
            self._handle = model.register_forward_pre_hook(self._count, with_kwargs=True)

    def _count(self, _: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if not torch.compiler.is_compiling() and torch.is_grad_enabled() == self._training:
            leaves = batches.leaves([kwargs.get("input_ids"), args, kwargs])
            self.elements += next((x.numel() for x in leaves if isinstance(x, Tensor)), 0)

    def close(self) -> int:
        if self._handle:
            self._handle.remove()
        return self.elements


def overhead(model: nn.Module, fisher: Any) -> float:
    """That of `Pace`, if the factors' estimate has counted nearly all of a forward pass, or 0."""
    if not isinstance(fisher, KroneckerFisher):
        return 0.0
    weights = sum(math.prod(block.shape) for block in fisher.blocks)
    parameters = list(model.parameters())
    if not all(p.requires_grad for p in parameters) or weights < 0.9 * sum(
        shape_of(p).numel() for p in parameters
    ):
        return 0.0
    return _ROWS * min(1.0, weights * int(fisher.info["samples"]) / int(fisher.info["products"]))


@dataclasses.dataclass
class Pace:
    #: The elements of a kept sample's first input, or 0 if the model itself was never called.
    sample_elements: float
    #: How many kept samples are as much as a training step's input.
    step_samples: float
    #: How many more are as much as the step's work on the weights, which counts in a small model.
    overhead: float = 0.0
    #: The steps since the last consolidation, that of the latest measurement, and their number.
    steps: int = 0
    measured: int = 0
    turn: int = 0
    #: The part of a unit that the latest measurement left unused.
    spare: float = 0.0

    def calibrate(self, step_elements: int) -> None:
        if step_elements and self.sample_elements:
            self.step_samples = step_elements / self.sample_elements

    def due(self, unit_samples: float, is_urgent: bool) -> float:
        """The samples to measure now, or 0. Early in a task λ has furthest to go."""
        waited = self.steps - self.measured
        allowance = self.spare + SHARE * (self.step_samples + self.overhead) * waited
        usual = min(4 + self.steps // 16, 20)
        if waited < (min(usual, 6) if is_urgent else usual):
            return 0
        if allowance < unit_samples and waited < 2 * usual:  # Steering matters more than time.
            return 0
        samples = max(1, allowance // unit_samples) * unit_samples
        self.measured, self.turn = self.steps, self.turn + 1
        self.spare = max(0, allowance - samples)
        return samples

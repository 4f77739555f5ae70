"""What is differentiated: a model's logits, or the user's log-likelihood."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from gpu_ewc.torch.fisher import batches, likelihood
from gpu_ewc.torch.fisher.examples import Reader
from gpu_ewc.torch.fisher.likelihood import Directions

PER_SAMPLE = "per-sample"
LogLikelihood = Callable[[Any, Any], Tensor]


class Objective:
    def __init__(
        self,
        model: nn.Module,
        kind: str,
        log_likelihood: LogLikelihood | None,
        generator: torch.Generator | None,
        may_regroup: bool = False,
    ) -> None:
        self.model, self.custom = model, log_likelihood
        self._kind, self._generator = kind, generator
        self.may_regroup, self._first = may_regroup, True
        self._reader = None if log_likelihood else Reader(model)

    def read(self, batch: Any) -> Any:
        return self._reader.read(batch) if self._reader else batch

    def forward(self, batch: Any) -> Tensor:
        if self._reader:
            return self._reader.forward(batch)
        assert self.custom
        values = self.custom(self.model, batch)
        if not isinstance(values, Tensor):
            raise TypeError(f"log_likelihood must return a tensor, not {type(values).__name__}.")
        return values

    def checked(self, batch: Any, output: Tensor) -> Tensor:
        """The output with one row for each sample, and a graph."""
        size, rows = batches.size_of(batch), len(output) if output.ndim else 0
        # The samples may lie along another axis, as in time-major input, if nothing slices them.
        if size is None or (
            self.custom and self.may_regroup and rows > 1 and rows in batches.lengths(batch)
        ):
            size = rows
        if size == 1 and output.ndim == (0 if self.custom else 1) and output.shape != (1,):
            output = output[None]  # The model squeezed the sample's axis away.
        if output.shape[:1] != (size,) or (self.custom and output.numel() != size):
            what = (
                "log_likelihood must return one value" if self.custom else "The output needs a row"
            )
            raise ValueError(
                f"{what} for each of the {size} samples, but has shape {tuple(output.shape)}."
                + ' Use reduction="none", and sum within each sample.' * bool(self.custom)
            )
        if not output.requires_grad:
            raise ValueError(
                "The output is detached from every trainable parameter, so the Fisher would be "
                "zero. Look for .detach() or torch.no_grad() in the forward pass."
            )
        return output

    def directions(self, batch: Any, output: Tensor) -> Directions:
        if self.custom:
            return likelihood.of_values(output)
        directions = likelihood.of_logits(output, batch, self._kind, self._generator)
        if self._first:
            likelihood.refuse_probabilities(output)
        self._first = False
        return directions

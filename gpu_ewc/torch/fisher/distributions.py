"""The Fisher of a `torch.distributions.Distribution` that the user gives."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, Distribution, Independent, Normal

from gpu_ewc.torch._model import wide
from gpu_ewc.torch.fisher import likelihood
from gpu_ewc.torch.fisher.likelihood import Directions


def closed_form(distribution: Any) -> Any:
    """The distribution inside any `Independent`, if its Fisher is known in closed form."""
    while type(distribution) is Independent:
        distribution = distribution.base_dist
    return distribution if type(distribution) in (Categorical, Bernoulli, Normal) else None


class Prediction:
    """What the model predicts for one batch.

    `output` is what gets differentiated: the distribution's own parameters or, where there is no
    closed form, each sample's log-probability of `draws`.
    """

    def __init__(
        self, distribution: Any, draws: Tensor | None, sample: Callable[[Any], Tensor]
    ) -> None:
        if not all(hasattr(distribution, name) for name in ("sample", "log_prob")):
            raise TypeError(
                "distribution must return a torch.distributions.Distribution, "
                f"not {type(distribution).__name__}."
            )
        self._family, self._name = closed_form(distribution), type(distribution).__name__
        self.draws, self.axes = draws, len(getattr(distribution, "batch_shape", ()))
        self._each = math.prod(getattr(distribution, "batch_shape", ())[1:])
        if isinstance(distribution, Distribution) and not distribution.batch_shape:
            raise ValueError(
                f"The {self._name} has no batch axis, but its first must be that of the samples."
            )
        if isinstance(self._family, Normal):
            loc, scale = self._family.loc, self._family.scale
            self.output = torch.stack([loc, scale], -1) if scale.requires_grad else loc[..., None]
        elif self._family:
            self.output = self._family.logits
        else:
            if self.draws is None:
                self.draws = sample(distribution).detach()
            values = distribution.log_prob(self.draws)
            self.output = values.flatten(1).sum(1) if values.ndim > 1 else values

    def directions(self, kind: str, generator: torch.Generator | None) -> Directions:
        predictions = [self._each] * len(self.output)
        return self._directions(kind, generator)._replace(predictions=predictions)

    def _directions(self, kind: str, generator: torch.Generator | None) -> Directions:
        family, output = self._family, self.output.detach()
        if family is None and kind == "exact":
            raise ValueError(
                f'kind="exact" serves Categorical, Bernoulli and Normal, but not {self._name}. '
                'Use kind="sampled", which has the same expectation.'
            )
        if family is None:
            return likelihood.of_values(output)._replace(kind="sampled")
        if isinstance(family, Categorical):
            return likelihood.of_logits(output, None, None, kind, generator)
        values, count = output.to(wide(output)), output[0].numel()
        if isinstance(family, Normal):  # The Fisher of μ is 1/σ², and that of σ is 2/σ².
            factors = values.new_ones(2).cumsum(0).sqrt()[: output.shape[-1]]
            roots = factors / family.scale.detach().to(values.dtype)[..., None]
        else:
            roots = (values.sigmoid() * (-values).sigmoid()).sqrt()
        if likelihood.chosen_kind(kind, count, f"{count:,} predicted values") == "exact":
            return _one_by_one(roots.to(output.dtype))
        device = generator.device if generator else output.device
        draw = torch.randn if isinstance(family, Normal) else torch.rand
        shape = output.shape[:-1] if isinstance(family, Normal) else output.shape
        noise = draw(shape, generator=generator, device=device, dtype=values.dtype).to(
            output.device
        )
        if isinstance(family, Normal):
            scores = torch.stack([noise, (noise * noise - 1) / math.sqrt(2)], -1)
            vector = roots * scores[..., : output.shape[-1]]
        else:
            vector = torch.where(noise < values.sigmoid(), (-values).sigmoid(), -values.sigmoid())
        return Directions("sampled", 1, lambda _, rows: vector[rows].to(output.dtype), [])


def _one_by_one(roots: Tensor) -> Directions:
    """For independent values, whose Fisher is diagonal with these square roots."""
    flat = roots.reshape(len(roots), -1)

    def get(index: int, rows: slice) -> Tensor:
        vector = torch.zeros_like(flat[rows])
        vector[:, index] = flat[rows, index]
        return vector.view(roots[rows].shape)

    return Directions("exact", flat.shape[1], get, [])

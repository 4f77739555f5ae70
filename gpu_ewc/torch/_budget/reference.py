"""What is kept of a model's predictions, and the KL divergence from them to later ones."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributions import Bernoulli, Categorical, Normal, kl_divergence

from gpu_ewc.torch._model import wide
from gpu_ewc.torch.fisher.distributions import closed_form

#: Of more classes than these together, the likeliest are kept, and a sample of the others.
_LIKELIEST, _SAMPLED = 32, 32
#: The draws that are kept of a distribution with no closed form.
_DRAWS = 8
_BLOCK = 1 << 22


class Logits(NamedTuple):
    """Classes last, and which positions count. None is for all of them."""

    values: Tensor
    counted: Tensor | None = None


class Reference(NamedTuple):
    """Each tensor has a row for each sample.

    Attributes
    ----------
    family : str
        "classes", "bernoulli", "normal" or "draws".
    shape : tuple of int
        That of one sample's prediction.
    counts : Tensor
        How many predictions each sample makes.
    doubts : Tensor
        A guess at how much each sample will drift, beside the others.
    values : tuple of Tensor
    """

    family: str
    shape: tuple[int, ...]
    counts: Tensor
    doubts: Tensor
    values: tuple[Tensor, ...]

    @classmethod
    def of(cls, prediction: Any) -> "Reference":
        """From `Logits` or a distribution, on the host."""
        family, (first, *others) = _parameters(prediction)
        if family == "draws":
            draws = [prediction.sample() for _ in range(_DRAWS)]
            others = [torch.stack([prediction.log_prob(x) for x in draws], 1)]
            first = torch.stack(draws, 1)
        axes = getattr(prediction, "batch_shape", None)
        if axes is None:
            axes = first.shape[:-1] if family == "classes" else others[0][:, 0].shape
        counts = torch.full((len(first),), float(math.prod(axes[1:])), device=first.device)
        values, doubts = (first, *others), counts
        if family == "classes":
            values = _summary(first.reshape(len(first), -1, first.shape[-1]))
            if (counted := getattr(prediction, "counted", None)) is not None:
                counted = counted.reshape(len(first), -1, 1)
                values, counts = (values[0].where(counted, 0), *values[1:]), counted.sum((1, 2))
            # A prediction that is all but certain has to move far before it drifts at all.
            doubts = (values[0].sum(2) - values[0].amax(2)).clamp(min=0).sqrt().sum(1)
        counts, doubts = (x.to("cpu", torch.float64) for x in (counts, doubts))
        values = tuple(x.to("cpu", copy=True) for x in values)
        return cls(family, tuple(first.shape[1:]), counts, doubts, values)

    @classmethod
    def joined(cls, parts: Sequence["Reference"]) -> "Reference":
        columns = zip(*((x.counts, x.doubts, *x.values) for x in parts))
        counts, doubts, *values = map(torch.cat, columns)
        return parts[0]._replace(counts=counts, doubts=doubts, values=tuple(values))

    def take(self, rows: Tensor) -> "Reference":
        counts, doubts, *values = (
            x.index_select(0, rows) for x in (self.counts, self.doubts, *self.values)
        )
        return self._replace(counts=counts, doubts=doubts, values=tuple(values))

    def divergences(self, prediction: Any, device: torch.device) -> Tensor:
        """KL(this ‖ prediction), summed over each sample's predictions."""
        (family, now), before = _parameters(prediction), [x.to(device) for x in self.values]
        if family == self.family == "draws":
            # With r = q/p and draws from p, r − 1 − log r has the mean KL, and is never negative.
            logs = torch.stack([prediction.log_prob(x) for x in before[0].unbind(1)], 1)
            logs = logs.double() - before[1]
            return _by_sample(logs.expm1() - logs) / _DRAWS
        shape = len(self.counts), *self.shape
        # Outputs that a layer has gained have no old prediction, and are left out.
        fitted = [x[..., : shape[-1]] if x.ndim > 1 else x for x in now]
        if family != self.family or fitted[0].shape != shape:
            raise ValueError(
                f"The model's predictions on the kept samples were {self.family} of shape {shape}, "
                f"and are now {family} of shape {tuple(now[0].shape)}. {SWITCH}"
            )
        if family == "classes":
            weights, logs, *ids = before
            current = fitted[0].reshape(*weights.shape[:2], -1).log_softmax(2, dtype=logs.dtype)
            current = current.gather(2, ids[0].long()) if ids else current
            return _by_sample((weights * (logs - current)).where(weights > 0, 0))
        pair = ([x.double() for x in each] for each in (before, fitted))
        if family == "normal":
            return _by_sample(kl_divergence(*(Normal(a, b, validate_args=False) for a, b in pair)))
        old, new = (Bernoulli(logits=x[0], validate_args=False) for x in pair)
        return _by_sample(kl_divergence(old, new))


SWITCH = (
    "If the model has a switch, such as an active head, or distribution= reads a variable that has "
    "changed, fix its value for each task: distribution=lambda model, batch, task=task: "
    "Categorical(logits=model(batch[0], task))."
)


def _parameters(prediction: Any) -> tuple[str, list[Tensor]]:
    if isinstance(prediction, Logits):
        return "classes", [prediction.values]
    if isinstance(family := closed_form(prediction), Normal):
        return "normal", [family.loc, family.scale]
    if family is None:
        return "draws", [torch.empty(0, device="cpu")]
    return "classes" if isinstance(family, Categorical) else "bernoulli", [family.logits]


def _by_sample(values: Tensor) -> Tensor:
    return values.reshape(len(values), -1).sum(1)


def _summary(logits: Tensor) -> tuple[Tensor, ...]:
    """Weights w, log-probabilities and classes, such that Σ w (log p − log q) estimates the KL.

    With few classes w is p, and this is exact. With many, the unlikely ones are sampled in
    proportion to p and share their total weight, so the estimate has no bias.
    """
    flat = logits.flatten(0, 1)
    if flat.shape[1] <= _LIKELIEST + _SAMPLED:
        logs = logits.log_softmax(2, dtype=wide(logits))
        return logs.exp(), logs
    parts = []
    for block in flat.split(max(1, _BLOCK // flat.shape[1])):
        logs = block.log_softmax(1, dtype=wide(block))
        top = logs.topk(_LIKELIEST, 1, sorted=False)
        below = logs.exp().scatter_(1, top.indices, 0).cumsum_(1)
        steps = torch.arange(_SAMPLED, device=logs.device) + torch.rand_like(logs[:, :1])
        drawn = torch.searchsorted(below, steps * below[:, -1:] / _SAMPLED, right=True)
        ids = torch.cat([top.indices, drawn.clamp_(max=flat.shape[1] - 1)], 1)
        weights = torch.cat([top.values.exp(), below[:, -1:].expand_as(drawn) / _SAMPLED], 1)
        logs = logs.gather(1, ids)
        parts.append((weights.where(logs.isfinite(), 0), logs, ids.int()))
    return tuple(torch.cat(x).unflatten(0, logits.shape[:2]) for x in zip(*parts))

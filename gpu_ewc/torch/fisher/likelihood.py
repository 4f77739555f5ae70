"""The vectors to send back from a model's output, whose squared gradients add up to the Fisher."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from gpu_ewc.torch._model import wide
from gpu_ewc.torch.fisher.examples import IGNORED, Example, not_logits

KINDS = "auto", "exact", "sampled", "empirical"
#: In positions × classes for one sample. The exact Fisher takes about that many backward passes.
AUTO_EXACT_LIMIT, EXACT_LIMIT = 32, 10_000
_BLOCK = 1 << 20


class Directions(NamedTuple):
    """`get(k, rows)` is the k-th of `count` vectors, for these samples of the output."""

    kind: str
    count: int
    get: Callable[[int, slice], Tensor]


def of_values(values: Tensor) -> Directions:
    return Directions("empirical", 1, lambda _, rows: torch.ones_like(values[rows]))


def _counted(logits: Tensor, example: Example) -> Tensor:
    """Which positions count, after checking that the output can be softmax logits."""
    shape, labels = tuple(logits.shape), example.labels
    if len(shape) < 2 or shape[-1] == 1:
        value = "-binary_cross_entropy_with_logits(model(x).flatten(), y.float(), reduction='none')"
        raise not_logits(f"The output has shape {shape}, with one value for each sample", value)
    if type(logits.grad_fn).__name__.startswith(("Softmax", "Sigmoid")):
        raise not_logits("The model returns probabilities", "model(x).gather(1, y[:, None]).log()")
    counted = example.counted
    if counted is None or counted.shape != shape[:-1]:
        counted = logits.new_ones(shape[:-1], dtype=torch.bool)
    counted = counted.to(logits.device)
    if labels is None:
        return counted
    if labels.shape != shape[:-1]:
        raise not_logits(
            f"The targets have shape {tuple(labels.shape)}, but an output of shape {shape}, "
            f"classes last, needs {shape[:-1]}",
            "-cross_entropy(model(x), y, reduction='none').reshape(len(x), -1).sum(1)",
        )
    return counted & (labels.to(logits.device) != IGNORED)


def of_logits(
    logits: Tensor, example: Example, kind: str, generator: torch.Generator | None
) -> Directions:
    counted, classes = _counted(logits, example), logits.shape[-1]
    counted = counted.reshape(len(logits), -1)
    logits, positions = logits.detach(), int(counted.sum(1).max())
    if kind == "auto":
        kind = "exact" if positions * classes <= AUTO_EXACT_LIMIT else "sampled"
    if kind == "exact":
        if positions * classes > EXACT_LIMIT:
            raise ValueError(
                f"An exact Fisher over {positions:,} positions × {classes:,} classes takes as many "
                f"backward passes for each batch, and the limit is {EXACT_LIMIT:,}. "
                'Use kind="sampled", which has the same expectation and takes one.'
            )
        return _exact(logits, counted, positions)
    counted = counted.flatten()
    if kind == "empirical":
        if example.labels is None:
            raise ValueError('kind="empirical" needs labels. Add them, or use kind="sampled".')
        draws = example.labels.to(logits.device).flatten() * counted
        if (wrong := draws[(draws < 0) | (draws >= classes)]).numel():
            raise ValueError(f"A label is {int(wrong[0])}, but there are {classes} classes.")
    else:
        device = generator.device if generator else logits.device
        noise = torch.rand(
            int(counted.sum()), generator=generator, device=device, dtype=wide(logits)
        )
        draws = noise.new_zeros(len(counted), device=logits.device)
        draws[counted] = noise.to(logits.device)
    vector = _score(logits.reshape(-1, classes), draws, counted).view(logits.shape)
    return Directions(kind, int(positions > 0), lambda _, rows: vector[rows])


def _score(logits: Tensor, draws: Tensor, counted: Tensor) -> Tensor:
    """p − onehot(label). `draws` holds the labels, or uniform numbers that pick them."""
    result = torch.empty_like(logits, memory_format=torch.contiguous_format)
    step = max(1, _BLOCK * (1 if logits.is_cpu else 64) // logits.shape[1])
    for part, labels, keep, out in zip(*(x.split(step) for x in (logits, draws, counted, result))):
        p, labels = part.softmax(1, dtype=wide(part)), labels[:, None]
        if labels.is_floating_point():
            below = p.cumsum(1)
            labels = torch.searchsorted(below, labels * below[:, -1:], right=True)
            labels.clamp_(max=p.shape[1] - 1)
        # For a confident model p − 1 is all rounding error. The sum of the others is not.
        p.scatter_(1, labels, 0.0)
        p.scatter_(1, labels, -p.sum(1, keepdim=True))
        torch.where(keep[:, None], p.to(out.dtype), out.new_zeros(()), out=out)
    return result


def _exact(logits: Tensor, counted: Tensor, positions: int) -> Directions:
    """For each position, the C − 1 columns of the Cholesky factor of diag(p) − ppᵀ.

    With Rₖ = Σⱼ≥ₖ pⱼ, column k is √(pₖ·Rₖ₊₁/Rₖ) · (eₖ − Σⱼ>ₖ eⱼ·pⱼ/Rₖ₊₁). Nothing is subtracted
    from anything, so this is accurate at any confidence.
    """
    classes = logits.shape[-1]
    flat = logits.reshape(len(logits), -1, classes)
    places = (~counted).byte().argsort(dim=1, stable=True)[:, :positions]
    samples = torch.arange(len(logits), device=logits.device)
    p = flat[samples[:, None], places].softmax(2, dtype=wide(logits))
    p = torch.where(counted.gather(1, places)[..., None], p, 0)
    rest = p.flip(2).cumsum(2).flip(2).clamp(min=torch.finfo(p.dtype).tiny)
    scales = (p[..., :-1] / rest[..., :-1]).sqrt() * rest[..., 1:].sqrt()

    def get(index: int, rows: slice) -> Tensor:
        t, k = divmod(index, classes - 1)
        scale = scales[rows, t, k, None]
        column = p.new_zeros(len(scale), classes)
        column[:, k : k + 1] = scale
        column[:, k + 1 :] = p[rows, t, k + 1 :] / rest[rows, t, k + 1, None] * -scale
        vector = logits.new_zeros(len(scale), *flat.shape[1:])
        vector[samples[: len(scale)], places[rows, t]] = column.to(logits.dtype)
        return vector.view(logits[rows].shape)

    return Directions("exact", positions * (classes - 1), get)

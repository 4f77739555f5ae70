"""The vectors to send back from a model's output, whose squared gradients add up to the Fisher."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from gpu_ewc.torch._model import wide

KINDS = "auto", "exact", "sampled", "empirical"
#: In positions × classes for one sample. The exact Fisher takes about that many backward passes.
AUTO_EXACT_LIMIT, EXACT_LIMIT = 32, 10_000
_BLOCK = 1 << 20


class Directions(NamedTuple):
    """`get(k, rows)` is the vector of pass k, for these samples of the output."""

    kind: str
    passes: int
    get: Callable[[int, slice], Tensor]
    #: How many predictions each sample makes.
    predictions: list[int]


def of_values(values: Tensor) -> Directions:
    return Directions(
        "empirical", 1, lambda _, rows: torch.ones_like(values[rows]), [1] * len(values)
    )


def first_samples(directions: Directions, count: int, samples: int) -> Directions:
    """Directions in which only the first `count` of the samples take part."""

    def get(index: int, rows: slice) -> Tensor:
        vector = directions.get(index, rows).clone()
        vector[max(0, count - range(samples)[rows].start) :] = 0
        return vector

    return directions._replace(get=get) if count < samples else directions


def chosen_kind(kind: str, size: int, described: str) -> str:
    """`size` is about the number of backward passes that the exact Fisher takes."""
    if kind == "exact" and size > EXACT_LIMIT:
        raise ValueError(
            f"An exact Fisher over {described} takes as many backward passes for each batch, and "
            f'the limit is {EXACT_LIMIT:,}. Use kind="sampled", which has the same expectation and '
            "takes one."
        )
    return kind if kind != "auto" else "exact" if size <= AUTO_EXACT_LIMIT else "sampled"


def of_logits(
    logits: Tensor,
    labels: Tensor | None,
    counted: Tensor | None,
    kind: str,
    generator: torch.Generator | None,
) -> Directions:
    classes = logits.shape[-1]
    logits, positions = logits.detach(), logits[0].numel() // classes
    lengths = [positions] * len(logits)
    if counted is not None:
        counted = counted.reshape(len(logits), -1)
        lengths = counted.sum(1).tolist()
    positions, total = max(lengths), sum(lengths)
    kind = chosen_kind(kind, positions * classes, f"{positions:,} positions × {classes:,} classes")
    if kind == "exact":
        everywhere = logits.new_ones(len(logits), positions, dtype=torch.bool)
        return _exact(logits, everywhere if counted is None else counted, lengths)
    flat, kept = logits.reshape(-1, classes), None if counted is None else counted.flatten()
    empirical = kind == "empirical"
    draws = _labels(labels, flat, kept) if empirical else _noise(generator, flat, kept, total)
    vector = _score(flat, draws)
    if kept is not None:
        vector.index_fill_(0, kept.byte().argsort()[: len(kept) - total], 0)
    vector = vector.view(logits.shape)
    return Directions(kind, int(positions > 0), lambda _, rows: vector[rows], lengths)


def _labels(labels: Tensor | None, logits: Tensor, kept: Tensor | None) -> Tensor:
    if labels is None:
        raise ValueError('kind="empirical" needs labels. Add them, or use kind="sampled".')
    labels = labels.to(logits.device).flatten()
    labels = labels if kept is None else labels * kept
    for label in torch.stack(labels.aminmax()).tolist():
        if not 0 <= label < logits.shape[1]:
            raise ValueError(f"A label is {label}, but there are {logits.shape[1]} classes.")
    return labels


def _noise(
    generator: torch.Generator | None, logits: Tensor, kept: Tensor | None, count: int
) -> Tensor:
    """A uniform number for each of `count` positions. Padding draws none, and changes no label."""
    device = generator.device if generator else logits.device
    noise = torch.rand(count, generator=generator, device=device, dtype=wide(logits))
    noise = noise.to(logits.device)
    return noise if kept is None else noise.new_zeros(len(kept)).masked_scatter_(kept, noise)


def _score(logits: Tensor, draws: Tensor) -> Tensor:
    """p − onehot(label). `draws` holds the labels, or uniform numbers that pick them."""
    result = torch.empty_like(logits, memory_format=torch.contiguous_format)
    step = max(1, _BLOCK * (1 if logits.is_cpu else 64) // logits.shape[1])
    for part, labels, out in zip(*(x.split(step) for x in (logits, draws, result))):
        p = out if out.dtype == wide(out) else torch.empty_like(out, dtype=wide(out))
        torch.softmax(part.to(p.dtype), 1, out=p)
        labels = labels[:, None]
        if labels.is_floating_point():
            below = p.cumsum(1)
            labels = torch.searchsorted(below, labels * below[:, -1:], right=True)
            labels.clamp_(max=p.shape[1] - 1)
        # For a confident model p − 1 is all rounding error. The sum of the others is not.
        p.scatter_(1, labels, 0.0)
        p.scatter_(1, labels, -p.sum(1, keepdim=True))
        out.copy_(p)
    return result


def _exact(logits: Tensor, counted: Tensor, lengths: list[int]) -> Directions:
    """For each position, the C − 1 columns of the Cholesky factor of diag(p) − ppᵀ.

    With Rₖ = Σⱼ≥ₖ pⱼ, column k is √(pₖ·Rₖ₊₁/Rₖ) · (eₖ − Σⱼ>ₖ eⱼ·pⱼ/Rₖ₊₁). Nothing is subtracted
    from anything, so this is accurate at any confidence.
    """
    classes, positions = logits.shape[-1], max(lengths)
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

    return Directions("exact", positions * (classes - 1), get, lengths)

"""The vectors to send back from a model's output, whose squared gradients add up to the Fisher."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from gpu_ewc.torch._model import wide
from gpu_ewc.torch.fisher.examples import not_logits
from gpu_ewc.torch.fisher.padding import IGNORED, Example

KINDS = "auto", "exact", "sampled", "empirical"
#: In positions × classes for one sample. The exact Fisher takes about that many backward passes.
AUTO_EXACT_LIMIT, EXACT_LIMIT = 32, 10_000
_BLOCK = 1 << 20


class Directions(NamedTuple):
    """`get(k, rows)` is the vector of pass k, for these samples of the output."""

    kind: str
    passes: int
    get: Callable[[int, slice], Tensor]


def of_values(values: Tensor) -> Directions:
    return Directions("empirical", 1, lambda _, rows: torch.ones_like(values[rows]))


def _counted(logits: Tensor, example: Example) -> Tensor | None:
    """Which positions count, or None for all, after checking that the output can be logits."""
    shape, labels = tuple(logits.shape), example.labels
    if len(shape) < 2 or shape[-1] == 1:
        value = "-binary_cross_entropy_with_logits(model(x).flatten(), y.float(), reduction='none')"
        raise not_logits(f"The output has shape {shape}, with one value for each sample", value)
    counted = example.counted
    if counted is not None and counted.shape != shape[:-1]:
        if len(shape) > 2 and labels is None and not counted.all():
            raise ValueError(
                f"The mask has shape {tuple(counted.shape)} but the logits have {shape}, so "
                "nothing says which of them are padding. Add labels, with -100 there."
            )
        counted = None
    counted = None if counted is None else counted.to(logits.device)
    if labels is None:
        return counted
    if labels.shape != shape[:-1]:
        raise not_logits(
            f"The targets have shape {tuple(labels.shape)}, but an output of shape {shape}, "
            f"classes last, needs {shape[:-1]}",
            "-cross_entropy(model(x), y, reduction='none').reshape(len(x), -1).sum(1)",
        )
    if counted is None and int(labels.min()) >= 0:
        return counted
    wanted = labels.to(logits.device) != IGNORED
    return wanted if counted is None else counted & wanted


def refuse_probabilities(output: Tensor) -> None:
    rows = output.detach().reshape(-1, output.shape[-1])[:64].float()
    distributions = bool((rows >= 0).all() and ((rows.sum(1) - 1).abs() < 1e-2).all())
    squashed = type(output.grad_fn).__name__.startswith(("Softmax", "Sigmoid"))
    if squashed or (distributions and len(rows) > 2):
        raise not_logits("The model returns probabilities", "model(x).gather(1, y[:, None]).log()")


def of_logits(
    logits: Tensor, example: Example, kind: str, generator: torch.Generator | None
) -> Directions:
    counted, classes = _counted(logits, example), logits.shape[-1]
    logits, positions = logits.detach(), logits[0].numel() // classes
    total = positions * len(logits)
    if counted is not None:
        counted = counted.reshape(len(logits), -1)
        lengths = counted.sum(1).tolist()
        positions, total = max(lengths), sum(lengths)
    if kind == "auto":
        kind = "exact" if positions * classes <= AUTO_EXACT_LIMIT else "sampled"
    if kind == "exact":
        if positions * classes > EXACT_LIMIT:
            raise ValueError(
                f"An exact Fisher over {positions:,} positions × {classes:,} classes takes as many "
                f"backward passes for each batch, and the limit is {EXACT_LIMIT:,}. "
                'Use kind="sampled", which has the same expectation and takes one.'
            )
        everywhere = logits.new_ones(len(logits), positions, dtype=torch.bool)
        return _exact(logits, everywhere if counted is None else counted, positions)
    flat, kept = logits.reshape(-1, classes), None if counted is None else counted.flatten()
    empirical = kind == "empirical"
    draws = _labels(example, flat, kept) if empirical else _noise(generator, flat, kept, total)
    vector = _score(flat, draws)
    if kept is not None:
        vector.index_fill_(0, kept.byte().argsort()[: len(kept) - total], 0)
    vector = vector.view(logits.shape)
    return Directions(kind, int(positions > 0), lambda _, rows: vector[rows])


def _labels(example: Example, logits: Tensor, kept: Tensor | None) -> Tensor:
    if example.labels is None:
        raise ValueError('kind="empirical" needs labels. Add them, or use kind="sampled".')
    labels = example.labels.to(logits.device).flatten()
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

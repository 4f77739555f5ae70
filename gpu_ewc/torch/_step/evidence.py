"""Telling from a few values what has become of weights and gradients.

Version counts miss fused optimizers and whatever goes through `.data`, so values are read as well.
Recording them does not wait for the device. Comparing them does.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from gpu_ewc._compat.torch import is_symbolic_zero, version
from gpu_ewc.torch._distributed import local
from gpu_ewc.torch._model import wide

_SAMPLED_TENSORS, _SAMPLED_VALUES = 4, 64


def cleared(parameter: Tensor) -> bool:
    """Whether its gradient is None or zero. The first element usually settles it."""
    if parameter.grad is None or not (gradient := local(parameter.grad)).numel():
        return True
    return not ((not gradient.is_sparse and gradient[(0,) * gradient.ndim]) or gradient.any())


def _sample(tensor: Tensor) -> Tensor:
    """Evenly spaced values, the same for any memory order. It may be a view."""
    part = local(tensor.detach())
    size = part.numel()
    step = size // _SAMPLED_VALUES | 1  # An odd step seldom stays in one column.
    if part.is_contiguous():
        return part.as_strided((-(-size // step),), (step,))
    return part.take(torch.arange(0, size, step, device=part.device))


def _equal(a: Tensor, b: Tensor) -> bool:
    return (a.dtype, a.device) == (b.dtype, b.device) and torch.equal(a, b)


class Weights:
    """Enough of some parameters to tell later whether any step has been taken on them."""

    def __init__(self, params: Sequence[Tensor]) -> None:
        self._params, self._versions = params, list(map(version, params))
        spread = params[:: -len(params) // _SAMPLED_TENSORS]  # from the last one, often a head
        self._sampled = [(p, version(p)) for p in spread]
        self._values = self._read()
        self._moved = self._moved_unseen = False

    def _read(self) -> Tensor:
        samples = [_sample(parameter) for parameter, _ in self._sampled]
        return torch.cat([x for x in samples if x.device == samples[0].device])

    def moved_unseen(self) -> bool:
        """Whether they have moved in a way that leaves their version counts as they were."""
        if not self._moved_unseen and all(version(p) == count for p, count in self._sampled):
            self._moved_unseen = not _equal(self._read(), self._values)
        return self._moved_unseen

    def moved(self) -> bool:
        if not self._moved:
            self._moved = list(map(version, self._params)) != self._versions or self.moved_unseen()
        return self._moved


class Fingerprint(NamedTuple):
    """What a gradient has in common with its copies."""

    values: Tensor
    norm: Tensor

    @classmethod
    def of(cls, gradient: Tensor | None) -> "Fingerprint | None":
        """None for what cannot hold the penalty's gradient."""
        if gradient is None or gradient.is_sparse or is_symbolic_zero(gradient):
            return None
        part = local(gradient.detach())
        return cls(_sample(part).clone(), torch.linalg.vector_norm(part, dtype=wide(part)))

    def matches(self, other: "Fingerprint") -> bool:
        # The norm's rounding depends on the memory order. Gradients that overflowed are all alike.
        return _equal(self.values, other.values) and bool((self.norm / other.norm - 1).abs() < 1e-3)

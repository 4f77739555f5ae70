"""Telling from a few values what has become of weights and gradients.

Version counts miss whatever goes through `.data`, so values are read as well.
Recording them does not wait for the device. Comparing them does.
"""

import weakref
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


class Addition:
    """What has become of the parameters whose gradients gained the penalty's in one call."""

    def __init__(self, params: Sequence[Tensor]) -> None:
        self._params, self._versions = params, list(map(version, params))
        spread = params[:: -len(params) // _SAMPLED_TENSORS]  # from the last one, often a head
        self._sampled = [(p, version(p)) for p in spread if p.device == spread[0].device]
        samples = [_sample(parameter) for parameter, _ in self._sampled]
        self._values, self._sizes = torch.cat(samples), [x.numel() for x in samples]
        self._moved = self._moved_unseen = False
        self._stepped: set[int] = set()  # the ids of those that an optimizer has stepped
        self._first_stepped: tuple[Tensor, weakref.ref[Tensor]] | None = None  # and its gradient
        #: Whether the loop has gone on: one of the gradients was cleared, or used in a step.
        self.is_past = False

    def note_step(self, parameter: Tensor) -> None:
        """An optimizer has stepped this parameter, which says nothing of the others' weights."""
        self._stepped.add(id(parameter))
        self.is_past = True
        if self._first_stepped is None and parameter.grad is not None:
            self._first_stepped = parameter, weakref.ref(parameter.grad)

    @property
    def is_between_steps(self) -> bool:
        """Whether an optimizer has stepped on some of the gradients, and those are still there."""
        if self._first_stepped is None:
            return False
        parameter, gradient = self._first_stepped
        return parameter.grad is not None and parameter.grad is gradient()

    def moved_unseen(self) -> bool:
        """Whether a step by hand has moved the weights and left their version counts alone."""
        if self._moved_unseen:
            return True
        left = [i for i, (p, _) in enumerate(self._sampled) if id(p) not in self._stepped]
        sampled = [self._sampled[i] for i in left]
        if sampled and all(version(p) == count for p, count in sampled):
            parts = self._values.split(self._sizes)
            before = torch.cat([parts[i] for i in left])
            now = torch.cat([_sample(p).to(before) for p, _ in sampled])
            self._moved_unseen = not torch.equal(now, before)
        return self._moved_unseen

    def moved_by_hand(self) -> bool:
        """Whether any of the weights have moved outside an optimizer's step."""
        if not self._moved:
            counts = zip(self._params, self._versions)
            self._moved = any(version(p) != n and id(p) not in self._stepped for p, n in counts)
        return self._moved or self.moved_unseen()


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

"""Where a weight was at the last consolidation, in a form that needs no copy of a frozen one.

The change since then is (W − dense) + the active adapters + offset, where the offset is of low
rank. A frozen base has no `dense`. It has a sketch instead, its product with a few fixed vectors,
which shows whether adapters have been merged into it since.
"""

import warnings
from collections.abc import Collection, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from gpu_ewc._compat.torch import no_autocast
from gpu_ewc.torch._distributed import Sharding, own_part, own_values, whole
from gpu_ewc.torch._lora import Adapted
from gpu_ewc.torch._model import is_packed, wide
from gpu_ewc.torch._tracking import View

_PROBES = 2


class LowRank(NamedTuple):
    """The matrix left · right."""

    left: Tensor
    right: Tensor

    @classmethod
    def sum(cls, parts: Collection["LowRank"]) -> "LowRank":
        lefts, rights = zip(*parts)
        return (
            cls(torch.cat(lefts, 1), torch.cat(rights)) if len(parts) > 1 else cls(*lefts, *rights)
        )

    def negated(self) -> "LowRank":
        return LowRank(-self.left, self.right)

    def narrowed(self) -> "LowRank | None":
        """Without the directions that cancel, or None if all do."""
        (q, a), (p, b) = torch.linalg.qr(self.left.double()), torch.linalg.qr(self.right.T.double())
        u, sizes, v = torch.linalg.svd(a @ b.T, full_matrices=False)
        scale = (self.left.norm(dim=0) * self.right.norm(dim=1)).max()
        if not (rank := int((sizes > 1e-6 * scale).sum())):
            return None
        sides = q @ u[:, :rank] * sizes[:rank], v[:rank] @ p.T
        return LowRank._make(side.to(self.left.dtype) for side in sides)


def adapters_of(layers: Collection[Adapted], shape: tuple[int, ...]) -> list[LowRank]:
    """Each active adapter's change to the corner of the weight that has this shape."""
    found, columns = [], torch.Size(shape[1:]).numel()
    for layer in layers:
        for left, right, scale in layer.adapters:
            sides = layer.matrix(left)[: shape[0]] * scale, layer.matrix(right)[:, :columns]
            found.append(LowRank(*sides))
    return found


def corner(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The part that a parameter had before it grew."""
    return tensor if tensor.shape == shape else tensor[tuple(map(slice, shape))]


class Anchor(NamedTuple):
    #: The weight's whole shape at that time.
    shape: tuple[int, ...]
    #: This rank's part of it.
    dense: Tensor | None
    #: Its sketch, and the share of that which may be rounding.
    sketch: tuple[Tensor, float] | None
    #: By whether it is for the weight's use as an embedding. Only a tied weight has two uses.
    offsets: Mapping[bool, LowRank]

    @classmethod
    def of(cls, view: View, name: str, may_be_base: bool) -> "Anchor":
        """Now."""
        weight, layers = view.parameters[name], view.layers.get(name, [])
        shape, offsets = view.shape_of(weight), {}
        for layer in layers:
            if moved := [x for x in adapters_of([layer], shape) if x.left.any() and x.right.any()]:
                offsets[layer.lookup] = LowRank._make(
                    x.clone() for x in LowRank.sum(moved).negated()
                )
        if not weight.requires_grad and may_be_base:
            return cls(shape, None, _sketch(view, weight, shape), offsets)
        return cls(shape, own_values(weight).clone(), None, offsets)

    def fitted(
        self, name: str, view: View, before: list[Adapted], uses: Collection[bool]
    ) -> "Anchor":
        """For the model as it is now. `before` are its adapted layers at the last look."""
        weight = view.parameters[name]
        offsets = {
            lookup: LowRank._make(x.to(weight.device, wide(weight)) for x in offset)
            for lookup, offset in self.offsets.items()
        }
        anchor = self._replace(offsets=offsets)
        if self.dense is None:
            anchor = anchor.following(name, view, before, uses)
            if not weight.requires_grad:
                return anchor
            dense = own_values(weight)
            dense = dense if Sharding.of(weight) else corner(dense, self.shape)
            return anchor._replace(dense=dense.clone(), sketch=None)
        dense = self.dense
        if dense.shape == self.shape and Sharding.of(weight):  # It has been sharded since.
            dense = own_part(weight, dense).clone()
        anchor = anchor._replace(dense=dense.to(weight.device))
        if is_packed(weight):
            raise ValueError(
                f"{name} has been quantised since it was consolidated. Consolidate again, or call "
                "reset() and pass the earlier KroneckerFisher as fisher=."
            )
        if weight.requires_grad or name not in view.layers or anchor.change(weight).any():  # type: ignore[union-attr]
            return anchor
        return anchor._replace(dense=None, sketch=_sketch(view, weight, self.shape))

    def following(
        self, name: str, view: View, before: list[Adapted], uses: Collection[bool]
    ) -> "Anchor":
        """With any adapters that a frozen base has gained or lost by merging in its offsets."""
        assert self.sketch
        now, rounding = _sketch(view, view.parameters[name], self.shape)
        moved, is_recast = now - self.sketch[0].to(now), rounding != self.sketch[1]
        if not moved.any():
            return self._replace(sketch=(now, rounding))
        merged = adapters_of(before, self.shape)
        unmerged = [x.negated() for x in adapters_of(view.layers.get(name, []), self.shape)]
        anchored = [LowRank._make(y.to(now) for y in x.negated()) for x in self.offsets.values()]
        singles = ([x] for x in (*merged, *unmerged))
        guesses = [[], merged, unmerged, anchored, merged + unmerged, anchored + unmerged, *singles]
        probes = _probes(now, self.shape)
        errors = [float((moved - sum(a @ (b @ probes) for a, b in x)).norm()) for x in guesses]
        size, change = float(now.norm()), float(moved.norm())
        if min(errors) > max(rounding, self.sketch[1]) * size + 2e-3 * change:  # as under TF32
            raise ValueError(
                f"The frozen weight {name} is not the one that was consolidated, and no merged "
                "adapter explains the difference. Use that base model, or reset() and consolidate."
            )
        noise = (0.02 if is_packed(view.parameters[name]) else 1e-5) * size
        if not is_recast and min(errors) > max(noise, change / 2):
            warnings.warn(
                "A frozen base weight has changed in a way that the penalty cannot follow. Either "
                "it is not the base that was consolidated, or a merge into few bits has rounded "
                "much of an adapter away. Keep the adapters unmerged, or consolidate again.",
                stacklevel=2,
            )
        offsets = dict(self.offsets)
        for use in uses if (guess := guesses[errors.index(min(errors))]) else ():
            if offset := LowRank.sum([*filter(None, [offsets.pop(use, None)]), *guess]).narrowed():
                offsets[use] = offset
        return Anchor(self.shape, None, (now, rounding), offsets)

    def change(self, weight: Tensor) -> Tensor | None:
        """The whole of W − dense as a new tensor, or None for a frozen base."""
        if self.dense is None:
            return None
        now, dtype = own_values(weight), wide(weight)
        change = corner(now, self.dense.shape).to(dtype) - self.dense.to(dtype)
        return sharding.whole(change) if (sharding := Sharding.of(weight)) else change


def _probes(like: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Signs that every version of PyTorch gives alike, since checkpoints depend on them."""
    steps = torch.arange(torch.Size(shape[1:]).numel() * _PROBES, device=like.device)
    signs = (steps * steps % 1_000_003 * 7919 + steps) % 65_537 % 2 * 2 - 1
    return signs.view(-1, _PROBES).to(wide(like))


def _sketch(view: View, weight: Tensor, shape: tuple[int, ...]) -> tuple[Tensor, float]:
    probes = _probes(weight, shape)
    with torch.no_grad(), no_autocast():
        if layer := view.packed_layer(weight):
            # The layer runs as in training, where a CPU leaves its packing alone.
            rows, mode = torch.cat([probes.T, 0 * probes.T[:1]]), layer.training
            layer.training = True
            try:
                outputs = layer(rows.to(layer.bias.dtype) if layer.bias is not None else rows)
            finally:
                layer.training = mode
            return (outputs[:-1] - outputs[-1]).T.to(probes.dtype).contiguous(), 0.3
        blocks = corner(whole(weight), shape).flatten(1).split(max(1, (1 << 20) // len(probes)))
        sketch = torch.cat([(x.to(probes.dtype)[:, None] * probes.T).sum(2) for x in blocks])
        return sketch, max(1e-5, 2 * torch.finfo(weight.dtype).eps)

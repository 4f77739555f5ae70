"""The penalty ½ tr(Δᵀ G Δ A) of the blocks that share some parameters, and its gradient G Δ A.

Usually that is one weight with its bias. Tied weights, and attention's packed ones, have several
blocks. Everything here is for whole parameters, so under FSDP2 their changes are gathered.
"""

import math
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import multi_dot
from torch.nn import functional

from gpu_ewc.torch._curvature.kronecker.anchors import Anchor, LowRank, adapters_of, corner
from gpu_ewc.torch._distributed import own_part, shape_of
from gpu_ewc.torch._lora import Adapted
from gpu_ewc.torch._tracking import View
from gpu_ewc.torch.fisher.kronecker.blocks import Block, Factors
from gpu_ewc.torch.fisher.kronecker.factor import Factor, sandwich

#: Whole tensors by name, in the shapes that were consolidated.
Values = dict[str, Tensor]


class _Term(NamedTuple):
    """A block, with its factors on the sides of the weight as it is stored."""

    block: Block
    left: Factor
    right: Factor
    layers: list[Adapted]

    def matrices(self, values: Mapping[str, Tensor]) -> Tensor:
        """The block's part of these, with the bias as its first input."""
        shape, axis = self.block.shape, self.block.input_axis
        weight, *bias = (_run(values[name], a, b) for name, a, b in self.block.ranges())
        if not bias:
            return weight.reshape(shape)
        return torch.cat(
            [bias[0].reshape(shape[0], -1).unsqueeze(axis), weight.reshape(shape)], axis
        )

    def parts(self, matrices: Tensor) -> list[Tensor]:
        """The inverse: those of the weight, and of the bias if there is one."""
        if not self.block.bias:
            return [matrices]
        axis = self.block.input_axis
        return [matrices.narrow(axis, 1, self.block.shape[axis]), matrices.select(axis, 0)]

    def with_bias(self, change: LowRank, bias: Tensor | None) -> LowRank:
        if bias is None:
            return change
        outputs, inputs = change[::-1] if self.block.transposed else change
        outputs, inputs = (outputs.T, inputs.T) if self.block.transposed else (outputs, inputs)
        outputs = torch.cat([bias.reshape(-1, 1).to(outputs), outputs], 1)
        inputs = torch.block_diag(inputs.new_ones(1, 1), inputs)
        return LowRank(inputs.T, outputs.T) if self.block.transposed else LowRank(outputs, inputs)

    def without_bias(self, chain: list[Tensor]) -> list[Tensor]:
        """Of a product of matrices that has the bias as its first input."""
        if not self.block.bias:
            return chain
        return (
            [chain[0][1:], *chain[1:]] if self.block.transposed else [*chain[:-1], chain[-1][:, 1:]]
        )


def _run(tensor: Tensor, start: int, stop: int) -> Tensor:
    return tensor if stop - start == tensor.numel() else tensor.reshape(-1)[start:stop]


class Layer:
    def __init__(
        self, blocks: Mapping[Block, Factors], anchors: Mapping[str, Anchor], view: View
    ) -> None:
        self.names = list(dict.fromkeys(name for block in blocks for name in block.names))
        self._anchors, self._view, self._terms = anchors, view, []
        for block, factors in blocks.items():
            layers = [x for x in view.layers.get(block.name, ()) if x.lookup == block.lookup]
            sides = factors if block.transposed else factors[::-1]
            self._terms.append(_Term(block, sides[0], sides[1], layers))
        ranges = sorted(each for block in blocks for each in block.ranges())
        overlap = any(a[0] == b[0] and a[2] > b[1] for a, b in pairwise(ranges))
        #: Whether each of its parameters' elements is in one block, and is trained directly.
        self.is_simple = not overlap and all(
            anchors[name].dense is not None and name not in view.layers for name in self.names
        )

    def _changes(self) -> Values:
        found = {n: self._anchors[n].change(self._view.parameters[n]) for n in self.names}
        return {name: change for name, change in found.items() if change is not None}

    def _change(self, term: _Term, changes: Values) -> Tensor | LowRank | None:
        """Δ. Under LoRA on a frozen base it is never formed."""
        name, anchor = term.block.name, self._anchors[term.block.name]
        parts = adapters_of(term.layers, anchor.shape)
        if offset := anchor.offsets.get(term.block.lookup):
            if len(parts) == 1 and parts[0].left.shape == offset.left.shape:
                # BC − B₀C₀ as (B − B₀)C + B₀(C − C₀), which is exact near the anchor.
                ((left, right),) = parts
                parts = [
                    LowRank(left + offset.left, right),
                    LowRank(offset.left, offset.right - right),
                ]
            else:
                parts.append(offset)
        if name in changes:
            if parts:
                merged = torch.addmm(changes[name].flatten(1), *LowRank.sum(parts))
                changes = changes | {name: merged}
            return term.matrices(changes)
        bias = changes.get(term.block.bias or "")
        if not parts and bias is None:
            return None
        rows, columns = term.block.shape[1:]
        none = LowRank(
            term.left.diagonal.new_zeros(rows, 0), term.left.diagonal.new_zeros(0, columns)
        )
        return term.with_bias(LowRank.sum(parts or [none]), bias)

    def _pulls(
        self, overwrite: bool = False
    ) -> Iterator[tuple[_Term, Tensor | LowRank, Tensor | LowRank]]:
        """Each block that has changed, with Δ and G Δ A, which may `overwrite` that Δ."""
        changes = self._changes()
        for term in self._terms:
            change = self._change(term, changes)
            if isinstance(change, LowRank):
                left, right = (
                    term.left.times(change.left[None]),
                    term.right.times(change.right.T[None]),
                )
                yield term, change, LowRank(left[0], right[0].T)
            elif change is not None:
                spare = overwrite and (term is self._terms[-1] or bool(term.block.bias))
                yield term, change, sandwich(term.left, change, term.right, spare)

    def value(self) -> list[Tensor]:
        """The terms of tr(Δᵀ G Δ A)."""
        return [_inner(change, pull) for _, change, pull in self._pulls()]

    def measures(self) -> list[tuple[str, list[float]]]:
        """The sums of a `LayerReport`. A block's go to its weight."""
        sums = {name: [math.prod(self._anchors[name].shape), 0.0, 0.0, 0.0] for name in self.names}
        for term in self._terms:
            sums[term.block.name][1] += float(term.left.trace() @ term.right.trace())
        distances: dict[tuple[str, int], float] = {}  # A tied weight's counts once.
        for term, change, pull in self._pulls():
            key = term.block.name, term.block.start
            distances[key] = max(distances.get(key, 0.0), float(_inner(change, change)))
            sums[term.block.name][3] += float(_inner(change, pull))
        for (name, _), distance in distances.items():
            sums[name][2] += distance
        return list(sums.items())

    def _add(self, found: Values, term: _Term, parts: list[Tensor | None]) -> None:
        """Add the weight's and the bias's part of a block to whole tensors."""
        for (name, start, stop), part in zip(term.block.ranges(), parts):
            shape = self._anchors[name].shape
            if part is None or self._anchors[name].dense is None:
                continue
            if stop - start < math.prod(shape):
                part = functional.pad(part.flatten(), (start, math.prod(shape) - stop))
            found[name] = (
                found[name].add_(part.reshape(shape)) if name in found else part.reshape(shape)
            )

    def own(self, values: Values) -> dict[Tensor, Tensor]:
        """For each parameter this rank's part, with zeros where it has grown."""
        parameters = self._view.parameters
        return {
            parameters[n]: own_part(parameters[n], _grown(x, shape_of(parameters[n])))
            for n, x in values.items()
        }

    def gradients(self) -> dict[Tensor, Tensor]:
        """This rank's parts at λ = 1. A parameter that is left out has none."""
        found, adapters = self.whole_gradients()
        return self.own(found) | adapters

    def whole_gradients(self) -> tuple[Values, dict[Tensor, Tensor]]:
        """Those of the weights and biases, and this rank's parts of the adapters'."""
        found: Values = {}
        adapters: dict[Tensor, Tensor] = {}
        for term, _, pull in self._pulls(overwrite=True):
            if isinstance(pull, LowRank):
                left, right, chain = *pull, list(pull)
                if term.block.bias:
                    bias = left[0] @ right if term.block.transposed else left @ right[:, 0]
                    self._add(found, term, [None, bias])
            else:
                self._add(found, term, [*term.parts(pull)])
                chain = [pull[0]]
            chain = term.without_bias(chain)
            for layer, (b, c, scale), (left, right) in self._adapters(term):
                _put(adapters, layer, b, multi_dot([*chain, right.T]).mul_(scale))
                _put(adapters, layer, c, multi_dot([left.T, *chain]))
        return found, adapters

    def _adapters(
        self, term: _Term
    ) -> Iterator[tuple[Adapted, tuple[Tensor, Tensor, float], LowRank]]:
        for layer in term.layers:
            changes = adapters_of([layer], self._anchors[term.block.name].shape)
            yield from ((layer, *pair) for pair in zip(layer.adapters, changes))

    def bounds(self) -> dict[Tensor, Tensor]:
        """For each parameter, a diagonal bound on the curvature at λ = 1."""
        found: Values = {}
        adapters: dict[Tensor, Tensor] = {}
        for term in self._terms:
            rows, columns = term.left.bound(), term.right.bound()
            if self._anchors[term.block.name].dense is not None:
                self._add(found, term, [*term.parts(rows[..., None] * columns[:, None])])
            elif term.block.bias:
                bias = rows[0, 0] * columns if term.block.transposed else rows * columns[0, 0]
                self._add(found, term, [None, bias])
            rows, columns = term.without_bias([rows.T, columns])
            for layer, (b, c, scale), (left, right) in self._adapters(term):
                of_left, of_right = term.without_bias(
                    [term.left.directions[0], term.right.directions[0].T]
                )
                down, across = term.without_bias([term.left.diagonal.T, term.right.diagonal])
                on_left = (left.T @ of_left).square().sum() + (left.square() * down).sum()
                on_right = (right @ of_right.T).square().sum() + (right.square() * across).sum()
                _put(adapters, layer, b, (rows * (scale**2 * on_right)).expand_as(left))
                _put(adapters, layer, c, (columns * on_left).expand_as(right))
        return self.own(found) | adapters

    def damped(self, values: Values, rates: Mapping[str, float], undo: bool = False) -> Values:
        """(I + cG)⁻¹ · values · (I + c′A)⁻¹ with c·c′ = rate, or with `undo` the inverse of that.

        The layer has to be simple. A rate is lr·λ, and is 0 for a parameter that is not trained.
        """
        values = {name: corner(values[name], self._anchors[name].shape) for name in self.names}
        found = {name: x.clone(memory_format=torch.contiguous_format) for name, x in values.items()}
        for term in self._terms:
            block, matrices = term.block, term.matrices(values)
            inputs, outputs = (
                (term.left, term.right) if block.transposed else (term.right, term.left)
            )
            if not (rate := max(rates[name] for name in block.names)):
                continue
            # Each side's mean diagonal gets the same weight.
            means = [x.trace()[:, None] / x.diagonal.shape[1] + 1e-30 for x in (inputs, outputs)]
            on_outputs = (means[0] / means[1]).sqrt() * math.sqrt(rate)
            on_inputs = (rates[block.name] / on_outputs).repeat(1, block.widths[0])
            if block.bias:
                on_inputs[:, :1] = rates[block.bias] / on_outputs
            apply = _multiplied if undo else Factor.solved
            matrices = apply(inputs, on_inputs, matrices if block.transposed else matrices.mT)
            matrices = apply(outputs, on_outputs, matrices.mT)
            matrices = matrices.mT if block.transposed else matrices
            for (name, start, stop), part in zip(block.ranges(), term.parts(matrices)):
                found[name].view(-1)[start:stop].view(part.shape).copy_(part)
        return found


def _multiplied(factor: Factor, scales: Tensor, columns: Tensor) -> Tensor:
    return columns + factor.times(columns * scales[..., None])


def _inner(a: Tensor | LowRank, b: Tensor | LowRank) -> Tensor:
    if isinstance(a, Tensor) and isinstance(b, Tensor):
        return (a * b).sum()
    return ((a[0].T @ b[0]) * (a[1] @ b[1].T)).sum()


def _grown(values: Tensor, shape: tuple[int, ...]) -> Tensor:
    extra = [n for new, old in zip(shape[::-1], values.shape[::-1]) for n in (0, new - old)]
    return functional.pad(values, extra) if any(extra) else values


def _put(found: dict[Tensor, Tensor], layer: Adapted, parameter: Tensor, matrix: Tensor) -> None:
    shape = shape_of(parameter)[0], shape_of(parameter)[1:].numel()
    part = layer.like(parameter, _grown(matrix, shape[::-1] if layer.transposed else shape))
    found[parameter] = found[parameter] + part if parameter in found else part

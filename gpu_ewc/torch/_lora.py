"""A weight with LoRA adapters, seen as the weight that merging them would give."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from gpu_ewc._compat.peft import Adapter
from gpu_ewc.torch import _model
from gpu_ewc.torch._distributed import Sharding, local, own_part, shape_of, whole


class Adapted(NamedTuple):
    """A weight with its active adapters. Under FSDP2 the adapters are gathered, and it is not."""

    weight: nn.Parameter
    adapters: list[Adapter]
    transposed: bool
    #: Whether the layer is an embedding.
    lookup: bool

    @property
    def parameters(self) -> list[nn.Parameter]:
        return [self.weight, *(p for adapter in self.adapters for p in adapter[:2])]

    def matrix(self, parameter: Tensor) -> Tensor:
        """The whole of an adapter's left or right matrix."""
        matrix = whole(parameter).to(self.weight.device, _model.wide(self.weight)).flatten(1)
        return matrix.T if self.transposed else matrix

    def factors(self) -> list[tuple[Tensor, Tensor, float]]:
        """Each adapter's matrices, with only the rows of the left one that this rank has."""
        rows = self._rows()
        return [(self.matrix(a)[rows], self.matrix(b), scale) for a, b, scale in self.adapters]

    def like(self, parameter: Tensor, matrix: Tensor) -> Tensor:
        """The inverse of `matrix`: this rank's part, in the parameter's shape."""
        return own_part(
            parameter, (matrix.T if self.transposed else matrix).reshape(shape_of(parameter))
        )

    def _rows(self) -> slice:
        sharding = Sharding.of(self.weight)
        if sharding and any(p.is_shard() and not p.is_shard(0) for p in sharding.placements):
            raise ValueError("A weight with a LoRA adapter has to be sharded along its first axis.")
        return sharding.box()[0] if sharding else slice(None)

    def merged(self, factors: list[tuple[Tensor, Tensor, float]] | None = None) -> Tensor:
        """W + Σ scale·BA as a new tensor, in at least float32."""
        weight, dtype = local(self.weight.detach()), _model.wide(self.weight)
        merged = weight.to(dtype, copy=True, memory_format=torch.contiguous_format)
        for left, right, scale in self.factors() if factors is None else factors:
            merged.flatten(1).addmm_(left, right, alpha=scale)
        return merged

    def _shaped(self, matrix: Tensor, parameter: Tensor, left: bool) -> Tensor:
        """The inverse of `factors`: this rank's part of a sum over the weight's rows."""
        if left and Sharding.of(self.weight):
            full = matrix.new_zeros(len(self.weight), matrix.shape[1])
            full[self._rows()] = matrix
            matrix = full
        full = (matrix.T if self.transposed else matrix).reshape(parameter.shape).contiguous()
        if sharding := Sharding.of(parameter):
            return sharding.part_of_sum(full, everywhere=False)
        sharding = Sharding.of(self.weight)
        return (sharding.total(full) if sharding else full).to(parameter.device)

    def pull_back(
        self, gradient: Tensor, factors: list[tuple[Tensor, Tensor, float]]
    ) -> Iterator[Tensor]:
        """From the merged weight's gradient, those of `parameters`."""
        yield gradient
        matrix = gradient.flatten(1)
        for adapter, (left, right, scale) in zip(self.adapters, factors):
            yield self._shaped((matrix @ right.T).mul_(scale), adapter.left, True)
            yield self._shaped((left.T @ matrix).mul_(scale), adapter.right, False)

    def curvatures(
        self, fisher: Tensor, factors: list[tuple[Tensor, Tensor, float]]
    ) -> Iterator[Tensor]:
        """For each of `parameters`, a diagonal bound on the penalty's curvature at λ = 1."""
        yield fisher
        for adapter, (left, right, scale) in zip(self.adapters, factors):
            matrix = fisher.flatten(1).to(left.dtype)
            rows = scale**2 * (matrix @ right.square().sum(0))
            columns = scale**2 * (left.square().sum(1) @ matrix)
            yield self._shaped(rows[:, None].expand_as(left), adapter.left, True)
            yield self._shaped(columns.expand_as(right), adapter.right, False)

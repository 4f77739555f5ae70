"""Adding one task's factors to those of the earlier ones, at the same size."""

import math
from collections.abc import Mapping

import torch

from gpu_ewc.torch.fisher.kronecker.blocks import Block, Factors
from gpu_ewc.torch.fisher.kronecker.factor import Factor

Shapes = Mapping[str, tuple[int, ...]]


def grown(block: Block, factors: Factors, old: Shapes, new: Shapes) -> tuple[Block, Factors]:
    """For a layer that may have gained inputs, outputs or experts. Those have no curvature."""
    before, after = old[block.name], new[block.name]
    if before == after:
        return block, factors
    if block.shape == before:
        shape = after
    elif block.is_all_of(before) and before[2:] == after[2:]:
        shape = 1, after[0], math.prod(after[1:])
    else:
        raise ValueError(
            f"{block.name} has grown from {before} to {after}, but is used in parts or groups, so "
            "its Kronecker factors cannot follow. Call reset(), and consolidate on all old data."
        )
    block = block._replace(shape=(shape[0], shape[1], shape[2]))
    return block, Factors._make(x.padded(shape[0], n) for x, n in zip(factors, block.widths))


def joined(old: Factors | None, new: Factors | None, decay: float, rank: int) -> Factors:
    """G ← decay·G₀ + G₁, and A is the mean of A₀ and A₁, weighted by the traces of those terms."""
    earlier = old and old._replace(outputs=old.outputs.scaled(decay))
    tasks = [task for task in (earlier, new) if task]
    traces = torch.stack([task.outputs.trace() for task in tasks])
    shares = (traces / traces.sum(0)).nan_to_num_(0)
    inputs = [task.inputs.scaled(share) for task, share in zip(tasks, shares)]
    return Factors(Factor.sum(inputs, rank), Factor.sum([task.outputs for task in tasks], rank))

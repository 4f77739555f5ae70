"""Kronecker state as a checkpoint's sections and settings. See docs/checkpoints.md."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gpu_ewc._arrays.buffers import Buffers
from gpu_ewc._checkpoint.schema import Section
from gpu_ewc.torch._curvature.kronecker.anchors import Anchor, LowRank
from gpu_ewc.torch._statistics import from_section
from gpu_ewc.torch.fisher.kronecker.blocks import Block, Factors
from gpu_ewc.torch.fisher.kronecker.factor import Factor

_USES = {False: "product", True: "lookup"}


def sections(blocks: Mapping[Block, Factors], anchors: Mapping[str, Anchor]) -> dict[str, Buffers]:
    found: dict[str, dict[str, Tensor]] = {"directions": {}, "diagonals": {}, "low_rank": {}}
    for index, factors in enumerate(blocks.values()):
        for side, factor in factors._asdict().items():
            found["directions"][f"{index}/{side}"] = factor.directions
            found["diagonals"][f"{index}/{side}"] = factor.diagonal
    found["weights"] = {name: x.dense for name, x in anchors.items() if x.dense is not None}
    for name, anchor in anchors.items():
        if anchor.sketch:
            found["low_rank"][f"{name}/sketch"] = anchor.sketch[0]
        for lookup, offset in anchor.offsets.items():
            found["low_rank"] |= {
                f"{name}/{_USES[lookup]}/{k}": x for k, x in offset._asdict().items()
            }
    return {name: Buffers.of(tensors, name) for name, tensors in found.items() if tensors}


def settings(blocks: Mapping[Block, Factors], anchors: Mapping[str, Anchor]) -> dict[str, Any]:
    return {
        "blocks": [block._asdict() | {"shape": list(block.shape)} for block in blocks],
        "rounding": {name: x.sketch[1] for name, x in anchors.items() if x.sketch},
    }


def read(
    settings: Mapping[str, Any],
    sections: Mapping[str, Section],
    shapes: Mapping[str, tuple[int, ...]],
) -> tuple[dict[Block, Factors], dict[str, Anchor]]:
    """On the host."""
    directions, diagonals, low_rank, weights = (
        from_section(sections[name].read() if name in sections else None)
        for name in ("directions", "diagonals", "low_rank", "weights")
    )
    blocks, anchors = {}, {}
    for index, fields in enumerate(settings["blocks"]):
        block = Block(**{**fields, "shape": tuple(fields["shape"])})
        keys = [f"{index}/{side}" for side in Factors._fields]
        blocks[block] = factors = Factors._make(Factor(directions[k], diagonals[k]) for k in keys)
        fits = all(
            factor.diagonal.shape == factor.directions.shape[:-1] == (block.shape[0], width)
            for factor, width in zip(factors, block.widths)
        )
        if not fits or any(stop > torch.Size(shapes[n]).numel() for n, _, stop in block.ranges()):
            raise ValueError(f"the factors of {block.name} do not fit its shape.")
    for name in dict.fromkeys(name for block in blocks for name in block.names):
        offsets = {
            lookup: LowRank._make(low_rank[f"{name}/{use}/{side}"] for side in LowRank._fields)
            for lookup, use in _USES.items()
            if f"{name}/{use}/left" in low_rank
        }
        sketch = None
        if name not in weights:
            sketch = low_rank[f"{name}/sketch"], float(settings["rounding"][name])
        anchors[name] = Anchor(shapes[name], weights.get(name), sketch, offsets)
    return blocks, anchors

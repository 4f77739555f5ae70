"""Which sample each image, video or sound of a multimodal batch belongs to.

A Hugging Face processor lists these apart from the text, in the order in which the text's
placeholder tokens call for them. So entry i of `pixel_values` need not belong to sample i.
"""

import itertools
from typing import Any

import torch
from torch import Tensor, nn

from gpu_ewc.torch.fisher.batches import Uneven, medium_of
from gpu_ewc.torch.fisher.packing import Span, Unassigned


class Media:
    """Divides the fields that are not per token among one model's samples."""

    def __init__(self, model: nn.Module) -> None:
        # These methods show that a model puts its images in the place of placeholder tokens.
        methods = "get_placeholder_mask", "inputs_merger"
        host = next((m for m in model.modules() if any(hasattr(m, x) for x in methods)), None)
        config = getattr(host, "config", None)
        tokens = {x: getattr(config, f"{x}_token_id", None) for x in ("image", "video", "audio")}
        self._placeholders = {x: token for x, token in tokens.items() if isinstance(token, int)}
        self._pads_rows = hasattr(host, "inputs_merger")

    def assigned(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        """The same arguments, in a form from which any of the samples can be taken."""
        ids = kwargs.get("input_ids")
        loose = {name: x for name, x in kwargs.items() if isinstance(x, Unassigned)}
        kwargs = kwargs | {name: x.value for name, x in loose.items()}
        positions = kwargs.get("position_ids")
        if not isinstance(ids, Tensor) or ids.ndim != 2:
            return kwargs | {name: x.by_document(name) for name, x in loose.items()}
        if isinstance(positions, Tensor) and positions.shape[1:] == ids.shape:
            kwargs["position_ids"] = Uneven(positions.split(1, 1), axis=1)  # time, height, width
        text, spans = ids, [(row, 0, ids.shape[1]) for row in range(len(ids))]
        for field in loose.values():
            text, spans = field.input_ids, field.spans
        for medium, token in self._placeholders.items():
            fields = {k: x for k, x in kwargs.items() if medium_of(k) == medium and x is not None}
            if not fields:
                continue
            divided = self._divided(fields, text == token, spans)
            if divided is None and loose:
                raise ValueError(
                    f"The rows hold several documents, and the batch does not show which {medium}s "
                    f"in {list(fields)} belong to which. Give each document a row of its own."
                )
            kwargs |= divided or {k: Uneven.undivided(x) for k, x in fields.items()}
        if loose and self._placeholders:  # Padding repeats a token, which must not ask for more.
            values = list(self._placeholders.values())
            asking = torch.isin(ids, ids.new_tensor(values))
            if (mask := kwargs.get("attention_mask")) is not None:
                plain = next(token for token in itertools.count() if token not in values)
                kwargs["input_ids"] = ids.masked_fill(asking & (mask == 0), plain)
        rest = {name: x for name, x in loose.items() if not isinstance(kwargs[name], Uneven)}
        return kwargs | {name: x.by_document(name) for name, x in rest.items()}

    def _divided(
        self, fields: dict[str, Any], asks: Tensor, spans: list[Span]
    ) -> dict[str, Uneven] | None:
        """`asks` marks the placeholders, and each span is a sample. None if nothing tells."""
        if not all(isinstance(x, Tensor) and x.ndim for x in fields.values()):
            return None
        pixels = fields.get("pixel_values")
        # Idefics and SmolVLM fill each row up with blank images, which they skip.
        in_rows = self._pads_rows and pixels is not None and pixels.ndim == 5
        if in_rows and pixels is not None:
            real = pixels.flatten(2).any(2)
            fields = {name: x[real] for name, x in fields.items()}
        asks = asks.cpu()
        if (layout := _layout(fields, asks, in_rows)) is None:
            return None
        tokens, lengths = layout
        item_at = {n: item for item, n in enumerate(itertools.accumulate(tokens, initial=0))}
        before = [0, *asks.flatten().cumsum(0).tolist()]
        firsts = (row * asks.shape[1] + start for row, start, _ in spans)
        bounds = [(before[at], before[at + length]) for at, (_, _, length) in zip(firsts, spans)]
        if not all(n in item_at for pair in bounds for n in pair):
            return None
        divided = {}
        for name, x in fields.items():
            offsets = list(itertools.accumulate(lengths[name], initial=0))
            parts = [x[offsets[item_at[a]] : offsets[item_at[b]]] for a, b in bounds]
            divided[name] = Uneven([p[None] for p in parts], axis=1) if in_rows else Uneven(parts)
        return divided


def _layout(
    fields: dict[str, Tensor], asks: Tensor, alike: bool
) -> tuple[list[int], dict[str, list[int]]] | None:
    """For each image, its number of placeholders, and its number of entries in each field."""
    total, sizes = int(asks.sum()), {len(x) for x in fields.values()}
    grid = next((x for name, x in fields.items() if name.endswith("grid_thw")), None)
    count = min(sizes) if grid is None else len(grid)
    if not count or not total:
        return None
    ones = [1] * count
    if grid is not None:  # The patches of all images are in one list, and some make one token.
        patches = grid.prod(1).tolist()
        if sum(patches) % total or not sizes <= {count, sum(patches)}:
            return None
        lengths = {name: ones if len(x) == count else patches for name, x in fields.items()}
        return [n * total // sum(patches) for n in patches], lengths
    if len(sizes) > 1:
        return None
    if alike or (list(fields) == ["pixel_values"] and fields["pixel_values"].ndim == 4):
        tokens = [total // count] * count  # Images of one size take equally many.
    else:
        runs = (run for row in asks.tolist() for run in itertools.groupby(row))
        tokens = [len(list(run)) for asked, run in runs if asked]
        if len(tokens) != count:
            tokens = [n for n in asks.sum(1).tolist() if n]
    fits = len(tokens) == count and sum(tokens) == total
    return (tokens, dict.fromkeys(fields, ones)) if fits else None

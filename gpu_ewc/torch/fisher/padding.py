"""Making padding at the start of a row, or inside it, change nothing.

Models differ in what they need for that: nothing, positions that follow the mask, or the padding
moved to the end. So each way is tried on one row, against that row with no padding at all.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gpu_ewc.torch.fisher import batches

IGNORED = -100
LABEL_KEYS = "labels", "label", "targets", "target", "y"
_NOT_PER_TOKEN = "decoder_", "encoder_", "labels", "pixel_"


class Example(NamedTuple):
    """One batch. `labels` and `counted` line up with the logits, and either may be None."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    labels: Tensor | None
    counted: Tensor | None

    @property
    def size(self) -> int | None:
        """The number of samples. Tokens and labels have a row for each, where images may not."""
        sure = self.kwargs.get("input_ids"), self.kwargs.get("inputs_embeds")
        return batches.size_of((*sure, *self))


def is_ragged(mask: Tensor) -> bool:
    """Whether some row has padding before its last token."""
    return bool((mask[:, 1:] > mask[:, :-1]).any())


def _packer(mask: Tensor, length: int | None = None) -> Callable[[Any], Any]:
    """A function that moves a tensor's masked positions to the end, and cuts it to `length`."""
    rows = torch.arange(len(mask), device=mask.device)[:, None]
    order = (~mask).byte().argsort(dim=1, stable=True)[:, :length]
    return lambda x: x[rows, order] if isinstance(x, Tensor) and x.shape[:2] == mask.shape else x


def pack_decoder(example: Example) -> Example:
    """Move the padding of an encoder-decoder's targets to the end."""
    mask = example.kwargs.get("decoder_attention_mask")
    if mask is None and "labels" in example.kwargs:
        mask = (example.kwargs["labels"] != IGNORED).cummax(1).values
    if mask is None or not is_ragged(mask.bool()):
        return example
    pack = _packer(mask.bool())
    kwargs = {
        k: pack(v) if k.startswith(("decoder_", "labels")) else v for k, v in example.kwargs.items()
    }
    return Example(example.args, kwargs, pack(example.labels), pack(example.counted))


class Padding:
    """`per_token` says whether the model's outputs follow the tokens that `mask` covers."""

    def __init__(
        self, forward: Callable[[Example], Tensor], takes_positions: bool, pad_token: int | None
    ) -> None:
        self._forward, self._pad_token = forward, pad_token
        self._ways = [self._packed, self._unchanged, self._with_positions][: 2 + takes_positions]
        self._chosen: Callable[[Example, Tensor, bool], Example] | None = None

    def fixed(self, example: Example, mask: Tensor, per_token: bool) -> Example:
        if not is_ragged(mask):
            return example
        if len(mask) == 1:
            return self._packed(example, mask, per_token, int(mask.sum()))
        try:
            self._chosen = self._chosen or self._choose(example, mask, per_token)
        except (RuntimeError, IndexError, ValueError):
            if batches.has_only_rows(example.kwargs):
                raise
            self._chosen = self._packed  # A row cannot be tried alone, and this way needs least.
        return self._chosen(example, mask, per_token)

    def _unchanged(self, example: Example, mask: Tensor, per_token: bool) -> Example:
        return example

    def _with_positions(self, example: Example, mask: Tensor, per_token: bool) -> Example:
        positions = (mask.cumsum(1) - 1).clamp(min=0)
        return example._replace(kwargs={**example.kwargs, "position_ids": positions})

    def _packed(
        self, example: Example, mask: Tensor, per_token: bool, length: int | None = None
    ) -> Example:
        pack, kwargs = _packer(mask, length), dict(example.kwargs)
        if "input_ids" in kwargs and self._pad_token is not None:  # which pooling looks for
            kwargs["input_ids"] = kwargs["input_ids"].masked_fill(~mask, self._pad_token)
        kwargs = {k: v if k.startswith(_NOT_PER_TOKEN) else pack(v) for k, v in kwargs.items()}
        if not per_token:
            return example._replace(kwargs=kwargs)
        return Example(example.args, kwargs, pack(example.labels), pack(example.counted))

    def _choose(self, example: Example, mask: Tensor, per_token: bool) -> Any:
        index = [int((mask.long().argmax(1) + (mask[:, 1:] > mask[:, :-1]).sum(1)).argmax())]
        row, mask = batches.take(example._replace(counted=mask), index), mask[index]
        errors = []
        with torch.no_grad():
            expected = self._forward(self._packed(row, mask, per_token, int(mask.sum())))
            for way in self._ways:
                candidate = way(row, mask, per_token)
                logits = self._forward(candidate)
                if per_token and logits.ndim == 3:  # Any virtual tokens come first.
                    real = logits.new_ones(logits.shape[:2], dtype=torch.bool)
                    real[:, -mask.shape[1] :] = candidate.counted  # type: ignore[assignment]
                    logits = logits[real][None]
                same_shape = logits.shape == expected.shape
                error = (
                    (logits - expected).nan_to_num(0, 0, 0).float().norm() if same_shape else None
                )
                errors.append(torch.inf if error is None else float(error))
        if min(errors) > 0.05 * float(expected.nan_to_num(0, 0, 0).float().norm()):
            raise ValueError(
                "The model's output changes with the padding at the start of a row, whatever is "
                "done about it. Pad at the end."
            )
        return self._ways[errors.index(min(errors))]

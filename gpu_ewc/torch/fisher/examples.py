"""Reading a batch as a model's arguments, its labels and the positions that count."""

import inspect
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gpu_ewc.torch._model import is_a
from gpu_ewc.torch.fisher import batches

_LABEL_KEYS = "labels", "label", "targets", "target", "y"
IGNORED = -100


class Example(NamedTuple):
    """One batch. `labels` and `counted` line up with the logits, and either may be None."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    labels: Tensor | None
    counted: Tensor | None


def not_logits(
    cause: str, value: str = "-0.5 * (model(x) - y).square().flatten(1).sum(1)"
) -> ValueError:
    return ValueError(
        f"{cause}, so the output cannot be read as softmax logits. Give the log-likelihood:\n\n"
        "    def log_likelihood(model, batch):  # one value for each sample\n"
        "        x, y = batch\n"
        f"        return {value}\n\n"
        "    diagonal_fisher(model, batches, log_likelihood=log_likelihood)"
    )


def _field(output: Any, name: str) -> Any:
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)


class Reader:
    """Turns one model's batches into Examples, and runs the model on them."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._base: Any = model.get_base_model() if is_a(model, "PeftModel") else model  # type: ignore[operator]
        self._hugging_face = is_a(self._base, "PreTrainedModel")
        self._config = self._base.config if self._hugging_face else None
        self._seq2seq = getattr(self._config, "is_encoder_decoder", False)
        signature = inspect.signature(self._base.forward).parameters.values()
        self._names = [p.name for p in signature if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        self._open = any(p.kind == p.VAR_KEYWORD for p in signature) and not self._hugging_face
        dtypes = {p.dtype for p in model.parameters() if p.is_floating_point()}
        self._dtype = dtypes.pop() if len(dtypes) == 1 else None
        self._shifts: bool | None = None
        problem = getattr(self._config, "problem_type", None)
        if problem == "regression":
            raise not_logits('The model\'s problem_type is "regression"')
        if problem == "multi_label_classification":
            value = (
                "-binary_cross_entropy_with_logits(model(**x).logits, y, reduction='none').sum(1)"
            )
            raise not_logits('The model\'s problem_type is "multi_label_classification"', value)

    def read(self, batch: Any) -> Example:
        inputs, labels = batch, None
        if isinstance(batch, list | tuple):
            inputs, labels = (*batch, None)[:2]
        aligned = labels is not None  # Separate targets line up with the logits as they are.
        if isinstance(inputs, Tensor) and self._hugging_face:
            inputs = {self._base.main_input_name: inputs}
        if isinstance(inputs, Mapping) and labels is None:
            labels = next((inputs[key] for key in _LABEL_KEYS if key in inputs), None)
        if labels is not None:
            labels = self._checked(labels)
        if not isinstance(inputs, Mapping):
            several = isinstance(inputs, list | tuple) and len(self._names) >= len(inputs) > 1
            return Example(self._cast(tuple(inputs) if several else (inputs,)), {}, labels, None)
        fields = {key: value for key, value in inputs.items() if key not in _LABEL_KEYS}
        kwargs = {key: value for key, value in fields.items() if self._open or key in self._names}
        if not kwargs:  # The model takes the one tensor there is, or else the whole mapping.
            tensors = [value for value in fields.values() if isinstance(value, Tensor)]
            whole = len(tensors) != 1 or self._names[:1] in (["batch"], ["data"])
            return Example(self._cast((dict(inputs) if whole else tensors[0],)), {}, labels, None)
        if self._hugging_face and "use_cache" in self._names:
            kwargs["use_cache"] = False
        return self._sequences(self._cast(kwargs), labels, fields.get("attention_mask"), aligned)

    def _checked(self, labels: Any) -> Tensor:
        if not isinstance(labels, Tensor):
            try:
                labels = torch.as_tensor(labels)
            except (TypeError, ValueError, RuntimeError):
                raise not_logits(f"The targets are a {type(labels).__name__}") from None
        if labels.is_floating_point():
            raise not_logits(f"The targets are {labels.dtype}, not class indices")
        return labels.long()  # type: ignore[no-any-return]

    def _cast(self, inputs: Any) -> Any:
        def cast(leaf: Any) -> Any:
            return (
                leaf.to(self._dtype) if torch.is_tensor(leaf) and leaf.is_floating_point() else leaf
            )

        return batches.map_leaves(cast, inputs) if self._dtype else inputs

    def _sequences(
        self, kwargs: dict[str, Any], labels: Tensor | None, mask: Any, aligned: bool
    ) -> Example:
        """Line labels and padding up with the logits, and make padding change nothing."""
        tokens = kwargs.get("input_ids", kwargs.get("inputs_embeds"))
        mask = mask.bool() if isinstance(mask, Tensor) and mask.ndim == 2 else None
        counted = mask
        if self._seq2seq:
            counted = kwargs.get("decoder_attention_mask")
            if labels is not None and not {"decoder_input_ids", "decoder_inputs_embeds"} & set(
                kwargs
            ):
                kwargs["labels"] = labels  # from which the model makes its decoder's input
        elif tokens is not None and (labels is None or labels.shape == tokens.shape[:2]):
            if aligned and labels is not None and tokens.ndim == 2:
                aligned = not bool(((labels == tokens) | (labels == IGNORED)).all())
            if not aligned and self._is_causal(kwargs, tokens):
                real = tokens.new_ones(tokens.shape[:2], dtype=torch.bool) if mask is None else mask
                counted = real & nn.functional.pad(real[:, 1:], (0, 1))
                if labels is not None:
                    labels = nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED)
        example = Example((), kwargs, labels, None if counted is None else counted.bool())
        if mask is None or tokens is None or "position_ids" in kwargs:
            return example
        if self._hugging_face:
            return self._padded_right(example, mask)
        if "position_ids" in self._names:
            kwargs["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)
        return example

    def _is_causal(self, kwargs: dict[str, Any], tokens: Tensor) -> bool:
        """Whether the model shifts its labels. If it does, a label in column 0 is never scored."""
        if self._shifts is None and tokens.shape[1] < 2:
            return self._hugging_face and bool(self._base.can_generate())
        if self._shifts is None:
            self._shifts = False
            if "labels" in self._names:
                row = batches.take(Example((tokens,), kwargs, None, None), [0]).kwargs
                if isinstance(row.get("attention_mask"), Tensor):
                    row["attention_mask"] = torch.ones_like(row["attention_mask"])
                labels = torch.full((1, tokens.shape[1]), IGNORED, device=tokens.device)
                labels[0, 0] = 1
                with torch.no_grad():
                    if self.forward(Example((), row, None, None)).ndim == 3:
                        loss = _field(self._model(**row, labels=labels), "loss")
                        self._shifts = loss is not None and not loss.abs() > 0
        return self._shifts

    def _padded_right(self, example: Example, mask: Tensor) -> Example:
        """Move all padding to the end. Positions then follow the mask in the model's own way."""
        if not (mask[:, 1:] > mask[:, :-1]).any():
            return example
        rows = torch.arange(len(mask), device=mask.device)[:, None]
        order = (~mask).byte().argsort(dim=1, stable=True)
        kwargs = dict(example.kwargs)
        if (
            "input_ids" in kwargs
            and (pad := getattr(self._config, "pad_token_id", None)) is not None
        ):
            kwargs["input_ids"] = kwargs["input_ids"].masked_fill(~mask, pad)  # Pooling seeks it.

        def reorder(leaf: Any) -> Any:
            fits = isinstance(leaf, Tensor) and leaf.shape[:2] == mask.shape
            return leaf[rows, order] if fits else leaf

        for key, value in kwargs.items():
            if not key.startswith(("decoder_", "encoder_", "labels", "pixel_")):
                kwargs[key] = reorder(value)
        if self._seq2seq:
            return example._replace(kwargs=kwargs)
        return Example((), kwargs, reorder(example.labels), reorder(example.counted))

    def forward(self, example: Example) -> Tensor:
        """The logits."""
        output = self._model(*example.args, **example.kwargs)
        logits = output if isinstance(output, Tensor) else _field(output, "logits")
        if logits is None and isinstance(output, list | tuple) and output:
            logits = output["labels" in example.kwargs]
        if not isinstance(logits, Tensor):
            raise not_logits(f"The model returns a {type(output).__name__} with no logits")
        return logits

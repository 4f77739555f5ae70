"""Reading a batch as a model's arguments, its labels and the positions that count."""

import contextlib
import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from gpu_ewc.torch._distributed import compute_device
from gpu_ewc.torch._model import is_a
from gpu_ewc.torch.fisher import batches
from gpu_ewc.torch.fisher.padding import IGNORED, Example, Padding, pack_decoder

_LABEL_KEYS = "labels", "label", "targets", "target", "y"
_PROBED = 8  # tokens on which the model's own loss is tried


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
    """The "loss" or the "logits" of whatever a model returns, or None."""
    if isinstance(output, Tensor | list | tuple) and not hasattr(output, name):
        items = [output] if isinstance(output, Tensor) else output
        wanted = (x for x in items if isinstance(x, Tensor) and (x.ndim == 0) == (name == "loss"))
        return next(wanted, None)
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)


def _arguments(model: nn.Module) -> tuple[list[str], bool]:
    """The names that `forward` takes, its base classes' included if it passes **kwargs on."""
    names: list[str] = []
    bases: list[Any] = [vars(base).get("forward") for base in type(model).__mro__]
    forwards: list[Any] = [model.forward, *filter(inspect.isfunction, bases)]
    for index, forward in enumerate(forwards):
        with contextlib.suppress(ValueError):  # A traced model has no signature.
            found = list(inspect.signature(forward).parameters.values())[bool(index) :]
            names += [p.name for p in found if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
            if forward is not nn.Module.forward and all(p.kind != p.VAR_KEYWORD for p in found):
                return list(dict.fromkeys(names)), False
    return list(dict.fromkeys(names)), True


class Reader:
    """Turns one model's batches into Examples, and runs the model on them."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._base: Any = model.get_base_model() if is_a(model, "PeftModel") else model  # type: ignore[operator]
        self._hugging_face = is_a(self._base, "PreTrainedModel")
        config = self._base.config if self._hugging_face else None
        self._seq2seq = getattr(config, "is_encoder_decoder", False)
        self._names, takes_any = _arguments(self._base)
        self._open = takes_any and not self._hugging_face
        self._padding = Padding(
            self.forward, "position_ids" in self._names, getattr(config, "pad_token_id", None)
        )
        self._dtypes = {p.dtype for p in model.parameters() if p.is_floating_point()}
        self._casts = False
        self._shifts: bool | None = None
        problem = getattr(config, "problem_type", None)
        if problem == "regression":
            raise not_logits('The model\'s problem_type is "regression"')
        if problem == "multi_label_classification":
            value = "-binary_cross_entropy_with_logits(model(x).logits, y, reduction='none').sum(1)"
            raise not_logits('The model\'s problem_type is "multi_label_classification"', value)

    def read(self, batch: Any) -> Example:
        inputs, labels, key = batch, None, None
        if _is_sequence(batch):
            inputs, labels = (*batch, None)[:2]
        aligned = labels is not None  # Separate targets line up with the logits as they are.
        if isinstance(inputs, Mapping):
            key = next((key for key in _LABEL_KEYS if key in inputs), None)
            labels = inputs[key] if labels is None and key else labels
        labels = None if labels is None else self._checked(labels)
        if isinstance(inputs, Tensor) and self._hugging_face:
            extras = _is_sequence(batch) and len(batch) > 2
            if extras and labels is not None and labels.shape == inputs.shape and labels.max() == 1:
                raise ValueError(
                    "The batch's second item is read as targets, but looks like an attention mask. "
                    'Pass a dict with "input_ids", "attention_mask" and "labels".'
                )
            inputs = {self._base.main_input_name: inputs}
        if not isinstance(inputs, Mapping):
            several = _is_sequence(inputs) and len(self._names) >= len(inputs) > 1
            return Example(tuple(inputs) if several else (inputs,), {}, labels, None)
        fields = {name: value for name, value in inputs.items() if name != key}
        kwargs = {
            name: value for name, value in fields.items() if self._open or name in self._names
        }
        if not kwargs:  # The model takes the one tensor there is, or else the whole mapping.
            tensors = [value for value in fields.values() if isinstance(value, Tensor)]
            whole = len(tensors) != 1 or self._names[:1] in (["batch"], ["data"])
            return Example((dict(inputs) if whole else tensors[0],), {}, labels, None)
        if self._hugging_face and "use_cache" in self._names:
            kwargs["use_cache"] = False
        return self._sequences(kwargs, labels, fields.get("attention_mask"), aligned)

    def _checked(self, labels: Any) -> Tensor:
        try:
            tensor = torch.as_tensor(labels, device=compute_device(self._model))
        except (TypeError, ValueError, RuntimeError):
            raise not_logits(f"The targets are a {type(labels).__name__}") from None
        if tensor.is_floating_point():
            raise not_logits(f"The targets are {tensor.dtype}, not class indices")
        return tensor.long()

    def _sequences(
        self, kwargs: dict[str, Any], labels: Tensor | None, mask: Any, aligned: bool
    ) -> Example:
        """Line labels and padding up with the logits, and make padding change nothing."""
        tokens = kwargs.get("input_ids", kwargs.get("inputs_embeds"))
        mask = mask.bool() if isinstance(mask, Tensor) and mask.ndim == 2 else None
        counted, per_token = mask, True
        if self._seq2seq:
            given = {"decoder_input_ids", "decoder_inputs_embeds"} & set(kwargs)
            if labels is not None and labels.ndim == 2 and not given:
                kwargs["labels"] = labels  # from which the model makes its decoder's input
            if given or "labels" in kwargs:
                counted, per_token = kwargs.get("decoder_attention_mask"), False
        elif tokens is not None and (labels is None or labels.shape == tokens.shape[:2]):
            echoed = labels is not None and tokens.ndim == 2
            echoed = echoed and bool(((labels == tokens) | (labels == IGNORED)).all())
            if (echoed or not aligned) and self._is_causal(kwargs, tokens, echoed):
                real = tokens.new_ones(tokens.shape[:2], dtype=torch.bool) if mask is None else mask
                counted = real & nn.functional.pad(real[:, 1:], (0, 1))
                if labels is not None:
                    labels = nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED)
        example = Example((), kwargs, labels, None if counted is None else counted.bool())
        example = example if per_token else pack_decoder(example)
        if mask is None or tokens is None or "position_ids" in kwargs:
            return example
        return self._padding.fixed(example, mask, per_token)

    def _is_causal(self, kwargs: dict[str, Any], tokens: Tensor, echoed: bool) -> bool:
        if self._shifts is None and tokens.shape[1] > 1:
            self._shifts = self._probe_shift(kwargs, tokens)
        if self._shifts is not None or self._hugging_face:
            return self._base.can_generate() if self._shifts is None else self._shifts
        if echoed and tokens.shape[1] > 1:
            raise ValueError(
                "The labels are the input ids again, but the model has no loss of its own that "
                "shows whether they are shifted. Pass pairs (ids[:, :-1], ids[:, 1:])."
            )
        return False

    def _probe_shift(self, kwargs: dict[str, Any], tokens: Tensor) -> bool | None:
        """Whether the model's own loss ignores the label in column 0, if that can be told."""
        if not (self._open or "labels" in self._names):
            return None
        row = batches.take(Example((tokens,), kwargs, None, None), [0]).kwargs
        if isinstance(row.get("attention_mask"), Tensor):
            row["attention_mask"] = torch.ones_like(row["attention_mask"])
        tensors = {name: x for name, x in row.items() if isinstance(x, Tensor)}
        if all(x.shape[:2] == (1, tokens.shape[1]) for x in tensors.values()):
            # One label moves the mean loss of a long row by less than rounding does.
            short = {name: x[:, :_PROBED].contiguous() for name, x in tensors.items()}
            with contextlib.suppress(RuntimeError, ValueError):  # The model needs its full length.
                return self._ignores_first_label(row | short, tokens[:1, :_PROBED])
        return self._ignores_first_label(row, tokens[:1])

    @torch.no_grad()
    def _ignores_first_label(self, row: dict[str, Any], tokens: Tensor) -> bool | None:
        """A GPU does not repeat a loss exactly, so column 0's effect is set against column 1's."""
        logits = self.forward(Example((), row, None, None))
        if logits.ndim != 3:
            return False
        # Of the two columns, the one that position 0 predicts moves the loss by its whole range.
        best, worst = logits[0, 0].argmax(), logits[0, 0].argmin()
        losses = []
        for columns in slice(0), slice(0, 1), slice(1, 2):
            labels = best.repeat(tokens.shape[:2])
            labels[0, columns] = worst
            losses.append(_field(self._model(**row, labels=labels), "loss"))
        if losses[0] is None:
            return None
        first, second = (abs(float((loss - losses[0]).sum())) for loss in losses[1:])
        return True if first < 0.1 * second else False if first > 0.2 * second else None

    def _call(self, example: Example) -> Any:
        def cast(x: Any) -> Any:
            return (
                x.to(next(iter(self._dtypes)))
                if torch.is_tensor(x) and x.is_floating_point()
                else x
            )

        args, kwargs = batches.map_leaves(cast, example[:2]) if self._casts else example[:2]
        try:
            return self._model(*args, **kwargs)
        except RuntimeError as error:
            # Inputs are rounded to the model's dtype only if it cannot take them as they are.
            if self._casts or len(self._dtypes) > 1 or "type" not in str(error).lower():
                raise
        self._casts = True
        return self._call(example)

    def forward(self, example: Example) -> Tensor:
        """The logits."""
        output = self._call(example)
        logits = output if isinstance(output, Tensor) else _field(output, "logits")
        if not isinstance(logits, Tensor):
            raise not_logits(f"The model returns a {type(output).__name__} with no logits")
        return logits


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) and not isinstance(value, PackedSequence)

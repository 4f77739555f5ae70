"""Reading a batch as a model's arguments, its labels and the positions that count."""

import contextlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from gpu_ewc.torch._distributed import compute_device
from gpu_ewc.torch._model import is_a
from gpu_ewc.torch.fisher import advice, batches, shift
from gpu_ewc.torch.fisher.padding import IGNORED, Example, Padding, pack_decoder

_LABEL_KEYS = "labels", "label", "targets", "target", "y"
_PROBLEMS = {"regression": advice.REGRESSION, "multi_label_classification": advice.BINARY}


def _tensors(output: Any, code: str) -> dict[str, Tensor]:
    """The tensors in whatever a model returns, by the Python that gives each."""
    if isinstance(output, Tensor):
        return {code: output}
    if hasattr(output, "logits") and not isinstance(output, Mapping):
        return _tensors(output.logits, f"{code}.logits")
    if isinstance(output, Mapping):
        items = [("logits", output["logits"])] if "logits" in output else list(output.items())
    else:
        items = list(enumerate(output)) if isinstance(output, list | tuple) else []
    return {k: x for key, item in items for k, x in _tensors(item, f"{code}[{key!r}]").items()}


def _loss(output: Any) -> Any:
    if isinstance(output, Tensor | list | tuple) and not hasattr(output, "loss"):
        return next((x for x in _tensors(output, "").values() if not x.ndim), None)
    return output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)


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

    def __init__(self, model: nn.Module, fresh: Callable[[Any], Any]) -> None:
        """`fresh(arguments)` is called before each forward pass, and gives those to use."""
        self._model, self._fresh = model, fresh
        self._base: Any = model.get_base_model() if is_a(model, "PeftModel") else model  # type: ignore[operator]
        self.is_hugging_face = is_a(self._base, "PreTrainedModel")
        config = self._base.config if self.is_hugging_face else None
        self._seq2seq = getattr(config, "is_encoder_decoder", False)
        self._problem = getattr(config, "problem_type", None)
        self._names, takes_any = _arguments(self._base)
        self._open = takes_any and not self.is_hugging_face
        self.takes_mask = "attention_mask" in self._names
        self._padding = Padding(
            self.forward, "position_ids" in self._names, getattr(config, "pad_token_id", None)
        )
        self._dtypes = {p.dtype for p in model.parameters() if p.is_floating_point()}
        self._casts = False
        self._shifts: bool | None = None
        self._spreads: bool | None = None
        # For advice: Python that gives the arguments from `batch`, and the logits from the result.
        self._arguments_code = self._logits_code = ""

    @property
    def output_code(self) -> str:
        return f"model({self._arguments_code}){self._logits_code}"

    def read(self, batch: Any) -> Example:
        inputs, labels, key, code = batch, None, None, "batch"
        if _is_sequence(batch):
            (inputs, labels), code = (*batch, None)[:2], "batch[0]"
        aligned = labels is not None  # Separate targets line up with the logits as they are.
        if isinstance(inputs, Mapping):
            key = next((key for key in _LABEL_KEYS if key in inputs), None)
            labels = inputs[key] if labels is None and key else labels
        args, kwargs = self._arguments_of(inputs, key, code)
        if self._problem in _PROBLEMS:
            choice = _PROBLEMS[self._problem], f"model({self._arguments_code}).logits"
            raise advice.refusal(f'The model\'s problem_type is "{self._problem}".', choice)
        plain = Example(args, kwargs, None, None)
        labels = None if labels is None else self._checked(labels, plain)
        if _is_sequence(batch) and len(batch) > 2:
            self._refuse_extras(batch, plain, labels)
        if args:
            return Example(args, {}, labels, None)
        if self.is_hugging_face and "use_cache" in self._names:
            kwargs["use_cache"] = False
        mask = inputs.get("attention_mask") if isinstance(inputs, Mapping) else None
        return self._sequences(kwargs, labels, mask, aligned)

    def _arguments_of(
        self, inputs: Any, label_key: str | None, code: str
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        self._arguments_code = code
        if isinstance(inputs, Tensor) and self.is_hugging_face:
            return (), {self._base.main_input_name: inputs}
        if not isinstance(inputs, Mapping):
            if _is_sequence(inputs) and len(self._names) >= len(inputs) > 1:
                self._spreads = self._is_spread(inputs) if self._spreads is None else self._spreads
                self._arguments_code = "*" * self._spreads + code
                return tuple(inputs) if self._spreads else (inputs,), {}
            return (inputs,), {}
        fields = {name: value for name, value in inputs.items() if name != label_key}
        if kwargs := {k: value for k, value in fields.items() if self._open or k in self._names}:
            self._arguments_code = f"**{{key: {code}[key] for key in {list(kwargs)!r}}}"
            return (), kwargs
        # The model takes the one tensor there is, or else the whole mapping.
        names = [name for name, value in fields.items() if isinstance(value, Tensor)]
        if len(names) != 1 or self._names[:1] in (["batch"], ["data"]):
            return (dict(inputs),), {}
        self._arguments_code = f"{code}[{names[0]!r}]"
        return (fields[names[0]],), {}

    def _is_spread(self, inputs: Any) -> bool:
        """Whether a list of inputs is several arguments or one. The model is given it both ways."""
        works = []
        for args in tuple(inputs), (inputs,):
            with contextlib.suppress(Exception), torch.no_grad():
                size = batches.size_of(inputs)
                if len(self.forward(Example(args, {}, None, None))) == size or size is None:
                    works.append(len(args) > 1)
        if len(works) == 2:
            calls = (
                f"model({star}{self._arguments_code}){self._logits_code}" for star in ("*", "")
            )
            cause = "The model runs with the inputs as several arguments, and as one list."
            raise advice.refusal(cause, *((advice.CLASSES, call) for call in calls))
        return works != [False]

    def _tried(self, example: Example) -> str:
        """`output_code`, after a pass that finds the logits if it can."""
        with contextlib.suppress(TypeError), torch.no_grad():  # An argument may be missing.
            self.forward(example)
        return self.output_code

    def _refuse_extras(self, batch: Any, example: Example, labels: Tensor | None) -> None:
        ids = example.kwargs.get("input_ids") if isinstance(batch[0], Tensor) else None
        if (
            ids is not None
            and labels is not None
            and labels.shape == ids.shape
            and labels.max() == 1
        ):
            raise ValueError(
                "The batch's second item is read as targets, but looks like an attention mask. "
                'Pass a dict with "input_ids", "attention_mask" and "labels".'
            )
        spare = self._names[max(1, len(example.args)) :]
        if spare and not isinstance(batch[0], Mapping):
            without, places = self._tried(example), range(2, min(len(batch), 2 + len(spare)))
            args = *(example.args or example.kwargs.values()), *(batch[i] for i in places)
            with contextlib.suppress(Exception), torch.no_grad():  # This finds the logits.
                self.forward(Example(args, {}, None, None))
            extras = ", ".join(f"batch[{i}]" for i in places)
            choices = [f"model({self._arguments_code}, {extras}){self._logits_code}"]
            with contextlib.suppress(TypeError):
                inspect.signature(self._base.forward).bind(*example.args, **example.kwargs)
                choices.append(without)
            cause = (
                f"The batch has {len(batch)} items, and the third may or may not be meant for "
                f"forward's {spare[0]!r}. Give (inputs, targets) alone, or several arguments as "
                "((x, task), targets). Or else:"
            )
            raise advice.refusal(cause, *((advice.CLASSES, call) for call in choices))

    def _checked(self, labels: Any, example: Example) -> Tensor:
        try:
            tensor = torch.as_tensor(labels, device=compute_device(self._model))
        except (TypeError, ValueError, RuntimeError):
            choices = ((x, self._tried(example)) for x in (advice.CLASSES, advice.REGRESSION))
            raise advice.refusal(f"The targets are a {type(labels).__name__}.", *choices) from None
        return tensor if tensor.is_floating_point() else tensor.long()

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
        if self._shifts is None and tokens.shape[1] > 1 and (self._open or "labels" in self._names):
            self._shifts = shift.probe(
                lambda given: self.forward(Example((), given, None, None)),
                lambda given: _loss(self._call(Example((), given, None, None))),
                kwargs,
                tokens,
            )
        if self._shifts is not None or self.is_hugging_face:
            return self._base.can_generate() if self._shifts is None else self._shifts
        if echoed and tokens.shape[1] > 1:
            raise ValueError(
                "The labels are the input ids again, but the model has no loss of its own that "
                "shows whether they are shifted. Pass pairs (ids[:, :-1], ids[:, 1:])."
            )
        return False

    def _call(self, example: Example) -> Any:
        def cast(x: Any) -> Any:
            return (
                x.to(next(iter(self._dtypes)))
                if torch.is_tensor(x) and x.is_floating_point()
                else x
            )

        args, kwargs = batches.map_leaves(cast, example[:2]) if self._casts else example[:2]
        try:
            args, kwargs = self._fresh((args, kwargs))
            return self._model(*args, **kwargs)
        except RuntimeError as error:
            # Inputs are rounded to the model's dtype only if it cannot take them as they are.
            if self._casts or len(self._dtypes) > 1 or "type" not in str(error).lower():
                raise
        self._casts = True
        return self._call(example)

    def forward(self, example: Example) -> Tensor:
        """The logits: a field of that name, or else the one tensor that is not a scalar."""
        output = self._call(example)
        found = _tensors(output, "")
        if not isinstance(output, Tensor):
            found = {code: x for code, x in found.items() if x.ndim and x.is_floating_point()}
        named = len(found) == 1 and (not isinstance(output, Mapping) or "logits" in output)
        if named:
            ((self._logits_code, logits),) = found.items()
            return logits
        call = f"model({self._arguments_code})"
        cause = f"The model returns a {type(output).__name__} in which no one tensor is the logits."
        if not found:
            raise ValueError(f"{cause} Pass distribution= or log_likelihood=.")
        choices = [(advice.CLASSES, call + code) for code in list(found)[:4]]
        heads = isinstance(output, list | tuple) and all(torch.is_tensor(x) for x in output)
        if heads and len({x.shape[:-1] for x in output}) == 1:
            joined = advice.CLASSES._replace(when="heads that share one softmax")
            choices.append((joined, f"torch.cat(list({call}), -1)"))
        raise advice.refusal(cause, *choices)


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) and not isinstance(value, PackedSequence)

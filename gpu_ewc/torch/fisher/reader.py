"""Reading a batch as a model's arguments, its labels and the positions that count."""

import contextlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from gpu_ewc.torch._distributed import compute_device
from gpu_ewc.torch._model import is_a, without_peft
from gpu_ewc.torch.fisher import advice, batches, mistakes, shift
from gpu_ewc.torch.fisher.advice import Adviser, Output, Part
from gpu_ewc.torch.fisher.interface import argument_names, loss_in, tensors_in
from gpu_ewc.torch.fisher.media import Media
from gpu_ewc.torch.fisher.packing import Documents
from gpu_ewc.torch.fisher.padding import IGNORED, LABEL_KEYS, Example, Padding, pack_decoder

_PROBLEMS = {"regression": advice.REGRESSION, "multi_label_classification": advice.BINARY}


class Reader:
    """Turns one model's batches into Examples, and runs the model on them."""

    def __init__(self, model: nn.Module, fresh: Callable[[Any], Any]) -> None:
        """`fresh(arguments)` is called before each forward pass, and gives those to use."""
        self._model, self._fresh = model, fresh
        self._base = without_peft(model)
        self.is_hugging_face = is_a(self._base, "PreTrainedModel")
        config = self._base.config if self.is_hugging_face else None
        self._seq2seq = getattr(config, "is_encoder_decoder", False)
        self._problem = getattr(config, "problem_type", None)
        self._names, takes_any = argument_names(self._base)
        self._open = takes_any and not self.is_hugging_face
        # The cache is switched off, since gradient checkpointing would add to it a second time.
        self._caches = config is not None and (
            "use_cache" in self._names
            or (takes_any and hasattr(getattr(config, "text_config", config), "use_cache"))
        )
        self.takes_mask = "attention_mask" in self._names
        self._padding = Padding(
            self.forward, "position_ids" in self._names, getattr(config, "pad_token_id", None)
        )
        self._dtypes = {p.dtype for p in model.parameters() if p.is_floating_point()}
        self._casts = False
        self._whole = False  # whether the model is given a mapping as its one argument
        self._shifts: bool | None = None
        self._spreads: bool | None = None
        self._media = Media(model)
        self._adviser = Adviser()
        self._logits = Output("", None)  # where they were in the model's latest result

    def refusal(self, cause: str, *readings: advice.Reading) -> ValueError:
        """An error that offers these readings of the latest output."""
        return self._adviser.refusal(cause, *((reading, self._output()) for reading in readings))

    def _output(self, arguments: list[Part] | None = None) -> Output:
        return Output(self._adviser.call(arguments) + self._logits.code, self._logits.shape)

    def read(self, batch: Any) -> Example:
        mistakes.refuse_uncollated(batch)
        adviser = self._adviser = Adviser()
        inputs, labels, key, code = batch, None, None, "batch"
        if _is_sequence(batch):
            (inputs, labels), code = (*batch, None)[:2], "batch[0]"
        aligned = labels is not None  # Separate targets line up with the logits as they are.
        adviser.labels, mask = Part("batch[1]", labels), None
        if isinstance(inputs, Mapping):
            key = next((key for key in LABEL_KEYS if inputs.get(key) is not None), None)
            if labels is None and key:
                labels = inputs[key]
                adviser.labels = Part(f"{code}[{key!r}]", labels)
            mask = inputs.get("attention_mask")
        args, kwargs = self._arguments_of(inputs, key, code)
        if self.is_hugging_face:
            mistakes.refuse_loose_ids(kwargs.get("input_ids"))
        plain = Example(args, kwargs, None, None)
        if self._problem in _PROBLEMS:
            self._tried(plain)
            if len(self._logits.shape or ()) < 3:
                adviser.mask = None  # It fits the pooled output only by chance.
            cause = f'The model\'s problem_type is "{self._problem}".'
            raise self.refusal(cause, _PROBLEMS[self._problem])
        labels = None if labels is None else self._checked(labels, plain)
        bare = labels is not None and isinstance(inputs, Tensor) and self.is_hugging_face
        if labels is not None and bare and (len(batch) > 2 or self._base.can_generate()):
            mistakes.refuse_mask_as_targets(kwargs.get("input_ids"), labels)
        if _is_sequence(batch) and len(batch) > 2:
            self._refuse_extras(batch, plain)
        if args:
            return Example(args, {}, labels, None)
        if self._caches:
            kwargs["use_cache"] = False
        return self._sequences(kwargs, labels, mask, aligned)

    def _arguments_of(
        self, inputs: Any, label_key: str | None, code: str
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        adviser = self._adviser
        adviser.arguments = [Part(code, inputs)]
        if isinstance(inputs, Tensor) and self.is_hugging_face:
            adviser.arguments = [Part(code, inputs, self._base.main_input_name)]
            return (), {self._base.main_input_name: inputs}
        if not isinstance(inputs, Mapping):
            if _is_sequence(inputs) and len(self._names) >= len(inputs) > 1:
                spread = [Part(f"{code}[{i}]", x) for i, x in enumerate(inputs)]
                self._spreads = self._is_spread(spread) if self._spreads is None else self._spreads
                adviser.arguments = spread if self._spreads else adviser.arguments
            return tuple(part.value for part in adviser.arguments), {}
        unset = [key for key in LABEL_KEYS if inputs.get(key) is None]
        fields = {name: x for name, x in inputs.items() if name not in (label_key, *unset)}
        kwargs = {k: value for k, value in fields.items() if self._open or k in self._names}
        adviser.packed = isinstance(inputs, Documents)
        for added in inputs.added if isinstance(inputs, Documents) else ():
            del fields[added]  # Advice is for the batch as the user gave it.
        name = "decoder_attention_mask" if self._seq2seq else "attention_mask"
        if isinstance(mask := fields.get(name), Tensor) and mask.ndim == 2:
            adviser.mask = Part(f"{code}[{name!r}]", mask)
        if kwargs:
            kwargs = self._media.assigned(kwargs)
            adviser.arguments = [
                Part(f"{code}[{k!r}]", kwargs[k], k) for k in fields if k in kwargs
            ]
            return (), kwargs
        # The model takes the one tensor there is, or else the whole mapping.
        names = [name for name, value in fields.items() if isinstance(value, Tensor)]
        if len(names) != 1 or self._names[:1] in (["batch"], ["data"]):
            whole, self._whole = dict(inputs), True
            return (batches.joined(self._media.assigned(whole)) if adviser.packed else whole,), {}
        return self._arguments_of(fields[names[0]], None, f"{code}[{names[0]!r}]")

    def _is_spread(self, spread: list[Part]) -> bool:
        """Whether a list of inputs is several arguments or one. The model is given it both ways."""
        works = {}
        for arguments in spread, self._adviser.arguments:
            args = tuple(part.value for part in arguments)
            with contextlib.suppress(Exception), torch.no_grad():
                size = batches.size_of(args)
                if len(self.forward(Example(args, {}, None, None))) == size or size is None:
                    works[arguments is spread] = advice.CLASSES, self._output(arguments)
        if len(works) == 2:
            cause = "The model runs with the inputs as several arguments, and as one list."
            raise self._adviser.refusal(cause, *works.values())
        return list(works) != [False]

    def _tried(self, example: Example) -> Output:
        """The logits, after a pass that finds them if it can."""
        with contextlib.suppress(TypeError), torch.no_grad():  # An argument may be missing.
            self.forward(example)
        return self._output()

    def _refuse_extras(self, batch: Any, example: Example) -> None:
        spare = self._names[max(1, len(example.args)) :]
        if spare and not isinstance(batch[0], Mapping):
            without, places = self._tried(example), range(2, min(len(batch), 2 + len(spare)))
            parts = [part._replace(keyword=None) for part in self._adviser.arguments]
            parts += [Part(f"batch[{i}]", batch[i]) for i in places]
            choices = []
            with contextlib.suppress(Exception), torch.no_grad():
                self.forward(Example(tuple(part.value for part in parts), {}, None, None))
                choices.append(("with", self._output(parts)))
            with contextlib.suppress(TypeError):
                inspect.signature(self._base.forward).bind(*example.args, **example.kwargs)
                choices.append(("without", without))
            cause = (
                f"The batch has {len(batch)} items, and the third may or may not be meant for "
                f"forward's {spare[0]!r}. If it is, give ((inputs, {spare[0]}), targets), and if "
                "not, give (inputs, targets) alone."
            )
            readings = (
                (
                    advice.CLASSES._replace(when=f"{advice.CLASSES.when}, {way} the third item"),
                    output,
                )
                for way, output in choices or [("with", self._output(parts))]
            )
            raise self._adviser.refusal(cause, *readings, ask="To keep the batch as it is, say")

    def _checked(self, labels: Any, example: Example) -> Tensor:
        try:
            tensor = torch.as_tensor(labels, device=compute_device(self._model))
        except (TypeError, ValueError, RuntimeError):
            self._tried(example)
            cause = f"The targets are a {type(labels).__name__}."
            raise self.refusal(cause, advice.CLASSES, advice.REGRESSION) from None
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
                if source := self._adviser.labels:
                    self._adviser.arguments.append(source._replace(keyword="labels"))
            if given or "labels" in kwargs:
                counted, per_token = kwargs.get("decoder_attention_mask"), False
        elif tokens is not None and (labels is None or labels.shape == tokens.shape[:2]):
            matters = aligned or not self.is_hugging_face  # Looking waits for the device.
            echoed = matters and labels is not None and tokens.ndim == 2
            echoed = echoed and bool(((labels == tokens) | (labels == IGNORED)).all())
            self._adviser.shifts = None  # The probe itself may end in a refusal.
            self._adviser.shifts = (echoed or not aligned) and self._is_causal(
                kwargs, tokens, echoed
            )
            if self._adviser.shifts:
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
                lambda given: loss_in(self._call(Example((), given, None, None))),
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

        args, kwargs = example.args, batches.joined(example.kwargs)
        if self._casts:
            args, kwargs = batches.map_leaves(cast, (args, kwargs))
            self._adviser.dtype = next(iter(self._dtypes))
        try:
            args, kwargs = self._fresh((args, kwargs))
            return self._model(*args, **kwargs)
        except (TypeError, AttributeError) as error:
            if not self._whole or self._logits.shape is not None:
                raise
            raise mistakes.unknown_fields(args[0], self._names, error) from error
        except RuntimeError as error:
            # Inputs are rounded to the model's dtype only if it cannot take them as they are.
            if self._casts or len(self._dtypes) > 1 or "type" not in str(error).lower():
                raise
        self._casts = True
        return self._call(example)

    def forward(self, example: Example) -> Tensor:
        """The logits: a field of that name, or else the one tensor that is not a scalar."""
        output = self._call(example)
        found = tensors_in(output, "")
        if not isinstance(output, Tensor):
            found = {code: x for code, x in found.items() if x.ndim and x.is_floating_point()}
        named = len(found) == 1 and (not isinstance(output, Mapping) or "logits" in output)
        if named:
            ((code, logits),) = found.items()
            self._logits = Output(code, tuple(logits.shape))
            return logits
        call = self._adviser.call()
        cause = f"The model returns a {type(output).__name__} in which no one tensor is the logits."
        if not found:
            raise ValueError(f"{cause} Pass distribution= or log_likelihood=.")
        choices = [(advice.CLASSES, Output(call + k, tuple(x.shape))) for k, x in found.items()][:4]
        heads = isinstance(output, list | tuple) and all(torch.is_tensor(x) for x in output)
        if heads and len({x.shape[:-1] for x in output}) == 1 and all(x.ndim > 1 for x in output):
            joined = advice.CLASSES._replace(when="heads that share one softmax")
            shape = *output[0].shape[:-1], sum(x.shape[-1] for x in output)
            choices.append((joined, Output(f"torch.cat(list({call}), -1)", shape)))
        raise self._adviser.refusal(cause, *choices)


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) and not isinstance(value, PackedSequence)

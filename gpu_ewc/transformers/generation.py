"""Text that a causal language model writes itself."""

import itertools
from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm.auto import tqdm

from gpu_ewc import _settings
from gpu_ewc._compat.transformers import CACHE_NAMES
from gpu_ewc.torch import _model
from gpu_ewc.torch._distributed import Ranks, compute_device
from gpu_ewc.torch.fisher.evaluation import predicting
from gpu_ewc.torch.fisher.interface import argument_names
from gpu_ewc.torch.fisher.padding import IGNORED

_MARK = "QUESTION"


def generated_batches(
    model: Any,
    samples: int = 128,
    length: int = 128,
    *,
    prompts: Sequence[Any] | None = None,
    tokenizer: Any = None,
    batch_size: int = 16,
    start_token: int | None = None,
    generator: torch.Generator | None = None,
) -> list[dict[str, Tensor]]:
    """Batches of text that a causal language model writes itself, for `EWC.consolidate`.

    Tokens follow the model's plain distribution, and a row stops where its text ends.

    Parameters
    ----------
    model : transformers.PreTrainedModel
    samples : int
        The number of rows.
    length : int
        The most tokens in a row, counted from the last one of its prompt.
    prompts : list, optional
        Rows start with these in turn. Each is a text, a list of chat messages or a list of tokens.
    tokenizer : transformers.PreTrainedTokenizerBase or processor, optional
        If it has a chat template, a text is a user's message, and the model answers it. With no
        prompts the model then writes that message as well, in at most a third of `length`.
    batch_size : int
    start_token : int, optional
        The prompt where there is no other. By default the model's BOS, or else its EOS.
    generator : torch.Generator, optional
        The source of randomness.

    Returns
    -------
    list of dict
        Batches with "input_ids", "attention_mask" and "labels", on the host. Only the tokens that
        the model has written are labelled.

    Raises
    ------
    TypeError
        If the model is not a causal language model, or text prompts come with no tokenizer.
    ValueError
        If there is no token to start with, or the model has too few positions.

    Examples
    --------
    >>> from transformers import GPT2Config, GPT2LMHeadModel
    >>> model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=4, n_head=1))
    >>> [batch["input_ids"].shape for batch in generated_batches(model, 3, 5, batch_size=2)]
    [torch.Size([2, 5]), torch.Size([1, 5])]
    """
    samples, length = _settings.count("samples", samples, 1), _settings.count("length", length, 2)
    batch_size, model = _settings.count("batch_size", batch_size, 1), _model.unwrap(model)
    if not getattr(model, "can_generate", bool)() or model.config.is_encoder_decoder:
        raise TypeError(
            f"{type(model).__name__} is not a causal language model, so it cannot write its own "
            "old data. Consolidate on batches of that data."
        )
    config, tokenizer = model.config.get_text_config(), getattr(tokenizer, "tokenizer", tokenizer)
    owners = config, getattr(model, "generation_config", None), tokenizer
    ends = {token for owner in owners for token in _listed(getattr(owner, "eos_token_id", None))}
    bridge: list[int] = []
    if prompts is not None:
        if isinstance(prompts, str | Mapping) or not len(prompts):
            raise TypeError("prompts must be a list of one or more. Put a single one in a list.")
        starts = [_tokens(prompt, tokenizer) for prompt in itertools.islice(prompts, samples)]
    elif start_token is None and getattr(tokenizer, "chat_template", None):
        opening, _, closing = _chat([{"role": "user", "content": _MARK}], tokenizer).partition(
            _MARK
        )
        first, bridge = (tokenizer.encode(x, add_special_tokens=False) for x in (opening, closing))
        starts = [first]
    else:
        named = start_token, *(getattr(config, f"{x}_token_id", None) for x in ("bos", "eos"))
        starts = [[token for each in named for token in _listed(each)][:1]]
    if not all(starts):
        raise ValueError("There is no token to start with. Pass start_token, or longer prompts.")
    longest = max(map(len, starts)) + length - 1
    if longest > (limit := getattr(config, "max_position_embeddings", longest)):
        raise ValueError(f"A row may take {longest} tokens, but the model has {limit} positions.")
    rows = [_Row(starts[i % len(starts)], length, bridge, ends) for i in range(samples)]
    parts = _batched(rows, batch_size, length)
    # Under FSDP2 every rank has to write as many batches.
    spare = max(Ranks.sharding(model).gathered(len(parts))) - len(parts)
    extra = [[_Row(starts[0], 2, [], ends)] for _ in range(spare)]
    if generator is None:
        generator = torch.Generator().manual_seed(int(torch.randint(2**62, (), device="cpu")))
    with predicting(model):
        for part in tqdm(parts + extra, "Generating", leave=False, delay=3):
            _write(model, part, generator)
    return list(map(_collated, parts))


def _listed(tokens: Any) -> list[int]:
    return [] if tokens is None else [*tokens] if isinstance(tokens, list | tuple) else [tokens]


def _chat(messages: Any, tokenizer: Any) -> str:
    return str(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True))


def _tokens(prompt: Any, tokenizer: Any) -> list[int]:
    if not (isinstance(prompt, str) or any(isinstance(item, Mapping) for item in prompt)):
        return list(map(int, prompt))
    if tokenizer is None:
        raise TypeError("Prompts that are texts or messages need tokenizer=.")
    if not isinstance(prompt, str) or tokenizer.chat_template:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        return list(tokenizer.encode(_chat(messages, tokenizer), add_special_tokens=False))
    tokens = list(tokenizer.encode(prompt))
    return tokens[:-1] if tokens[-1:] == [tokenizer.eos_token_id] else tokens


class _Row:
    """`bridge` leads from the end of a user's message, which the model writes, to the answer."""

    def __init__(self, start: list[int], length: int, bridge: list[int], ends: set[int]) -> None:
        self.ids, self.labels, self.given = list[int](), list[int](), deque(start)
        self.most, self.is_done = len(start) + length - 1, False
        self._bridge, self._ends, self._cut = bridge, ends, len(start) + length // 3

    def add(self, drawn: int) -> None:
        if self._bridge and not self.given:
            closes = drawn in self._ends or drawn == self._bridge[0]
            if closes or len(self.ids) >= self._cut:
                self.given, self._bridge = deque(self._bridge), []
        label = IGNORED if self.given else drawn
        self.ids.append(self.given.popleft() if self.given else drawn)
        self.labels.append(label)
        self.is_done = label in self._ends or len(self.ids) == self.most


def _batched(rows: list[_Row], size: int, length: int) -> list[list[_Row]]:
    """The rows of a batch advance together, so those with prompts of like length go together."""
    parts: list[list[_Row]] = []
    for row in sorted(rows, key=lambda row: row.most):
        if not parts or len(parts[-1]) == size or row.most > parts[-1][0].most + length:
            parts.append([])
        parts[-1].append(row)
    return parts


def _write(model: Any, rows: list[_Row], generator: torch.Generator) -> None:
    """All rows start at position 0, so that no model needs to be told of padding."""
    device, ranks = compute_device(model), Ranks.sharding(model)
    for _, row in itertools.product(range(min(len(row.given) for row in rows)), rows):
        row.add(IGNORED)
    ids, cache = torch.tensor([row.ids for row in rows], device=device), dict[str, Any]()
    names, _ = argument_names(_model.without_peft(model))
    last = {"logits_to_keep": 1} if "logits_to_keep" in names else {}
    # Under FSDP2 every rank has to take part in every pass.
    while not all(ranks.gathered(is_done := all(row.is_done for row in rows))):
        if is_done:
            model(ids[:1, :1], use_cache=False)
            continue
        output = model(ids[:, -1:] if cache else ids, use_cache=True, **last, **cache)
        cache = next(({name: output[name]} for name in CACHE_NAMES if name in output), {})
        below = output.logits[:, -1].softmax(1, dtype=torch.float32).cumsum(1)
        noise = torch.rand(len(rows), 1, generator=generator, device=generator.device).to(below)
        drawn = torch.searchsorted(below, noise * below[:, -1:], right=True)
        for row, (token,) in zip(rows, drawn.clamp(max=below.shape[1] - 1).tolist()):
            if not row.is_done:
                row.add(token)
        ids = torch.cat([ids, ids.new_tensor([row.ids[-1:] for row in rows])], 1)


def _collated(rows: list[_Row]) -> dict[str, Tensor]:
    def padded(lists: list[list[int]], value: int) -> Tensor:
        return pad_sequence([torch.tensor(x, device="cpu") for x in lists], True, value)

    return {
        "input_ids": padded([row.ids for row in rows], 0),
        "attention_mask": padded([[1] * len(row.ids) for row in rows], 0),
        "labels": padded([row.labels for row in rows], IGNORED),
    }

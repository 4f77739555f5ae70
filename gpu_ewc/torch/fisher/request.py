"""What every estimate begins and ends with: the checks of its options and its result."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset
from tqdm.auto import tqdm

from gpu_ewc import _settings
from gpu_ewc.torch import _distributed, _model
from gpu_ewc.torch.fisher.batches import to_device
from gpu_ewc.torch.fisher.evaluation import evaluating
from gpu_ewc.torch.fisher.likelihood import KINDS
from gpu_ewc.torch.fisher.objective import Objective, OfDistribution, OfLogits, OfValues


class Request(NamedTuple):
    objective: Objective
    batches: Iterable[Any]
    #: The most samples to take.
    most: int | None
    #: The process group of the model's DDP wrapper, if it has one.
    replicas: Any

    @contextlib.contextmanager
    def running(
        self, targets: Mapping[str, nn.Parameter], progress: bool
    ) -> Iterator[Iterator[Any]]:
        """Put the model into the state for an estimate, and give the batches on its device."""
        model = self.objective.model
        bar = tqdm(self.batches, "Fisher", leave=False, unit="batch", delay=3, disable=not progress)
        with bar, evaluating(model, targets.values()):
            device = _distributed.compute_device(model)
            yield (to_device(batch, device) for batch in bar)

    def kind_of(self, kinds: Iterable[set[str]]) -> str:
        """For the result's `info`, from the kinds that each rank has used."""
        custom = isinstance(self.objective, OfValues)
        return "log_likelihood" if custom else " + ".join(sorted(set[str]().union(*kinds)))


def checked(
    model: nn.Module,
    batches: Iterable[Any],
    kind: str,
    log_likelihood: Any,
    distribution: Any,
    max_samples: int | None,
    generator: torch.Generator | None,
) -> Request:
    _check_options(kind, log_likelihood, distribution)
    if max_samples is not None:
        max_samples = _settings.count("max_samples", max_samples, 1)
    check_batches(batches)
    _distributed.refuse_unsupported(model)
    replicas, model = _distributed.replica_group(model), _model.unwrap(model)
    _distributed.reshard(model)
    objective: Objective
    if log_likelihood is not None:
        objective = OfValues(model, log_likelihood)
    elif distribution is not None:
        objective = OfDistribution(model, kind, generator, distribution)
    else:
        objective = OfLogits(model, kind, generator)
    return Request(objective, batches, max_samples, replicas)


def check_batches(batches: Any) -> None:
    if isinstance(batches, Dataset) and not isinstance(batches, Iterable):
        raise TypeError("batches is a Dataset of samples. Pass DataLoader(dataset, batch_size=32).")
    if isinstance(batches, Tensor | Mapping) or not isinstance(batches, Iterable):
        raise TypeError(
            f"batches must be an iterable of batches, not a {type(batches).__name__}. "
            "Put a single batch in a list."
        )


def _check_options(kind: str, log_likelihood: Any, distribution: Any) -> None:
    _settings.choice("kind", kind, KINDS)
    for name, function in ("log_likelihood", log_likelihood), ("distribution", distribution):
        if function is not None and not callable(function):
            raise TypeError(f"{name} must be a function, not {type(function).__name__}.")
    if log_likelihood is not None and distribution is not None:
        raise TypeError("Give either log_likelihood or distribution, not both.")
    if log_likelihood is not None and kind in ("exact", "sampled"):
        raise ValueError(
            f'kind="{kind}" needs logits or a distribution, but log_likelihood gives values to '
            "square as they are. Leave kind out, or pass distribution= in its place."
        )
    if distribution is not None and kind == "empirical":
        raise ValueError(
            'kind="empirical" needs the data\'s labels, which a distribution does not have. Pass '
            "log_likelihood=, with the distribution's log_prob of the labels."
        )


def check_result(samples: int, largest: Sequence[tuple[str, Tensor]]) -> None:
    """`largest` has names, each with a value that is zero or not finite if its Fisher is."""
    values = map(float, _model.on_host([value for _, value in largest]))
    peaks = list(zip((name for name, _ in largest), values))
    if not samples:
        raise ValueError("batches holds no samples, but a Fisher needs at least one.")
    if name := next((name for name, peak in peaks if not math.isfinite(peak)), None):
        raise ValueError(
            f"The Fisher of {name} is not finite. Look for NaN or infinity in the batches and the "
            "weights, and for overflow in float16."
        )
    if not any(peak for _, peak in peaks):
        raise ValueError(
            "The Fisher is zero everywhere, so it would protect nothing. Every label may be "
            "masked, the graph detached, or the model certain of every answer."
        )

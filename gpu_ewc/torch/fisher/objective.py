"""What is differentiated: a model's logits, or the user's log-likelihood or distribution."""

import abc
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from gpu_ewc.torch._distributed import compute_device, is_under_zero
from gpu_ewc.torch.fisher import batches, likelihood, outputs
from gpu_ewc.torch.fisher.distributions import Prediction
from gpu_ewc.torch.fisher.evaluation import Caches, seeded
from gpu_ewc.torch.fisher.likelihood import Directions
from gpu_ewc.torch.fisher.packing import unpacked
from gpu_ewc.torch.fisher.padding import Example
from gpu_ewc.torch.fisher.reader import Reader

PER_SAMPLE = "per-sample"
UserFunction = Callable[[Any, Any], Any]


class Objective(abc.ABC):
    """An output with one row for each sample, and the vectors to send back from it."""

    #: Whether the batch is the user's business, so that its samples may depend on each other.
    custom = True

    def __init__(self, model: nn.Module, kind: str, generator: torch.Generator | None) -> None:
        self.model, self._kind, self._generator = model, kind, generator
        #: Whether a backward pass may set `.grad`. ZeRO would take that for training.
        self.may_accumulate = not is_under_zero(model)
        self._caches: Caches | None = None
        self._integers: list[Tensor] = []

    def split(self, batch: Any, most: int | None) -> list[Any]:
        """A user's batch as none, one or several. Samples past the first `most` may be left out."""
        return [] if batches.is_empty(batch) else [batch]

    def read(self, batch: Any) -> Any:
        """One of those in the form that the other methods take."""
        return batch

    def may_cut(self, batch: Any, output: Tensor, moves_rows: bool) -> bool:
        """Whether it is safe to try `take`. An index that is out of range is fatal on a GPU."""
        if batches.size_of(batch) != len(output):
            return False
        if output.is_cpu:
            return True
        indexed = moves_rows and batches.may_index_rows(batch, len(output))
        return batches.has_only_rows(batch) and not indexed

    def take(self, batch: Any, rows: list[int]) -> Any:
        """A guess at these samples alone, which the caller has to confirm."""
        return batches.take(batch, rows)

    def _fresh(self, batch: Any) -> Any:
        """Each forward pass starts alike, even if the model keeps a cache or changes its input."""
        self._caches = self._caches or Caches(self.model)
        self._caches.restore()
        self._integers = []
        return batches.map_leaves(self._copy, batch)

    def _copy(self, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            leaf = leaf.clone()
            if not leaf.is_floating_point() and leaf.layout is torch.strided:
                self._integers.append(leaf)
        return leaf

    def is_in_batch(self, ids: Tensor) -> bool:
        """Whether these integers are a view of the batch that the model is running on."""
        memory = ids.untyped_storage().data_ptr()
        return any(x.untyped_storage().data_ptr() == memory for x in self._integers)

    @abc.abstractmethod
    def forward(self, batch: Any) -> Tensor: ...

    @abc.abstractmethod
    def directions(self, batch: Any, output: Tensor) -> Directions:
        """For the latest output."""

    def checked(self, batch: Any) -> Tensor:
        """The output with a graph."""
        output = self.forward(batch)
        if len(output) and not output.requires_grad:
            raise ValueError(
                "The output is detached from every trainable parameter, so the Fisher would be "
                "zero. Look for .detach() or torch.no_grad() in the forward pass."
            )
        return output


def with_sample_axis(output: Tensor, batch: Example) -> Tensor:
    size = batch.size
    if size == 1 and output.ndim == 1 and output.shape != (1,):
        output = output[None]  # The model squeezed the sample's axis away.
    if not output.ndim or size not in (None, len(output)):
        raise ValueError(
            f"The output needs a row for each of the {size} samples, but has shape "
            f"{tuple(output.shape)}. If they lie along another axis, pass distribution= or "
            "log_likelihood=, which take any batch. A Dataset has to go into a DataLoader."
        )
    return output


class OfLogits(Objective):
    custom = False

    def __init__(self, model: nn.Module, kind: str, generator: torch.Generator | None) -> None:
        super().__init__(model, kind, generator)
        self._reader, self._first = Reader(model, self._fresh), True

    def may_cut(self, batch: Example, output: Tensor, moves_rows: bool) -> bool:
        return True

    def split(self, batch: Any, most: int | None) -> list[Any]:
        if (size := batches.size_of(batch)) == 0:
            return []
        if most and size and size > most and batches.has_only_rows(batch):
            batch = batches.take(batch, list(range(most)))
        return unpacked(batch, most, self._reader.takes_mask)

    def read(self, batch: Any) -> Example:
        return self._reader.read(batch)

    def forward(self, batch: Example) -> Tensor:
        return with_sample_axis(self._reader.forward(batch), batch)

    def directions(self, batch: Example, output: Tensor) -> Directions:
        labels, counted = outputs.as_logits(output, batch, self._reader, self._first)
        self._first = False
        return likelihood.of_logits(output, labels, counted, self._kind, self._generator)


class OfValues(Objective):
    def __init__(self, model: nn.Module, log_likelihood: UserFunction) -> None:
        super().__init__(model, "empirical", None)
        self._log_likelihood = log_likelihood

    def forward(self, batch: Any) -> Tensor:
        values = self._log_likelihood(self.model, self._fresh(batch))
        if not isinstance(values, Tensor):
            raise TypeError(f"log_likelihood must return a tensor, not {type(values).__name__}.")
        size = batches.size_of(batch)
        if not values.ndim and size == 1 and batches.has_only_rows(batch):
            return values[None]
        if not values.ndim or values.numel() != len(values):
            raise ValueError(
                f"log_likelihood must return one value for each of the {size or ''} samples, but "
                f'has shape {tuple(values.shape)}. Use reduction="none", and sum within each '
                "sample. For a single one, return shape (1,)."
            )
        return values

    def directions(self, batch: Any, output: Tensor) -> Directions:
        return likelihood.of_values(output)


@dataclass
class _Drawn:
    """A batch, and the labels that were drawn in its first forward pass."""

    batch: Any
    draws: Tensor | None = None


class OfDistribution(Objective):
    def __init__(
        self,
        model: nn.Module,
        kind: str,
        generator: torch.Generator | None,
        distribution: UserFunction,
    ) -> None:
        super().__init__(model, kind, generator)
        self._distribution = distribution
        self._latest: Prediction | None = None
        self._axes = 0  # the most that a batch's distribution has had

    def read(self, batch: Any) -> _Drawn:
        return _Drawn(batch)

    def may_cut(self, batch: _Drawn, output: Tensor, moves_rows: bool) -> bool:
        return super().may_cut(batch.batch, output, moves_rows)

    def take(self, batch: _Drawn, rows: list[int]) -> _Drawn:
        return _Drawn(
            batches.take(batch.batch, rows), None if batch.draws is None else batch.draws[rows]
        )

    def _sample(self, distribution: Any) -> Any:
        """`sample` takes no generator, so ours seeds the global ones for a moment."""
        if (source := self._generator) is None:
            return distribution.sample()
        seed = int(torch.randint(2**62, (), generator=source, device=source.device))
        with seeded(seed, compute_device(self.model)):
            return distribution.sample()

    def forward(self, batch: _Drawn) -> Tensor:
        distribution = self._distribution(self.model, self._fresh(batch.batch))
        self._latest = Prediction(distribution, batch.draws, self._sample)
        batch.draws = self._latest.draws
        return self._latest.output

    def directions(self, batch: _Drawn, output: Tensor) -> Directions:
        assert self._latest
        axes = self._latest.axes
        if axes < self._axes and len(output) > 1 and batches.size_of(batch.batch) == 1:
            raise ValueError(
                f"The batch has one sample, but its distribution has {len(output)}, and fewer axes "
                "than earlier ones. Look for a squeeze() that removes the axis of the samples."
            )
        self._axes = max(self._axes, axes)
        directions, self._latest = self._latest.directions(self._kind, self._generator), None
        return directions

"""Running a model on kept samples, read in the way that the Fisher read them."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gpu_ewc.torch._budget.reference import Logits
from gpu_ewc.torch._distributed import compute_device
from gpu_ewc.torch.fisher import batches, outputs
from gpu_ewc.torch.fisher.objective import with_sample_axis
from gpu_ewc.torch.fisher.packing import unpacked
from gpu_ewc.torch.fisher.padding import Example
from gpu_ewc.torch.fisher.reader import Reader

HOST = torch.device("cpu")


class Reading(NamedTuple):
    """How one task's samples are run."""

    distribution: Callable[[Any, Any], Any] | None
    #: The name of the dtype of the autocast that `consolidate` was called under, if any.
    autocast: str | None

    @classmethod
    def now(cls, model: nn.Module, distribution: Any) -> "Reading":
        kind = compute_device(model).type
        dtype = str(torch.get_autocast_dtype(kind)).removeprefix("torch.")
        return cls(distribution, dtype if torch.is_autocast_enabled(kind) else None)


def copied(batch: Any, device: torch.device) -> Any:
    """One that shares nothing with this batch."""

    def own(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):  # A checkpoint keeps no strides, and they affect rounding.
            own = leaf.detach().to(device, copy=True)
            return own.contiguous() if own.layout is torch.strided else own
        return batches.to_device(copy.deepcopy(leaf), device)

    return batches.map_leaves(own, batch)


class Predictor:
    """Its calls belong inside `evaluation.predicting`."""

    def __init__(self, model: nn.Module) -> None:
        self.model, self.device = model, compute_device(model)

    @functools.cached_property
    def _reader(self) -> Reader:
        return Reader(self.model, functools.partial(copied, device=self.device))

    @contextlib.contextmanager
    def _precision(self, reading: Reading) -> Iterator[None]:
        if reading.autocast is None and not torch.is_autocast_enabled(self.device.type):
            yield
            return
        dtype = getattr(torch, reading.autocast) if reading.autocast else None
        with torch.autocast(self.device.type, dtype, dtype is not None, cache_enabled=False):
            yield

    def read(self, batch: Any, reading: Reading) -> list[Any]:
        """A user's batch as none, one or several of those that `predict` takes, on the host."""
        if reading.distribution:
            return [batch]
        with self._precision(reading):
            parts = unpacked(batches.to_device(batch, self.device), None, self._reader.takes_mask)
            examples = list(map(self._reader.read, parts))
        plain = [(batches.joined(x.kwargs), x.args, x.labels, x.counted) for x in examples]
        return [batches.to_device(each, HOST) for each in plain]

    def predict(self, batch: Any, reading: Reading, counting: bool = False) -> Any:
        """`Logits` or a distribution. With `counting`, logits say which positions count."""
        with self._precision(reading):
            if reading.distribution:
                return reading.distribution(self.model, copied(batch, self.device))
            kwargs, args, labels, counted = batch
            example = Example(args, kwargs, labels, counted)
            logits = with_sample_axis(self._reader.forward(example), example)
        if not counting:
            return Logits(logits)
        return Logits(logits, outputs.as_logits(logits, example, self._reader, False)[1])

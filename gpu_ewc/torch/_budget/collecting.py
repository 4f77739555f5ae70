"""From a task's batches, on their way to the Fisher, to pools in a random order of preference."""

import heapq
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gpu_ewc.torch._budget.pools import Pool, outline, size_in_bytes
from gpu_ewc.torch._budget.predictor import HOST, Predictor, Reading, copied
from gpu_ewc.torch._budget.reference import Reference
from gpu_ewc.torch._distributed import Ranks
from gpu_ewc.torch.fisher import batches, request

#: Its multiples' fractional parts are spread evenly, and follow no period that data could have.
GOLDEN = (5**0.5 - 1) / 2


class Task(NamedTuple):
    batches: list[Any]
    reading: Reading


class Collector:
    """Passes batches on, and copies one or as many as fit, spread over all of them."""

    def __init__(self, data: Iterable[Any], distribution: Any, most_bytes: int) -> None:
        self._data, self._distribution = data, distribution
        self._most = self._room = most_bytes
        self._heap: list[tuple[float, int, int, Any]] = []

    @classmethod
    def of(cls, data: Any, options: dict[str, Any], default: Any, most_bytes: int) -> "Collector":
        """For the arguments of `consolidate`. It removes the `options` that are its alone."""
        distribution = options.get("distribution")
        if data is None:
            raise TypeError(
                "A budget compares predictions on old inputs, and a ready Fisher has none. Give "
                "consolidate the batches, or give EWC an ewc_lambda in place of the budget."
            )
        if options.get("log_likelihood") is not None:
            distribution = options.pop("distribution", default)
            if not callable(distribution):
                raise TypeError(
                    "A budget compares predictions, and log_likelihood gives none. Pass "
                    "distribution= as well or in its place, or give EWC an ewc_lambda."
                )
        request.check_batches(data)
        return cls(data, distribution, most_bytes)

    def __len__(self) -> int:
        return len(self._data)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        lowest = -1.0
        for index, batch in enumerate(self._data):
            if (priority := -index * GOLDEN % 1) > lowest and not batches.is_empty(batch):
                own = copied(batch, HOST)
                heapq.heappush(self._heap, (priority, index, size := size_in_bytes(own), own))
                self._room -= size
                while self._room < 0 and len(self._heap) > 1:
                    lowest, _, size, _ = heapq.heappop(self._heap)
                    self._room += size
            yield batch

    def task(self, model: nn.Module, group: Any) -> Task:
        """With the batches of all ranks, so that they all keep the same samples."""
        ranks = Ranks.sharing(model, group)
        excess = sum(ranks.gathered(self._most - self._room)) / self._most
        count = math.ceil(len(self._heap) / max(1, excess))
        own = sorted(heapq.nlargest(count, self._heap), key=lambda item: item[1])
        found = [batch for each in ranks.gathered([item[3] for item in own]) for batch in each]
        return Task(found, Reading.now(model, self._distribution))


class _Form(NamedTuple):
    """What the first batch of some form has shown."""

    #: Whether the samples lie along the first tensor's first axis, and whether they can run apart.
    in_rows: bool
    divisible: bool
    samples: int
    #: The bytes of inputs and predictions together, for each byte of the inputs.
    growth: float


def pools_of(new: Task, task: int, predictor: Predictor, tolerance: float) -> list[Pool]:
    """Without references. A sample may drift by `tolerance` merely by running in another batch."""
    (data, reading), forms, pools = new, dict[tuple[str, bool], _Form](), []
    for batch in (part for given in data for part in predictor.read(given, reading)):
        size, in_bytes = batches.size_of(batch) or 1, size_in_bytes(batch)
        has_rows = batches.has_only_rows(batch)
        form = forms.get(key := (outline(batch, False), has_rows))
        if form is None or (form.samples == 1 and form.in_rows and size > 1):
            reference = Reference.of(predictor.predict(batch, reading, True))
            in_rows = (samples := len(reference.counts)) == size
            divisible = has_rows and in_rows and size > 1
            divisible = divisible and _divides(batch, reference, predictor, reading, tolerance)
            growth = 1 + size_in_bytes(reference) / max(in_bytes, 1)
            form = forms[key] = _Form(in_rows, divisible, samples, growth)
        samples = size if form.in_rows else form.samples
        tasks = torch.full((samples if form.divisible else 1,), task, device="cpu")
        unit_bytes = in_bytes * form.growth / len(tasks)
        pools.append(Pool(batch, samples, form.divisible, tasks, tasks, unit_bytes))
    sizes = torch.cat([torch.full_like(pool.tasks, pool.unit_samples) for pool in pools])
    order = torch.randperm(len(sizes), generator=torch.Generator().manual_seed(task), device="cpu")
    places = torch.empty_like(sizes).index_put_((order,), sizes[order].cumsum(0) - sizes[order])
    parts = places.split([len(pool.tasks) for pool in pools])
    return [pool._replace(places=part) for pool, part in zip(pools, parts)]


def _divides(
    batch: Any, reference: Reference, predictor: Predictor, reading: Reading, tolerance: float
) -> bool:
    """Whether samples give the same predictions alone, and in another order."""
    size = len(reference.counts)

    def zeroed(leaf: Any) -> Any:
        is_vector = isinstance(leaf, Tensor) and leaf.ndim == 1 and not leaf.is_floating_point()
        return torch.zeros_like(leaf) if is_vector else leaf

    # Integers that matter may be lengths, which set the output's shape or have to be sorted. They
    # may also be indices, and one that is out of range is fatal on a GPU.
    rows = torch.arange(size - 1, -1, -1, device="cpu")
    trials = [(batches.map_leaves(zeroed, batch), reference)]
    trials += [(batches.take(batch, x), reference.take(x)) for x in (rows, *rows[:6].split(1))]
    for part, expected in trials:
        try:
            found = expected.divergences(predictor.predict(part, reading), predictor.device)
        except Exception:  # The user's function was never meant for such a batch.
            return False
        if not abs(float(found.sum())) <= tolerance * float(expected.counts.sum()):
            return False
    return True

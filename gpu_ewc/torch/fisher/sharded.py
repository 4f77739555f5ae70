"""The Fisher of a model under FSDP2, where no rank may hold a whole one.

Each rank runs one sample at a time, in step with the others. A hook squares each gathered
parameter's gradient, which by then is the sum over its uses, and the squares are reduced to shards.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gpu_ewc._compat import torch as compat
from gpu_ewc.torch import _distributed
from gpu_ewc.torch._distributed import Ranks, Sharding, local
from gpu_ewc.torch.fisher import batches
from gpu_ewc.torch.fisher.objective import PER_SAMPLE, Objective
from gpu_ewc.torch.fisher.totals import Totals


@contextlib.contextmanager
def gathered(
    model: nn.Module,
    parameters: Mapping[str, nn.Parameter],
    found: Callable[[str, nn.Parameter], None],
) -> Iterator[None]:
    """Call `found` once for each of these parameters, with the whole one that the model runs on."""
    names, seen = {id(p): name for name, p in parameters.items()}, set[str]()

    def look(slots: list[tuple[Any, str, str]], *_: Any) -> None:
        for module, key, name in slots:
            parameter = compat.members(module)[0][key]
            if name not in seen and not Sharding.of(parameter):
                seen.add(name)
                found(name, parameter)

    with contextlib.ExitStack() as stack:
        stack.callback(_distributed.reshard, model)
        for unit in {model, *_distributed.sharded_modules(model)}:
            slots = [
                (module, key, names[id(p)])
                for module in unit.modules()
                for key, p in module.named_parameters(recurse=False)
                if id(p) in names
            ]
            stack.enter_context(unit.register_forward_pre_hook(functools.partial(look, slots)))
        yield


def in_step(
    ranks: Ranks, units: Iterable[Any], done: Callable[[], bool]
) -> Iterator[tuple[Any, bool]]:
    """Each unit, and whether it counts. A rank that has run out takes part with a spare one."""
    units, spare = iter(units), None
    while True:
        with ranks.together():
            unit = None if done() else next(units, None)
        offered = unit if unit is None or (spare is None and ranks.groups) else True
        offered = batches.to_device(offered, torch.device("cpu"))
        if not (offers := [x for x in ranks.gathered(offered) if x is not None]):
            return
        spare = batches.to_device(offers[0], ranks.device) if spare is None else spare
        yield spare if unit is None else unit, unit is not None


class ShardedEstimator:
    def __init__(self, objective: Objective, parameters: Mapping[str, nn.Parameter]) -> None:
        self._objective, self._parameters = objective, parameters
        self.shardings = _distributed.shardings_of(parameters)
        self.ranks = Ranks.sharding(objective.model)
        self.totals = Totals({name: local(p.detach()) for name, p in parameters.items()})
        self.samples = 0
        self.kinds: set[str] = set()
        self.touched: set[str] = set()
        self.routes = {name: {PER_SAMPLE} for name in parameters}

    def _square(self, name: str, gradient: Tensor) -> None:
        square = gradient.to(self.totals.sums[name].dtype).square().contiguous()
        if name in self.shardings:
            square = self.shardings[name].part_of_sum(square, everywhere=True)
        else:
            for group in self.ranks.groups:
                dist.all_reduce(square, group=group)
        self.totals.sums[name] += square.to(self.totals.sums[name].device)

    @contextlib.contextmanager
    def _hooked(self) -> Iterator[None]:
        hooked = set[str]()

        def hook(name: str, parameter: nn.Parameter) -> None:
            hooked.add(name)
            stack.enter_context(parameter.register_hook(functools.partial(self._square, name)))

        with contextlib.ExitStack() as stack:
            stack.enter_context(gathered(self._objective.model, self._parameters, hook))
            yield
        if missed := [name for name in self.shardings if name not in hooked and self._graded(name)]:
            raise TypeError(f"{missed[0]} uses tensor parallelism, which is not supported.")

    def _graded(self, name: str) -> bool:
        return self._parameters[name].grad is not None

    def run(self, data: Iterable[Any], most: int | None = None) -> None:
        units = in_step(self.ranks, self._units(data, most), lambda: self.samples == most)
        with self._hooked():
            for unit, counts in units:
                self._add(unit, most and most - self.samples if counts else 0)

    def _units(self, data: Iterable[Any], most: int | None) -> Iterator[Any]:
        """Single samples where a batch can safely be cut, and otherwise whole batches."""
        for given in data:
            for batch in self._objective.split(given, most and most - self.samples):
                size = batches.size_of(batch)
                if size is None or self._objective.custom or not batches.has_only_rows(batch):
                    yield batch
                else:
                    yield from (batches.take(batch, [i]) for i in range(size))

    def _add(self, unit: Any, room: int | None) -> None:
        objective = self._objective
        unit = objective.read(unit)
        with self.ranks.together():
            output = objective.checked(unit)
            directions = objective.directions(unit, output)
        samples = len(output) if room is None else min(len(output), room)
        count = directions.passes * samples
        for turn in range(max(1, *self.ranks.gathered(count))):
            if turn:  # FSDP2 has freed the parameters that a second backward pass would need.
                output = objective.checked(unit)
            vector = torch.zeros_like(output)
            if turn < count:
                i, k = divmod(turn, directions.passes)
                vector[i : i + 1] = directions.get(k, slice(i, i + 1))
            output.backward(vector)
            self.totals.count_pass()
        self.samples += samples
        self.kinds |= {directions.kind} if samples else set()

"""The Fisher of a model under FSDP2, where no rank may hold a whole one.

Each rank runs one sample at a time, in step with the others. A hook squares each gathered
parameter's gradient, which by then is the sum over its uses, and the squares are reduced to shards.
"""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping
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


class ShardedEstimator:
    def __init__(self, objective: Objective, parameters: Mapping[str, nn.Parameter]) -> None:
        self._objective, self._parameters = objective, parameters
        self.shardings = _distributed.shardings_of(parameters)
        self.ranks = Ranks.sharding(objective.model)
        self.totals = Totals({name: local(p.detach()) for name, p in parameters.items()})
        self.samples = 0
        self.kinds: set[str] = set()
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
        model, hooked = self._objective.model, set[str]()
        names = {id(p): name for name, p in self._parameters.items()}

        def hook_gathered(slots: list[tuple[Any, str, str]], *_: Any) -> None:
            for module, key, name in slots:
                parameter = compat.members(module)[0][key]
                if name not in hooked and not Sharding.of(parameter):
                    hooked.add(name)
                    stack.enter_context(
                        parameter.register_hook(functools.partial(self._square, name))
                    )

        with contextlib.ExitStack() as stack:
            stack.callback(_distributed.reshard, model)
            for unit in {model, *_distributed.sharded_modules(model)}:
                slots = [
                    (module, key, names[id(p)])
                    for module in unit.modules()
                    for key, p in module.named_parameters(recurse=False)
                    if id(p) in names
                ]
                hook = functools.partial(hook_gathered, slots)
                stack.enter_context(unit.register_forward_pre_hook(hook))
            yield
        if missed := [name for name in self.shardings if name not in hooked and self._graded(name)]:
            raise TypeError(f"{missed[0]} uses tensor parallelism, which is not supported.")

    def _graded(self, name: str) -> bool:
        return self._parameters[name].grad is not None

    def run(self, data: Iterable[Any]) -> None:
        samples, device = _one_by_one(data), self.ranks.device
        spare: Any = None
        with self._hooked():
            while True:
                with self.ranks.together():
                    sample = next(samples, None)
                # A rank that has run out still takes part, with a sample that counts for nothing.
                offered = sample if sample is None or spare is None else True
                offered = batches.to_device(offered, torch.device("cpu"))
                offers = [x for x in self.ranks.gathered(offered) if x is not None]
                if not offers:
                    return
                spare = batches.to_device(offers[0], device) if spare is None else spare
                self._add(spare if sample is None else sample, sample is not None)

    def _add(self, sample: Any, counts: bool) -> None:
        objective = self._objective
        sample = objective.read(sample)
        output = objective.forward(sample)
        with self.ranks.together():
            output = objective.checked(sample, output)
            directions = objective.directions(sample, output)
        count = directions.passes * counts
        for k in range(max(1, *self.ranks.gathered(count))):
            if k:  # FSDP2 has freed the parameters that a second backward pass would need.
                output = objective.checked(sample, objective.forward(sample))
            output.backward(
                directions.get(k, slice(None)) if k < count else torch.zeros_like(output)
            )
            self.totals.count_pass()
        if counts:
            self.samples += 1
            self.kinds.add(directions.kind)


def _one_by_one(data: Iterable[Any]) -> Iterator[Any]:
    for batch in data:
        size = batches.size_of(batch)
        if size is None:
            raise TypeError(f"Under FSDP2 a batch must hold tensors, not a {type(batch).__name__}.")
        yield from (batches.take(batch, [i]) for i in range(size))

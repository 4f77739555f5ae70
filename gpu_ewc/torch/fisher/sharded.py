"""The diagonal Fisher of a sharded model, where no rank may hold a whole one.

Each rank uses the fast rules on its own batch. When a backward pass leaves a layer, the ranks
reduce that layer's squares to shards. A rank that needs fewer passes than another runs empty ones.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gpu_ewc.torch import _distributed
from gpu_ewc.torch._distributed import Ranks, local, shape_of
from gpu_ewc.torch._model import wide
from gpu_ewc.torch.fisher import batches, lockstep
from gpu_ewc.torch.fisher.estimator import Estimator
from gpu_ewc.torch.fisher.graph import Graph
from gpu_ewc.torch.fisher.likelihood import first_samples
from gpu_ewc.torch.fisher.lockstep import Layer
from gpu_ewc.torch.fisher.objective import PER_SAMPLE, Objective
from gpu_ewc.torch.fisher.rules.site import NestedGradientError
from gpu_ewc.torch.fisher.taps import Watcher
from gpu_ewc.torch.fisher.totals import Totals
from gpu_ewc.torch.fisher.tracing import gradients_of


class _Pending(dict[str, Tensor]):
    """Whole sums that have not been reduced yet. Each appears when it is first used."""

    def __init__(self, make: Callable[[str], Tensor]) -> None:
        self._make = make

    def __missing__(self, name: str) -> Tensor:
        self[name] = self._make(name)
        return self[name]


class ShardedTotals(Totals):
    spans_passes = False

    def __init__(self, parameters: Mapping[str, Tensor], ranks: Ranks) -> None:
        super().__init__({})
        self._parameters, self._ranks = parameters, ranks
        self.shardings = _distributed.shardings_of(parameters)
        self._shards = Totals({name: local(p).detach() for name, p in parameters.items()})
        self._size = sum(total.numel() for total in self._shards.sums.values())
        self.sums = _Pending(self._zeros)

    def _zeros(self, name: str) -> Tensor:
        parameter = self._parameters[name]
        return torch.zeros(shape_of(parameter), dtype=wide(parameter), device=self._ranks.device)

    def reduce(self, names: Iterable[str]) -> None:
        """All ranks have to give the same names."""
        for name in names:
            whole, total = self.sums[name], self._shards.sums[name]
            del self.sums[name]
            if name in self.shardings:
                whole = self.shardings[name].part_of_sum(whole, everywhere=True)
            else:
                for group in self._ranks.groups:
                    dist.all_reduce(whole, group=group)
            total += whole.to(total.device)

    def count_pass(self) -> None:
        self._shards.count_pass()

    def result(self) -> dict[str, Tensor]:
        return self._shards.result()


class ShardedEstimator(Estimator):
    totals: ShardedTotals

    def __init__(self, objective: Objective, parameters: Mapping[str, nn.Parameter]) -> None:
        self.ranks = Ranks.sharding(objective.model)
        super().__init__(objective, parameters, ShardedTotals(parameters, self.ranks))
        self._watcher, self._whole = Watcher({}, objective.is_in_batch, sharded=True), {}
        self._layers = lockstep.layers_of(objective.model, parameters)
        self._taps, self._lookup = True, None
        #: The parameters that the passes now running are for, or None if they square nothing.
        self._squared: set[str] | None = None
        self._entered: list[Layer] = []  # by this backward pass, and not reduced since

    def run(self, data: Iterable[Any], most: int | None = None) -> None:
        split = self._objective.split
        parts = (x for given in data for x in split(given, most and most - self.samples))
        with contextlib.ExitStack() as stack:
            self._rearm = stack.enter_context(lockstep.gathered(self._layers, self._adopt))
            for layer in self._layers[1:]:
                hook = functools.partial(self._watch_for_backward, layer)
                stack.enter_context(layer.module.register_forward_hook(hook))
            for table in (x.module for x in self._layers if type(x.module) is nn.Embedding):
                stack.enter_context(table.register_forward_hook(self._note_lookup, prepend=True))
                stack.enter_context(table.register_forward_hook(self._relay_lookup))
            for part, counts in lockstep.in_step(self.ranks, parts, lambda: self.samples == most):
                room = most and most - self.samples if counts else 0
                try:
                    self._add(part, room)
                except NestedGradientError:  # Taps would hide the second-order terms.
                    self._watcher, self._taps = Watcher({}, self._objective.is_in_batch), False
                    self._add(part, room)

    def _adopt(self, name: str, parameter: nn.Parameter) -> None:
        self._whole[name] = parameter
        if self._taps:
            self._watcher.adopt(name, parameter)

    def _note_lookup(self, _: nn.Module, __: Any, output: Any) -> None:
        self._lookup = output

    def _relay_lookup(self, _: nn.Module, __: Any, output: Any) -> None:
        self._watcher.relay(self._lookup, output)
        self._lookup = None

    # ---- Passes

    def _watch_for_backward(self, layer: Layer, _: Any, __: Any, output: Any) -> None:
        if outputs := [x for x in batches.leaves(output) if isinstance(x, Tensor) and x.grad_fn]:
            hook = functools.partial(self._enter, layer)
            torch.autograd.graph.register_multi_grad_hook(outputs, hook, mode="any")

    def _enter(self, layer: Layer, _: Any) -> None:
        """The layers that the backward pass was in before are done, unless they hold this one."""
        if self._squared is None:
            return
        done = [x for x in self._entered if x.module not in layer.outer]
        self._entered = [*(x for x in self._entered if x.module in layer.outer), layer]
        for each in done:
            self.totals.reduce(name for name in each.names if name in self._squared)

    def _pass(
        self,
        output: Tensor,
        inputs: Sequence[Tensor],
        reentrant: bool,
        vector: Tensor | None,
        squared: Iterable[str] | None = None,
    ) -> bool:
        """Run one backward pass if any rank has a `vector`, and say whether one had."""
        own = vector is not None, squared and set(squared), set(self.totals.sums)
        wanted, names, pending = zip(*self.ranks.gathered(own))
        self.totals.reduce(sorted(set().union(*pending)))
        if any(wanted):
            self._squared, self._entered = set().union(*filter(None, names)), []
            vector = torch.zeros_like(output) if vector is None else vector
            self._rearm()
            gradients_of(output, vector, inputs, reentrant, True)
            self._squared = None
        return any(wanted)

    def _backward(
        self, output: Tensor, graph: Graph, vector: Tensor, retain: bool, squares: bool
    ) -> None:
        squared = self._parameters if squares else None
        self._pass(output, [self._watcher.token], graph.opaque, vector, squared)

    # ---- Batches

    def _add(self, part: Any, room: int | None) -> None:
        objective, watcher = self._objective, self._watcher
        with self.ranks.together():
            batch = objective.read(part)
        with watcher.watching():
            with self.ranks.together():
                output = objective.checked(batch)
                count = len(output) if room is None else min(len(output), room)
                directions = objective.directions(batch, output)
            graph = Graph.of(output, objective.may_accumulate)
            slow = {name for name, p in self._whole.items() if id(p) in graph.leaves}
            self._require_all_seen(graph)
            if graph.opaque and not watcher.shapes:
                slow = set(self._whole)
            if count and directions.passes and watcher.shapes:
                directions = first_samples(directions, count, len(output))
                slow = self._add_fast(output, graph, directions, slow)
            watcher.listener = lambda *_: None
            while self._pass(output, [watcher.token], graph.opaque, None):
                pass
        output = output.detach()
        self._checked_one = self._checked_one or self._independence.check_in_step(
            self.ranks, batch, output
        )
        slow = slow if count else set()
        if everywhere := set().union(*self.ranks.gathered(slow)):
            self._add_alone(part, count, slow, everywhere)
        self.samples += count
        self.kinds |= {directions.kind} if count else set()

    def _require_all_seen(self, graph: Graph) -> None:
        missed = [name for name in self._parameters if name not in self._whole]
        known = {*map(id, self._whole.values()), id(self._watcher.token)}
        if missed and len(self._parameters) == self._trainable and graph.leaves - known:
            raise TypeError(
                f"The model uses parameters outside their module's forward, perhaps {missed[0]}. "
                "Under FSDP2 that is not supported."
            )

    @functools.cached_property
    def _trainable(self) -> int:
        return sum(p.requires_grad for p in self._objective.model.parameters())

    def _add_alone(self, part: Any, count: int, own: set[str], everywhere: set[str]) -> None:
        """The route with no rules: a backward pass for each sample, alone if that is safe."""
        objective, size = self._objective, batches.size_of(part)
        cut = size and not objective.custom and batches.has_only_rows(part)
        units = [batches.take(part, [i]) for i in range(max(count, 1))] if cut else [part]
        inputs = [self._whole[name] for name in sorted(everywhere)]

        def square(name: str, gradient: Tensor) -> Tensor:
            if name in own:
                self.totals.add_one_sample({name: gradient})
                self.routes[name] |= {PER_SAMPLE}
            return gradient.new_zeros(()).expand(gradient.shape)  # so that it is freed

        with contextlib.ExitStack() as stack:
            for name, parameter in zip(sorted(everywhere), inputs):
                stack.enter_context(parameter.register_hook(functools.partial(square, name)))
            for turn in range(max(self.ranks.gathered(len(units) if own else 0))):
                with self.ranks.together():
                    output = objective.checked(unit := objective.read(units[turn % len(units)]))
                    directions = objective.directions(unit, output)
                reentrant = Graph.of(output, objective.may_accumulate).opaque
                rows = min(len(output), count) if own and turn < len(units) else 0
                for i, k in itertools.product(range(rows), range(directions.passes)):
                    vector = torch.zeros_like(output)
                    vector[i : i + 1] = directions.get(k, slice(i, i + 1))
                    self._pass(output, inputs, reentrant, vector, own)
                    self.totals.count_pass()
                while self._pass(output, inputs, reentrant, None):
                    pass

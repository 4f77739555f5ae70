"""One batch at a time: each tap's rows go into the sums, with no need to know whose they are."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gpu_ewc._compat.torch import without_subclass_hooks
from gpu_ewc.torch import _distributed, _quantised
from gpu_ewc.torch._distributed import Ranks
from gpu_ewc.torch.fisher import lockstep
from gpu_ewc.torch.fisher.arrangement import leading
from gpu_ewc.torch.fisher.estimator import Estimator
from gpu_ewc.torch.fisher.graph import Graph
from gpu_ewc.torch.fisher.independence import Independence, precision_of
from gpu_ewc.torch.fisher.kronecker.sums import Sums
from gpu_ewc.torch.fisher.likelihood import Directions, first_samples
from gpu_ewc.torch.fisher.objective import Objective
from gpu_ewc.torch.fisher.rules.site import NestedGradientError
from gpu_ewc.torch.fisher.sharded import ShardedEstimator
from gpu_ewc.torch.fisher.taps import Tapped, Watcher
from gpu_ewc.torch.fisher.tracing import gradients_of


def _reached(tapped: Tapped, delta: Tensor) -> Tensor:
    """Whether each row has a gradient, as [rows, 1], or for a convolution as [rows, positions]."""
    reached = leading(delta != 0, tapped.rows)
    rows = reached.shape[: len(tapped.rows)].numel()
    if tapped.rule == "convolution":
        return reached.reshape(rows, reached.shape[len(tapped.rows)], -1).any(1)
    return reached.reshape(rows, -1).any(1, keepdim=True)


class KroneckerEstimator:
    """Parameters that the taps do not serve directly are odd, and get a per-sample diagonal."""

    def __init__(
        self, objective: Objective, parameters: Mapping[str, nn.Parameter], sums: Sums
    ) -> None:
        self._objective, self._parameters, self._sums = objective, parameters, sums
        self._ranks = Ranks.sharding(objective.model)
        self._watcher = Watcher(parameters, objective.is_in_batch)
        self._names = {id(p): name for name, p in parameters.items()}
        self._odd: set[str] = set()
        self._for_odd: dict[frozenset[str], Estimator] = {}
        self._checked = objective.custom
        self._rearm: Callable[[], None] = lambda: None
        self._signs = torch.Generator().manual_seed(
            dist.get_rank() if _distributed.is_running() else 0
        )
        self.samples = self.predictions = 0
        self.kinds: set[str] = set()

    def run(self, data: Iterable[Any], most: int | None) -> None:
        objective = self._objective

        def parts() -> Iterable[Any]:
            for given in data:
                yield from objective.split(given, most and most - self.samples)

        with contextlib.ExitStack() as stack:
            stack.enter_context(_quantised.tapped(objective.model, self._names, self._watcher.tap))
            if self._ranks.groups:
                layers = lockstep.layers_of(objective.model, self._parameters)
                self._rearm = stack.enter_context(lockstep.gathered(layers, self._adopt))
            for part, counts in lockstep.in_step(
                self._ranks, parts(), lambda: self.samples == most
            ):
                self._add(part, most and most - self.samples if counts else 0)

    def _adopt(self, name: str, parameter: nn.Parameter) -> None:
        self._names[id(parameter)] = name
        self._watcher.adopt(name, parameter)

    def _add(self, part: Any, room: int | None) -> None:
        objective, watcher = self._objective, self._watcher
        with self._ranks.together():
            batch = objective.read(part)
        try:
            with watcher.watching():
                with self._ranks.together():
                    output = objective.checked(batch)
                    count = len(output) if room is None else min(len(output), room)
                    directions = objective.directions(batch, output) if len(output) else None
                self._send(output, directions and first_samples(directions, count, len(output)))
        except NestedGradientError:  # Taps would hide the second-order terms.
            self._odd, self._watcher = set(self._parameters), Watcher({}, objective.is_in_batch)
            return self._add(part, room)
        if not self._checked:
            self._checked = self._check_independence(batch, output.detach())
        if directions and count:
            self.samples += count
            self.predictions += sum(directions.predictions[:count])
            self.kinds.add(directions.kind)
        return self._add_odd([part] if count else [], count)

    def _check_independence(self, batch: Any, output: Tensor) -> bool:
        """Returns whether this batch has settled it."""
        model = self._objective.model
        precision = precision_of(model, self._watcher.dtypes)
        independence = Independence(self._objective, _distributed.compute_device(model), precision)
        if self._ranks.groups:
            return independence.check_in_step(self._ranks, batch, output)
        if len(output) > 1:
            independence.can_split(batch, output)
        return len(output) > 1

    def _send(self, output: Tensor, directions: Directions | None) -> None:
        watcher, graph, passes = (
            self._watcher,
            Graph.of(output, self._objective.may_accumulate),
            directions.passes if directions else 0,
        )
        self._odd |= watcher.computed | {self._names[x] for x in graph.leaves if x in self._names}
        self._odd = set().union(*self._ranks.gathered(self._odd))
        for parameter in self._parameters.values() if graph.opaque else ():
            parameter.grad = None
        live: dict[tuple[str, int], Tensor] = {}

        def listen(tapped: Tapped, delta: Tensor, saved: Tensor | None) -> None:
            seen[tapped.names[0]] += 1
            if turn < passes and delta.numel():
                # Rows that no gradient reaches in any pass, such as padding, are left out.
                reached = _reached(tapped, delta)
                key = tapped.names[0], seen[tapped.names[0]]
                live[key] = reached = reached | live.get(key, False)
                counted = reached if turn + 1 == passes else None
                with without_subclass_hooks():
                    self._sums.add(tapped, delta, saved, counted, self._odd | watcher.computed)

        watcher.listener = listen
        for turn in range(turns := max(bool(self._ranks.groups), *self._ranks.gathered(passes))):
            seen = Counter[str]()
            real = directions and turn < passes
            vector = (
                directions.get(turn, slice(None))
                if directions and real
                else torch.zeros_like(output)
            )
            if directions and real and directions.kind != "sampled":
                vector = self._with_random_signs(vector)
            self._rearm()
            gradients_of(output, vector, [watcher.token], graph.opaque, turn + 1 < turns)
        # Uses inside a reentrant checkpoint are not in the graph until the backward pass.
        self._odd |= watcher.computed | {
            n for n, p in self._parameters.items() if p.grad is not None
        }

    def _with_random_signs(self, vector: Tensor) -> Tensor:
        """A row that samples share gets the sum of their gradients, whose cross terms then cancel.

        Any other row's square stays as it is.
        """
        signs = torch.randint(2, (len(vector),), generator=self._signs, device="cpu") * 2 - 1
        return vector * signs.to(vector).view(-1, *[1] * (vector.ndim - 1))

    def _add_odd(self, data: list[Any], count: int) -> None:
        if not (odd := frozenset().union(*self._ranks.gathered(self._odd))):
            return
        if odd not in self._for_odd:
            kind = ShardedEstimator if self._ranks.groups else Estimator
            parameters = {name: p for name, p in self._parameters.items() if name in odd}
            self._for_odd[odd] = kind(self._objective, parameters)
        estimator = self._for_odd[odd]
        estimator.run(data, estimator.samples + count)

    def diagonal(self, ranks: Ranks) -> dict[str, Tensor]:
        """The whole sums of squares, over all ranks."""
        own = {name: [total] for name, total in self._sums.diagonal.items()}
        for estimator in self._for_odd.values():
            for name, total in estimator.totals.result().items():
                if isinstance(estimator, ShardedEstimator):  # Every rank has added to these.
                    sharding = estimator.totals.shardings.get(name)
                    total = sharding.whole(total) if sharding else total
                    total = total / len(ranks.gathered(None))
                own.setdefault(name, []).append(total)
        result = {}
        for name in sorted({name for each in ranks.gathered(list(own)) for name in each}):
            parts = [x.cpu() if ranks.groups else x for x in own.get(name, ())]
            result[name] = torch.stack([x for each in ranks.gathered(parts) for x in each]).sum(0)
        return result

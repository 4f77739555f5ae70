"""One batch at a time: fast rules where they are shown to hold, and samples alone for the rest."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import CheckpointError

from gpu_ewc._compat.torch import no_autocast, without_subclass_hooks
from gpu_ewc.torch._distributed import compute_device
from gpu_ewc.torch.fisher import per_sample
from gpu_ewc.torch.fisher.arrangement import Placement
from gpu_ewc.torch.fisher.graph import Graph
from gpu_ewc.torch.fisher.independence import Independence, precision_of
from gpu_ewc.torch.fisher.likelihood import Directions, first_samples
from gpu_ewc.torch.fisher.objective import PER_SAMPLE, Objective
from gpu_ewc.torch.fisher.ownership import Watermark
from gpu_ewc.torch.fisher.per_sample import Loop
from gpu_ewc.torch.fisher.rules.site import NestedGradientError
from gpu_ewc.torch.fisher.squaring import Squaring
from gpu_ewc.torch.fisher.taps import Watcher
from gpu_ewc.torch.fisher.totals import Totals
from gpu_ewc.torch.fisher.tracing import Key, Tracing, gradients_of


class _Proof(NamedTuple):
    """Where the samples were in earlier batches of one kind, and the most rows those had."""

    placements: dict[Key, Placement | None]
    rows: list[int]


class Estimator:
    """Sums squared per-sample gradients over batches."""

    def __init__(
        self,
        objective: Objective,
        parameters: Mapping[str, nn.Parameter],
        totals: Totals | None = None,
    ) -> None:
        self._objective, self._parameters = objective, parameters
        #: The tensors that the model runs on, which under FSDP2 are others.
        self._whole = dict(parameters)
        self._watcher = Watcher(parameters, objective.is_in_batch)
        self._proofs: dict[Any, _Proof] = {}
        self._can_split: bool | None = None
        self._checked_one = self._ran_alone = False
        #: The last batch's loop, if that served all parameters.
        self._loop: Loop | None = None
        #: Whether any batch has had rows in no regular order. None before the first.
        self._irregular: bool | None = None
        self.totals = totals or Totals(parameters)
        self.samples = 0
        self.kinds: set[str] = set()
        self.routes: dict[str, set[str]] = defaultdict(set)

    @cached_property
    def _precision(self) -> torch.dtype:
        """It is first asked for after a forward pass."""
        return precision_of(self._objective.model, self._watcher.dtypes)

    @cached_property
    def _independence(self) -> Independence:
        return Independence(self._objective, compute_device(self._objective.model), self._precision)

    @property
    def touched(self) -> set[str]:
        return self._watcher.touched

    def run(self, data: Iterable[Any], most: int | None = None) -> None:
        for given in data:
            for part in self._objective.split(given, most and most - self.samples):
                batch, room = self._objective.read(part), most and most - self.samples
                try:
                    self._add(batch, room)
                except NestedGradientError:  # Taps would hide the second-order terms.
                    self._watcher = Watcher({}, self._objective.is_in_batch)
                    self._watcher.touched = set(self._parameters)
                    self._add(batch, room)
                except CheckpointError:  # An offloaded tensor comes back as a plain one.
                    if self.samples or not self._watcher.follows_lookups:
                        raise
                    self._watcher = Watcher(self._parameters, self._objective.is_in_batch, False)
                    self.totals = Totals(self._parameters)
                    self._add(batch, room)
                if self.samples == most:
                    return

    def _add(self, batch: Any, room: int | None) -> None:
        if self._loop and self._add_one_by_one(self._loop, batch, room):
            return
        objective, watcher = self._objective, self._watcher
        with watcher.watching():
            if not len(output := objective.checked(batch)):
                return
            count = min(len(output), room or len(output))
            directions = first_samples(objective.directions(batch, output), count, len(output))
            graph, calls = Graph.of(output, objective.may_accumulate), watcher.calls
            slow = {name for name, p in self._parameters.items() if id(p) in graph.leaves}
            if graph.opaque and not watcher.shapes:
                slow = set(self._parameters)
            # Where the loop has to run anyway, it may as well serve all parameters.
            cheap = len(output) == 1 or per_sample.has_long_samples(batch, len(output))
            loops = bool(slow) and cheap and (len(output) == 1 or self._can_split is not False)
            if directions.passes and watcher.shapes and not loops:
                slow = self._add_fast(output, graph, directions, slow)
            # Only a function that runs the model again in its backward pass needs `backward`.
            reentrant = graph.opaque and (loops or watcher.calls > calls or not watcher.shapes)
        output = output.detach()
        # Only the per-sample route has any use for parts of a batch that is the user's business.
        cut = (slow or not objective.custom) and objective.may_cut(batch, output, not graph.steady)
        if cut and self._can_split is None and len(output) > 1:
            self._can_split = self._independence.can_split(batch, output)
        elif cut and self._can_split is None and not self._checked_one:
            self._checked_one = not self._independence.can_split(batch, output)
        if slow:
            served = {n: p for n, p in self._parameters.items() if loops or n in slow}
            loop = Loop(served, self.totals, reentrant)
            self._add_slow(loop, batch, output, count, directions, bool(cut))
            self._note_routes(loop, slow)
            self._loop = loop if loops else None
        self.samples += count
        self.kinds.add(directions.kind)

    def _note_routes(self, loop: Loop, slow: set[str]) -> None:
        """A parameter that only goes along in the loop keeps the name of its rules."""
        for name in loop.reached:
            rules = None if name in slow else self._watcher.rules.get(name)
            self.routes[name] |= rules or {PER_SAMPLE}

    def _add_one_by_one(self, loop: Loop, batch: Any, room: int | None) -> bool:
        """Leave out the pass over the whole batch, if nothing needs it."""
        objective = self._objective
        if objective.custom or not (size := batch.size):
            return False
        if size > 1 and not (self._can_split and self._ran_alone):
            return False
        if size > 1 and not per_sample.has_one_reading(batch):
            return False
        for row in range(min(size, room or size)):
            output = objective.checked(one := objective.take(batch, [row]) if size > 1 else batch)
            loop.add(output, directions := objective.directions(one, output), 0)
            self.samples += 1
            self.kinds.add(directions.kind)
        self._note_routes(loop, set())
        return True

    def _backward(
        self, output: Tensor, graph: Graph, vector: Tensor, retain: bool, squares: bool
    ) -> None:
        gradients_of(output, vector, [self._watcher.token], graph.opaque, retain)

    def _add_fast(
        self, output: Tensor, graph: Graph, directions: Directions, slow: set[str]
    ) -> set[str]:
        """Use the taps. Returns `slow` and any other parameters that they cannot serve."""
        watcher, samples = self._watcher, len(output)
        tracing = Tracing(watcher, output, graph, slow, partial(self._backward, output, graph))
        # Where the samples lay in an earlier batch still holds if the graph is the same and no
        # axis is longer. Axes of length 1, or of the batch's, could have hidden a second reading,
        # so the same ones have to have those lengths.
        rows = [n for shape in watcher.shapes for n in shape]
        kind = graph.structure, samples, tuple((n == 1, n == samples) for n in rows)
        proof = self._proofs.get(kind) if graph.steady else None
        if proof and all(map(int.__le__, rows, proof.rows)):
            tracing.placements = proof.placements
        elif samples > 1 or graph.opaque:
            self._prove(tracing, output, directions, graph)
            proof = None
        squaring = Squaring(tracing, self.totals, self._whole, directions.passes > 1)
        for k in range(directions.passes):
            tracing.send(directions.get(k, slice(None)), squaring, k + 1 < directions.passes)
            with no_autocast(), without_subclass_hooks():
                squaring.finish()
                if k + 1 == directions.passes:
                    self.totals.flush()
            self.totals.count_pass()
        if not proof and graph.steady and tracing.conclusive and samples > 1:
            if len(self._proofs) > 1000:
                self._proofs.clear()
            self._proofs[kind] = _Proof(tracing.placements, rows)
        for name in squaring.reached:
            self.routes[name] |= watcher.rules[name]
        watcher.common |= tracing.shared
        self._irregular = bool(self._irregular) or tracing.irregular
        return tracing.slow

    def _prove(
        self, tracing: Tracing, output: Tensor, directions: Directions, graph: Graph
    ) -> None:
        if directions.passes == 1:
            vector = directions.get(0, slice(None))
        else:  # One direction may be zero where a later one is not, so a mixture is tested.
            weights = torch.linspace(1, 2, directions.passes).sqrt().tolist()
            vector = torch.zeros_like(output)
            for k, weight in enumerate(weights):
                vector.add_(directions.get(k, slice(None)), alpha=weight)
        for parameter in self._parameters.values() if graph.opaque else ():
            parameter.grad = None
        watermark = Watermark(output, self._precision, not graph.steady)
        regular = graph.steady or self._irregular is False
        tracing.mark(vector, watermark, 1 if regular else watermark.depth)
        if graph.opaque:  # Uses with no rule inside a checkpoint are not in the graph until now.
            tracing.slow |= {name for name, p in self._parameters.items() if p.grad is not None}
        # Judging taps in the pass that uses them saves a pass, but waits for a GPU at each one.
        if directions.passes > 1 or not output.is_cpu:
            tracing.compare(vector)

    def _add_slow(
        self,
        loop: Loop,
        batch: Any,
        together: Tensor,
        count: int,
        directions: Directions,
        cut: bool,
    ) -> None:
        """Each sample runs alone if it can, and otherwise as one row of the batch."""
        objective, done = self._objective, 0
        if cut and self._can_split:
            alone = per_sample.outputs_alone(objective, self._independence, batch, together, count)
            for done, output in enumerate(alone, 1):
                loop.add(output, directions, done - 1)
            self._ran_alone = done == count
        if done < count:
            whole = objective.checked(batch)
            for row in range(done, count):
                loop.add(whole[row : row + 1], directions, row, retain=True)

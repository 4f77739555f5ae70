"""One batch at a time: fast rules where they are shown to hold, and samples alone for the rest."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gpu_ewc._compat.torch import no_autocast
from gpu_ewc.torch._distributed import compute_device
from gpu_ewc.torch._model import on_host
from gpu_ewc.torch.fisher import ownership
from gpu_ewc.torch.fisher.graph import Graph
from gpu_ewc.torch.fisher.independence import Independence, precision_of
from gpu_ewc.torch.fisher.likelihood import Directions, first_samples
from gpu_ewc.torch.fisher.objective import PER_SAMPLE, Objective
from gpu_ewc.torch.fisher.ownership import Placement, Watermark
from gpu_ewc.torch.fisher.taps import NestedGradientError, Tapped, Watcher
from gpu_ewc.torch.fisher.terms import Outer, Term
from gpu_ewc.torch.fisher.totals import Totals

#: A tap is known by its first parameter, and by how often that one has come up in this pass.
_Key = tuple[str, int]


def gradients_of(
    output: Tensor, vector: Tensor, inputs: Sequence[Tensor], reentrant: bool, retain: bool
) -> Sequence[Tensor | None]:
    if not reentrant:
        return torch.autograd.grad(output, inputs, vector, retain_graph=retain, allow_unused=True)
    for leaf in inputs:
        leaf.grad = None
    output.backward(vector, retain_graph=retain)
    return [leaf.grad for leaf in inputs]


class _Proof(NamedTuple):
    """Where the samples were in earlier batches of one kind, and the most rows those had."""

    placements: dict[_Key, Placement | None]
    rows: list[int]


class _Backward:
    """The backward passes of one batch through its taps."""

    def __init__(self, watcher: Watcher, output: Tensor, graph: Graph, totals: Totals) -> None:
        self._watcher, self._output, self._graph, self._totals = watcher, output, graph, totals
        self._uses = watcher.counts.copy()
        self.placements: dict[_Key, Placement | None] = {}
        self.conclusive = True
        self.slow: set[str] = set()
        self.rules: dict[str, set[str]] = defaultdict(set)
        self._marks: tuple[Watermark, dict[_Key, Tensor]] | None = None

    def _run(self, vector: Tensor, listener: Callable[..., None], retain: bool) -> None:
        seen: Counter[str] = Counter()

        def listen(tapped: Tapped, delta: Tensor, saved: Tensor | None) -> None:
            name = tapped.makers[0][0]
            seen[name] += 1
            if delta.numel():
                listener((name, seen[name]), tapped, delta, saved)

        self._watcher.listener = listen
        gradients_of(self._output, vector, [self._watcher.token], self._graph.opaque, retain)

    def mark(self, vector: Tensor, watermark: Watermark) -> None:
        """Run the watermarked pass. The next one, with the same vector, is compared with it."""
        marks: dict[_Key, Tensor] = {}
        uses: Counter[str] = Counter()

        def record(key: _Key, tapped: Tapped, delta: Tensor, _: Any) -> None:
            uses.update(name for name, _ in tapped.makers)
            marks[key] = ownership.magnitudes(delta, tapped.rows)

        self._run(watermark.apply(vector), record, True)
        self._marks = watermark, marks
        self._uses |= uses  # A reentrant checkpoint makes its taps only in the backward pass.

    def _judge(self, key: _Key, tapped: Tapped, shape: torch.Size, verdict: Any) -> None:
        placement, sure = verdict
        self.placements[key] = placement
        # Rows that are merged with the samples' may be divided up anew in each batch, as ragged
        # sequences are, unless the model itself views them as one block for each sample.
        merged = placement and shape[placement.axis] != len(self._output)
        self.conclusive &= sure and (not merged or id(tapped) in self._graph.regrouped)

    def _place(self, key: _Key, tapped: Tapped, delta: Tensor) -> Any:
        """How to arrange this tap's tensors, or None if its parameters must go the slow way."""
        if self._marks:
            (watermark, marks), plain = self._marks, ownership.magnitudes(delta, tapped.rows)
            self._judge(key, tapped, plain.shape, watermark.judge(marks.get(key), plain))
        samples = len(self._output)
        placement = ownership.FIRST if samples == 1 else self.placements.get(key)
        rows = [delta.shape[axis] for axis in tapped.rows]
        if factors := placement and placement.factors(rows, samples):
            return partial(ownership.arranged, rows=tapped.rows, factors=factors, samples=samples)
        self.slow.update(name for name, _ in tapped.makers)
        return None

    def compare(self, vector: Tensor) -> None:
        """Judge every tap now, by a mirrored pass, at a single wait for the device."""
        assert self._marks
        (watermark, marks), self._marks = self._marks, None
        taps: dict[_Key, tuple[Tapped, Tensor]] = {}

        def record(key: _Key, tapped: Tapped, delta: Tensor, _: Any) -> None:
            taps[key] = tapped, ownership.magnitudes(delta, tapped.rows)

        self._run(watermark.apply(vector, mirrored=True), record, True)
        found = on_host([*marks.values(), *(values for _, values in taps.values())])
        marks = dict(zip(marks, found))
        for (key, (tapped, _)), values in zip(taps.items(), found[len(marks) :]):
            self._judge(key, tapped, values.shape, watermark.judge(marks.get(key), values, True))
            if self.placements[key] is None and len(self._output) > 1:
                self.slow.update(name for name, _ in tapped.makers)

    def accumulate(self, vector: Tensor, several: bool, retain: bool) -> None:
        shared: dict[str, list[Term]] = defaultdict(list)

        def add(key: _Key, tapped: Tapped, delta: Tensor, saved: Tensor | None) -> None:
            arrange = self._place(key, tapped, delta)
            makers = [(name, make) for name, make in tapped.makers if name not in self.slow]
            alone = [name for name, _ in makers if self._uses[name] <= 1]
            for name, _ in makers:
                self.rules[name].add(tapped.rule)
            for name, make in makers:
                term = make(delta, saved, arrange)
                if name not in alone:  # A parameter's uses are summed before they are squared.
                    shared[name].append(term)
                elif isinstance(term, Outer) and term.left.shape[1] == 1:
                    bias = alone[-1] if alone[-1] != name else None
                    self._totals.add_outer(name, term, bias, several)
                    if bias:
                        break
                else:
                    self._totals.add(name, [term])

        self._run(vector, add, retain)
        with no_autocast():
            for name in shared.keys() - self.slow:
                self._totals.add(name, shared[name])
            if not retain:
                self._totals.flush()
        self._totals.count_pass()


class Estimator:
    """Sums squared per-sample gradients over batches."""

    def __init__(self, objective: Objective, parameters: Mapping[str, nn.Parameter]) -> None:
        self._objective, self._parameters = objective, parameters
        self._watcher = Watcher(parameters)
        self._proofs: dict[Any, _Proof] = {}
        self._can_split: bool | None = None
        self._checked_one = False
        self.totals = Totals(parameters)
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
                    touched, self._watcher = self.touched, Watcher({})
                    self._watcher.touched = touched
                    self._add(batch, room)
                if self.samples == most:
                    return

    def _add(self, batch: Any, room: int | None) -> None:
        objective, watcher = self._objective, self._watcher
        with watcher.watching():
            if not len(output := objective.checked(batch)):
                return
            count = min(len(output), room or len(output))
            directions = first_samples(objective.directions(batch, output), count, len(output))
            graph, calls = Graph.of(output), watcher.calls
            slow = self._add_fast(output, graph, directions) if directions.passes else set()
            # Only a function that runs the model again in its backward pass needs `backward`.
            reentrant = graph.opaque and (watcher.calls > calls or not watcher.shapes)
        output = output.detach()
        # Only the per-sample route has any use for parts of a batch that is the user's business.
        cut = (slow or not objective.custom) and objective.may_cut(batch, output, not graph.steady)
        if cut and self._can_split is None and len(output) > 1:
            self._can_split = self._independence.can_split(batch, output)
        elif cut and self._can_split is None and not self._checked_one:
            self._checked_one = not self._independence.can_split(batch, output)
        if slow:
            names = [name for name in self._parameters if name in slow]
            self._add_slow(batch, output, count, directions, names, reentrant, bool(cut))
        self.samples += count
        self.kinds.add(directions.kind)

    def _add_fast(self, output: Tensor, graph: Graph, directions: Directions) -> set[str]:
        """Use the taps, and return the names of the parameters that they cannot serve."""
        watcher, samples, several = self._watcher, len(output), directions.passes > 1
        backward = _Backward(watcher, output, graph, self.totals)
        backward.slow = {name for name, p in self._parameters.items() if id(p) in graph.leaves}
        if not watcher.shapes:
            return set(self._parameters) if graph.opaque else backward.slow
        # A proof carries over to the same graph with no more rows, and the same coincidences.
        rows = [n for shape in watcher.shapes for n in shape]
        kind = graph.structure, samples, tuple((n == 1, n == samples) for n in rows)
        proof = self._proofs.get(kind) if graph.steady else None
        if proof and all(map(int.__le__, rows, proof.rows)):
            backward.placements = proof.placements
        elif samples > 1 or graph.opaque:
            self._prove(backward, output, directions, graph.opaque)
            proof = None
        for k in range(directions.passes):
            backward.accumulate(directions.get(k, slice(None)), several, k + 1 < directions.passes)
        if not proof and graph.steady and backward.conclusive and samples > 1:
            if len(self._proofs) > 1000:
                self._proofs.clear()
            self._proofs[kind] = _Proof(backward.placements, rows)
        for name, rules in backward.rules.items():
            self.routes[name] |= rules
        return backward.slow

    def _prove(
        self, backward: _Backward, output: Tensor, directions: Directions, reentrant: bool
    ) -> None:
        if directions.passes == 1:
            vector = directions.get(0, slice(None))
        else:  # One direction may be zero where a later one is not, so a mixture is tested.
            weights = torch.linspace(1, 2, directions.passes).sqrt().tolist()
            vector = torch.zeros_like(output)
            for k, weight in enumerate(weights):
                vector.add_(directions.get(k, slice(None)), alpha=weight)
        for parameter in self._parameters.values() if reentrant else ():
            parameter.grad = None
        backward.mark(vector, Watermark(output, self._precision))
        if reentrant:  # Uses with no rule inside a checkpoint are not in the graph until now.
            backward.slow |= {name for name, p in self._parameters.items() if p.grad is not None}
        # Judging taps in the pass that uses them saves a pass, but waits for a GPU at each one.
        if directions.passes > 1 or not output.is_cpu:
            backward.compare(vector)

    def _add_slow(
        self,
        batch: Any,
        together: Tensor,
        count: int,
        directions: Directions,
        names: list[str],
        reentrant: bool,
        cut: bool,
    ) -> None:
        """Plain autograd on each sample: alone if it can be, or else as one row of the batch."""
        objective, inputs = self._objective, [self._parameters[name] for name in names]
        whole = None
        for i in range(count):
            if whole is None:
                output = self._alone(batch, together, i) if cut and self._can_split else None
                if output is None:
                    whole = objective.checked(batch)
            for k in range(directions.passes):
                vector = directions.get(k, slice(i, i + 1))
                if whole is not None:
                    output = whole[i : i + 1]
                assert output is not None
                if output.requires_grad:
                    gradients = gradients_of(output, vector, inputs, reentrant, True)
                    for name, gradient in zip(names, gradients):
                        if gradient is not None:
                            self.totals.add_gradient(name, gradient)
                            self.routes[name].add(PER_SAMPLE)
                self.totals.count_pass()

    def _alone(self, batch: Any, together: Tensor, i: int) -> Tensor | None:
        try:
            output = self._objective.forward(self._objective.take(batch, [i]))
            output = output.view(1, *together.shape[1:])
        except Exception:  # Some models cannot run one sample.
            return None
        self._can_split = self._independence.confirm(output, batch, together, [i])
        return output if self._can_split else None

"""The backward passes of one batch through its taps, with each tap's rows traced to samples."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gpu_ewc.torch._model import on_host
from gpu_ewc.torch.fisher.arrangement import FIRST, Arrangement, Placement, Ragged, Regular
from gpu_ewc.torch.fisher.graph import Graph
from gpu_ewc.torch.fisher.ownership import Watermark
from gpu_ewc.torch.fisher.taps import Tapped, Watcher

#: A tap is known by its first parameter, and by how often that one has come up in this pass.
Key = tuple[str, int]
#: Takes a tap, how its rows are arranged, its output's gradient and its saved tensor.
Consumer = Callable[[Tapped, Arrangement, Tensor, Tensor | None], None]
#: Sends a vector through the taps. It is told whether to retain the graph, and whether they square.
Backward = Callable[[Tensor, bool, bool], None]


def gradients_of(
    output: Tensor, vector: Tensor, inputs: Sequence[Tensor], reentrant: bool, retain: bool
) -> Sequence[Tensor | None]:
    if not reentrant:
        return torch.autograd.grad(output, inputs, vector, retain_graph=retain, allow_unused=True)
    for leaf in inputs:
        leaf.grad = None
    output.backward(vector, retain_graph=retain)
    return [leaf.grad for leaf in inputs]


class Tracing:
    def __init__(
        self, watcher: Watcher, output: Tensor, graph: Graph, slow: set[str], backward: Backward
    ) -> None:
        self._watcher, self._output, self._graph, self._backward = watcher, output, graph, backward
        #: The taps on each parameter.
        self.uses = watcher.counts.copy()
        self.placements: dict[Key, Placement | None] = {}
        #: Whether the placements hold for every batch with this graph.
        self.conclusive = True
        #: The parameters that the taps cannot serve, and those of them that have a shared row.
        self.slow, self.shared = slow, set[str]()
        #: Whether any tap's rows were in no regular order.
        self.irregular = False
        self._ragged: dict[Key, Ragged] = {}
        self._unjudged: tuple[Watermark, list[dict[Key, Tensor]]] | None = None

    def _run(
        self, vector: Tensor, listener: Callable[..., None], retain: bool, squares: bool
    ) -> None:
        seen: Counter[str] = Counter()

        def listen(tapped: Tapped, delta: Tensor, saved: Tensor | None) -> None:
            name = tapped.names[0]
            seen[name] += 1
            if delta.numel():
                listener((name, seen[name]), tapped, delta, saved)

        self._watcher.listener = listen
        self._backward(vector, retain, squares)

    def _measured(self, vector: Tensor, watermark: Watermark) -> dict[Key, tuple[Tapped, Tensor]]:
        found = {}

        def record(key: Key, tapped: Tapped, delta: Tensor, _: Any) -> None:
            found[key] = tapped, watermark.measure(delta, tapped.rows)

        self._run(vector, record, True, False)
        return found

    def mark(self, vector: Tensor, watermark: Watermark, depth: int) -> None:
        """Run this many marked passes. The next, with the same vector, is compared with them."""
        marks = []
        for index in range(depth):
            found = self._measured(watermark.apply(vector, index), watermark)
            marks.append({key: values for key, (_, values) in found.items()})
        self._unjudged = watermark, marks
        # A reentrant checkpoint makes its taps only in the backward pass.
        self.uses |= Counter(name for tapped, _ in found.values() for name in tapped.names)

    def compare(self, vector: Tensor) -> None:
        """Judge every tap now, by a pass of its own, at a single wait for the device."""
        assert self._unjudged
        (watermark, marks), mirrored = self._unjudged, self._graph.steady
        taps = self._measured(watermark.apply(vector, -1) if mirrored else vector, watermark)
        passes = [*marks, {key: values for key, (_, values) in taps.items()}]
        found = iter(on_host([values for each in passes for values in each.values()]))
        for each in passes:
            each.update(zip(list(each), found))
        for key, (tapped, _) in taps.items():
            self._judge(key, tapped, passes[-1][key], mirrored)
        self._unjudged = None

    def _judge(self, key: Key, tapped: Tapped, values: Tensor, mirrored: bool) -> None:
        assert self._unjudged
        (watermark, passes), samples = self._unjudged, len(self._output)
        marks = [x[key].cpu() for x in passes if key in x and x[key].shape == values.shape]
        if samples == 1:
            return
        placement, sure = (
            watermark.placement(marks[0], values, mirrored) if marks else (None, False)
        )
        self.placements[key] = placement
        # Rows that are merged with the samples' may be divided up anew in each batch, as ragged
        # sequences are, unless the model itself views them as one block for each sample.
        merged = placement and values.shape[1 + placement.axis] != samples
        self.conclusive &= sure and (not merged or id(tapped) in self._graph.regrouped)
        if placement:
            return
        self.irregular, self.conclusive = True, False
        traceable = len(marks) == watermark.depth and not mirrored
        if traceable and (owners := watermark.owners(marks, values)) is not None:
            self._ragged[key] = Ragged(tapped.rows, owners, samples, self._output.is_cpu)
            return
        if traceable or self._graph.steady:
            guessed = any(part.is_looked_up for part, _ in tapped.makers)
            (self._watcher.not_common if guessed else self.shared).update(tapped.names)
        self.slow.update(tapped.names)

    def _arrangement(self, key: Key, tapped: Tapped, delta: Tensor) -> Arrangement | None:
        if self._unjudged:
            self._judge(key, tapped, self._unjudged[0].measure(delta, tapped.rows).cpu(), False)
        samples = len(self._output)
        placement = FIRST if samples == 1 else self.placements.get(key)
        factors = placement and placement.factors([delta.shape[k] for k in tapped.rows], samples)
        return Regular(tapped.rows, factors, samples) if factors else self._ragged.get(key)

    def send(self, vector: Tensor, consume: Consumer, retain: bool) -> None:
        """One backward pass, which hands on each tap whose rows have been traced."""

        def listen(key: Key, tapped: Tapped, delta: Tensor, saved: Tensor | None) -> None:
            if (arrangement := self._arrangement(key, tapped, delta)) is None:
                self.slow.update(tapped.names)
            else:
                consume(tapped, arrangement, delta, saved)

        self._run(vector, listen, retain or bool(self._watcher.computed), True)

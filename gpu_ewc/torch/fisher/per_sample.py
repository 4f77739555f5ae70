"""The route for parameters that no rule serves: plain autograd, one sample at a time."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from gpu_ewc.torch.fisher import batches
from gpu_ewc.torch.fisher.independence import Independence
from gpu_ewc.torch.fisher.likelihood import Directions
from gpu_ewc.torch.fisher.objective import Objective
from gpu_ewc.torch.fisher.totals import Totals
from gpu_ewc.torch.fisher.tracing import gradients_of

#: From this many positions on, a CPU runs a sample alone about as fast as in a batch.
_LONG = 32
#: Short samples are compared with their batch this many at a time.
_GROUP = 32


def _tensors(batch: Any) -> list[Tensor]:
    return [x for x in batches.leaves(batch) if isinstance(x, Tensor) and x.ndim and x.numel()]


def has_long_samples(batch: Any, samples: int) -> bool:
    """A position is a token, or a vector of floats."""
    sizes = (x.numel() // x.shape[-1] ** x.is_floating_point() for x in _tensors(batch) if x.is_cpu)
    return max(sizes, default=0) >= _LONG * samples


def has_one_reading(batch: Any) -> bool:
    """Whether nothing in it could be cut wrongly: it has one input, or only a row of each token."""
    tensors = _tensors(batch)
    inputs = [x for x in tensors if x.ndim > 1 or x.is_floating_point()]
    even = not any(isinstance(leaf, batches.Uneven) for leaf in batches.leaves(batch))
    return even and batches.has_only_rows(batch) and len({x.shape[:2] for x in inputs}) == 1


class Loop:
    """Adds the squares of these parameters' gradients. With `reentrant` it calls `backward`."""

    def __init__(self, parameters: Mapping[str, Tensor], totals: Totals, reentrant: bool) -> None:
        self._names, self._inputs = list(parameters), list(parameters.values())
        self._totals, self._reentrant = totals, reentrant
        #: The parameters that a gradient has reached.
        self.reached: set[str] = set()

    def add(self, output: Tensor, directions: Directions, row: int, retain: bool = False) -> None:
        """`output` is that of the sample in this row of the directions."""
        for k in range(directions.passes if output.requires_grad else 0):
            vector, again = directions.get(k, slice(row, row + 1)), k + 1 < directions.passes
            found = gradients_of(output, vector, self._inputs, self._reentrant, retain or again)
            gradients = {name: x for name, x in zip(self._names, found) if x is not None}
            self._totals.add_one_sample(gradients)
            self._totals.count_pass()
            self.reached.update(gradients)


def outputs_alone(
    objective: Objective, independence: Independence, batch: Any, together: Tensor, count: int
) -> Iterator[Tensor]:
    """The output of each of the first samples when it runs alone, for as long as that is right."""
    step = 1 if has_long_samples(batch, len(together)) else _GROUP
    for start in range(0, count, step):
        rows = list(range(start, min(count, start + step)))
        try:
            alone = (objective.forward(objective.take(batch, [row])) for row in rows)
            outputs = [output.view(1, *together.shape[1:]) for output in alone]
        except Exception:  # Some models cannot run one sample.
            return
        joined = torch.cat([output.detach() for output in outputs]) if step > 1 else outputs[0]
        if not independence.confirm(joined, batch, together, rows):
            return
        yield from outputs

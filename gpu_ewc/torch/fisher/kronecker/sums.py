"""The running sums behind the factors, fed with the rows of each tap."""

import math
from collections import defaultdict
from collections.abc import Callable, Container, Iterator, Mapping
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional

from gpu_ewc.torch._distributed import Ranks
from gpu_ewc.torch._model import wide
from gpu_ewc.torch.fisher import terms
from gpu_ewc.torch.fisher.arrangement import Regular
from gpu_ewc.torch.fisher.kronecker.blocks import Block, Factors
from gpu_ewc.torch.fisher.kronecker.covariance import Covariance
from gpu_ewc.torch.fisher.kronecker.factor import Factor
from gpu_ewc.torch.fisher.taps import Tapped
from gpu_ewc.torch.fisher.terms import Convolution, Dense, Lookup, Outer, Term
from gpu_ewc.torch.fisher.uses import Part

#: The elements of a convolution's patches that exist at a time.
_PATCHES = 1 << 23


class _Matrix:
    """The sums of one block, or of one expert in it."""

    def __init__(self, rank: int) -> None:
        self.inputs, self.outputs = Covariance(rank), Covariance(rank)
        self.rows: Tensor | int = 0
        #: How often each row of an embedding has been looked up.
        self.counts: Tensor | None = None

    def factors(self) -> Factors:
        looked_up = self.counts is not None and Factor.of_diagonal(self.counts[None])
        return Factors(looked_up or self.inputs.factor(), self.outputs.factor())


class Sums:
    def __init__(self, shapes: Mapping[str, tuple[int, ...]], rank: int) -> None:
        self._shapes, self._rank = shapes, rank
        #: For each block, its matrices by the expert's index. Other blocks have one.
        self._matrices: dict[Block, dict[int, _Matrix]] = defaultdict(dict)
        self.diagonal: dict[str, Tensor] = {}
        #: The multiplications of the finished blocks in the forward passes.
        self.products = 0

    def add(
        self,
        tapped: Tapped,
        delta: Tensor,
        saved: Tensor | None,
        live: Tensor | None,
        skipped: Container[str],
    ) -> None:
        """Add the gradient's rows. With `live`, which marks those that count, the inputs' too."""
        count = math.prod(delta.shape[axis] for axis in tapped.rows)
        each_row = Regular(tapped.rows, (1, 1), count).arrange
        makers = [(p, make) for p, make in tapped.makers if p.names[0] not in skipped]
        found = [(part, make(delta, saved, each_row)) for part, make in makers]
        if found and not isinstance(found[0][1], Dense):
            (part, term), others = found[0], found[1:]
            joins = others and not (isinstance(term, Convolution) and term.changing)
            self._add_matrix(part, term, found.pop()[0] if joins else None, tapped.ends, live)
            del found[0]
        for part, term in found:
            name = part.names[0]
            if name not in self.diagonal:
                self.diagonal[name] = delta.new_zeros(self._shapes[name], dtype=wide(delta))
            total = self.diagonal[name].view(-1)[part.start : part.stop]
            terms.add_squares(total, [term], len(total))

    def _add_matrix(
        self, part: Part, term: Term, bias: Part | None, ends: Tensor | None, live: Tensor | None
    ) -> None:
        if isinstance(term, Lookup):
            matrix = self._matrix(part, 1, True, True, None)
            matrix.outputs.add(term.deltas.transpose(0, 1))
            if matrix.counts is None:
                matrix.counts = term.deltas.new_zeros(part.shape[0], dtype=wide(term.deltas))
            if live is not None:
                terms.add_rows(matrix.counts, term.ids[:, 0], live[:, 0].to(matrix.counts.dtype))
                matrix.rows += live.sum()
            return
        assert isinstance(term, Outer | Convolution)
        groups = term.groups if isinstance(term, Convolution) else 1
        for piece, rows, sides in _pieces(part, term, ends):
            matrix = self._matrix(piece, groups, bool(term.changing), False, bias)
            matrix.outputs.add(sides[term.changing])
            if live is not None:
                inputs = sides[1 - term.changing]
                # A transposed convolution's patches are not its output's positions.
                counted = live[rows].any(1) if term.changing else live[rows].flatten()
                counted = counted.repeat_interleave(inputs.shape[1] // len(counted))
                inputs = functional.pad(inputs, (1, 0), value=1) if bias else inputs.clone()
                matrix.inputs.add(inputs.masked_fill_(~counted[:, None], 0))
                matrix.rows += counted.sum()

    def _matrix(
        self, part: Part, groups: int, transposed: bool, lookup: bool, bias: Part | None
    ) -> _Matrix:
        name, size = part.names[0], math.prod(part.shape)
        whole, index = self._shapes[name], 0
        shape = groups, part.shape[0] // groups, size // part.shape[0]
        block = Block(name, part.start, shape, transposed, lookup)
        if bias:
            block = block._replace(bias=bias.names[0], bias_start=bias.start)
        elif len(whole) == 3 and whole[1:] == shape[1:] and groups == 1 and not part.start % size:
            block, index = block._replace(start=0, shape=whole), part.start // size
        if index not in self._matrices[block]:
            self._matrices[block][index] = _Matrix(self._rank)
        return self._matrices[block][index]

    def blocks(
        self, ranks: Ranks, predictions: int, device: Callable[[str], torch.device]
    ) -> dict[Block, Factors]:
        """The finished factors, over all ranks. The sums are used up."""
        everywhere = ranks.gathered(list(self._matrices))
        result = {}
        for block in sorted({block for each in everywhere for block in each}, key=repr):
            own = {k: (x.factors(), int(x.rows)) for k, x in self._matrices.pop(block, {}).items()}
            if ranks.groups:
                own = {k: (Factors._make(f.to(_HOST) for f in x), n) for k, (x, n) in own.items()}
            result[block] = self._finished(
                block, ranks.gathered(own), predictions, device(block.name)
            )
        return result

    def _finished(
        self,
        block: Block,
        ranks: list[dict[int, tuple[Factors, int]]],
        predictions: int,
        device: torch.device,
    ) -> Factors:
        found = {}
        for index in sorted({index for each in ranks for index in each}):
            parts, rows = zip(*(each[index] for each in ranks if index in each))
            sides = [[factor.to(device) for factor in side] for side in zip(*parts)]
            if not all(bool(x.trace().isfinite().all()) for side in sides for x in side):
                raise ValueError(
                    f"The Fisher of {block.name} is not finite. Look for NaN or infinity in the "
                    "batches and the weights, and for overflow in float16."
                )
            self.products += sum(rows) * len(sides[0][0].diagonal) * math.prod(block.shape[1:])
            scales = 1 / max(sum(rows), 1), 1 / predictions
            found[index] = [
                Factor.sum(x, self._rank).scaled(s).damped() for x, s in zip(sides, scales)
            ]
        first = next(iter(found.values()))
        count = block.shape[0] // len(first[0].diagonal)
        # An expert that no row has reached stays free.
        stack = [found.get(index) or [x.scaled(0.0) for x in first] for index in range(count)]
        return Factors._make(Factor._make(map(torch.cat, zip(*side))) for side in zip(*stack))


_HOST = torch.device("cpu")


def _pieces(
    part: Part, term: Outer | Convolution, ends: Tensor | None
) -> Iterator[tuple[Part, slice, list[Tensor]]]:
    """Each matrix with some of the tap's rows, and their two sides as [groups, rows, width]."""
    if isinstance(term, Outer):
        bounds = [0, len(term.left)] if ends is None else [0, *ends.tolist()]
        for index, rows in enumerate(slice(*pair) for pair in pairwise(bounds)):
            if rows.start < rows.stop:
                sides = [side[rows].transpose(0, 1) for side in (term.left, term.right)]
                yield part if ends is None else part.at(index), rows, sides
        return
    per_row = term.deltas[0, 0, 0].numel() * math.prod(part.shape[1:]) * term.groups
    step = max(1, _PATCHES // per_row)
    for start in range(0, len(term.deltas), step):
        outer = term.part(rows := slice(start, start + step), wide(term.deltas))
        grouped = (x.unflatten(0, (-1, term.groups)) for x in (outer.left, outer.right))
        yield part, rows, [x.transpose(0, 1).flatten(1, 2) for x in grouped]

"""From the taps of one backward pass to squares. A parameter's uses are summed first."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from typing import NamedTuple

from torch import Tensor

from gpu_ewc.torch._model import connected
from gpu_ewc.torch.fisher import pullback
from gpu_ewc.torch.fisher.arrangement import Arrangement, Ragged, Regular
from gpu_ewc.torch.fisher.rules.site import Maker
from gpu_ewc.torch.fisher.taps import Tapped
from gpu_ewc.torch.fisher.terms import Outer, Term
from gpu_ewc.torch.fisher.totals import Totals
from gpu_ewc.torch.fisher.tracing import Tracing
from gpu_ewc.torch.fisher.uses import Part


class _Share(NamedTuple):
    """What one tap adds to the gradient of one part."""

    part: Part
    make: Maker
    arrangement: Arrangement
    delta: Tensor
    saved: Tensor | None

    def term(self) -> Term:
        return self.make(self.delta, self.saved, self.arrangement.arrange)

    def by_expert(self, ends: Tensor) -> Iterator["_Share"]:
        assert self.saved is not None
        ragged = self.arrangement.ragged()._replace(axes=[0], on_cpu=self.delta.is_cpu)
        delta, saved = self.delta.flatten(0, -2), self.saved.flatten(0, -2)
        for index, (start, stop) in enumerate(pairwise([0, *ends.tolist()])):
            if start < stop:
                own = ragged._replace(owners=ragged.owners[start:stop])
                yield _Share(
                    self.part.at(index), self.make, own, delta[start:stop], saved[start:stop]
                )


class Squaring:
    """With `several`, more passes with the same activations follow or have gone before."""

    def __init__(
        self, tracing: Tracing, totals: Totals, parameters: Mapping[str, Tensor], several: bool
    ) -> None:
        self._tracing, self._totals, self._parameters = tracing, totals, parameters
        self._several = several
        #: The parameters that a gradient has reached.
        self.reached: set[str] = set()
        self._seen: Counter[str] = Counter()
        self._waiting: dict[str, list[_Share]] = defaultdict(list)
        self._whole: list[_Share] = []  # of gradients that have to be formed whole
        self._computed: set[str] = set()  # the parameters behind computed tensors

    def __call__(
        self, tapped: Tapped, arrangement: Arrangement, delta: Tensor, saved: Tensor | None
    ) -> None:
        uses, slow = self._tracing.uses, self._tracing.slow
        self._seen.update(tapped.names)
        self.reached.update(tapped.names)
        shares = [_Share(*pair, arrangement, delta, saved) for pair in tapped.makers]
        shares = [share for share in shares if not slow.issuperset(share.part.names)]
        if shares and tapped.ends is not None:
            name = shares[0].part.owner
            if isinstance(name, str) and uses[name] <= 1 and self._add_runs(shares[0], tapped.ends):
                return None
            shares = list(shares[0].by_expert(tapped.ends))
        elif tapped.rule == "linear" and len(shares) == 2 and isinstance(arrangement, Regular):
            owners = [share.part.owner for share in shares]
            alone = all(isinstance(name, str) and uses[name] <= 1 for name in owners)
            if alone and arrangement.factors == (1, 1):
                return self._add_alone(shares[0], shares[1].part)
        for share in shares:
            if isinstance(share.part.owner, str):
                self._waiting[share.part.owner].append(share)
            else:
                self._whole.append(share)
                self._computed.update(share.part.names)
        complete = [name for name in tapped.names if self._seen[name] >= uses[name]]
        return self._add(complete)

    def _add(self, names: Iterable[str]) -> None:
        """These parameters have had all their taps."""
        for name in names:
            shares, by_part = self._waiting.pop(name, []), defaultdict[Part, list[_Share]](list)
            for share in shares if name not in self._tracing.slow else ():
                by_part[share.part].append(share)
            parts = sorted(by_part, key=lambda part: part.start)
            if name in self._computed or any(a.stop > b.start for a, b in pairwise(parts)):
                self._whole += shares
                continue
            for part, each in by_part.items():
                if len(each) == 1:
                    self._add_alone(each[0])
                else:
                    self._totals.add(part, [share.term() for share in each])

    def _add_alone(self, share: _Share, bias: Part | None = None) -> None:
        """No other use adds to this part, so its samples can be taken in any groups."""
        if isinstance(share.arrangement, Ragged) and self._add_runs(share, None):
            return
        groups = share.arrangement.groups(math.prod(share.part.shape))
        for arrange in groups:
            term = share.make(share.delta, share.saved, arrange)
            if isinstance(term, Outer) and term.left.shape[1] == 1 and len(groups) == 1:
                self._totals.add_outer(share.part, term, bias, self._several)
            else:
                self._totals.add(share.part, [term])

    def _add_runs(self, share: _Share, ends: Tensor | None) -> bool:
        """A matrix's rows need no regrouping for the CPU's kernel."""
        if not share.delta.is_cpu or len(share.part.shape) < 2:
            return False
        axes, owners, *_ = share.arrangement.ragged()
        term = share.make(share.delta, share.saved, Regular(axes, (1, len(owners)), 1).arrange)
        return isinstance(term, Outer) and self._totals.add_runs(share.part, term, owners, ends)

    def finish(self) -> None:
        """Add what has waited for a tap that never came, or for the end of the pass."""
        self._add(list(self._waiting))
        slow = self._tracing.slow
        terms = [(x.part, x.term()) for x in self._whole if not slow.issuperset(x.part.names)]
        self._whole, self._seen = [], Counter()
        for group in connected(terms, lambda share: share[0].names):
            for part, summands in pullback.chunks(group, self._parameters):
                if part.owner not in slow:
                    self._totals.add(part, summands)

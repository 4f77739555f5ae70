"""Deciding which gradients get a penalty's gradient now, and giving it to them."""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from gpu_ewc._compat import torch as compat
from gpu_ewc.torch._distributed import local
from gpu_ewc.torch._model import on_host
from gpu_ewc.torch._step.ledger import Ledger, Source
from gpu_ewc.torch._step.terms import Group, Job, Step, Terms, damp


class Penalty(Protocol):
    """What an optimizer is attached to."""

    ledger: Ledger

    @property
    def strength(self) -> float: ...

    def terms(self) -> Terms | None:
        """None while there is nothing to do in a step."""

    def value(self) -> Tensor | float:
        """Outside autograd."""

    def begin_step(self, optimizer: torch.optim.Optimizer, shared: bool) -> None:
        """With `shared`, the penalty has other optimizers too."""

    def end_step(self, optimizer: torch.optim.Optimizer) -> None: ...

    def require_parameters_in(self, optimizer: torch.optim.Optimizer) -> None: ...

    def watch(self, optimizers: Iterable[torch.optim.Optimizer]) -> None:
        """Let the ledger hear of `zero_grad` on the model and on these."""


def _trained(terms: Terms, ledger: Ledger, params: Iterable[Tensor]) -> list[Tensor]:
    """Those that the penalty pulls on. Each then has a gradient that a kernel can change."""
    found, frozen, covered = list[Tensor](), list[Tensor](), terms.covered
    for parameter in params:
        if (name := covered.get(id(parameter))) is None:
            continue
        gradient = parameter.grad
        if gradient is None:
            if not (parameter.requires_grad and terms.matters(name)):
                continue
            ledger.forget([parameter])
            parameter.grad = torch.zeros_like(parameter)
        elif gradient.layout is not torch.strided:
            raise TypeError(
                f"{name} has a sparse gradient, but the penalty's is dense. "
                "Build the layer with sparse=False."
            )
        elif compat.is_symbolic_zero(gradient):
            parameter.grad = torch.zeros_like(parameter)
        (found if parameter.requires_grad else frozen).append(parameter)
    # A parameter that was frozen after its backward pass is still trained, as in a GAN. Zeros are
    # only what zero_grad(set_to_none=False) has left, and momentum would move it on them.
    nonzero = on_host([local(p.grad).any() for p in frozen]) if frozen else []
    for parameter, trained in zip(frozen, nonzero):
        if trained:
            found.append(parameter)
        else:
            parameter.grad = None
    return found


class Work(NamedTuple):
    """One penalty's part of a step."""

    penalty: Penalty
    terms: Terms
    #: The gradients that lack the penalty's, and those that have it but lack their damping.
    fresh: list[Group]
    undamped: list[Group]
    #: Whether the loss that was differentiated held the penalty.
    in_loss: bool

    @classmethod
    def of(cls, penalty: Penalty, groups: Sequence[Group], in_step: bool = True) -> "Work | None":
        if (terms := penalty.terms()) is None:
            return None
        ledger, fresh, undamped, in_loss = penalty.ledger, [], [], False
        for group in groups:
            ledger.returned.refuse_assigned(group.params, terms.covered)
            lacking, served = _trained(terms, ledger, group.params), []
            if not ledger.is_empty:
                entries = [(p, ledger.holding(p, terms.covered[id(p)], in_step)) for p in lacking]
                lacking = [p for p, entry in entries if entry is None]
                served = [entry for _, entry in entries if entry]
            for entry in served:
                in_loss |= entry.source is Source.BACKWARD
                if entry.source is not Source.BACKWARD and entry.sign != group.sign:
                    raise RuntimeError(
                        f"{entry.source.value} served {terms.covered[id(entry.parameter)]} for an "
                        "optimizer with the other setting of maximize. Remove that one's handle."
                    )
            fresh.append(group.of(lacking))
            left = [entry.parameter for entry in served if group.rate and not entry.damped]
            undamped.append(group.of(left, pulls=False))
        return cls(penalty, terms, fresh, undamped, in_loss)

    def jobs(self, step: Step, source: Source, watched: bool, damps: bool) -> list[Job]:
        """Without `damps`, the damping is left to `damp_together`."""
        groups = self.fresh + self.undamped if damps else [g.undamped() for g in self.fresh]
        groups = [group for group in groups if group.params]
        jobs = self.terms.prepare(groups, step) if groups else []
        return [*jobs, functools.partial(self.note, groups, source, watched)]

    def note(self, groups: Sequence[Group], source: Source, watched: bool) -> None:
        for group in groups:
            self.penalty.ledger.note(group.params, source, watched, group.sign, bool(group.rate))


@torch.no_grad()
def damp_together(works: Sequence[Work], step: Step, watched: bool) -> None:
    """Several penalties on one SGD: the sum of all gradients, damped once by the sum of all λF."""
    for groups in zip(*(work.fresh for work in works), *(work.undamped for work in works)):
        pulling: dict[Tensor, list[Work]] = {}
        for work, group in zip([*works, *works], groups):
            for parameter in group.params:
                pulling.setdefault(parameter, []).append(work)
        for parameter, each in pulling.items():
            parts = (x.terms.stiffness(parameter) * x.penalty.strength for x in each)
            alone = groups[0].of([parameter])
            damp(alone, [functools.reduce(torch.add, parts)], step)
            for work in each:
                work.note([alone], Source.STEP, watched)

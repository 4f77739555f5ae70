"""Which gradients hold one penalty's gradient already, so that it enters each step just once.

A gradient gains it from `add_gradient`, from the penalty's own backward pass or from a step, and
loses it when the step ends or the gradient is cleared. Clipping or accumulating loses nothing.
"""

import contextlib
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from gpu_ewc._compat.torch import version, will_accumulate
from gpu_ewc.torch._distributed import is_running, local
from gpu_ewc.torch._step.entry import Copies, Entry, Source
from gpu_ewc.torch._step.evidence import Addition, cleared
from gpu_ewc.torch._step.hooks import Hooks, parameters_of
from gpu_ewc.torch._step.returned import Returned

__all__ = ["Ledger", "Source"]

_LEDGERS: "weakref.WeakSet[Ledger]" = weakref.WeakSet()


class _Served(NamedTuple):
    """Parameters whose gradients the current step has given the penalty's."""

    params: list[Tensor]
    #: Their gradients with their version counts just after, or None where they are watched.
    seen: list[tuple[Any, int]] | None
    sign: float
    damped: bool


class Ledger:
    """One penalty's entries. A gradient with no entry lacks the penalty's.

    =========  =======================================  ==========================================
    State      The gradient holds the penalty's, and    The entry ends when
    =========  =======================================  ==========================================
    watched    its optimizer is attached                that steps, or the gradient is cleared
    unwatched  no attached optimizer has it             any step is taken on it, or it is cleared
    used       one of several optimizers has stepped    it changes, or the same one steps again
    copied     was cleared, but may have been saved     an attached optimizer steps
    =========  =======================================  ==========================================
    """

    def __init__(self) -> None:
        self._entries: dict[int, Entry] = {}  # by the parameter's id
        self._copies: dict[int, Copies] = {}  # likewise
        self._in_step: list[_Served] = []  # Entries are made of these only if they are asked for.
        #: Whether the penalty has several optimizers, which may step on the same gradients.
        self.shared = False
        self.returned = Returned()
        # Whether a gradient was cleared without our hearing of it, as others may then have been.
        self._missed_a_clearing = False
        # Whether autograd has reached any parameter since one last gained or lost the penalty's.
        self._autograd_ran = False
        self._hooks = Hooks(self)
        _LEDGERS.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Ledger, ()  # The copy of a parameter has no gradient.

    def settle(self) -> dict[int, Entry]:
        """Make entries of what the current step has served. Returns all, by parameter id."""
        while self._in_step:
            params, seen, sign, damped = self._in_step.pop(0)
            if seen is not None:
                params = [p for p, (g, n) in zip(params, seen) if version(g) == n and p.grad is g]
            for p in params:
                self._entries[id(p)] = Entry(p, Source.STEP, sign, damped, watched=seen is None)
        return self._entries

    @property
    def is_empty(self) -> bool:
        return not (self._entries or self._in_step or self._copies)

    def begin_step(self, optimizer: Any, shared: bool) -> None:
        """Whichever optimizer steps a second time has new gradients, seen or not."""
        self.shared = shared
        if self._entries:
            key = id(optimizer)
            self._entries = {k: x for k, x in self._entries.items() if key not in x.used_by}

    def end_step(self, optimizer: Any) -> None:
        self._missed_a_clearing = False
        for parameter in parameters_of(optimizer) if self._copies else ():
            self._copies.pop(id(parameter), None)
        if not self.shared:
            self._in_step.clear()
        for entry in self._stepped_by(optimizer) if self.settle() else ():
            if self.shared:
                entry.note_step(optimizer)
            else:
                del self._entries[id(entry.parameter)]

    def after_any_step(self, optimizer: Any) -> None:
        """For an attached optimizer, `end_step` has left nothing to do."""
        for entry in self._stepped_by(optimizer) if self._entries else ():
            if entry.used_by:
                continue
            if entry.watched:
                entry.note_step(optimizer)
            else:
                del self._entries[id(entry.parameter)]

    def _stepped_by(self, optimizer: Any) -> Iterator[Entry]:
        """The entries of an optimizer's parameters, each after its addition has been told."""
        for entry in filter(None, map(self._entries.get, map(id, parameters_of(optimizer)))):
            if entry.addition:
                entry.addition.note_step(entry.parameter)
            yield entry

    def _drop(self, key: int) -> Entry | None:
        """End the entry of a gradient that has been cleared or renewed."""
        if (entry := self._entries.pop(key, None)) and entry.addition:
            entry.addition.is_past = True
        return entry

    def holding(self, parameter: Tensor, name: str, in_step: bool = False) -> Entry | None:
        """The entry of this parameter, if its gradient still holds the penalty's.

        Within a step, the gradient is read only if there is a reason to doubt it.
        """
        entry = self.settle().get(id(parameter))
        if entry is None or self._is_over(entry, in_step):
            return self._put_back(parameter, name, in_step) if self._copies else None
        if entry.replaced and entry.in_doubt:
            raise RuntimeError(
                f"The gradient of {name} gained the penalty's from {entry.source.value}, and was "
                "replaced after another had been computed, so it may or may not still hold that. "
                "Call optimizer.zero_grad() before you start on new gradients."
            )
        if entry.unexplained:
            raise RuntimeError(
                f"The gradient of {name} gained the penalty's from {entry.source.value}, and has "
                "changed while the weights have not, so it may or may not still hold that. If you "
                "clipped or scaled it, add the penalty only once in each step. If it is a new "
                "gradient, call model.zero_grad() before you write it."
            )
        return entry

    def _is_over(self, entry: Entry, in_step: bool) -> bool:
        if entry.lapsed or (entry.replaced and entry.stepped):  # after a step by hand
            return True
        if not entry.watched:
            if entry.stepped_unseen or (
                entry.replaced and self._may_be_from_other_ranks(entry.parameter)
            ):
                return True
        elif in_step:
            if not (entry.used_by or self._missed_a_clearing):
                return False
        elif entry.replaced and entry.stepped_unseen:
            return True
        return cleared(entry.parameter)

    def _may_be_from_other_ranks(self, parameter: Tensor) -> bool:
        """FSDP2 delivers gradients past our hooks. So does DDP, for layers that this rank skips."""
        return is_running() and (self._autograd_ran or local(parameter) is not parameter)

    def _put_back(self, parameter: Tensor, name: str, in_step: bool) -> Entry | None:
        """The entry of a cleared gradient, if the parameter has a copy of that now."""
        if not (copies := self._copies.get(id(parameter))) or cleared(parameter):
            return None
        if entry := self._revived(copies, parameter):
            return entry
        if in_step and (
            copies.unexplained
            or not (copies.recomputed or self._may_be_from_other_ranks(parameter))
        ):
            raise RuntimeError(
                f"The gradient of {name} held the penalty's when zero_grad() cleared it, and "
                "another was then written by hand, which may or may not hold that. If it is a new "
                "gradient, call add_gradient() before the step. If it comes from saved ones, "
                "leave the penalty out of those, since the step adds it."
            )
        return None

    def _revived(self, copies: Copies, parameter: Tensor) -> Entry | None:
        if entry := copies.find(parameter.grad):
            entry.look(parameter.grad)
            entry.in_doubt = False
            self._entries[id(parameter)] = entry
        return entry

    def note(
        self,
        params: list[Tensor],
        source: Source,
        watched: bool,
        sign: float = 1.0,
        damped: bool = False,
    ) -> None:
        if source is Source.STEP:
            gradients: list[Any] = [] if watched else [parameter.grad for parameter in params]
            seen = None if watched else list(zip(gradients, map(version, gradients)))
            self._in_step.append(_Served(params, seen, sign, damped))
        elif params:
            addition, self._autograd_ran = Addition(params), False
            new = {id(p): Entry(p, source, sign, damped, watched, addition) for p in params}
            self.settle().update(new)
            self._hooks.on_steps()
        if watched or source is not Source.STEP:
            self._hooks.on_gradients(params)

    def note_returned(self, params: list[Tensor]) -> None:
        """autograd.grad is returning the penalty's gradient, and the caller may assign that."""
        self.returned.note(params)
        self._hooks.on_gradients(params)

    def trust(self, keys: Iterable[int]) -> None:
        """We now hear of what happens to the gradients of the parameters with these ids."""
        for entry in filter(None, map(self.settle().get, keys)):
            entry.watched = entry.watched or not (entry.stepped or entry.touched)

    def watch(self, owners: Iterable[Any]) -> None:
        """Hear of `zero_grad` on these modules and optimizers."""
        self._hooks.on_zero_grad(owners)

    def before_clearing(self, owner: Any) -> None:
        """`zero_grad` has been called on the model, or on an attached optimizer."""
        whole = isinstance(owner, torch.nn.Module)
        if self.returned:
            self.returned.note_clearing(map(id, parameters_of(owner)))
        if self.is_empty:
            return
        self.settle()
        for key in {*self._entries, *self._copies} if whole else map(id, parameters_of(owner)):
            if copies := self._copies.get(key):
                copies.unexplained = False
            entry = self._drop(key)
            if entry and entry.watched and not entry.used_by and entry.source is not Source.STEP:
                self._copies.setdefault(key, Copies()).add(entry)
                self._autograd_ran = False

    def before_accumulation(self, parameter: Tensor, gradient: Tensor) -> None:
        """Autograd has a new gradient for this parameter, and has not touched `.grad` yet."""
        key, self._autograd_ran = id(parameter), True
        entry, copies = self.settle().get(key), self._copies.get(key)
        if not (entry or copies or key in self.returned):
            return
        if entry and entry.arriving:
            entry.arriving = False
            self.returned.pop(key, None)
            return
        entry = self._before_change(parameter)
        if not (entry or copies or key in self.returned):
            return
        accumulates = will_accumulate(get_gradient_edge(parameter).node)
        self.returned.note_pass(parameter, accumulates)
        if entry:
            entry.look(None if accumulates else parameter.grad)
            entry.in_doubt |= not accumulates
        elif copies and accumulates and cleared(parameter):
            copies.rule_out(gradient)

    def before_addition(self, params: Iterable[Tensor]) -> list[Entry]:
        """Another penalty is about to add to these gradients. Returns the intact entries."""
        intact = []
        for parameter in () if self.is_empty else params:
            entry = self.settle().get(id(parameter))
            if not (entry and (entry.intact or entry.used_by)):
                entry = self._before_change(parameter)
            if entry and entry.intact:
                intact.append(entry)
        return intact

    def _before_change(self, parameter: Tensor) -> Entry | None:
        """Settle what the gradient holds, before an addition hides a clearing or a copy."""
        if entry := self._entries.get(key := id(parameter)):
            if not (entry.used_by or entry.lapsed):
                if not cleared(parameter):
                    return entry
                self._missed_a_clearing = True
            self._drop(key)
        if not (copies := self._copies.get(key)):
            return None
        empty = cleared(parameter)
        entry = None if empty else self._revived(copies, parameter)
        copies.unexplained = not (empty or entry) and (copies.unexplained or not copies.recomputed)
        copies.recomputed = True
        return entry

    @contextlib.contextmanager
    def adding(self, params: Sequence[Tensor]) -> Iterator[None]:
        """Around `add_gradient`, so that other penalties do not take its change for the user's."""
        others = [ledger for ledger in list(_LEDGERS) if ledger is not self]
        intact = [entry for ledger in others for entry in ledger.before_addition(params)]
        yield
        for entry in intact:
            entry.look(entry.parameter.grad)

    def forget(self, params: Iterable[Tensor]) -> None:
        for parameter in params if self.settle() else ():
            self._drop(id(parameter))

    def keep(self, params: Iterable[Tensor]) -> None:
        """Let go of every other parameter, as the model has."""
        keys = set(map(id, params))
        self._entries = {key: entry for key, entry in self.settle().items() if key in keys}
        self._copies = {key: x for key, x in self._copies.items() if key in keys}
        self.returned.keep(keys)
        self._hooks.keep(keys)

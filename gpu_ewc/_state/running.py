"""The state of `StreamingEWC`: a running Fisher and a movable anchor.

The arrays change in place. So a change is checked first, and then made `completely`.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from gpu_ewc import _settings
from gpu_ewc._arrays.buffers import Buffers, holding
from gpu_ewc._arrays.libraries import wide
from gpu_ewc._arrays.tree import Arrays
from gpu_ewc._checkpoint.schema import Contents, Holds, Schema, Section, require_shapes
from gpu_ewc._interrupts import completely
from gpu_ewc._ops import formulas, values
from gpu_ewc._ops.plan import Pass
from gpu_ewc._state.quadratic import Quadratic

SCHEMA = Schema(
    "StreamingEWC", {"fisher": Holds.FISHER, "anchor": Holds.VALUES, "held_fisher": Holds.FISHER}
)


class Saved(NamedTuple):
    """The settings in such a checkpoint."""

    ewc_lambda: float
    fisher_alpha: float
    n_updates: int
    is_initialized: bool

    def as_json(self) -> dict[str, Any]:
        return self._asdict() | {"fisher_info": {"method": "moving average"}}

    @classmethod
    def checked(cls, settings: Mapping[str, Any]) -> "Saved":
        return cls(
            _settings.real("ewc_lambda", settings["ewc_lambda"]),
            _settings.real("fisher_alpha", settings["fisher_alpha"], 1),
            _settings.count("n_updates", settings["n_updates"]),
            _settings.flag("is_initialized", settings["is_initialized"]),
        )


class Live:
    """Which arrays hold the state, and the passes over them."""

    def __init__(
        self,
        fisher: Buffers,
        anchor: Buffers,
        held: Buffers | None,
        anchored: bool,
        backend: str | None,
    ) -> None:
        self.fisher, self.anchor, self.held = fisher, anchor, held
        self.anchored, self.backend = anchored, backend
        self.structure, self.library = fisher.structure, fisher.library
        self._parts: dict[Any, Pass] = {}

    def replaced(self, **changes: Any) -> "Live":
        own = {name: vars(self)[name] for name in ("fisher", "anchor", "held", "anchored")}
        same = all(own[name] is value for name, value in changes.items())
        return self if same else Live(**own | changes, backend=self.backend)

    def _step_pass(self, keys: Sequence[Any] | None, proximal: bool) -> Pass:
        state = [self.fisher, self.anchor]
        if not self.anchored:
            step = formulas.fisher_step
        elif self.held:
            step = formulas.held_proximal if proximal else formulas.held_step
            state.append(self.held)
        else:
            step = formulas.streaming_proximal if proximal else formulas.streaming_step
        state = state if keys is None else [buffers.subset(keys) for buffers in state]
        return Pass(step, ("params", "gradients"), state, self.backend, same_precision=True)

    @cached_property
    def step(self) -> Pass:
        return self._step_pass(None, False)

    @cached_property
    def damped_step(self) -> Pass:
        return self._step_pass(None, True)

    def step_of(self, keys: tuple[Any, ...], proximal: bool) -> Pass:
        """The pass of a step over these keys alone."""
        if (keys, proximal) not in self._parts:
            if len(self._parts) > 64:
                self._parts.clear()
            self._parts[keys, proximal] = self._step_pass(keys, proximal)
        return self._parts[keys, proximal]

    @cached_property
    def quadratic(self) -> Quadratic:
        return Quadratic(self.held or self.fisher, self.anchor, 0.0, False, self.backend)

    @cached_property
    def penalty(self) -> Pass:
        state = [self.held or self.fisher, self.anchor]
        return Pass(formulas.penalty, ["params"], state, self.backend, same_precision=True)

    @cached_property
    def _finite(self) -> Pass:
        return Pass(formulas.check_finite, ["params"], [], self.backend, like=self.fisher)

    def checked(self, params: Arrays) -> list[Any]:
        return self.penalty.check(self.structure.flatten(params, "params"))

    def finite(self, params: Arrays) -> Buffers:
        checked = Buffers(self.structure, self.library, self.checked(params))
        if self._finite.total(checked.arrays) != 0:
            values.require_finite(checked, "params", self.backend)
        return checked


def widened(buffers: Buffers, dtypes: Sequence[str]) -> Buffers:
    """These arrays, or empty wider ones where they would round values of these dtypes."""
    wanted = list(map(holding, buffers.dtypes, dtypes))
    if wanted == buffers.dtypes:
        return buffers
    library, rows = buffers.library, zip(buffers.arrays, buffers.dtypes, wanted)
    arrays = [array if have == want else library.empty(array, want) for array, have, want in rows]
    return Buffers(buffers.structure, library, arrays)


class Running:
    schema = SCHEMA

    def __init__(
        self, params: Buffers, strength: float, alpha: Any, hold: Any, backend: str | None
    ) -> None:
        self.strength, self.alpha = strength, _settings.real("fisher_alpha", alpha, 1)
        held = params.wide_zeros() if _settings.flag("hold_fisher", hold) else None
        self.live = Live(
            params.wide_zeros(), params.map(params.library.zeros), held, False, backend
        )
        self.n_updates = 0
        #: Rises whenever the anchor gets new values.
        self.epoch = 0

    def anchoring(
        self, params: Buffers, fisher: Buffers, weights: tuple[float, float] = (1.0, 1.0)
    ) -> Callable[[], None]:
        """The change that anchors at `params`. It holds a weighted sum of the two Fishers."""
        live, epoch, hold = self.live, self.epoch + 1, None
        after = live.replaced(anchor=widened(live.anchor, params.dtypes), anchored=True)
        if live.held:
            columns = [fisher, live.held]
            values.require(
                formulas.check_hold, columns, "held_fisher", values.OVERFLOWS, live.backend
            )
            hold = Pass(formulas.hold, (), columns, live.backend, once=True)
            hold.bind(())  # Compiling it may fail, or take long.

        def change() -> None:
            if hold:
                hold((), weights)
                if fisher is not live.fisher:
                    live.fisher.fill(0.0)
            after.anchor.fill(params)
            after.quadratic.nonzero.clear()
            self.live, self.epoch = after, epoch

        return change

    def set_anchor(self, params: Arrays) -> None:
        completely(self.anchoring(self.live.finite(params), self.live.fisher))

    def reset(self) -> None:
        live, epoch = self.live.replaced(anchored=False), self.epoch + 1

        def change() -> None:
            for buffers in filter(None, (live.fisher, live.anchor, live.held)):
                buffers.fill(0.0)
            self.live, self.n_updates, self.epoch = live, 0, epoch

        completely(change)

    def export(self) -> Contents:
        live = self.live
        settings = Saved(self.strength, self.alpha, self.n_updates, live.anchored).as_json()
        return settings, {"fisher": live.fisher, "anchor": live.anchor, "held_fisher": live.held}

    def restoring(
        self, settings: Mapping[str, Any], sections: Mapping[str, Section], into: Live
    ) -> tuple[Live, Callable[[], None]]:
        """The arrays that a checkpoint will be in, and the change that reads it."""
        strength, alpha, count, anchored = Saved.checked(settings)
        scalars = {
            "strength": strength,
            "alpha": alpha,
            "n_updates": count,
            "epoch": self.epoch + 1,
        }
        fisher, anchor = (
            fitted(name, sections[name], into.fisher) for name in ("fisher", "anchor")
        )
        live = into.replaced(
            anchor=widened(into.anchor, anchor.dtypes), held=None, anchored=anchored
        )
        reads = [(fisher, live.fisher), (anchor, live.anchor)]
        if "held_fisher" in sections:
            held = into.held or into.fisher.wide_zeros()
            reads.append((fitted("held_fisher", sections["held_fisher"], held), held))
            live = live.replaced(held=held)

        def change() -> None:
            for section, buffers in reads:
                section.read_into(buffers)
            live.quadratic.nonzero.clear()
            vars(self).update(scalars, live=live)

        return live, change

    def restore(self, settings: Mapping[str, Any], sections: Mapping[str, Section]) -> None:
        completely(self.restoring(settings, sections, self.live)[1])


def fitted(name: str, section: Section, fisher: Buffers) -> Section:
    """The section in the order of this state, and no wider than it, provided that it fits."""
    require_shapes(section.shapes, fisher.shapes)
    if section.structure.ties != fisher.structure.ties:
        raise ValueError("other parameters are tied in the checkpoint than here.")
    stored, arrays = section.structure.by_key(section.arrays), []
    for key, array, dtype in zip(fisher.structure.keys, fisher.arrays, fisher.dtypes):
        too_wide = wide(stored[key].dtype, dtype) != dtype
        if too_wide and fisher.library.widest(array) != dtype:
            raise ValueError(f"its {name} is float64, but the state here is {dtype}.")
        arrays.append(stored[key]._replace(dtype=dtype) if too_wide else stored[key])
    return Section(fisher.structure, arrays)

"""EWC for a stream with no task boundaries: a running Fisher and a movable anchor."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gpu_ewc import _backends, _settings, ops
from gpu_ewc._backends import formulas
from gpu_ewc._buffers import Arrays, Buffers, holding, label, reusable
from gpu_ewc._libraries import wide
from gpu_ewc._tasks import Penalty
from gpu_ewc.checkpoint import Checkpointed, Section, require_shapes
from gpu_ewc.drift import DriftSignal
from gpu_ewc.report import LayerReport, report_on


class StreamingEWC(Checkpointed):
    """EWC with a Fisher that is a moving average of the squared training gradients.

    Parameters
    ----------
    like : array, list, tuple, dict or int
        The parameters, whose structure, library and device the state takes, or the length of one
        float64 NumPy array.
    ewc_lambda : float
        The strength λ in the penalty λ/2 · Σ F (θ − θ*)².
    fisher_alpha : float
        α in F ← αF + (1 − α)g².
    hold_fisher : bool
        Whether each new anchor moves the running Fisher into a held one, which the penalty then
        uses. Otherwise the penalty uses the running Fisher, which forgets the old regime.
    backend : {"cuda", "numba", "array_api"}, optional
        Chosen from the arrays by default.

    Examples
    --------
    >>> import numpy as np
    >>> params = np.array([1.0, 2.0])
    >>> ewc = StreamingEWC(params, ewc_lambda=2.0, fisher_alpha=0.5)
    >>> ewc.set_anchor(params)
    >>> ewc.pre_update(params + 1, np.array([2.0, 0.0]))
    array([6., 0.])
    >>> ewc.penalty(params + 1)
    2.0
    """

    _KIND = "StreamingEWC"
    _SECTIONS = ("fisher", "anchor", "held_fisher")

    def __init__(
        self,
        like: Arrays,
        ewc_lambda: float = 1.0,
        fisher_alpha: float = 0.99,
        *,
        hold_fisher: bool = False,
        backend: str | None = None,
    ) -> None:
        self.ewc_lambda = ewc_lambda
        self._alpha = _settings.real("fisher_alpha", fisher_alpha, 1)
        _settings.flag("hold_fisher", hold_fisher)
        self._requested = _backends.check_name(backend)
        if isinstance(like, numbers.Number):
            like = np.broadcast_to(0.0, _settings.count("like, as a count,", like))
        params = Buffers.of(like, "like", ties=True)
        params.placed = True
        _backends.summary(backend, params.library, params.layouts)
        self._structure, self._library = params.structure, params.library
        self._fisher = params.wide_zeros()
        self._anchor = params.map(params.library.zeros)
        self._held = params.wide_zeros() if hold_fisher else None
        self._n_updates, self._anchored = 0, False
        self._revision = 0  # counts changes to the anchor and to which arrays hold the state
        self._bind()

    def _step_pass(self, keys: Sequence[Any] | None = None, proximal: bool = False) -> ops.Pass:
        """The pass of a step, over everything or over `keys`."""
        state = [self._fisher, self._anchor]
        if not self._anchored:
            step = formulas.fisher_step
        elif self._held:
            step = formulas.held_proximal if proximal else formulas.held_step
            state.append(self._held)
        else:
            step = formulas.streaming_proximal if proximal else formulas.streaming_step
        state = state if keys is None else [buffers.subset(keys) for buffers in state]
        return ops.Pass(step, ("params", "gradients"), state, self._requested, same_precision=True)

    def _bind(self) -> None:
        """Choose the passes. This follows every change to which arrays they use."""
        self._revision += 1
        self._step = self._step_pass()
        state = [self._held or self._fisher, self._anchor]
        self._penalty = ops.Pass(
            formulas.penalty, ["params"], state, self._requested, same_precision=True
        )

    def pre_update(self, params: Arrays, gradients: Arrays) -> Arrays:
        """F ← αF + (1 − α)g² and then, once anchored, g ← g + λF(θ − θ*), in one pass.

        Changes `gradients` in place and returns them; immutable arrays come back as new ones.
        Where g² is not finite F stays as it was, and a gradient of None is skipped.
        """
        structure, library = self._structure, self._library
        gradients = reusable(gradients) if structure.kind != "array" else gradients
        flat = structure.flatten(gradients, "gradients", False, library)
        scalars = self._lambda, self._alpha, 1 - self._alpha
        self._step((structure.flatten(params, "params"), flat), scalars)
        return gradients if library.mutable else structure.rebuild(gradients, flat)

    def post_update(self, params: Arrays) -> None:
        """Count one optimizer step."""
        self._penalty.check(self._structure.flatten(params, "params"))
        self._n_updates += 1

    def set_anchor(self, params: Arrays) -> None:
        """Copy the parameters to θ*. With `hold_fisher`, also hold and restart the running F."""
        self._consolidate(self._checked(params), self._fisher)

    def _checked(self, params: Arrays) -> Buffers:
        arrays = self._penalty.check(self._structure.flatten(params, "params"))
        checked = Buffers(self._structure, self._library, arrays)
        ops.require_finite(checked, "params", self._requested)
        return checked

    def _consolidate(self, params: Buffers, fisher: Buffers) -> None:
        """Anchor at `params`. With `hold_fisher`, hold `fisher` and restart the running one."""
        before, self._anchor = self._anchor, self._anchor_for(params.dtypes)
        if self._held:
            ops.Pass(formulas.merge_online, (), [self._held, fisher], self._requested)((), (1.0,))
            self._fisher.fill(0.0)
        self._anchor.fill(params)
        self._revision += 1
        if self._anchor is not before or not self._anchored:
            self._anchored = True
            self._bind()

    def _anchor_for(self, dtypes: list[str]) -> Buffers:
        """The anchor's arrays, or wider ones where they would round values of these dtypes."""
        if dtypes == self._anchor.dtypes:
            return self._anchor
        library, arrays = self._library, []
        for array, layout, dtype in zip(self._anchor.arrays, self._anchor.layouts, dtypes):
            dtype = holding(layout.dtype, dtype)
            arrays.append(array if dtype == layout.dtype else library.empty(array, dtype))
        return Buffers(self._structure, library, arrays)

    def _follow(self, params: Buffers) -> None:
        """Fit the state to parameters that have moved, widened, grown or been added."""
        shapes = params.shapes
        for key, shape in self._fisher.shapes.items():
            ops.require_shape(label("params", key), shapes[key], shape, grow=True)
        self._fisher = self._fisher.laid_over(params.wide_zeros())
        self._held = self._held and self._held.laid_over(params.wide_zeros())
        self._anchor = self._anchor.laid_over(params.copy())
        self._structure = params.structure
        self._bind()

    def _quadratic(self) -> Penalty:
        return Penalty(self._held or self._fisher, self._anchor, 0.0, False, self._requested)

    def on_drift(self, params: Arrays, signal: DriftSignal) -> None:
        """Set the anchor if `signal` is `DriftSignal.DRIFT`."""
        if not isinstance(signal, DriftSignal):
            raise TypeError(f"signal must be a DriftSignal, not {signal!r}.")
        if signal is DriftSignal.DRIFT:
            self.set_anchor(params)

    def penalty(self, params: Arrays) -> float:
        """λ/2 · Σ F (θ − θ*)², or 0.0 with no anchor."""
        flat = self._structure.flatten(params, "params")
        if not self._anchored:
            self._penalty.check(flat)
            return 0.0
        return self._lambda / 2 * self._penalty.total(flat)

    def report(self, params: Arrays) -> LayerReport:
        """Each layer's importance, distance from the anchor and share of the penalty."""
        if not self._anchored:
            raise RuntimeError("There is nothing to report before an anchor is set.")
        return report_on(self._quadratic(), self._structure.flatten(params, "params"), self._lambda)

    def reset(self) -> None:
        """Zero F, θ* and the counter, and unset the anchor."""
        for buffers in filter(None, (self._fisher, self._anchor, self._held)):
            buffers.fill(0.0)
        self._n_updates, self._anchored = 0, False
        self._bind()

    @property
    def fisher(self) -> Arrays:
        """The running F, in the parameters' structure. These are the live arrays, not copies."""
        return self._fisher.unflatten()

    @property
    def held_fisher(self) -> Arrays | None:
        """The F that the penalty uses under `hold_fisher`, or None without it."""
        return self._held.unflatten() if self._held else None

    @property
    def anchor(self) -> Arrays:
        """θ*, in the parameters' structure. These are the live arrays, not copies."""
        return self._anchor.unflatten()

    @property
    def ewc_lambda(self) -> float:
        """The strength λ. It can be set at any time."""
        return self._lambda

    @ewc_lambda.setter
    def ewc_lambda(self, value: float) -> None:
        self._lambda = _settings.real("ewc_lambda", value)

    @property
    def fisher_alpha(self) -> float:
        return self._alpha

    @property
    def n_params(self) -> int:
        """The number of elements, with a tied array counted once."""
        return sum(layout.size for layout in self._fisher.layouts)

    @property
    def n_updates(self) -> int:
        return self._n_updates

    @property
    def is_initialized(self) -> bool:
        """Whether an anchor is set."""
        return self._anchored

    @property
    def backend(self) -> str:
        return _backends.summary(self._requested, self._library, self._fisher.layouts)

    def _export(self) -> tuple[dict[str, Any], dict[str, Buffers | None]]:
        settings = {
            "ewc_lambda": self._lambda,
            "fisher_alpha": self._alpha,
            "n_updates": self._n_updates,
            "is_initialized": self._anchored,
            "fisher_info": {"method": "moving average"},
        }
        return settings, {"fisher": self._fisher, "anchor": self._anchor, "held_fisher": self._held}

    def _check_section(self, name: str, section: Section) -> list[Any]:
        """The stored arrays in this object's order, provided that they fit it."""
        require_shapes(section.shapes, self._fisher.shapes)
        if section.structure.ties != self._structure.ties:
            raise ValueError("other parameters are tied in the checkpoint than here.")
        stored = section.structure.by_key(section.arrays)
        for key, array, own in zip(self._structure.keys, self._fisher.arrays, self._fisher.layouts):
            if wide(stored[key].dtype) > own.dtype != self._library.widest(array):
                raise ValueError(f"its {name} is float64, but the state here is {own.dtype}.")
        return [stored[key] for key in self._structure.keys]

    def _read(self, stored: list[Any], into: Buffers) -> Buffers:
        into.arrays[:] = [s.read_into(self._library, a) for s, a in zip(stored, into.arrays)]
        return into

    def _restore(self, settings: Mapping[str, Any], sections: dict[str, Section]) -> None:
        scalars = (
            _settings.real("ewc_lambda", settings["ewc_lambda"]),
            _settings.real("fisher_alpha", settings["fisher_alpha"], 1),
            _settings.count("n_updates", settings["n_updates"]),
            _settings.flag("is_initialized", settings["is_initialized"]),
        )
        stored = {name: self._check_section(name, section) for name, section in sections.items()}
        fisher, anchor, held = stored["fisher"], stored["anchor"], stored.get("held_fisher")
        dtypes = [min(s.dtype, own.dtype) for s, own in zip(anchor, self._fisher.layouts)]
        self._held = self._read(held, self._held or self._fisher.wide_zeros()) if held else None
        self._anchor = self._read(anchor, self._anchor_for(dtypes))
        self._read(fisher, self._fisher)
        self._lambda, self._alpha, self._n_updates, self._anchored = scalars
        self._bind()

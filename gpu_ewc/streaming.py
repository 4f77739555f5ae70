"""EWC for a stream with no task boundaries: a running Fisher and a movable anchor."""

import numbers

import numpy as np

from gpu_ewc import _backends, _settings
from gpu_ewc._arrays.buffers import Buffers
from gpu_ewc._arrays.tree import Arrays, reusable
from gpu_ewc._front import WithStrength
from gpu_ewc._ops import formulas
from gpu_ewc._state.running import Running
from gpu_ewc.drift import DriftSignal
from gpu_ewc.report import LayerReport


class StreamingEWC(WithStrength[Running]):
    """EWC with a Fisher that is a moving average of the squared training gradients.

    Parameters
    ----------
    like : arrays or int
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

    Raises
    ------
    TypeError, ValueError
        If `like` is not floating-point arrays, a setting is out of range, or the backend cannot
        serve the arrays.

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

    def __init__(
        self,
        like: Arrays,
        ewc_lambda: float = 1.0,
        fisher_alpha: float = 0.99,
        *,
        hold_fisher: bool = False,
        backend: str | None = None,
    ) -> None:
        strength, backend = _settings.real("ewc_lambda", ewc_lambda), _backends.check_name(backend)
        if isinstance(like, numbers.Number):
            like = np.broadcast_to(0.0, _settings.count("like, as a count,", like))
        params = Buffers.of(like, "like", ties=True)
        params.placed = True
        _backends.summary(backend, params.library, params.layouts)
        self.internals = Running(params, strength, fisher_alpha, hold_fisher, backend)

    def pre_update(
        self, params: Arrays, gradients: Arrays, *, learning_rate: float | None = None
    ) -> Arrays:
        """F ← αF + (1 − α)g² and then, once anchored, g ← g + λF(θ − θ*), in one pass.

        Where g² is not finite, F stays as it was.

        Parameters
        ----------
        params, gradients : arrays
            In the structure of `like`. A gradient of None is skipped.
        learning_rate : float, optional
            That of plain gradient descent. The result is then divided by 1 + learning_rate·λF,
            which keeps the minimum and makes the step stable at any λ.

        Returns
        -------
        arrays
            `gradients`, changed in place. Immutable arrays come back as new ones.

        Raises
        ------
        TypeError, ValueError
            If the arrays do not fit, a gradient is read-only or shares memory, or
            `learning_rate` is not a finite number of at least 0.
        """
        state = self.internals
        live = state.live
        structure, library = live.structure, live.library
        rate = 0.0 if learning_rate is None else _settings.real("learning_rate", learning_rate)
        if rate and live.anchored:
            step, scalars = live.damped_step, formulas.damping(state.strength, rate)
        else:
            step, scalars = live.step, (state.strength,)
        gradients = reusable(gradients) if structure.kind != "array" else gradients
        flat = structure.flatten(gradients, "gradients", False, library)
        bound = step.bind((structure.flatten(params, "params"), flat))
        step.run(bound, (*scalars, state.alpha, 1 - state.alpha))
        return gradients if library.mutable else structure.rebuild(gradients, flat)

    def post_update(self, params: Arrays) -> None:
        """Count one optimizer step.

        Parameters
        ----------
        params : arrays

        Raises
        ------
        TypeError, ValueError
            If `params` do not fit.
        """
        self.internals.live.checked(params)
        self.internals.n_updates += 1

    def set_anchor(self, params: Arrays) -> None:
        """Copy the parameters to θ*. With `hold_fisher`, also hold and restart the running F.

        Parameters
        ----------
        params : arrays

        Raises
        ------
        TypeError, ValueError
            If `params` do not fit or are not finite, or the held Fisher would overflow.
        """
        self.internals.set_anchor(params)

    def on_drift(self, params: Arrays, signal: DriftSignal) -> None:
        """Set the anchor if `signal` is `DriftSignal.DRIFT`.

        Parameters
        ----------
        params : arrays
        signal : DriftSignal

        Raises
        ------
        TypeError, ValueError
            If `signal` is no DriftSignal, and as `set_anchor` does.
        """
        if not isinstance(signal, DriftSignal):
            raise TypeError(f"signal must be a DriftSignal, not {signal!r}.")
        if signal is DriftSignal.DRIFT:
            self.set_anchor(params)

    def penalty(self, params: Arrays) -> float:
        """The penalty's value.

        Parameters
        ----------
        params : arrays

        Returns
        -------
        float
            λ/2 · Σ F (θ − θ*)², or 0.0 with no anchor.

        Raises
        ------
        TypeError, ValueError
            If `params` do not fit.
        """
        live = self.internals.live
        if not live.anchored:
            live.checked(params)
            return 0.0
        total = live.penalty.total(live.structure.flatten(params, "params"))
        return self.internals.strength / 2 * total

    def report(self, params: Arrays) -> LayerReport:
        """What the penalty is doing.

        Parameters
        ----------
        params : arrays

        Returns
        -------
        LayerReport
            Each layer's importance, distance from the anchor and share of the penalty.

        Raises
        ------
        RuntimeError
            If there is no anchor yet.
        TypeError, ValueError
            If `params` do not fit.
        """
        live = self.internals.live
        if not live.anchored:
            raise RuntimeError("There is nothing to report before an anchor is set.")
        return LayerReport.of(live.quadratic.measures(live.checked(params)), self.ewc_lambda)

    def reset(self) -> None:
        """Zero F, θ* and the counter, and unset the anchor."""
        self.internals.reset()

    @property
    def fisher(self) -> Arrays:
        """The running F, in the parameters' structure. These are the live arrays, not copies."""
        return self.internals.live.fisher.unflatten()

    @property
    def held_fisher(self) -> Arrays | None:
        """The F that the penalty uses under `hold_fisher`, or None without it."""
        held = self.internals.live.held
        return held.unflatten() if held else None

    @property
    def anchor(self) -> Arrays:
        """θ*, in the parameters' structure. These are the live arrays, not copies."""
        return self.internals.live.anchor.unflatten()

    @property
    def fisher_alpha(self) -> float:
        """α in F ← αF + (1 − α)g²."""
        return self.internals.alpha

    @property
    def n_params(self) -> int:
        """The number of elements, with a tied array counted once."""
        return sum(layout.size for layout in self.internals.live.fisher.layouts)

    @property
    def n_updates(self) -> int:
        """The calls of `post_update`."""
        return self.internals.n_updates

    @property
    def is_initialized(self) -> bool:
        """Whether an anchor is set."""
        return self.internals.live.anchored

    @property
    def backend(self) -> str:
        """The backend in use."""
        live = self.internals.live
        return _backends.summary(live.backend, live.library, live.fisher.layouts)

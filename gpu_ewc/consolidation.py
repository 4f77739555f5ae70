"""EWC for a sequence of tasks: estimate a Fisher, consolidate, and train on."""

import json
from collections.abc import Mapping
from typing import Any

from gpu_ewc import _backends, _settings
from gpu_ewc._arrays.buffers import Buffers
from gpu_ewc._arrays.libraries import library_of, wide
from gpu_ewc._arrays.tree import Arrays, Structure, reusable
from gpu_ewc._front import WithStrength
from gpu_ewc._ops import formulas, values
from gpu_ewc._ops.plan import Pass
from gpu_ewc._state.estimate import mean_square
from gpu_ewc._state.merging import Rule
from gpu_ewc._state.tasks import Tasks
from gpu_ewc.report import LayerReport


class ElasticWeightConsolidation(WithStrength[Tasks]):
    """The penalty λ/2 · Σ F (θ − θ*)², with F and θ* set at the end of each task.

    Parameters
    ----------
    ewc_lambda : float
        The strength λ.
    mode : {"replace", "online", "separate"}
        What a later task does. "replace" forgets the earlier ones. "online" sets
        F ← decay·F + F_new and moves θ*. "separate" keeps one penalty for each task, summed exactly
        into a single quadratic. In the last two, arrays may grow or be added between tasks.
    decay : float
        In [0, 1], for "online" only.
    backend : {"cuda", "numba", "array_api"}, optional
        Chosen from the arrays by default.
    fisher_dtype : {None, "bfloat16"}
        Whether to keep the consolidated Fisher in bfloat16, at half the memory.

    Raises
    ------
    TypeError, ValueError
        If a setting is out of range, or the backend cannot run here.

    Examples
    --------
    >>> import numpy as np
    >>> ewc = ElasticWeightConsolidation(ewc_lambda=10.0)
    >>> ewc.compute_fisher(np.array([[1.0, 0.0], [3.0, 0.0]]))  # one row for each sample
    >>> ewc.consolidate(np.zeros(2))
    >>> ewc.penalty(np.ones(2)), ewc.gradient(np.ones(2))
    (25.0, array([50.,  0.]))
    """

    def __init__(
        self,
        ewc_lambda: float,
        *,
        mode: str = "replace",
        decay: float = 1.0,
        backend: str | None = None,
        fisher_dtype: Any = None,
    ) -> None:
        strength = _settings.real("ewc_lambda", ewc_lambda)
        rule = Rule.checked(mode, decay, fisher_dtype)
        self.internals = Tasks(strength, rule, _backends.check_name(backend))
        self._idle_signature: Any = None

    def reset(self) -> None:
        """Drop F and θ*, and keep the settings."""
        self.internals.reset()

    def compute_fisher(
        self, gradients: Arrays, sample_count: int | None = None, *, batched: bool = False
    ) -> None:
        """Make a fresh estimate, Σ g² / max(sample_count, 1).

        Parameters
        ----------
        gradients : arrays or iterable
            Per-sample gradients: an (N, ...) array, a dict of them (nested or not), or a list or
            generator whose items are samples.
        sample_count : int, optional
            By default the number of samples.
        batched : bool
            Whether the items of a list or generator are batches of samples, of any sizes.

        Raises
        ------
        TypeError, ValueError
            If there is no sample, the samples differ in shape, or a square is not finite.
        """
        if sample_count is not None:
            sample_count = _settings.count("sample_count", sample_count)
        batched = _settings.flag("batched", batched)
        estimate, count = mean_square(gradients, sample_count, batched, self.internals.backend)
        self.internals.take(estimate, {"method": "compute_fisher", "samples": count})

    def set_fisher(self, fisher: Arrays, info: Mapping[str, Any] | None = None) -> None:
        """Take a copy of a ready estimate.

        Parameters
        ----------
        fisher : arrays
        info : dict, optional
            How it was made, in JSON values, for `fisher_info`.

        Raises
        ------
        TypeError, ValueError
            If a value is negative or not finite, or `info` is not JSON.
        """
        described = json.loads(json.dumps({"method": "given", **(info or {})}))
        given = Buffers.of(fisher, "fisher")
        values.require_fisher(given, "fisher", self.internals.backend)
        self.internals.take(given.map(lambda a, x: given.library.copy(a, wide(x))), described)

    def consolidate(self, weights: Arrays) -> None:
        """End a task: take in the latest estimate, set the anchor and activate the penalty.

        Parameters
        ----------
        weights : arrays
            The new θ*, in the structure of the estimate.

        Raises
        ------
        RuntimeError
            If this task has no estimate.
        TypeError, ValueError
            If the weights do not fit or are not finite, or the merged Fisher would overflow.
        """
        self.internals.consolidate(weights)

    def penalty(self, weights: Arrays) -> float:
        """The penalty's value.

        Parameters
        ----------
        weights : arrays

        Returns
        -------
        float
            λ/2 · Σ F (θ − θ*)², or 0.0 until consolidated.

        Raises
        ------
        TypeError, ValueError
            If the weights do not fit.
        """
        if not (active := self.internals.beside(weights := reusable(weights))):
            return 0.0
        total = active[formulas.penalty].total(active.flatten(weights))
        return self.internals.strength / 2 * (total + active.constant)

    def gradient(self, weights: Arrays) -> Arrays:
        """The penalty's gradient.

        Parameters
        ----------
        weights : arrays

        Returns
        -------
        arrays
            λ·F·(θ − θ*) as new arrays like `weights`, or zeros until consolidated.

        Raises
        ------
        TypeError, ValueError
            If the weights do not fit.
        """
        active = self.internals.beside(weights := reusable(weights))
        given = Buffers.of(weights, "weights", beside=active.anchor if active else None)
        known = {}
        if active:
            flat = active.flatten(given.structure.join(given.structure.by_key(given.arrays)))
            known = active.anchor.structure.by_key(active.gradient(flat, self.internals.strength))
        rows = zip(given.structure.keys, given.arrays, given.dtypes)
        return given.structure.join(
            {k: known[k] if k in known else given.library.zeros(a, dtype) for k, a, dtype in rows}
        )

    def add_gradient(
        self, weights: Arrays, gradients: Arrays, *, learning_rate: float | None = None
    ) -> Arrays:
        """g ← g + λ·F·(θ − θ*), in one pass.

        Parameters
        ----------
        weights, gradients : arrays
            A gradient of None is skipped.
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
        rate = 0.0 if learning_rate is None else _settings.real("learning_rate", learning_rate)
        weights, gradients, state = reusable(weights), reusable(gradients), self.internals
        if not ((active := state.active) and active.anchor.placed):
            self._check_idle(weights, gradients)
            if not (active := state.beside(weights)):
                return gradients
        structure, library = active.anchor.structure, active.anchor.library
        flat = structure.flatten(gradients, "gradients", active.grows, library)
        add = active[formulas.add_proximal if rate else formulas.add_gradient]
        scalars = formulas.damping(state.strength, rate) if rate else (state.strength,)
        add.run(add.bind((active.flatten(weights), flat)), scalars)
        return gradients if library.mutable else structure.rebuild(gradients, flat)

    def report(self, weights: Arrays) -> LayerReport:
        """What the penalty is doing.

        Parameters
        ----------
        weights : arrays

        Returns
        -------
        LayerReport
            Each layer's importance, distance from the anchor and share of the penalty.

        Raises
        ------
        RuntimeError
            If no task has been consolidated.
        TypeError, ValueError
            If the weights do not fit.
        """
        if not (active := self.internals.beside(weights := reusable(weights))):
            raise RuntimeError("There is nothing to report before the first consolidate.")
        flat = active[formulas.penalty].check(active.flatten(weights))
        return LayerReport.of(active.measures(flat), self.ewc_lambda)

    def _check_idle(self, weights: Arrays, gradients: Arrays) -> None:
        """Make a wrong call fail on the first task, and not hours later on the second."""
        both = Structure.of(weights, "weights"), Structure.of(gradients, "gradients")
        signature = [
            (key, type(item), getattr(item, "shape", None))
            for structure, items in both
            for key, item in zip(structure.all_keys, items)
        ]
        if signature != self._idle_signature:
            present = [gradient for gradient in both[1][1] if library_of(gradient)]
            beside = Buffers.of(present[0], "gradients") if present else None
            given = Buffers.of(weights, "weights", beside=beside)
            names = "weights", "gradients"
            flat = given.structure.flatten(gradients, "gradients")
            Pass(formulas.add_gradient, names, [given, given], None).check(given.arrays, flat)
            self._idle_signature = signature

    def _fisher(self) -> Buffers | None:
        state = self.internals
        return state.active.fisher if state.active else state.estimate

    @property
    def fisher(self) -> Arrays | None:
        """The F of the penalty, the first estimate until there is one, or else None."""
        return buffers.unflatten() if (buffers := self._fisher()) else None

    @property
    def anchor(self) -> Arrays | None:
        """θ*, or None until consolidated."""
        return active.anchor.unflatten() if (active := self.internals.active) else None

    @property
    def fisher_info(self) -> dict[str, Any] | None:
        """How the latest estimate was made."""
        return None if self.internals.info is None else dict(self.internals.info)

    @property
    def mode(self) -> str:
        """What a later task does."""
        return self.internals.rule.mode

    @property
    def decay(self) -> float:
        """What the earlier Fisher is multiplied by in "online" mode."""
        return self.internals.rule.decay

    @property
    def is_active(self) -> bool:
        """Whether a task has been consolidated."""
        return self.internals.active is not None

    @property
    def backend(self) -> str | None:
        """The backend in use. Until there are arrays it is the one that was asked for, or None."""
        buffers, requested = self._fisher(), self.internals.backend
        if buffers is None or (requested and not buffers.placed):
            return requested
        return _backends.summary(requested, buffers.library, buffers.layouts)

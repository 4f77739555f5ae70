"""EWC for a sequence of tasks: estimate a Fisher, consolidate, and train on."""

import json
from collections.abc import Mapping
from typing import Any

from gpu_ewc import _backends, _settings, _tasks, ops
from gpu_ewc._backends import formulas
from gpu_ewc._buffers import Arrays, Buffers, container, entries, reusable
from gpu_ewc._estimate import mean_square
from gpu_ewc._libraries import library_of, wide
from gpu_ewc._tasks import Penalty, Rule
from gpu_ewc.checkpoint import Checkpointed, Section, require_shapes
from gpu_ewc.report import LayerReport, report_on


class ElasticWeightConsolidation(Checkpointed):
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

    Examples
    --------
    >>> import numpy as np
    >>> ewc = ElasticWeightConsolidation(ewc_lambda=10.0)
    >>> ewc.compute_fisher(np.array([[1.0, 0.0], [3.0, 0.0]]))  # one row for each sample
    >>> ewc.consolidate(np.zeros(2))
    >>> ewc.penalty(np.ones(2)), ewc.gradient(np.ones(2))
    (25.0, array([50.,  0.]))
    """

    _KIND = "ElasticWeightConsolidation"
    _SECTIONS = ("fisher", "anchor", "new_fisher")

    def __init__(
        self,
        ewc_lambda: float,
        *,
        mode: str = "replace",
        decay: float = 1.0,
        backend: str | None = None,
        fisher_dtype: Any = None,
    ) -> None:
        self.ewc_lambda = ewc_lambda
        self._rule = Rule.checked(mode, decay, fisher_dtype)
        self._requested = _backends.check_name(backend)
        self.reset()

    def reset(self) -> None:
        """Drop F and θ*, and keep the settings."""
        self._active: Penalty | None = None
        self._estimate: Buffers | None = None  # waits for `consolidate`
        self._info: dict[str, Any] | None = None
        self._idle_signature: Any = None

    def compute_fisher(self, gradients: Arrays, sample_count: int | None = None) -> None:
        """Make a fresh estimate, Σ g² / max(sample_count, 1), from per-sample gradients.

        `gradients` is an (N, ...) array, a dict of them, or a list or generator whose items are
        samples. `sample_count` defaults to the number of samples.
        """
        if sample_count is not None:
            sample_count = _settings.count("sample_count", sample_count)
        estimate, count = mean_square(gradients, sample_count, self._requested)
        self._take(estimate, {"method": "compute_fisher", "samples": count})

    def set_fisher(self, fisher: Arrays, info: Mapping[str, Any] | None = None) -> None:
        """Take a copy of a ready estimate. `info` says how it was made, in JSON values."""
        described = json.loads(json.dumps({"method": "given", **(info or {})}))
        given = Buffers.of(fisher, "fisher")
        ops.require_fisher(given, "fisher", self._requested if given.placed else None)
        self._take(given.map(lambda a, dtype: given.library.copy(a, wide(dtype))), described)

    def _take(self, estimate: Buffers, info: dict[str, Any]) -> None:
        if self._active and self._rule.mode == "replace":
            anchor = self._active.anchor
            fisher = self._rule.stored(_tasks.conform(estimate, anchor, "the anchor"))
            self._active = Penalty(fisher, anchor, 0.0, False, self._requested)
        else:
            self._estimate = estimate
        self._info = info

    def consolidate(self, weights: Arrays) -> None:
        """End a task: take in the latest estimate, anchor at `weights` and activate the penalty."""
        estimate = self._estimate
        if estimate is None and self._active and self._rule.mode == "replace":
            estimate = self._active.fisher
        if estimate is None:
            raise RuntimeError("consolidate needs this task's Fisher: call compute_fisher first.")
        given = Buffers.of(weights, "weights", ties=True, beside=estimate)
        self._active = self._rule.merge(self._active, estimate, given, self._requested)
        self._estimate = None

    def _meet(self, weights: Arrays) -> Penalty | None:
        """The active penalty, after moving one that came from a file or from plain numbers."""
        if self._active and not self._active.anchor.placed:
            given = Buffers.of(weights, "weights", beside=self._active.anchor)
            self._active = self._active.moved_beside(given)
        return self._active

    def penalty(self, weights: Arrays) -> float:
        """λ/2 · Σ F (θ − θ*)², or 0.0 until consolidated."""
        if not (active := self._meet(weights := reusable(weights))):
            return 0.0
        total = active.passes["penalty"].total(active.flatten(weights))
        return self._lambda / 2 * (total + active.constant)

    def gradient(self, weights: Arrays) -> Arrays:
        """λ·F·(θ − θ*) as new arrays like `weights`, or zeros until consolidated."""
        active = self._meet(weights := reusable(weights))
        given = Buffers.of(weights, "weights", beside=active.anchor if active else None)
        if not active:
            return given.map(given.library.zeros).unflatten()
        result = active.gradient(given.unflatten(), self._lambda)
        return container(given.structure.kind, result)

    def add_gradient(self, weights: Arrays, gradients: Arrays) -> Arrays:
        """g ← g + λ·F·(θ − θ*), in one pass.

        Changes `gradients` in place and returns them; immutable arrays come back as new ones.
        A gradient of None is skipped.
        """
        weights, gradients = reusable(weights), reusable(gradients)
        if not (self._active and self._active.anchor.placed):
            self._check_idle(weights, gradients)
        if not (active := self._meet(weights)):
            return gradients
        structure, library = active.anchor.structure, active.anchor.library
        flat = structure.flatten(gradients, "gradients", active.grows, library)
        active.passes["add_gradient"]((active.flatten(weights), flat), (self._lambda,))
        return gradients if library.mutable else structure.rebuild(gradients, flat)

    def report(self, weights: Arrays) -> LayerReport:
        """Each layer's importance, distance from the anchor and share of the penalty."""
        if not (active := self._meet(weights := reusable(weights))):
            raise RuntimeError("There is nothing to report before the first consolidate.")
        return report_on(active, active.flatten(weights), self._lambda)

    def _check_idle(self, weights: Arrays, gradients: Arrays) -> None:
        """Make a wrong call fail on the first task, and not hours later on the second."""
        signature = [
            (key, type(item), getattr(item, "shape", None))
            for value, name in ((weights, "weights"), (gradients, "gradients"))
            for key, item in entries(value, name)[1].items()
        ]
        if signature != self._idle_signature:
            present = [g for g in entries(gradients, "gradients")[1].values() if library_of(g)]
            beside = Buffers.of(present[0], "gradients") if present else None
            given = Buffers.of(weights, "weights", beside=beside)
            names = "weights", "gradients"
            flat = given.structure.flatten(gradients, "gradients")
            ops.Pass(formulas.add_gradient, names, [given, given], None).check(given.arrays, flat)
            self._idle_signature = signature

    @property
    def fisher(self) -> Arrays | None:
        """The F of the penalty, the first estimate until there is one, or else None."""
        buffers = self._active.fisher if self._active else self._estimate
        return buffers.unflatten() if buffers else None

    @property
    def anchor(self) -> Arrays | None:
        """θ*, or None until consolidated."""
        return self._active.anchor.unflatten() if self._active else None

    @property
    def fisher_info(self) -> dict[str, Any] | None:
        """How the latest estimate was made."""
        return None if self._info is None else dict(self._info)

    @property
    def ewc_lambda(self) -> float:
        """The strength λ. It can be set at any time."""
        return self._lambda

    @ewc_lambda.setter
    def ewc_lambda(self, value: float) -> None:
        self._lambda = _settings.real("ewc_lambda", value)

    @property
    def mode(self) -> str:
        return self._rule.mode

    @property
    def decay(self) -> float:
        return self._rule.decay

    @property
    def is_active(self) -> bool:
        """Whether a task has been consolidated."""
        return self._active is not None

    @property
    def backend(self) -> str | None:
        """The backend in use. Until there are arrays it is the one that was asked for, or None."""
        buffers = self._active.fisher if self._active else self._estimate
        if buffers is None or (self._requested and not buffers.placed):
            return self._requested
        return _backends.summary(self._requested, buffers.library, buffers.layouts)

    def _export(self) -> tuple[dict[str, Any], dict[str, Buffers | None]]:
        active = self._active
        settings = {
            "ewc_lambda": self._lambda,
            **self._rule._asdict(),
            "constant": active.constant if active else 0.0,
            "fisher_info": self.fisher_info,
        }
        fisher, anchor = (active.fisher, active.anchor) if active else (None, None)
        return settings, {"fisher": fisher, "anchor": anchor, "new_fisher": self._estimate}

    def _restore(
        self, settings: Mapping[str, Any], sections: dict[str, Section], any_model: bool = False
    ) -> None:
        strength = _settings.real("ewc_lambda", settings["ewc_lambda"])
        rule = Rule.checked(settings["mode"], settings["decay"], settings["fisher_dtype"])
        constant = _settings.real("constant", settings["constant"])
        info = None if settings["fisher_info"] is None else dict(settings["fisher_info"])
        if active := "fisher" in sections or "anchor" in sections:
            fisher, anchor = sections["fisher"], sections["anchor"]
            if fisher.structure != anchor.structure or fisher.shapes != anchor.shapes:
                raise ValueError("its Fisher and its anchor have different keys or shapes.")
            if self._active and not any_model:
                self._check_same_model(anchor, rule)
        self.reset()  # first, so that there are never two states in memory
        self._lambda, self._rule, self._info = strength, rule, info
        if active:
            state = fisher.read(), anchor.read()
            self._active = Penalty(*state, constant, rule.grows, self._requested)
        if "new_fisher" in sections:
            self._estimate = sections["new_fisher"].read()

    def _check_same_model(self, anchor: Section, rule: Rule) -> None:
        assert self._active
        saved, own = anchor.shapes, self._active.anchor.shapes
        grown = all(key in saved and ops.fits(own[key], saved[key]) for key in own)
        if not (rule.grows and grown):
            require_shapes(saved, own, rule.grows)

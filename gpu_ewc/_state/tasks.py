"""The state of `ElasticWeightConsolidation`. Each change to it is one assignment, made last."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from gpu_ewc import _settings
from gpu_ewc._arrays.buffers import Buffers
from gpu_ewc._arrays.tree import Arrays
from gpu_ewc._checkpoint.schema import Contents, Holds, Schema, Section, require_shapes
from gpu_ewc._ops.checks import fits
from gpu_ewc._state.merging import Rule, conform
from gpu_ewc._state.quadratic import Quadratic

#: `EWC` writes the same kind of checkpoint, and only it has "statistics".
SCHEMA = Schema(
    "ElasticWeightConsolidation",
    {
        "fisher": Holds.FISHER,
        "anchor": Holds.VALUES,
        "new_fisher": Holds.FISHER,
        "statistics": Holds.VALUES,
    },
)


class Saved(NamedTuple):
    """The settings in such a checkpoint."""

    ewc_lambda: float
    rule: Rule
    constant: float
    info: dict[str, Any] | None

    def as_json(self) -> dict[str, Any]:
        own = {"constant": self.constant, "fisher_info": self.info and dict(self.info)}
        return {"ewc_lambda": self.ewc_lambda, **self.rule._asdict(), **own}

    @classmethod
    def checked(cls, settings: Mapping[str, Any], sections: Mapping[str, Section]) -> "Saved":
        if "fisher" in sections or "anchor" in sections:
            fisher, anchor = sections["fisher"], sections["anchor"]
            if fisher.structure != anchor.structure or fisher.shapes != anchor.shapes:
                raise ValueError("its Fisher and its anchor have different keys or shapes.")
        return cls(
            _settings.real("ewc_lambda", settings["ewc_lambda"]),
            Rule.checked(settings["mode"], settings["decay"], settings["fisher_dtype"]),
            _settings.real("constant", settings["constant"]),
            None if settings["fisher_info"] is None else dict(settings["fisher_info"]),
        )


class Tasks:
    schema = SCHEMA

    def __init__(self, strength: float, rule: Rule, backend: str | None) -> None:
        self.strength, self.rule, self.backend = strength, rule, backend
        self.active: Quadratic | None = None
        self.estimate: Buffers | None = None  # waits for `consolidate`
        self.info: dict[str, Any] | None = None

    def reset(self) -> None:
        vars(self).update(active=None, estimate=None, info=None)

    def take(self, estimate: Buffers, info: dict[str, Any]) -> None:
        """Take over a checked estimate. Under "replace" it is in force at once."""
        if not self.active or self.rule.accumulates:
            return vars(self).update(estimate=estimate, info=info)
        anchor = self.active.anchor
        fisher = conform(estimate, anchor, "the anchor")
        fisher = self.rule.stored(fisher, self.backend, fisher.dtypes != estimate.dtypes)
        return vars(self).update(
            active=Quadratic(fisher, anchor, 0.0, False, self.backend), info=info
        )

    def consolidate(self, weights: Arrays) -> None:
        estimate, rule = self.estimate, self.rule
        if estimate is None and self.active and not rule.accumulates:
            estimate = self.active.fisher
        if estimate is None:
            raise RuntimeError("consolidate needs this task's Fisher: call compute_fisher first.")
        given = Buffers.of(weights, "weights", ties=True, beside=estimate)
        options = {"grows": rule.accumulates, "checked": True}
        merged = rule.merge(self.active, estimate, given, self.backend, **options)  # type: ignore[arg-type]
        vars(self).update(active=merged, estimate=None)

    def beside(self, weights: Arrays) -> Quadratic | None:
        """The active quadratic, after moving one that came from a file or from plain numbers."""
        if self.active and not self.active.anchor.placed:
            given = Buffers.of(weights, "weights", beside=self.active.anchor)
            self.active = self.active.moved_beside(given)
        return self.active

    def export(self) -> Contents:
        active = self.active
        saved = Saved(self.strength, self.rule, active.constant if active else 0.0, self.info)
        fisher, anchor = (active.fisher, active.anchor) if active else (None, None)
        return saved.as_json(), {"fisher": fisher, "anchor": anchor, "new_fisher": self.estimate}

    def restore(self, settings: Mapping[str, Any], sections: Mapping[str, Section]) -> None:
        if settings.get("curvature", "diagonal") != "diagonal":
            raise ValueError("it holds Kronecker factors, which only gpu_ewc.torch.EWC can use.")
        strength, rule, constant, info = Saved.checked(settings, sections)
        active = None
        if "anchor" in sections:
            self._require_same_model(sections["anchor"], rule)
            state = sections["fisher"].read(), sections["anchor"].read()
            active = Quadratic(*state, constant, rule.accumulates, self.backend)
        estimate = sections["new_fisher"].read() if "new_fisher" in sections else None
        vars(self).update(strength=strength, rule=rule, active=active, estimate=estimate, info=info)

    def _require_same_model(self, anchor: Section, rule: Rule) -> None:
        saved, own = anchor.shapes, self.active.anchor.shapes if self.active else {}
        grown = all(key in saved and fits(own[key], saved[key]) for key in own)
        if own and not (rule.accumulates and grown):
            require_shapes(saved, own, rule.accumulates)

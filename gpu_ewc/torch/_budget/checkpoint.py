"""A budget as a checkpoint's settings and bytes. See docs/checkpoints.md."""

import dataclasses
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from gpu_ewc import _settings
from gpu_ewc._checkpoint.schema import Section
from gpu_ewc.report import Measurement
from gpu_ewc.torch._budget import Budget, Goal, encoding
from gpu_ewc.torch._budget.kept import Kept
from gpu_ewc.torch._budget.pace import Pace
from gpu_ewc.torch._budget.pools import Pool
from gpu_ewc.torch._budget.predictor import Reading
from gpu_ewc.torch._budget.reference import Reference
from gpu_ewc.torch._budget.steering import Steering


def export(goal: Goal, budget: Budget | None) -> tuple[dict[str, Any], dict[str, Tensor]]:
    settings, tensors = {"budget": goal.budget, **goal.bounds._asdict()}, dict[str, Tensor]()
    if not budget:
        return settings, tensors
    functions = [reading.distribution for reading in budget.kept.readings]
    pools = [
        pool._asdict() | {"reference": pool.reference and pool.reference._asdict()}
        for pool in budget.kept.pools
    ]
    return settings | {
        "pools": encoding.encoded(pools, tensors),
        "boosts": encoding.encoded(torch.from_numpy(budget.kept.boosts), tensors),
        "distributions": [x and functions.index(x) for x in functions],
        "autocast": [reading.autocast for reading in budget.kept.readings],
        "steering": dataclasses.asdict(budget.steering),
        "pace": dataclasses.asdict(budget.pace),
        "history": list(map(list, budget.history)),
        "has_warned": budget.has_warned,
    }, tensors


def read(
    settings: Mapping[str, Any], sections: Mapping[str, Section], distribution: Any
) -> tuple[Goal | None, Budget | None]:
    """`distribution` is a function, or one for each task, since those cannot be saved."""
    if (saved := settings.get("budget")) is None:
        return None, None
    goal = Goal.checked(saved["budget"], saved["kept_samples"], saved["kept_bytes"])
    if "pools" not in saved:
        return goal, None
    tensors = {key: torch.from_numpy(x) for key, x in sections["kept"].read().by_key().items()}
    pools = [
        Pool(**fields | {"reference": Reference(**fields["reference"])})
        for fields in encoding.decoded(saved["pools"], tensors)
    ]
    functions = _functions(list(saved["distributions"]), distribution)
    readings = [Reading(*pair) for pair in zip(functions, saved["autocast"], strict=True)]
    for reading in filter(operator.attrgetter("autocast"), readings):
        _settings.choice("autocast", reading.autocast, ("float16", "bfloat16", "float32"))
    steering, pace = Steering(**saved["steering"]), Pace(**saved["pace"])
    for name, value in (vars(steering) | vars(pace)).items():
        _settings.real(name, abs(value) if name in ("streak", "binds") else value)
    if not (steering.first and steering.strength):
        raise ValueError("its budget has a λ of 0.")
    budget = Budget(Kept(pools, readings), steering, pace)
    budget.kept.boosts[:] = encoding.decoded(saved["boosts"], tensors).numpy()
    budget.history = list(map(Measurement._make, saved["history"]))
    budget.has_warned = _settings.flag("has_warned", saved["has_warned"])
    return goal, budget


def _functions(marks: list[int | None], given: Any) -> list[Any]:
    """A task's mark is None, or the first task that had the same function."""
    distinct = {mark for mark in marks if mark is not None}
    functions = [*given] if isinstance(given, Sequence) else []
    functions += [given if callable(given) and len(distinct) == 1 else None] * len(marks)
    if any(mark is not None and not function for mark, function in zip(marks, functions)):
        what = "function" if len(distinct) == 1 else f"[one for each of the {len(marks)} tasks]"
        raise ValueError(
            "its kept samples were read with distribution=, and a function cannot be saved. "
            f"Load it into EWC(model, budget=..., distribution={what})."
        )
    return [None if mark is None else function for mark, function in zip(marks, functions)]

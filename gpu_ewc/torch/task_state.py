"""A model's Fisher and weights as the core wants them: checked, and this rank's part only."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gpu_ewc import ops
from gpu_ewc._buffers import Buffers
from gpu_ewc._libraries import TORCH
from gpu_ewc._tasks import Penalty
from gpu_ewc.torch import _model, distributed, lora
from gpu_ewc.torch.distributed import Sharding, local
from gpu_ewc.torch.lora import View


def checked_fisher(fisher: Any, view: View, targets: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A ready Fisher under the view's names."""
    if not isinstance(fisher, Mapping):
        raise TypeError(f"fisher must be a dict of tensors by name, not {type(fisher).__name__}.")
    given = {n if n in view.parameters else lora.plain_name(str(n)): v for n, v in fisher.items()}
    if unknown := [name for name in given if name not in view.parameters]:
        advice = " For LoRA, give the Fisher of the base weights." * bool(view.adapted)
        raise ValueError(f"fisher has {unknown[0]!r}, which is no parameter of the model.{advice}")
    if missing := [name for name in targets if name not in given]:
        raise ValueError(f"fisher lacks {missing[0]!r}. Give zeros to leave a parameter free.")
    result = {}
    for name in targets if view.adapted else given:  # Frozen base weights need no state.
        result[name], shape = torch.as_tensor(given[name]), view.parameters[name].shape
        ops.require_shape(f'fisher["{name}"]', tuple(result[name].shape), tuple(shape), False)
    return result


def columns(
    view: View, names: set[str], fisher: Mapping[str, Tensor], copy: bool
) -> tuple[Buffers, Buffers]:
    """This rank's part of the new Fisher and of the weights. A parameter frozen since has F = 0."""
    estimate, weights = {}, {}
    for name, parameter in view.parameters.items():
        if name not in names:
            continue
        with _model.no_autocast():
            weights[name] = (
                view.adapted[name].merged() if name in view.adapted else local(parameter)
            )
        like, sharding = weights[name], Sharding.of(parameter)
        values = fisher[name] if name in fisher else torch.zeros_like(parameter)
        if sharding and not Sharding.of(values):
            values = sharding.part_of(values)
        estimate[name] = local(values).detach().to(like.device, _model.wide(like), copy=copy)
    return Buffers.of(estimate, "fisher"), Buffers.of(weights, "weights")


def resharded(penalty: Penalty, old: dict[str, Sharding], new: dict[str, Sharding]) -> Penalty:
    """Whole state, cut up like a model that has been sharded since."""
    for name, shape in penalty.anchor.shapes.items():
        if old.get(name) != new.get(name) and (name in old or shape != tuple(new[name].shape)):
            raise ValueError(
                f"{name} is sharded differently, or has another shape, than when it was "
                "consolidated. Sharded parameters cannot grow. For a new layout, save and load."
            )

    def split(buffers: Buffers) -> Buffers:
        parts = {}
        for name, array in buffers.by_key().items():
            array = (
                array if buffers.placed else TORCH.from_numpy(array, torch.empty(0, device="cpu"))
            )
            parts[name] = (
                new[name].part_of(array).clone() if name in new and name not in old else array
            )
        return Buffers.of(parts, "state")

    return Penalty(
        split(penalty.fisher), split(penalty.anchor), penalty.constant, True, penalty.backend
    )


def nonzero_names(penalty: Penalty, shardings: dict[str, Sharding]) -> frozenset[str]:
    """The parameters with any Fisher on any rank."""
    flags = {name: f.any().cpu().float() for name, f in penalty.fisher.by_key().items()}
    return frozenset(name for name, flag in distributed.totals(flags, shardings).items() if flag)


def constant_over_ranks(value: float, shardings: dict[str, Sharding], names: set[str]) -> float:
    if len(shardings) < len(names) or len({s[:2] for s in shardings.values()}) > 1:
        raise ValueError('mode="separate" needs all protected parameters to be sharded alike.')
    return float(next(iter(shardings.values())).total(torch.tensor(value, dtype=torch.float64)))

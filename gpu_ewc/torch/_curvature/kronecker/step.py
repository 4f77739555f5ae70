"""One layer's part of an optimizer's step."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from gpu_ewc._compat.torch import no_autocast
from gpu_ewc.torch._curvature.kronecker.anchors import corner
from gpu_ewc.torch._curvature.kronecker.layer import Layer, Values
from gpu_ewc.torch._distributed import local, own_part, shape_of, whole
from gpu_ewc.torch._model import wide
from gpu_ewc.torch._step.terms import Group, Step, damp
from gpu_ewc.torch.fisher.evaluation import exact_products


@torch.no_grad()
def add(
    layer: Layer,
    groups: Mapping[Tensor, Group],
    step: Step,
    named: Mapping[str, Tensor] | None,
    stiffnesses: Callable[[Layer], Mapping[Tensor, Tensor]],
) -> None:
    """Add the gradient to those of the parameters in `groups`, and damp those that have a rate.

    With its parameters `named`, the layer's own factors damp it. Otherwise a diagonal bound does.
    """
    with no_autocast():
        wholes, pulls = (
            layer.whole_gradients() if any(g.pulls for g in groups.values()) else ({}, {})
        )
        damps = any(group.rate for group in groups.values())
        if damps and named:
            with exact_products():  # The inverses take differences of nearly equal numbers.
                return _damp(layer, groups, step, named, wholes)
        pulls |= layer.own(wholes)
        for parameter, group in groups.items():
            if group.pulls and parameter in pulls:
                _add_to(
                    group.gradient(parameter), pulls[parameter], group.sign * step.strength, step
                )
        bounds = stiffnesses(layer) if damps else {}
        for parameter, group in groups.items():
            if group.rate and parameter in bounds:
                damp(group._replace(params=[parameter]), [bounds[parameter].contiguous()], step)
        return None


def _add_to(target: Tensor, values: Tensor, factor: float, step: Step) -> None:
    if step.scale is None:
        target.add_(values, alpha=factor)
    else:
        target.addcmul_(values, step.scale.to(target.device), value=factor)


def _damp(
    layer: Layer,
    groups: Mapping[Tensor, Group],
    step: Step,
    named: Mapping[str, Tensor],
    pulls: Values,
) -> None:
    """The sum is formed in float32, as the damping would magnify a narrow gradient's rounding."""
    trained = {name: (p, groups[p]) for name, p in named.items() if p in groups}
    rates = dict.fromkeys(named, 0.0) | {n: g.rate * step.strength for n, (_, g) in trained.items()}

    def gathered(tensors: Mapping[str, Tensor]) -> Values:
        """From this rank's parts, whole copies. What is left out is zero."""
        found = {n: whole(named[n], x).to(wide(x), copy=True) for n, x in tensors.items()}
        rest = {n: p for n, p in named.items() if n not in tensors}
        return found | {n: local(p).new_zeros(shape_of(p), dtype=wide(p)) for n, p in rest.items()}

    def write(targets: Mapping[str, Tensor], sums: Values, results: Values) -> None:
        for name, target in targets.items():
            corner(sums[name], results[name].shape).copy_(results[name])
            target.copy_(own_part(named[name], sums[name]))

    gradients = {name: group.gradient(p) for name, (p, group) in trained.items()}
    sums = gathered(gradients)
    decayed = {name: (whole(p), g.sign * g.decay) for name, (p, g) in trained.items() if g.decay}
    for name, (weights, decay) in decayed.items():
        _add_to(sums[name], weights, decay, step)
    for name, (_, group) in trained.items():
        if group.pulls:
            _add_to(
                corner(sums[name], pulls[name].shape), pulls[name], group.sign * step.strength, step
            )
    results = layer.damped(sums, rates)
    for name, (weights, decay) in decayed.items():
        _add_to(sums[name], weights, -decay, step)
        _add_to(results[name], corner(weights, results[name].shape), -decay, step)
    write(gradients, sums, results)

    # Momentum that was damped for a lower rate would now overshoot.
    risen = {name: (p, group.risen) for name, (p, group) in trained.items() if group.risen}
    states = {
        name: state.get(p, {}).get("momentum_buffer") for name, (p, (_, state)) in risen.items()
    }
    if momenta := {name: local(buffer) for name, buffer in states.items() if buffer is not None}:
        earlier = rates | {name: rate * step.strength for name, (_, (rate, _)) in risen.items()}
        sums = gathered(momenta)
        write(momenta, sums, layer.damped(layer.damped(sums, earlier, undo=True), rates))

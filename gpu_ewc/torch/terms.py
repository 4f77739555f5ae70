"""A consolidated penalty, applied to a model's parameters as they are right now."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from gpu_ewc._tasks import Penalty
from gpu_ewc.report import measure
from gpu_ewc.torch import _model, distributed
from gpu_ewc.torch._model import no_autocast
from gpu_ewc.torch.attach import Group, gradients_of
from gpu_ewc.torch.distributed import Sharding, local
from gpu_ewc.torch.lora import View


class Terms:
    """`shardings` covers the sharded parameters, and `nonzero` names those with any Fisher."""

    def __init__(
        self,
        penalty: Penalty,
        view: View,
        shardings: dict[str, Sharding],
        nonzero: frozenset[str],
        strength: float,
    ) -> None:
        self.penalty, self.view, self.strength = penalty, view, strength
        self._shardings, self._nonzero = shardings, nonzero
        keys = penalty.anchor.structure.keys
        self._plain = [name for name in keys if name not in view.adapted]
        self._adapted = [(name, view.adapted[name]) for name in keys if name in view.adapted]
        self._names = {id(view.parameters[name]): name for name in self._plain}

    def locals(self, tensors: list[Any]) -> list[Tensor]:
        return list(map(local, tensors)) if self._shardings else tensors

    def _weights(self, names: Sequence[str]) -> list[Tensor]:
        return self.locals([self.view.parameters[name] for name in names])

    def protected(self, params: list[Tensor]) -> tuple[tuple[str, ...], list[Tensor]]:
        """Those of `params` that have a term of their own and, by now, a gradient."""
        names, found = [], []
        for parameter in params:
            name = self._names.get(id(parameter))
            if name is not None and self._has_gradient(name, parameter):
                names.append(name)
                found.append(parameter)
        return tuple(names), found

    def _has_gradient(self, name: str, parameter: Tensor) -> bool:
        if parameter.grad is None and parameter.requires_grad and name in self._nonzero:
            parameter.grad = torch.zeros_like(parameter)
        return parameter.grad is not None

    def grown(self, names: tuple[str, ...], params: list[Tensor]) -> set[int]:
        """The ids of those that are larger than when they were consolidated."""
        layouts = self.penalty.subset(names).anchor.layouts if names else []
        return {
            id(p) for p, t, x in zip(params, self.locals(params), layouts) if t.shape != x.shape
        }

    def wanted_by(self, groups: list[Group]) -> Iterator[tuple[str, list[Group | None]]]:
        """Each adapted layer that the groups train, with the group of each of its parameters.

        All that have one have a gradient by now.
        """
        owners = {id(p): group for group in groups for p in group.params} if self._adapted else {}
        for name, layer in self._adapted:
            found = [
                owners[id(p)] if id(p) in owners and self._has_gradient(name, p) else None
                for p in layer.parameters
            ]
            if any(found):
                yield name, found

    def add_gradients(self, groups: list[Group], scale: Tensor | None) -> None:
        """Change the groups' gradients, which are `scale` times too large."""
        jobs = []
        for group in groups:
            names, params = self.protected(group.params)
            if names:
                columns = self.locals(params), self.locals(gradients_of(names, params))
                jobs.append((self.penalty.subset(names), params, columns, group))
        for part, _, columns, _ in jobs[1:]:  # so that a failure leaves the first group alone
            part.passes["add_gradient"].check(*columns)
        for part, params, columns, group in jobs:
            if group.rate:
                scalars = group.sign, self.strength, group.rate, group.decay
                part.passes["add_proximal"](columns, scalars, scale)
                group.redamp(part, params, self.strength)
            else:
                part.passes["add_gradient"](columns, (group.sign * self.strength,), scale)
        for name, owners in self.wanted_by(groups):
            layer, fisher = self.view.adapted[name], self.penalty.subset((name,)).fisher.arrays[0]
            factors = layer.factors()
            pulls = self._pulls(name, factors, None)
            damped = any(group.rate for group in groups)
            bounds = list(layer.curvatures(fisher, factors)) if damped else pulls
            for parameter, pull, bound, owner in zip(layer.parameters, pulls, bounds, owners):
                if owner:
                    _add(parameter, pull, bound, owner, self.strength, scale)

    def _pulls(self, name: str, factors: Any, factor: Tensor | None) -> list[Any]:
        """The gradients of one adapted layer. Its product is gone again when this returns."""
        layer = self.view.adapted[name]
        merged = layer.merged(factors)
        in_place = self.penalty.subset((name,)).passes["gradient_in_place"]
        in_place([[merged]], (self.strength,), factor)
        pulls: list[Any] = list(layer.pull_back(merged, factors))
        return pulls if layer.weight.requires_grad else [None, *pulls[1:]]

    def value(self) -> Tensor:
        """The penalty over all ranks, outside autograd and with no wait for the device."""
        layouts: dict[Any, list[str]] = {}
        for name in self._plain:
            layouts.setdefault(self._shardings.get(name, ())[:2], []).append(name)
        jobs = [
            (tuple(names), functools.partial(self._weights, names)) for names in layouts.values()
        ]
        jobs += [((name,), lambda layer=layer: [layer.merged()]) for name, layer in self._adapted]  # type: ignore[misc]
        first = self.penalty.anchor.arrays[0]
        dtype = getattr(torch, self.penalty.anchor.library.widest(first))
        zero, sums = torch.zeros((), dtype=dtype, device=first.device), {}
        for names, weights in jobs:
            parts = self.penalty.subset(names).passes["penalty"]([weights()])
            sums[names[0]] = sum((p.to(zero) if torch.is_tensor(p) else p for p in parts), zero)
        total = sum(
            distributed.totals(sums, self._shardings).values(), zero + self.penalty.constant
        )
        return (total * (self.strength / 2)).to(_model.wide(first))

    def differentiable(self) -> Tensor:
        return _Differentiable.apply(self, *self.inputs())  # type: ignore[no-any-return, no-untyped-call]

    def measures(self) -> Iterator[tuple[str, list[float]]]:
        found = {}
        for name in self.penalty.anchor.structure.keys:
            layer = self.view.adapted.get(name)
            weights = layer.merged() if layer else self._weights([name])[0]
            found[name] = torch.tensor(measure(self.penalty, name, weights), dtype=torch.float64)
        for name, values in distributed.totals(found, self._shardings).items():
            yield name, values.tolist()

    def inputs(self) -> list[Tensor]:
        """All that the penalty depends on, in the order of `gradients`."""
        plain: list[Tensor] = [self.view.parameters[name] for name in self._plain]
        return plain + [p for _, layer in self._adapted for p in layer.parameters]

    def gradients(self, factor: Tensor, needed: Sequence[bool]) -> list[Tensor | None]:
        names = tuple(name for name, need in zip(self._plain, needed) if need)
        weights = dict(zip(names, self._weights(names)))
        found = self.penalty.subset(names).gradient(weights, self.strength, factor) if names else {}
        results = [found.get(name) for name in self._plain]
        for name, layer in self._adapted:
            results += self._pulls(name, layer.factors(), factor)
        return [
            _like(parameter, result) if need and result is not None else None
            for parameter, result, need in zip(self.inputs(), results, needed)
        ]


def _like(parameter: Tensor, part: Tensor) -> Tensor:
    sharding, part = Sharding.of(parameter), part.to(parameter.dtype)
    return sharding.join(part) if sharding else part


def _add(
    parameter: Tensor, pull: Any, bound: Any, group: Group, strength: float, scale: Tensor | None
) -> None:
    """The step of one of an adapted layer's parameters, with `bound` in the place of F."""
    if pull is None:
        return
    gradient = local(parameter.grad)
    multiplier = group.sign if scale is None else group.sign * scale.to(gradient.device)
    if not group.rate:
        gradient.add_(pull * multiplier)
        return
    stiffness = bound * (group.rate * strength)
    extra = pull - stiffness * group.decay * local(parameter)
    gradient.copy_((gradient + multiplier * extra) / (1 + stiffness))
    if group.risen and (momentum := group.momenta([parameter])[0]) is not None:
        momentum.mul_((1 + bound * (group.risen[0] * strength)) / (1 + stiffness))


class _Differentiable(torch.autograd.Function):
    """The penalty as one node of the graph, which keeps nothing but the parameters."""

    @staticmethod
    def forward(ctx: Any, terms: Terms, *inputs: Tensor) -> Tensor:
        ctx.terms = terms
        ctx.save_for_backward(*inputs)
        with no_autocast():
            return terms.value()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors  # which raises if a parameter has changed since the forward pass
        with no_autocast():
            return None, *ctx.terms.gradients(factor, ctx.needs_input_grad[1:])

"""The diagonal Fisher as a curvature."""

import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from gpu_ewc._arrays.buffers import Buffers
from gpu_ewc._arrays.tree import label
from gpu_ewc._checkpoint.schema import Section
from gpu_ewc._compat import peft
from gpu_ewc._compat.torch import no_autocast
from gpu_ewc._ops import formulas
from gpu_ewc._ops.checks import require_shape
from gpu_ewc._ops.plan import Pass
from gpu_ewc._state.quadratic import Quadratic
from gpu_ewc.torch import _distributed, _model
from gpu_ewc.torch._curvature import Recipe
from gpu_ewc.torch._distributed import Ranks, Sharding, local, locals_of, own_values, shape_of
from gpu_ewc.torch._step.terms import Group, Job, Step, damp, diagonal_jobs, padded
from gpu_ewc.torch._tracking import View
from gpu_ewc.torch.fisher import diagonal_fisher


class Diagonal:
    """`Curvature` says what each member is for."""

    name, learns = "diagonal", False

    def __init__(self, quadratic: Quadratic, view: View, shardings: Mapping[str, Sharding]) -> None:
        self.quadratic, self._view, self.shardings = quadratic, view, shardings
        self.constant = quadratic.constant
        if shardings and quadratic.fisher.placed:  # Asking later would make a step communicate.
            fishers = quadratic.fisher.by_key()
            flags = dict(zip(fishers, _model.on_host([f.any().float() for f in fishers.values()])))
            totals = _distributed.totals(flags, shardings)
            quadratic.nonzero = {name: bool(total) for name, total in totals.items()}

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "covered"}  # of ids

    @functools.cached_property
    def covered(self) -> Mapping[int, str]:
        return {id(p): name for name in self.protected() for p in self._view.moving(name)}

    def protected(self) -> Collection[str]:
        return self.quadratic.anchor.structure.places

    def sections(self) -> dict[str, Buffers]:
        return {"fisher": self.quadratic.fisher, "anchor": self.quadratic.anchor}

    def settings(self) -> dict[str, Any]:
        return {}

    def fisher(self) -> dict[str, Tensor]:
        return _distributed.joined(self.quadratic.fisher.by_key(), self.shardings)

    def anchor(self) -> dict[str, Tensor]:
        return self.quadratic.anchor.by_key()

    def is_stale(self) -> bool:
        return False

    # ---- Making one

    @staticmethod
    def require(view: View) -> None:
        _require_merged_values(view, view.adapted)

    @staticmethod
    def estimate(model: nn.Module, batches: Iterable[Any], recipe: Recipe, **options: Any) -> Any:
        return diagonal_fisher(model, batches, **options)

    @classmethod
    def merged(
        cls,
        old: Self | None,
        estimate: Any,
        view: View,
        recipe: Recipe,
        ranks: Ranks,
        spare: bool,
    ) -> Self:
        before, rule, backend = old.quadratic if old else None, recipe.rule, recipe.backend
        with ranks.together():
            given = estimate if spare else _checked(estimate, view)
            kept = old.protected() if old else ()
            names = [name for name in view.parameters if name in given or name in kept]
            _require_merged_values(view, names)
            weights = {name: _weights(view, name) for name in names}
            fisher = {name: _part(given.get(name), view, name, weights[name]) for name in names}
            own = {id(weights[name]) for name in view.adapted.keys() & weights.keys()}
            own |= {id(f) for name, f in fisher.items() if spare or name not in given}
            columns = Buffers.of(fisher, "fisher"), Buffers.of(weights, "weights")
            after = rule.merge(before, *columns, backend, grows=True, spare=own, checked=spare)
        shardings = {name: view.shardings[name] for name in names if name in view.shardings}
        if before and shardings and rule.mode == "separate":
            if len(shardings) < len(names) or len({s[:2] for s in shardings.values()}) > 1:
                raise ValueError('mode="separate" needs all protected parameters sharded alike.')
            added = torch.tensor(after.constant - before.constant, dtype=torch.float64)
            after.constant = before.constant + float(next(iter(shardings.values())).total(added))
        return cls(after, view, shardings)

    @classmethod
    def read(
        cls,
        sections: Mapping[str, Section],
        settings: Mapping[str, Any],
        view: View,
        recipe: Recipe,
    ) -> Self:
        fisher, anchor = sections["fisher"].read(), sections["anchor"].read()
        shardings = {n: view.shardings[n] for n in anchor.structure.keys if n in view.shardings}
        constant = float(settings["constant"])
        return cls(Quadratic(fisher, anchor, constant, True, recipe.backend), view, shardings)

    def fitted(self, view: View, names: Mapping[str, str]) -> Self:
        quadratic = self.quadratic.renamed(names) if names else self.quadratic
        keys = quadratic.anchor.structure.keys
        _require_merged_values(view, keys)
        before = {names.get(name, name): sharding for name, sharding in self.shardings.items()}
        shardings = {name: view.shardings[name] for name in keys if name in view.shardings}
        if shardings != before:
            quadratic = _cut_up(quadratic, before, shardings)
        weights = Buffers.of({key: own_values(view.parameters[key]) for key in keys}, "weights")
        return type(self)(quadratic.moved_beside(weights), view, shardings)

    # ---- Its value

    def matters(self, name: str) -> bool:
        return self.quadratic.matters(name)

    @functools.cached_property
    def _summed_together(self) -> list[tuple[str, ...]]:
        """One adapted layer's product exists at a time, and each kind of shard has its own sum."""
        groups: dict[Any, list[str]] = {}
        for name in self.protected():
            kind = name if name in self._view.adapted else self.shardings.get(name, ())[:2]
            groups.setdefault(kind, []).append(name)
        return list(map(tuple, groups.values()))

    def value(self) -> Tensor:
        anchor, sums = self.quadratic.anchor, {}
        first = anchor.arrays[0]
        zero = first.new_zeros((), dtype=anchor.library.dtype(anchor.library.widest(first)))
        for names in self._summed_together:
            add_up = self.quadratic.subset(names)[formulas.penalty]
            parts = add_up([[_weights(self._view, name) for name in names]])
            sums[names[0]] = sum((p.to(zero) if torch.is_tensor(p) else p for p in parts), zero)
        return sum(_distributed.totals(sums, self.shardings).values(), zero + self.constant)

    def measures(self) -> list[tuple[str, list[float]]]:
        found = {}
        for name in self.protected():
            sums = self.quadratic.measure(name, _weights(self._view, name))
            found[name] = torch.tensor(sums, dtype=torch.float64, device="cpu")
        return [(n, x.tolist()) for n, x in _distributed.totals(found, self.shardings).items()]

    # ---- Its gradient

    def _sorted(self, params: Sequence[Tensor]) -> tuple[list[Tensor], dict[str, list[Tensor]]]:
        """Those with a term of their own, and those of each adapted layer."""
        plain, layers, adapted = list[Tensor](), dict[str, list[Tensor]](), self._view.adapted
        for parameter in params if adapted else ():
            name = self.covered[id(parameter)]
            (layers.setdefault(name, []) if name in adapted else plain).append(parameter)
        return plain if adapted else list(params), layers

    def _terms_of(self, params: Sequence[Tensor]) -> Quadratic:
        return self.quadratic.subset(tuple(map(self.covered.__getitem__, map(id, params))))

    def _pulls(self, name: str, strength: float, factor: Tensor | None) -> dict[Tensor, Tensor]:
        """The gradients of one adapted layer. Its product is gone again when this returns."""
        layer = self._view.adapted[name]
        in_place = self.quadratic.subset((name,))[formulas.gradient_in_place]
        with no_autocast():
            merged = layer.merged(factors := layer.factors())
            in_place([[merged]], (strength,), factor)
            pulls = dict[Tensor, Tensor](zip(layer.parameters, layer.pull_back(merged, factors)))
        if not layer.weight.requires_grad and layer.weight.grad is None:
            del pulls[layer.weight]
        return pulls

    def _bounds(self, name: str) -> dict[Tensor, Tensor]:
        layer = self._view.adapted[name]
        with no_autocast():
            bounds = layer.curvatures(self.quadratic.fisher.named(name), layer.factors())
            return dict(zip(layer.parameters, bounds))

    def gradients(self, params: Sequence[Tensor], strength: float, factor: Tensor) -> list[Tensor]:
        (plain, layers), found = self._sorted(params), dict[Tensor, Tensor]()
        if plain:
            results = self._terms_of(plain).gradient(locals_of(plain), strength, factor)
            found.update(zip(plain, results))
        for name in layers:
            found.update(self._pulls(name, strength, factor))
        return [found[parameter] for parameter in params]

    def stiffness(self, parameter: Tensor) -> Tensor:
        name = self.covered[id(parameter)]
        if name in self._view.adapted:
            return self._bounds(name)[parameter]
        return padded(self.quadratic.fisher.named(name), parameter)

    def prepare(self, groups: Sequence[Group], step: Step) -> list[Job]:
        jobs, layers = list[Job](), dict[str, list[Group]]()
        for group in groups:
            plain, adapted = self._sorted(group.params)
            if plain:
                jobs += diagonal_jobs(self._terms_of(plain), group.of(plain), step)
            for name, params in adapted.items():
                layers.setdefault(name, []).append(group.of(params))
        return jobs + [functools.partial(self._add_to_layer, *x, step) for x in layers.items()]

    @torch.no_grad()
    def _add_to_layer(self, name: str, groups: list[Group], step: Step) -> None:
        """Adapters have no exact proximal step, so a bound on the curvature damps them."""
        pulls = self._pulls(name, step.strength, step.scale) if any(g.pulls for g in groups) else {}
        bounds = self._bounds(name) if any(group.rate for group in groups) else {}
        for group in groups:
            for parameter, gradient in zip(group.params, group.gradients()) if group.pulls else ():
                gradient.add_(pulls[parameter], alpha=group.sign)
            if group.rate:
                damp(group, [bounds[parameter] for parameter in group.params], step)

    def fuses(self, parameter: Tensor) -> bool:
        name = self.covered[id(parameter)]
        shape: torch.Size = self.quadratic.fisher.named(name).shape
        return name not in self._view.adapted and local(parameter).shape == shape

    def adamw(self, params: Sequence[Tensor]) -> Pass:
        return self._terms_of(params)[formulas.protected_adamw]


def _require_merged_values(view: View, names: Iterable[str]) -> None:
    tied = set(view.aliases.values())
    for name in filter(view.adapted.__contains__, names):
        if name in tied:
            raise TypeError(
                f"{name} is tied to another weight and has a LoRA adapter, so it has no single "
                'merged value for a diagonal. Pass curvature="kronecker", or leave it out of '
                "target_modules."
            )
        if name in view.shardings and view.shardings[name].flat:
            raise TypeError(
                f"{name} has a LoRA adapter, and ZeRO 3 does not split it by rows as a diagonal "
                'would need. Pass curvature="kronecker".'
            )
        if _model.is_packed(view.parameters[name]):
            raise TypeError(
                f"{name} is quantised and has a LoRA adapter, but a diagonal needs its merged "
                'value. Pass curvature="kronecker".'
            )


def _weights(view: View, name: str) -> Tensor:
    """This rank's part of the value that is penalised."""
    return view.adapted[name].merged() if name in view.adapted else local(view.parameters[name])


def _checked(fisher: Any, view: View) -> dict[str, Tensor]:
    """A ready Fisher under the view's names."""
    if not isinstance(fisher, Mapping):
        advice = ' Pass curvature="kronecker" to EWC.' * _model.is_a(fisher, "KroneckerFisher")
        kind = type(fisher).__name__
        raise TypeError(f"fisher must be a dict of tensors by name, not {kind}.{advice}")
    given = {n if n in view.parameters else peft.plain_name(str(n)): v for n, v in fisher.items()}
    if unknown := [name for name in given if name not in view.parameters]:
        advice = " For LoRA, give the Fisher of the base weights." * bool(view.adapted)
        if unknown[0] in view.aliases:
            advice = f" It is tied to {view.aliases[unknown[0]]!r}, which stands for both."
        raise ValueError(f"fisher has {unknown[0]!r}, which is no parameter of the model.{advice}")
    targets, result = view.trainable(), {}
    if missing := [name for name in targets if name not in given]:
        raise ValueError(f"fisher lacks {missing[0]!r}. Give zeros to leave a parameter free.")
    for name in targets if view.adapted else given:  # Frozen base weights need no state.
        value, shape = given[name], shape_of(view.parameters[name])
        if name in view.shardings and Sharding.of(value):
            shape = view.shardings[name].stored
        result[name] = value if isinstance(value, Tensor) else torch.as_tensor(value)
        if result[name].shape != shape:
            require_shape(label("fisher", name), tuple(result[name].shape), tuple(shape), False)
    return result


def _part(fisher: Tensor | None, view: View, name: str, weights: Tensor) -> Tensor:
    """This rank's part of a Fisher, beside its weights. A parameter frozen since has F = 0."""
    if fisher is None:
        return _model.wide_zeros(weights)
    if name in view.shardings and not Sharding.of(fisher):
        fisher = view.shardings[name].part_of(fisher)
    fisher, device, dtype = local(fisher), weights.device, _model.wide(weights)
    return fisher if (fisher.device, fisher.dtype) == (device, dtype) else fisher.to(device, dtype)


def _cut_up(
    whole: Quadratic, old: Mapping[str, Sharding], new: Mapping[str, Sharding]
) -> Quadratic:
    """State that was made before the model was sharded, as this rank's part."""
    for name, shape in whole.anchor.shapes.items():
        if old.get(name) != new.get(name) and (name in old or shape != tuple(new[name].shape)):
            raise ValueError(
                f"{name} is sharded differently, or has another shape, than when it was "
                "consolidated. Sharded parameters cannot grow. For a new layout, save and load."
            )

    def cut(buffers: Buffers) -> Buffers:
        arrays = buffers.by_key()
        for name in new.keys() - old.keys():
            arrays[name] = new[name].part_of(arrays[name]).clone()
        return Buffers.of(arrays, "state")

    return Quadratic(cut(whole.fisher), cut(whole.anchor), whole.constant, True, whole.backend)

"""Kronecker factors as a curvature, with a diagonal for the parameters that are no matrices."""

import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from gpu_ewc._arrays.buffers import Buffers
from gpu_ewc._arrays.tree import label
from gpu_ewc._checkpoint.schema import Section, require_shapes
from gpu_ewc._compat.torch import no_autocast, version
from gpu_ewc._ops.checks import require_shape
from gpu_ewc._ops.plan import Pass
from gpu_ewc.torch._curvature import Recipe
from gpu_ewc.torch._curvature.diagonal import Diagonal
from gpu_ewc.torch._curvature.kronecker import step as stepping
from gpu_ewc.torch._curvature.kronecker import stored, tasks
from gpu_ewc.torch._curvature.kronecker.anchors import Anchor
from gpu_ewc.torch._curvature.kronecker.layer import Layer
from gpu_ewc.torch._distributed import Ranks, local
from gpu_ewc.torch._model import connected, on_host, wide, wide_zeros
from gpu_ewc.torch._step.terms import Group, Job, Step
from gpu_ewc.torch._tracking import View
from gpu_ewc.torch.fisher.kronecker import kronecker_fisher
from gpu_ewc.torch.fisher.kronecker.blocks import Block, Factors, KroneckerFisher


class Kronecker:
    """`Curvature` says what each member is for."""

    name, learns, constant = "kronecker", False, 0.0

    def __init__(
        self,
        blocks: Mapping[Block, Factors],
        anchors: Mapping[str, Anchor],
        diagonal: Diagonal | None,
        shapes: Mapping[str, tuple[int, ...]],
        view: View,
    ) -> None:
        self._blocks, self._anchors, self._diagonal = blocks, anchors, diagonal
        #: Of all protected parameters. One that no pass has used has no term.
        self._shapes, self._view = shapes, view
        bases = (view.parameters[name] for name, x in anchors.items() if x.dense is None)
        self._bases = [(base, version(base)) for base in bases]
        self._in_diagonal = diagonal.protected() if diagonal else ()
        self.shardings = {name: view.shardings[name] for name in shapes if name in view.shardings}
        traces = on_host([factors.outputs.trace().sum() for factors in blocks.values()])
        self._pulled = {name for block, x in zip(blocks, traces) if x for name in block.names}

    def __getstate__(self) -> dict[str, Any]:
        return {key: x for key, x in vars(self).items() if key not in ("covered", "_layers")}

    @functools.cached_property
    def covered(self) -> Mapping[int, str]:
        names = dict.fromkeys([*self._anchors, *self._in_diagonal])
        return {id(p): name for name in names for p in self._view.moving(name)}

    @functools.cached_property
    def _layers(self) -> dict[str, Layer]:
        groups = connected(self._blocks, lambda block: block.names)
        layers = (Layer({b: self._blocks[b] for b in x}, self._anchors, self._view) for x in groups)
        return {name: layer for layer in layers for name in layer.names}

    def protected(self) -> Collection[str]:
        return self._shapes.keys()

    def is_stale(self) -> bool:
        return any(base.requires_grad or version(base) != seen for base, seen in self._bases)

    def fisher(self) -> KroneckerFisher:
        diagonal = self._diagonal.fisher() if self._diagonal else {}
        return KroneckerFisher(
            dict(self._blocks), diagonal, dict(self._shapes), {"method": "given"}
        )

    def anchor(self) -> dict[str, Tensor]:
        dense = {n: x.dense for n, x in self._anchors.items() if x.dense is not None}
        return (self._diagonal.anchor() if self._diagonal else {}) | dense

    def sections(self) -> dict[str, Buffers]:
        diagonal = self._diagonal.sections() if self._diagonal else {}
        return diagonal | stored.sections(self._blocks, self._anchors)

    def settings(self) -> dict[str, Any]:
        shapes = {name: list(shape) for name, shape in self._shapes.items()}
        return {"shapes": shapes, **stored.settings(self._blocks, self._anchors)}

    # ---- Making one

    @staticmethod
    def require(view: View) -> None:
        """Adapters on a tied weight must each be on the only layer of their kind."""
        for name, layers in view.layers.items():
            tied = [name, *(alias for alias, first in view.aliases.items() if first == name)]
            kinds = [isinstance(view.slots[each].module, nn.Embedding) for each in tied]
            if any(kinds.count(layer.lookup) > 1 for layer in layers):
                raise TypeError(
                    f"{name} has a LoRA adapter and is tied to another layer of the same kind, so "
                    "their uses cannot be told apart. Leave it out of target_modules, or untie it."
                )

    @staticmethod
    def estimate(model: nn.Module, batches: Iterable[Any], recipe: Recipe, **options: Any) -> Any:
        return kronecker_fisher(model, batches, **{"rank": recipe.rank, **options})

    @classmethod
    def merged(
        cls, old: Self | None, estimate: Any, view: View, recipe: Recipe, ranks: Ranks, spare: bool
    ) -> Self:
        new = _checked(estimate, view, spare)
        names = [n for n in view.parameters if n in new.shapes or (old and n in old.protected())]
        shapes = {name: view.shape_of(view.parameters[name]) for name in names}
        earlier = old.fisher() if old else KroneckerFisher({}, {}, {}, {})
        before = dict(tasks.grown(*x, earlier.shapes, shapes) for x in earlier.blocks.items())
        blocks = {}
        for block in before | new.blocks:
            weight, added = view.parameters[block.name], new.blocks.get(block)
            added = added and Factors._make(x.to(weight.device, wide(weight)) for x in added)
            blocks[block] = tasks.joined(before.get(block), added, recipe.rule.decay, recipe.rank)
        parts = {block.name for block in blocks if not block.is_all_of(shapes[block.name])}
        # A layer that has been trained directly may be so again, even if it is frozen for now.
        trained = old.anchor().keys() - view.layers.keys() if old else set()
        matrices = _uses(blocks).keys() - parts - trained
        named = dict.fromkeys(name for block in blocks for name in block.names)
        anchors = {name: Anchor.of(view, name, name in matrices) for name in named}
        diagonal = old.diagonal if old else None
        if diagonal or new.diagonal:
            given = new.diagonal if spare else {n: x.clone() for n, x in new.diagonal.items()}
            diagonal = Diagonal.merged(diagonal, given, view, recipe, ranks, True)
        return cls(blocks, anchors, diagonal, shapes, view).checked()

    @property
    def diagonal(self) -> Diagonal | None:
        return self._diagonal

    def checked(self) -> Self:
        """Itself, if every adapted or frozen weight is used as a whole matrix."""
        self.require(self._view)
        for block in self._blocks:
            anchor = self._anchors[block.name]
            low_rank = block.name in self._view.layers or anchor.offsets or anchor.dense is None
            if low_rank and not block.is_all_of(anchor.shape):
                raise TypeError(f"{block.name} has a LoRA adapter, but is used in parts or groups.")
        return self

    @classmethod
    def read(
        cls,
        sections: Mapping[str, Section],
        settings: Mapping[str, Any],
        view: View,
        recipe: Recipe,
    ) -> Self:
        shapes = {name: tuple(shape) for name, shape in dict(settings["shapes"]).items()}
        require_shapes(shapes, {n: view.shape_of(p) for n, p in view.parameters.items()}, grow=True)
        blocks, anchors = stored.read(settings, sections, shapes)
        for name, anchor in anchors.items():
            if anchor.dense is None or view.packed_layer(view.parameters[name]):
                anchors[name] = anchor.fitted(name, view, [], _uses(blocks)[name])
        diagonal = Diagonal.read(sections, settings, view, recipe) if "anchor" in sections else None
        return cls(blocks, anchors, diagonal, shapes, view).checked()

    def fitted(self, view: View, names: Mapping[str, str]) -> Self:
        shapes = {names.get(name, name): shape for name, shape in self._shapes.items()}
        for name, shape in shapes.items():
            now = view.shape_of(view.parameters[name])
            require_shape(label("weights", name), now, shape, name not in view.shardings)
        blocks, anchors, uses = {}, {}, _uses(self._blocks)
        for block, factors in self._blocks.items():
            renamed = [names.get(name, name) for name in block.names]
            block = block._replace(**dict(zip(("name", "bias"), renamed)))  # type: ignore[arg-type]
            weight = view.parameters[block.name]
            blocks[block] = Factors._make(x.to(weight.device, wide(weight)) for x in factors)
        for name, anchor in self._anchors.items():
            before, new = self._view.layers.get(name, []), names.get(name, name)
            anchors[new] = anchor.fitted(new, view, before, uses.get(name, ()))
        diagonal = self._diagonal and self._diagonal.fitted(view, names)
        return type(self)(blocks, anchors, diagonal, shapes, view).checked()

    # ---- Its value

    def matters(self, name: str) -> bool:
        if name in self._pulled or not self._diagonal:
            return name in self._pulled
        return name in self._in_diagonal and self._diagonal.matters(name)

    def value(self) -> Tensor:
        sums = [self._diagonal.value()] if self._diagonal else []
        sums += [x for layer in dict.fromkeys(self._layers.values()) for x in layer.value()]
        first = self._view.parameters[next(iter(self._shapes))]
        zero = local(first).new_zeros((), dtype=wide(first))
        return torch.stack([zero, *(x.to(zero) for x in sums)]).sum()

    def measures(self) -> list[tuple[str, list[float]]]:
        rows = dict(self._diagonal.measures() if self._diagonal else ())
        for layer in dict.fromkeys(self._layers.values()):
            for name, (size, trace, distance, value) in layer.measures():
                other = rows.get(name, [0.0] * 4)
                rows[name] = [size, trace + other[1], distance, value + other[3]]
        return [(name, rows[name]) for name in self._shapes if name in rows]

    # ---- Its gradient

    def _sorted(self, params: Iterable[Tensor]) -> tuple[list[Tensor], dict[Layer, list[Tensor]]]:
        """Those that have a diagonal, and those of each layer. Some may be in both."""
        diagonal, layers = list[Tensor](), dict[Layer, list[Tensor]]()
        for parameter in params:
            if (name := self.covered[id(parameter)]) in self._in_diagonal:
                diagonal.append(parameter)
            if name in self._anchors:
                layers.setdefault(self._layers[name], []).append(parameter)
        return diagonal, layers

    def gradients(self, params: Sequence[Tensor], strength: float, factor: Tensor) -> list[Tensor]:
        (diagonal, layers), found = self._sorted(params), dict[Tensor, Tensor]()
        if self._diagonal and diagonal:
            found.update(zip(diagonal, self._diagonal.gradients(diagonal, strength, factor)))
        with no_autocast():
            for parameter, pull in (x for layer in layers for x in layer.gradients().items()):
                pull = pull * (strength * factor.to(pull.device))
                found[parameter] = pull.add_(found[parameter]) if parameter in found else pull
        return [found[p] if p in found else wide_zeros(local(p)) for p in params]

    def _stiffnesses(self, layer: Layer) -> dict[Tensor, Tensor]:
        with no_autocast():
            bounds = layer.bounds()
        for parameter in self._sorted(bounds)[0]:
            assert self._diagonal
            bounds[parameter] = bounds[parameter] + self._diagonal.stiffness(parameter)
        return bounds

    def stiffness(self, parameter: Tensor) -> Tensor:
        if layer := self._layers.get(self.covered[id(parameter)]):
            found = self._stiffnesses(layer).get(parameter)
            return wide_zeros(local(parameter)) if found is None else found.contiguous()
        assert self._diagonal
        return self._diagonal.stiffness(parameter)

    def prepare(self, groups: Sequence[Group], step: Step) -> list[Job]:
        for_diagonal, layers = list[Group](), dict[Layer, dict[Tensor, Group]]()
        for group in groups:
            diagonal, own = self._sorted(group.params)
            for layer, params in own.items():
                layers.setdefault(layer, {}).update(dict.fromkeys(params, group))
            both = {p for p in diagonal if self.covered[id(p)] in self._anchors}
            for_diagonal.append(group._replace(params=[p for p in diagonal if p not in both]))
            if group.pulls:  # Their layer damps both terms together.
                for_diagonal.append(group.undamped().of([p for p in diagonal if p in both]))
        for_diagonal = [group for group in for_diagonal if group.params]
        jobs = self._diagonal.prepare(for_diagonal, step) if self._diagonal else []
        for layer, members in layers.items():
            simple = layer.is_simple and not any(name in self._in_diagonal for name in layer.names)
            named = {name: self._view.parameters[name] for name in layer.names} if simple else None
            jobs.append(
                functools.partial(stepping.add, layer, members, step, named, self._stiffnesses)
            )
        return jobs

    def fuses(self, parameter: Tensor) -> bool:
        in_block = self.covered[id(parameter)] in self._anchors
        return not in_block and self._diagonal is not None and self._diagonal.fuses(parameter)

    def adamw(self, params: Sequence[Tensor]) -> Pass:
        assert self._diagonal
        return self._diagonal.adamw(params)


def _uses(blocks: Iterable[Block]) -> dict[str, set[bool]]:
    """For each weight, whether it is looked up, multiplied or both."""
    uses: dict[str, set[bool]] = {}
    for block in blocks:
        uses.setdefault(block.name, set()).add(block.lookup)
    return uses


def _checked(fisher: Any, view: View, is_own: bool) -> KroneckerFisher:
    """A ready estimate that fits. Under LoRA, frozen weights with no adapter are left out."""
    if not isinstance(fisher, KroneckerFisher):
        raise TypeError(
            f"fisher must be the result of kronecker_fisher, not {type(fisher).__name__}. For a "
            'diagonal Fisher, use curvature="diagonal".'
        )
    targets = view.trainable()
    for name, shape in fisher.shapes.items():
        if name not in view.parameters:
            raise ValueError(f"fisher has {name!r}, which is no parameter of the model.")
        require_shape(label("fisher", name), shape, view.shape_of(view.parameters[name]), False)
    if not is_own and (missing := [name for name in targets if name not in fisher.shapes]):
        raise ValueError(f"fisher lacks {missing[0]!r}. Estimate it for all trainable parameters.")
    if is_own or not view.adapted:
        return fisher
    blocks = {block: x for block, x in fisher.blocks.items() if targets.keys() & block.names}
    diagonal = {name: x for name, x in fisher.diagonal.items() if name in targets}
    kept = {*targets, *(name for block in blocks for name in block.names)}
    return KroneckerFisher(
        blocks, diagonal, {n: x for n, x in fisher.shapes.items() if n in kept}, {}
    )

"""The state behind `OnlineEWC`: the core's running Fisher and monitor, on a model."""

import functools
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gpu_ewc._arrays.buffers import Buffers
from gpu_ewc._arrays.libraries import wide
from gpu_ewc._arrays.tree import label
from gpu_ewc._checkpoint.schema import Contents, Section, require_shapes
from gpu_ewc._compat import deepspeed
from gpu_ewc._interrupts import completely
from gpu_ewc._ops.checks import require_shape
from gpu_ewc._state.running import Live, Running
from gpu_ewc._state.watch import SCHEMA, Hooks, Snapshot, Watch
from gpu_ewc.drift import DriftSignal
from gpu_ewc.torch import _distributed, _format1, _model, _statistics, _tracking
from gpu_ewc.torch._input_layer import Probe
from gpu_ewc.torch._protector import Protector
from gpu_ewc.torch._step.guard import optimizers_of
from gpu_ewc.torch._step.terms import Group, Job, Step, diagonal_jobs, padded, redamping
from gpu_ewc.torch._tracking import Known, View

_NOTHING_LEARNT = (
    "The Fisher is all zeros, so the anchor protects nothing. OnlineEWC learns it from the steps "
    "of an optimizer: call ewc.attach(optimizer) before training."
)


def _refuse_adapters_and_shards(view: View) -> None:
    if view.shardings or view.adapted or any(map(deepspeed.is_managed, view.everything)):
        raise TypeError(
            "OnlineEWC supports neither FSDP2 nor LoRA, nor DeepSpeed. Use EWC for those."
        )


class StreamProtector(Protector):
    """It is its own `Terms`."""

    schema = SCHEMA
    learns = True

    def __init__(
        self,
        model: nn.Module,
        strength: Any,
        hold_statistics: Any,
        make_watch: Callable[[Buffers], Watch],
    ) -> None:
        super().__init__(model, strength, hold_statistics)
        _refuse_adapters_and_shards(self._view)
        self.monitor = make_watch(Buffers.of(_model.trainable(self.model), "params"))
        self.running: Running = self.monitor.stream
        self.known = Known.of(self._view, self.protected())
        self.covered: dict[int, str] = {}
        self._weights: dict[str, nn.Parameter] = {}
        self._replicas: list[Any] | None = None
        #: The name of the input layer's weight. The second training step looks for it.
        self._input_layer: str | None = None
        self._probe: Probe | None = None
        self._probed = False

    @property
    def is_active(self) -> bool:
        return self.running.live.anchored

    def protected(self) -> Collection[str]:
        return self.running.live.structure.places

    # ---- Following the model

    def _fitting(self, view: View, names: Mapping[str, str]) -> Callable[[], None]:
        _refuse_adapters_and_shards(view)
        live, known = self.running.live, self.known.renamed(names)
        shapes = live.fisher.renamed(names).shapes
        weights = {name: view.parameters[name] for name in shapes} | view.trainable()
        for name, shape in shapes.items():
            require_shape(label("params", name), tuple(weights[name].shape), shape, True)
        if live.anchored and (late := [n for n in known.unprotected(view, shapes) if n in weights]):
            _tracking.warn_unprotected(late)
        params = Buffers.of(weights, "params")
        same = len(weights) == len(shapes) and all(
            (a.shape, a.device, wide(a.dtype, b.dtype)) == (b.shape, b.device, b.dtype)
            for a, b in zip(params.layouts, live.fisher.layouts)
        )

        def fitted(state: Buffers, base: Callable[[], Buffers]) -> Buffers:
            state = state.renamed(names) if names else state
            return state if same else state.written_into(base())

        zeros = params.wide_zeros
        live = live.replaced(
            fisher=fitted(live.fisher, zeros),
            anchor=fitted(live.anchor, params.copy),
            held=live.held and fitted(live.held, zeros),
        )
        snapshots = [
            Snapshot(fitted(anchor, params.copy), fitted(fisher, zeros), x and x.renamed(names))
            for anchor, fisher, x in self.monitor.snapshots
        ]
        now = Known.of(view, weights)
        known = now._replace(aliases=now.aliases | known.aliases) if live.anchored else now

        def change() -> None:
            self.running.live, self.monitor.snapshots = live, snapshots
            self.known, self._weights = known, weights
            self._input_layer = self._input_layer and names.get(
                self._input_layer, self._input_layer
            )
            self.covered = {id(parameter): name for name, parameter in weights.items()}

        return change

    def weights(self) -> dict[str, nn.Parameter]:
        """The protected parameters, which any that has become trainable now joins."""
        parameters = self.view().parameters
        if any(parameters[name].requires_grad for name in self.known.frozen):
            self._fitted = False
            self.view()
        return self._weights

    def _protected_weights(self) -> dict[str, nn.Parameter]:
        weights = self.weights()
        if self.is_active:
            self.known.require_ties(self._view)
        return weights

    # ---- Steps

    def terms(self) -> "StreamProtector":
        self._protected_weights()
        return self

    def matters(self, name: str) -> bool:
        live = self.running.live
        return live.anchored and (not live.held or live.quadratic.matters(name))

    def stiffness(self, parameter: Tensor) -> Tensor:
        fisher = self.running.live.quadratic.fisher.named(self.covered[id(parameter)])
        return padded(fisher, parameter) * self.is_active

    def prepare(self, groups: Sequence[Group], step: Step) -> list[Job]:
        running, live, jobs = self.running, self.running.live, list[Job]()
        scale, skipped = 1.0 if step.scale is None else float(step.scale), bool(step.skipped)
        for group in groups:
            keys = tuple(map(self.covered.__getitem__, map(id, group.params)))
            proximal = live.anchored and group.rate > 0
            if not group.pulls:
                jobs += diagonal_jobs(live.quadratic.subset(keys), group, step) if proximal else []
                continue
            if proximal and group.risen:
                jobs += redamping(live.quadratic.subset(keys), group, step.strength)
            scalars = group.scalars(step.strength, proximal, scale)
            scalars += running.alpha, (1 - running.alpha) / scale**2
            learn = live.step_of(keys, proximal)
            if not skipped:
                jobs.append(
                    functools.partial(
                        learn.run, learn.bind((group.params, group.gradients())), scalars
                    )
                )
        if not skipped and any(group.pulls for group in groups):
            jobs.append(functools.partial(setattr, running, "n_updates", running.n_updates + 1))
        return jobs

    def value(self) -> float:
        weights, live = self._protected_weights(), self.running.live
        return self.strength / 2 * live.penalty.total([*weights.values()]) if live.anchored else 0.0

    def measures(self) -> list[tuple[str, list[float]]]:
        weights = self._protected_weights()
        if not self.is_active:
            raise RuntimeError("There is nothing to report before an anchor is set.")
        return self.running.live.quadratic.measures([*weights.values()])

    # ---- Moving the anchor

    def _captured(self) -> Buffers | None:
        return _statistics.as_section(_statistics.capture(self._view, lambda name: None))

    def _anchored(self, statistics: Buffers | None) -> None:
        self.known = Known.of(self._view, self.protected())
        self._hold(_statistics.from_section(statistics))

    def _by_input(self) -> Tensor | None:
        name = self._input_layer
        return self.running.live.fisher.named(name).sum(0) if name in self.protected() else None

    def _learning_rate(self) -> float:
        groups = (group for optimizer in optimizers_of(self) for group in optimizer.param_groups)
        return max((float(group.get("lr") or 0) for group in groups), default=0.0)

    def _has_learnt(self) -> bool:
        live = self.running.live
        return any(x.any() for each in filter(None, (live.fisher, live.held)) for x in each.arrays)

    def update(self, value: Any) -> DriftSignal:
        weights = self.weights()
        if self._replicas is None:
            self._replicas = list(filter(None, [_distributed.replica_group(self.wrapper, True)]))
        for group in self._replicas:
            value = torch.tensor(float(value), device=next(iter(weights.values())).device)
            dist.all_reduce(value.div_(dist.get_world_size(group)), group=group)
        hooks = Hooks(self._by_input, self._captured, self._anchored, self._learning_rate)
        signal = self.monitor.update(weights, value, hooks)
        steps = self.running.n_updates
        if self._probe and steps != self._probe.step:
            self._input_layer, self._probe = self._probe.end(), None
        elif steps and not self._probed:
            self._probe, self._probed = Probe(self.model, self.covered, steps), True
        if signal is DriftSignal.DRIFT and not self._has_learnt():
            warnings.warn(_NOTHING_LEARNT, stacklevel=3)
        return signal

    def consolidate(self) -> None:
        params, statistics = self.weights(), self._captured()
        if not self._has_learnt():
            raise RuntimeError(_NOTHING_LEARNT)
        live = self.running.live
        anchor = self.running.anchoring(live.finite(params), live.fisher)
        completely(lambda: (anchor(), self._anchored(statistics)))  # type: ignore[func-returns-value]

    # ---- Checkpoints

    def export(self) -> Contents:
        self.weights()
        settings, sections = self.monitor.export()
        sections["statistics"] = _statistics.as_section(self.statistics.values())
        return settings | self._model_settings() | {"input_layer": self._input_layer}, sections

    def _room_for(self, fisher: Section, view: View) -> Live:
        """Our own arrays if a checkpoint fits them, and otherwise new ones in its shapes."""
        own, shapes = self.running.live, fisher.shapes
        require_shapes(shapes, {name: tuple(p.shape) for name, p in view.parameters.items()}, True)
        corners = {n: view.parameters[n].detach()[tuple(map(slice, x))] for n, x in shapes.items()}
        like = Buffers.of(corners, "params")
        dtypes = list(map(wide, like.dtypes, fisher.dtypes))
        if view is self._view and (own.fisher.shapes, own.fisher.dtypes) == (shapes, dtypes):
            return own
        arrays = list(map(like.library.empty, like.arrays, dtypes))
        room = Buffers(like.structure, like.library, arrays)
        return Live(room, like.map(like.library.empty), None, False, own.backend)

    def restore(self, settings: Mapping[str, Any], sections: Mapping[str, Section]) -> None:
        _refuse_adapters_and_shards(view := self.look())
        sections = _format1.without_fabric(sections, view.parameters)
        read = self.monitor.restoring(settings, sections, self._room_for(sections["fisher"], view))
        known = Known.saved(settings, view, sections["fisher"].structure.places)
        hold, input_layer = self._saved_hold(settings), settings.get("input_layer")
        statistics = _statistics.saved(settings, sections, view)

        def change() -> None:
            read()
            self.known, self.hold_statistics, self._view, self._fitted = known, hold, view, False
            self._strength, self._input_layer = self.running.strength, input_layer
            self._probed = bool(input_layer)
            self._hold(statistics if self.is_active else {})

        completely(change)
        self.view()

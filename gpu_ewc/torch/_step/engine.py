"""Penalties in the steps of a DeepSpeed engine, through its functions for gradients.

ZeRO's optimizer steps on flat copies, so a hook on it would not see the model's parameters. The
engine's `step` is wrapped instead, and the gradients are changed just before it.
"""

import importlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from gpu_ewc._compat import deepspeed as compat
from gpu_ewc.torch._distributed import local, shape_of
from gpu_ewc.torch._step.guard import Guard, Link
from gpu_ewc.torch._step.terms import Group, Step, Terms, groups_of

_AT_ONCE = 1 << 26  # elements of float32 gradients


def require_supported(engine: Any) -> None:
    kind, stage = type(engine.optimizer).__name__, engine.zero_optimization_stage()
    unsupported = {
        "pipeline parallelism": engine.pipeline_parallelism,
        "tensor or sequence parallelism": engine.mp_world_size * engine.sequence_parallel_size > 1,
        "expert parallelism": engine.has_moe_layers,
        "Muon": "muon" in type(engine.basic_optimizer).__name__.lower(),
        "ZenFlow": engine.zenflow,
        "DeepCompile": engine.is_deepcompile_enabled(),
        "managed_gradient_accumulation=False": not engine.managed_gradient_accumulation(),
        "float16 autocast": engine.torch_autocast_enabled()
        and engine.torch_autocast_dtype() is torch.float16,
        f"its {kind}": kind not in compat.OPTIMIZERS
        and (stage or engine.optimizer is not engine.basic_optimizer or kind == "NoneType"),
    }
    if found := next((what for what, is_used in unsupported.items() if is_used), None):
        raise TypeError(
            f"This DeepSpeed engine uses {found}, which is not supported. ZeRO's stages 1, 2 and 3 "
            "are, with data parallelism alone."
        )


def _gradient(parameter: Tensor) -> Tensor:
    """This rank's part, which below stage 3 is all of it."""
    utils = importlib.import_module("deepspeed.utils")
    if compat.is_partitioned(parameter):
        return utils.safe_get_local_grad(parameter)[: len(local(parameter))]  # type: ignore[no-any-return]
    if not compat.is_managed(parameter) and parameter.grad is None:
        parameter.grad = torch.zeros_like(parameter)
    return utils.safe_get_full_grad(parameter)  # type: ignore[no-any-return]


def _set_gradient(parameter: Tensor, values: Tensor) -> None:
    utils = importlib.import_module("deepspeed.utils")
    if compat.is_partitioned(parameter):
        padding = 0, len(compat.partition(parameter)) - len(values)
        utils.safe_set_local_grad(parameter, functional.pad(values, padding))
    else:
        utils.safe_set_full_grad(parameter, values)


def _portions(groups: Sequence[Group]) -> Iterator[list[Group]]:
    """A few layers at a time, unless their weights and biases have to be damped together."""
    if any(group.rate for group in groups):
        yield list(groups)
        return
    for group in groups:
        params, size = list[Tensor](), 0
        for parameter in group.params:
            params.append(parameter)
            if (size := size + shape_of(parameter).numel()) >= _AT_ONCE:  # alike on all ranks
                yield [group.of(params)]
                params, size = [], 0
        yield [group.of(params)]


class EngineGuard(Guard):
    """It is kept as the engine's `step`."""

    def __init__(self, engine: Any) -> None:
        super().__init__(engine.basic_optimizer, [])
        self._engine, self._step = engine, engine.step
        self._params = compat.groups(engine.optimizer) if engine.zero_optimization() else None

    @classmethod
    def on(cls, engine: Any) -> "EngineGuard":
        if not isinstance(guard := getattr(engine.step, "__self__", None), cls):
            engine.step = (guard := cls(engine)).step
        return guard

    def step(self, *args: Any, **kwargs: Any) -> Any:
        if not (self.links and self._engine.is_gradient_accumulation_boundary()):
            return self._step(*args, **kwargs)
        optimizer = self._engine.basic_optimizer
        for link in self.links:
            link.penalty.begin_step(optimizer, False)
        for link in self.links:
            if terms := link.penalty.terms():
                self._add(link, terms)
        result = self._step(*args, **kwargs)
        for link in self.links:
            link.penalty.end_step(optimizer)
        return result

    @torch.no_grad()
    def _add(self, link: Link, terms: Terms) -> None:
        groups = groups_of(self._engine.basic_optimizer, link.proximal)
        groups = [
            group.of([p for p in params if p.requires_grad and id(p) in terms.covered])
            for group, params in zip(groups, self._params or [group.params for group in groups])
        ]
        scale = None
        if self._engine.fp16_enabled():
            scale = torch.tensor(
                float(self._engine.optimizer.loss_scale), device=self._engine.device
            )
        for portion in _portions(groups):
            values = {p: _gradient(p) for group in portion for p in group.params}
            portion = [group._replace(values=values) for group in portion if group.params]
            for job in terms.prepare(portion, Step(link.penalty.strength, scale)):
                job()
            for parameter, gradient in values.items():
                _set_gradient(parameter, gradient)

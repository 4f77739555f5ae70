"""EWC on a PyTorch model, for a stream with no task boundaries."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from gpu_ewc import ops
from gpu_ewc._buffers import Buffers
from gpu_ewc.checkpoint import Checkpointed, Section
from gpu_ewc.drift import DriftSignal
from gpu_ewc.monitor import DriftMonitor
from gpu_ewc.report import LayerReport
from gpu_ewc.streaming import StreamingEWC
from gpu_ewc.torch import _model, distributed, lora
from gpu_ewc.torch.attach import Group, Protector, gradients_of


class OnlineEWC(Protector, Checkpointed):
    """Streaming EWC on a model, whose anchor a drift detector moves.

    Attach it to the optimizer, and report each loss or error to `update`. The Fisher is a moving
    average of the squared training gradients.

    Parameters
    ----------
    model : torch.nn.Module
        Its trainable parameters are protected. They may be replaced, moved, grown or added.
    ewc_lambda, fisher_alpha, hold_fisher, backend
        As in `gpu_ewc.StreamingEWC`, but the Fisher is held by default.
    detector, snapshot_every
        As in `gpu_ewc.DriftMonitor`.

    Examples
    --------
    >>> model = torch.nn.Linear(4, 3)
    >>> optimizer = torch.optim.Adam(model.parameters())
    >>> ewc = OnlineEWC(model, ewc_lambda=1e4)
    >>> handle = ewc.attach(optimizer)
    >>> loss = model(torch.randn(8, 4)).square().mean()
    >>> loss.backward()
    >>> optimizer.step()
    >>> ewc.update(loss)
    <DriftSignal.STABLE: 'stable'>
    """

    _KIND, _SECTIONS = DriftMonitor._KIND, DriftMonitor._SECTIONS

    def __init__(
        self,
        model: nn.Module,
        ewc_lambda: float,
        *,
        fisher_alpha: float = 0.99,
        hold_fisher: bool = True,
        detector: Any = None,
        snapshot_every: int = 50,
        backend: str | None = None,
    ) -> None:
        self.model = _model.unwrap(model)
        super().__init__(model)
        distributed.refuse_unsupported(model)
        if distributed.sharded_modules(model) or lora.view_of(self.model).adapted:
            raise TypeError("OnlineEWC supports neither FSDP2 nor LoRA. Use EWC for those.")
        self._core = StreamingEWC(
            _model.trainable(self.model),
            ewc_lambda,
            fisher_alpha,
            hold_fisher=hold_fisher,
            backend=backend,
        )
        self._monitor = DriftMonitor(self._core, detector, snapshot_every=snapshot_every)
        self._passes: dict[Any, ops.Pass] = {}
        self._revision = 0  # of the core, when the passes were made
        self._nonzero: set[str] = set()
        self._replicas: list[Any] | None = None

    def _weights(self) -> dict[str, nn.Parameter]:
        """The protected parameters, with the state moved and grown to meet them as they are now."""
        core, parameters = self._core, _model.named_parameters(self.model)
        known = core._structure.all_keys
        try:
            weights = {name: parameters.pop(name) for name in known}
        except KeyError as name:
            raise ValueError(f"The protected parameter {name} has vanished.") from None
        weights |= {name: p for name, p in parameters.items() if p.requires_grad}
        try:
            core._penalty.check(core._structure.flatten(weights, "params"))
        except (ValueError, TypeError):
            self._monitor._follow(Buffers.of(weights, "params", ties=True))
        return weights

    def _protect(self, groups: list[Group], optimizer: Optimizer | None) -> None:
        scale = getattr(optimizer, "grad_scale", None)
        scale = 1.0 if scale is None else float(scale)
        core, names = self._core, {id(p): name for name, p in self._weights().items()}
        if self._revision != core._revision:
            self._passes, self._revision = {}, core._revision
            fisher = (core._held or core._fisher).by_key() if core.is_initialized else {}
            self._nonzero = {name for name, f in fisher.items() if not core._held or f.any()}
        jobs = []
        for group in groups:
            params = [p for p in group.params if id(p) in names]
            for p in params:
                if p.grad is None and p.requires_grad and names[id(p)] in self._nonzero:
                    p.grad = torch.zeros_like(p)
            if params := [p for p in params if p.grad is not None]:
                keys = tuple(names[id(p)] for p in params)
                jobs.append((group, keys, params, gradients_of(keys, params)))
        skipped = bool(getattr(optimizer, "found_inf", False))  # by a GradScaler
        for group, keys, params, gradients in jobs:
            proximal = core.is_initialized and group.rate > 0
            if proximal and group.risen:
                group.redamp(core._quadratic().subset(keys), params, core.ewc_lambda)
            if not skipped:
                self._step(group, keys, proximal, (params, gradients), scale)
        core._n_updates += not skipped

    def _step(
        self, group: Group, keys: tuple[str, ...], proximal: bool, columns: Any, scale: float
    ) -> None:
        core = self._core
        if (keys, proximal) not in self._passes:
            if len(self._passes) > 64:
                self._passes.clear()
            self._passes[keys, proximal] = core._step_pass(keys, proximal)
        scalars: tuple[float, ...] = (group.sign * scale * core.ewc_lambda,)
        if proximal:
            scalars = group.sign * scale, core.ewc_lambda, group.rate, group.decay
        average = core.fisher_alpha, (1 - core.fisher_alpha) / scale**2
        self._passes[keys, proximal](columns, scalars + average)

    def update(self, value: Tensor | float) -> DriftSignal:
        """Report the latest loss or error, without the penalty. DRIFT means that the anchor moved.

        Under DDP the ranks' values are averaged, so that they all move together.
        """
        if isinstance(value, Tensor):
            if value.numel() != 1:
                raise ValueError(f"value must be one number, but has shape {tuple(value.shape)}.")
            value = value.detach()
        weights = self._weights()
        if self._replicas is None:
            self._replicas = list(filter(None, [distributed.replica_group(self._wrapper, True)]))
        for group in self._replicas:
            value = torch.tensor(float(value), device=next(iter(weights.values())).device)
            dist.all_reduce(value.div_(dist.get_world_size(group)), group=group)
        return self._monitor.update(weights, value)  # type: ignore[arg-type]

    def consolidate(self) -> None:
        """Anchor at the current weights, for a task boundary that is known."""
        self._core.set_anchor(self._weights())

    def _value(self) -> float:
        return self.penalty()

    def penalty(self) -> float:
        """The penalty's value, for logging."""
        return self._core.penalty(self._weights())

    def report(self) -> LayerReport:
        """Each layer's importance, distance from the anchor and share of the penalty."""
        return self._core.report(self._weights())

    @property
    def fisher(self) -> dict[str, Tensor]:
        """The running F by name."""
        return dict(self._core.fisher)

    @property
    def held_fisher(self) -> dict[str, Tensor] | None:
        """The F that the penalty uses, or None without `hold_fisher`."""
        return self._core.held_fisher

    @property
    def anchor(self) -> dict[str, Tensor] | None:
        """θ* by name, or None until the first drift."""
        return self._core.anchor if self._core.is_initialized else None

    @property
    def n_drifts(self) -> int:
        return self._monitor.n_drifts

    @property
    def ewc_lambda(self) -> float:
        """The strength λ. It can be set at any time."""
        return self._core.ewc_lambda

    @ewc_lambda.setter
    def ewc_lambda(self, value: float) -> None:
        self._core.ewc_lambda = value

    def _export(self) -> tuple[dict[str, Any], dict[str, Buffers | None]]:
        return self._monitor._export()

    def _restore(self, settings: Mapping[str, Any], sections: dict[str, Section]) -> None:
        self._weights()
        self._monitor._restore(settings, sections)

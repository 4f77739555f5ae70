"""AdamW with the penalty inside its own pass over memory."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from gpu_ewc import ops
from gpu_ewc._backends import formulas
from gpu_ewc._buffers import Buffers
from gpu_ewc.torch import _model, distributed
from gpu_ewc.torch.attach import Attachment, groups_of, require_shared_parameters
from gpu_ewc.torch.distributed import local
from gpu_ewc.torch.ewc import EWC
from gpu_ewc.torch.terms import Terms

_LACKS = "amsgrad", "capturable", "differentiable"
_COLUMNS = "params", "gradients", "exp_avg", "exp_avg_sq"


class AdamW(torch.optim.AdamW):
    """`torch.optim.AdamW` with `ewc.attach`, in one fused pass.

    The penalty costs only the reading of F and θ*. It is added in at least float32.
    `amsgrad`, `capturable` and `differentiable` are not available, and `foreach`
    and `fused` make no difference. State dicts are interchangeable with PyTorch's.

    Examples
    --------
    >>> model = torch.nn.Linear(4, 3)
    >>> ewc = EWC(model, ewc_lambda=100.0)
    >>> optimizer = AdamW(model.parameters(), lr=1e-3, ewc=ewc)
    >>> ewc.consolidate([torch.randn(8, 4)])
    >>> model(torch.randn(8, 4)).square().mean().backward()
    >>> optimizer.step()
    >>> bool(ewc.penalty() > 0)
    True
    """

    def __init__(self, params: ParamsT, *args: Any, ewc: EWC | None = None, **options: Any) -> None:
        if ewc is not None and not isinstance(ewc, EWC):
            raise TypeError(f"ewc must be an EWC, not {type(ewc).__name__}. Attach any other kind.")
        options.update(foreach=None, fused=None)
        super().__init__(params, *args, **options)
        self._ewc = ewc
        self._link()
        if ewc:
            distributed.refuse_unsupported(ewc._wrapper)
            require_shared_parameters(ewc._wrapper, self)

    @property
    def ewc(self) -> EWC | None:
        return self._ewc

    def _link(self) -> None:
        self._passes: dict[tuple[int, ...], ops.Pass] = {}
        self._attachment = Attachment(self.ewc, self, False) if self.ewc else None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_ewc": self._ewc}

    def __setstate__(self, state: dict[str, Any]) -> None:
        for group in state["param_groups"]:
            _refuse_options(group)
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        for moments in filter(None, self.state.values()):  # A fused AdamW counts on the device.
            moments["step"] = moments["step"].cpu()
        for group in self.param_groups:
            group["foreach"] = group["fused"] = None
        self._link()

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        _refuse_options(self.defaults | param_group)
        super().add_param_group(param_group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step. A closure's loss comes back with the penalty's value added."""
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._step)(closure)
        return self._step(closure)

    def _step(self, closure: Callable[[], Any] | None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            if self._attachment and self.ewc:
                loss = self._attachment.with_penalty(loss, self)
                if self._attachment.take_turn(self) and self.ewc.is_active:
                    self.ewc._with_terms(self._update)
                    return loss
            self._update(None)
        return loss

    def _update(self, terms: Terms | None) -> None:
        """Check everything, and only then change anything."""
        jobs, steps, separate = [], [], groups_of(self, False)
        if terms:
            list(terms.wanted_by(separate))
        for index, group in enumerate(self.param_groups):
            fused: dict[int, str] = {}
            if (
                terms
            ):  # Adapters, and layers that have grown, get their penalty in a pass of its own.
                names, protected = terms.protected(group["params"])
                grown = terms.grown(names, protected)
                fused = {id(p): name for p, name in zip(protected, names) if id(p) not in grown}
                rest = [p for p in group["params"] if id(p) not in fused]
                separate[index] = separate[index]._replace(params=rest)
            params = [p for p in group["params"] if p.grad is not None]
            counts = [self._moments(p)["step"] for p in params]
            alike: dict[tuple[float, bool], list[Tensor]] = defaultdict(list)
            for parameter, count in zip(params, torch.stack(counts).tolist() if counts else ()):
                alike[count + 1, id(parameter) in fused].append(parameter)
            steps += counts
            for (count, penalised), members in alike.items():
                columns, scalars = self._columns(members), _scalars(group, count)
                if terms and penalised:
                    part = terms.penalty.subset(tuple(fused[id(p)] for p in members))
                    jobs.append(
                        (part.passes["protected_adamw"], columns, (*scalars, terms.strength))
                    )
                else:
                    jobs.append((self._plain_pass(members, columns), columns, scalars))
        for run, columns, _ in jobs[1:]:
            run.check(*columns)
        if terms:
            with _model.no_autocast():
                terms.add_gradients(separate, None)
        for run, columns, scalars in jobs:
            run(columns, scalars)
        if steps:
            torch._foreach_add_(steps, torch.ones((), device="cpu"), alpha=1.0)

    def _moments(self, parameter: Tensor) -> dict[str, Tensor]:
        moments: dict[str, Tensor] = self.state[parameter]
        if not moments:
            moments["step"] = torch.zeros((), dtype=torch.float32, device="cpu")
            moments["exp_avg"], moments["exp_avg_sq"] = (torch.zeros_like(parameter) for _ in "mv")
        return moments

    def _columns(self, params: list[Tensor]) -> list[list[Any]]:
        states = [self.state[p] for p in params]
        columns: list[list[Any]] = [params, [p.grad for p in params]]
        columns += [[moments[name] for moments in states] for name in _COLUMNS[2:]]
        return (
            [list(map(local, column)) for column in columns]
            if distributed.is_running()
            else columns
        )

    def _plain_pass(self, params: list[Tensor], columns: list[list[Any]]) -> ops.Pass:
        # Moments are replaced whenever a parameter is resized or moved, which makes a new key.
        key = tuple(id(self.state[p]["exp_avg"]) for p in params)
        if key not in self._passes:
            if len(self._passes) > 64:
                self._passes.clear()
            like = Buffers.of(columns[2], "exp_avg")
            backend = self.ewc._core._requested if self.ewc else None
            self._passes[key] = ops.Pass(formulas.adamw, _COLUMNS, [], backend, like=like)
        return self._passes[key]


def _refuse_options(group: dict[str, Any]) -> None:
    for option in filter(group.get, _LACKS):
        raise ValueError(
            f"gpu_ewc's AdamW lacks {option}=True. Use torch.optim.AdamW with ewc.attach instead."
        )


def _scalars(group: dict[str, Any], count: float) -> tuple[float, ...]:
    rate, (beta1, beta2) = float(group["lr"]), map(float, group["betas"])
    correction = math.sqrt(1 - beta2**count)
    return (
        -1.0 if group["maximize"] else 1.0,
        1 - rate * group["weight_decay"],
        1 - beta1,
        beta2,
        1 - beta2,
        rate * correction / (1 - beta1**count),
        group["eps"] * correction,
    )

"""AdamW with the penalty inside its own pass over memory."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from gpu_ewc._arrays.buffers import Buffers
from gpu_ewc._compat import torch as compat
from gpu_ewc._ops import formulas
from gpu_ewc._ops.plan import Pass
from gpu_ewc.torch._curvature import Curvature
from gpu_ewc.torch._distributed import locals_of
from gpu_ewc.torch._step import apply
from gpu_ewc.torch._step.guard import with_values
from gpu_ewc.torch._step.ledger import Source
from gpu_ewc.torch._step.terms import Job, Step, groups_of
from gpu_ewc.torch.ewc import EWC

_ONE = torch.ones((), device="cpu")
_LACKS = "amsgrad", "capturable", "differentiable"
_COLUMNS = "params", "gradients", "exp_avg", "exp_avg_sq"


class AdamW(torch.optim.AdamW):
    """`torch.optim.AdamW` with `ewc.attach`, in one fused pass.

    The penalty costs only the reading of F and θ*. It is added in at least float32.
    `amsgrad`, `capturable` and `differentiable` are not available, and `foreach`
    and `fused` make no difference. State dicts are interchangeable with PyTorch's.

    Parameters
    ----------
    params, *args, **options
        As in `torch.optim.AdamW`.
    ewc : EWC, optional
        The penalty to add.

    Raises
    ------
    TypeError, ValueError
        If `ewc` is no `EWC` or has none of these parameters, or an option is not available.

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
        self._ewc, self._passes = ewc, dict[tuple[int, ...], Pass]()
        if ewc:
            ewc.internals.attach(self, False, fused=True)

    @property
    def ewc(self) -> EWC | None:
        """The penalty that it adds."""
        return self._ewc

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
        self._passes = {}

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add parameters, as in PyTorch.

        Parameters
        ----------
        param_group : dict

        Raises
        ------
        ValueError
            If it asks for an option that is not available.
        """
        _refuse_options(self.defaults | param_group)
        super().add_param_group(param_group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Take one step.

        Parameters
        ----------
        closure : callable, optional
            Computes the gradients, and returns the loss.

        Returns
        -------
        Tensor or None
            The closure's loss, with the penalty's value added.

        Raises
        ------
        TypeError, ValueError
            If a gradient is sparse, or a protected parameter has shrunk or vanished. Nothing has
            then changed.
        """
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._step)(closure)
        return self._step(closure)

    def _step(self, closure: Callable[[], Any] | None) -> Any:
        loss = torch.enable_grad()(closure)() if closure else None
        jobs, fused, curvature = list[Job](), set[int](), None
        penalty = self._ewc.internals if self._ewc else None
        if penalty and (work := apply.Work.of(penalty, groups_of(self, False))):
            loss = loss if work.in_loss else with_values(loss, [penalty], self)
            curvature = penalty.curvature
            assert curvature
            fused = {id(p) for group in work.fresh for p in group.params if curvature.fuses(p)}
            if len(fused) < sum(len(group.params) for group in work.fresh):
                # Adapters, and layers that have grown, get their penalty in a pass of its own.
                rest = [[p for p in group.params if id(p) not in fused] for group in work.fresh]
                work = work._replace(fresh=[g._replace(params=x) for g, x in zip(work.fresh, rest)])
                jobs = work.jobs(Step(penalty.strength), Source.STEP, False, False)
        for job in jobs + self._jobs(fused, curvature):
            job()
        return loss

    def _jobs(self, fused: set[int], curvature: Curvature | None) -> list[Job]:
        """The update, checked. The parameters whose ids are in `fused` get their penalty in it."""
        jobs, steps = list[Job](), []
        for group in self.param_groups:
            params = [p for p in group["params"] if p.grad is not None]
            counts = [self._moments(p)["step"] for p in params]
            alike: dict[tuple[float, bool], list[Tensor]] = defaultdict(list)
            for parameter, count in zip(params, torch.stack(counts).tolist() if counts else ()):
                alike[count + 1, id(parameter) in fused].append(parameter)
            steps += counts
            for (count, penalised), members in alike.items():
                columns, scalars = self._columns(members), _scalars(group, count)
                if penalised and curvature and self._ewc:
                    update, scalars = curvature.adamw(members), (*scalars, self._ewc.ewc_lambda)
                else:
                    update = self._plain_pass(members, columns)
                jobs.append(functools.partial(update.run, update.bind(columns), scalars))
        if steps:
            jobs.append(functools.partial(compat.add_to_each, steps, _ONE, alpha=1.0))
        return jobs

    def _moments(self, parameter: Tensor) -> dict[str, Tensor]:
        moments: dict[str, Tensor] = self.state[parameter]
        if not moments:
            moments["step"] = torch.zeros((), dtype=torch.float32, device="cpu")
            moments["exp_avg"], moments["exp_avg_sq"] = (torch.zeros_like(parameter) for _ in "mv")
        return moments

    def _columns(self, params: list[Tensor]) -> list[list[Any]]:
        states = [self.state[p] for p in params]
        gradients: list[Any] = [p.grad for p in params]
        if any(map(compat.is_symbolic_zero, gradients)):
            gradients = [g.clone() if compat.is_symbolic_zero(g) else g for g in gradients]
        moments = ([each[name] for each in states] for name in _COLUMNS[2:])
        return list(map(locals_of, [params, gradients, *moments]))

    def _plain_pass(self, params: list[Tensor], columns: list[list[Any]]) -> Pass:
        # Moments are replaced whenever a parameter is resized or moved, which makes a new key.
        key = tuple(id(self.state[p]["exp_avg"]) for p in params)
        if key not in self._passes:
            if len(self._passes) > 64:
                self._passes.clear()
            like = Buffers.of(columns[2], "exp_avg")
            backend = self._ewc.internals.recipe.backend if self._ewc else None
            self._passes[key] = Pass(formulas.adamw, _COLUMNS, [], backend, like=like)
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

"""EWC on a PyTorch model, task by task."""

import contextlib
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributions import Distribution

from gpu_ewc import _backends, _settings
from gpu_ewc._checkpoint import schema
from gpu_ewc._checkpoint.schema import Section
from gpu_ewc._state.merging import Rule
from gpu_ewc.report import LayerReport
from gpu_ewc.torch import _checkpoint
from gpu_ewc.torch._budget import Goal
from gpu_ewc.torch._curvature import Recipe
from gpu_ewc.torch._distributed import Ranks, Sharding, joined, local
from gpu_ewc.torch._front import OnModel
from gpu_ewc.torch._tasks import TaskProtector, kind_for
from gpu_ewc.torch.fisher.kronecker.blocks import KroneckerFisher

_Function = Callable[[Any, Any], Distribution]


class EWC(OnModel[TaskProtector]):
    """Protects what a model has learnt, with the penalty λ/2 · Σ F (θ − θ*)².

    It follows the model, so a layer that is replaced, grown or moved stays protected.
    On a peft model the merged weights are what is penalised. Under DDP, FSDP2 and DeepSpeed every
    rank must make the same calls.

    Parameters
    ----------
    model : torch.nn.Module
    ewc_lambda : float, optional
        A fixed strength λ. Give either this or `budget`.
    budget : float, optional
        How far the old predictions may drift, as a KL divergence in nats for each prediction.
        `consolidate` then keeps some old inputs, and λ is steered to hold the drift on them.
    curvature : {"diagonal", "kronecker"}, optional
        "kronecker" makes a weight matrix's penalty λ/2 · tr(Δᵀ G Δ A), which forgets less, and
        under LoRA keeps nothing of a weight's size. It is the default with a budget alone.
    rank : int
        The directions that are kept of each of those factors.
    mode, decay, fisher_dtype, backend
        As in `gpu_ewc.ElasticWeightConsolidation`, but `mode` is "online" by default. With
        "kronecker", "separate" is refused, and the last two apply only to its diagonal part.
    kept_samples, kept_bytes : int
        The most that a budget keeps on the host, of all tasks together.
    distribution : callable or list of them, optional
        The default for that option of `consolidate`. A budget's checkpoint cannot hold functions,
        so `load` takes them from here. A list, with one for each task, serves only that purpose.
    hold_statistics : bool
        Whether BatchNorm and its kin use and keep their consolidated running statistics while the
        penalty is active, whatever `model.train()` does.

    Raises
    ------
    TypeError, ValueError
        If a setting is out of range, both or neither of `ewc_lambda` and `budget` are given, or the
        model has an unsupported engine or adapter.

    Examples
    --------
    >>> model = torch.nn.Linear(4, 3)
    >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    >>> ewc = EWC(model, budget=0.02)
    >>> ewc.consolidate([torch.randn(8, 4)])
    >>> handle = ewc.attach(optimizer)
    >>> ewc.penalty().item()
    0.0
    """

    def __init__(
        self,
        model: nn.Module,
        ewc_lambda: float | None = None,
        *,
        budget: float | None = None,
        curvature: str | None = None,
        rank: int = 64,
        kept_samples: int = 2048,
        kept_bytes: int = 2**27,
        distribution: _Function | Sequence[_Function | None] | None = None,
        mode: str = "online",
        decay: float = 1.0,
        hold_statistics: bool = True,
        fisher_dtype: Any = None,
        backend: str | None = None,
    ) -> None:
        rule, backend = Rule.checked(mode, decay, fisher_dtype), _backends.check_name(backend)
        recipe = Recipe(rule, _settings.count("rank", rank, 1), backend)
        if (ewc_lambda is None) == (budget is None):
            raise TypeError("EWC takes either a budget, such as budget=0.02, or an ewc_lambda.")
        functions = distribution if isinstance(distribution, list | tuple) else [distribution]
        if not all(function is None or callable(function) for function in functions):
            raise TypeError(f"distribution must be a function or a list of them: {distribution!r}.")
        goal = None if budget is None else Goal.checked(budget, kept_samples, kept_bytes)
        default = "kronecker" if goal else "diagonal"
        kind = kind_for(default if curvature is None else curvature, recipe)
        self.internals = TaskProtector(
            model, 0.0 if goal else ewc_lambda, hold_statistics, kind, recipe, goal, distribution
        )

    def consolidate(
        self,
        batches: Iterable[Any] | None = None,
        *,
        fisher: Mapping[str, Tensor] | KroneckerFisher | None = None,
        **options: Any,
    ) -> None:
        """End a task: take in its Fisher, and anchor the weights. If it fails, nothing changes.

        Parameters
        ----------
        batches : iterable, optional
            The task's data, on which `diagonal_fisher` or `kronecker_fisher` estimates the Fisher.
        fisher : dict or KroneckerFisher, optional
            In place of `batches`, a ready Fisher for every trainable parameter.
        **options
            `kind`, `distribution`, `log_likelihood`, `max_samples`, `generator`, `parameters`,
            `process_group` and `progress`, as in `diagonal_fisher`.

        Raises
        ------
        TypeError
            Unless exactly one of `batches` and `fisher` is given. Under a budget also for `fisher`,
            and for `log_likelihood` with no `distribution`, which give no predictions to compare.
        ValueError
            If the batches cannot be read, the Fisher is negative, not finite or zero everywhere,
            or a protected parameter has shrunk or vanished.
        """
        if (batches is None) == (fisher is None) or (options and batches is None):
            raise TypeError("consolidate takes either batches, with any options, or fisher=.")
        self.internals.consolidate(batches, fisher, options)

    def penalty(self) -> Tensor:
        """The penalty, for logging or for `loss + ewc.penalty()`.

        Returns
        -------
        Tensor
            A scalar that can be differentiated once. It is zero until a task is consolidated.

        Raises
        ------
        ValueError
            If a protected parameter has shrunk, vanished or been untied.
        RuntimeError
            In its second backward pass within one step of an attached optimizer.
        """
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.penalty)()  # type: ignore[no-any-return]
        return self.internals.penalty()

    def drift(self) -> float:
        """Measure the drift now, on all kept samples. It leaves no trace in the model.

        Returns
        -------
        float
            KL(old ‖ current), between the predictions at the last `consolidate` and now, in nats
            for each prediction. It is zero until a task is consolidated.

        Raises
        ------
        RuntimeError
            If there is no budget, and so no kept sample.
        """
        state = self.internals
        if not state.goal:
            raise RuntimeError("Only EWC(model, budget=...) keeps samples to measure the drift on.")
        return state.budget.drift(state) if state.budget else 0.0

    def report(self) -> LayerReport:
        """What the penalty is doing.

        Returns
        -------
        LayerReport
            Each layer's importance, distance from the anchor and share of the penalty. Under a
            budget, also the drift and λ since the last `consolidate`.

        Raises
        ------
        RuntimeError
            If nothing has been consolidated.
        """
        report = super().report()
        if budget := self.internals.budget:
            report.budget, report.history = self.budget, list(budget.history)
        return report

    def reset(self) -> None:
        """Drop the Fisher, the anchor and any kept samples, and let running statistics move."""
        self.internals.reset()

    @property
    def ewc_lambda(self) -> float:
        """The strength λ. It can be set at any time, unless a budget steers it."""
        return self.internals.strength

    @ewc_lambda.setter
    def ewc_lambda(self, value: float) -> None:
        if self.internals.goal:
            raise ValueError("The budget steers ewc_lambda. Set ewc.budget in its place.")
        self.internals.strength = _settings.real("ewc_lambda", value)

    @property
    def budget(self) -> float | None:
        """The forgetting budget, or None with a fixed λ. A budget can be changed at any time."""
        return goal.budget if (goal := self.internals.goal) else None

    @budget.setter
    def budget(self, value: float) -> None:
        if not (goal := self.internals.goal):
            raise ValueError("This EWC has a fixed λ, and has kept no samples. Make a new one.")
        self.internals.goal = Goal.checked(value, *goal.bounds)

    @property
    def curvature(self) -> str:
        """The kind of curvature: "diagonal" or "kronecker"."""
        return self.internals.kind.name

    @property
    def fisher(self) -> Any:
        """F by name, or a `KroneckerFisher`. None until consolidated. FSDP2's are DTensors."""
        self.internals.view()
        return self.internals.curvature and self.internals.curvature.fisher()

    @property
    def anchor(self) -> dict[str, Tensor] | None:
        """θ* by name, or None until consolidated. Under FSDP2 these are DTensors.

        Kronecker curvature keeps none for a frozen weight with adapters.
        """
        shardings, curvature = self.internals.shardings(), self.internals.curvature
        return joined(curvature.anchor(), shardings) if curvature else None

    @property
    def fisher_info(self) -> dict[str, Any] | None:
        """How the latest Fisher was estimated."""
        return None if self.internals.info is None else dict(self.internals.info)

    @property
    def is_active(self) -> bool:
        """Whether a task has been consolidated."""
        return self.internals.is_active

    @property
    def backend(self) -> str | None:
        """The backend in use. Until there is state it is the one that was asked for, or None."""
        state = self.internals
        if not state.curvature:
            return state.recipe.backend
        arrays = next(iter(state.curvature.sections().values()))
        return _backends.summary(state.recipe.backend, arrays.library, arrays.layouts)

    def _state_dict(self) -> dict[str, Any]:
        shardings = self.internals.shardings()
        if any(each.flat for each in shardings.values()):
            raise TypeError("Under ZeRO 3 there is no state dict. Use save(path) and load(path).")
        state = super()._state_dict()
        for section in filter(state.get, self.internals.schema.sections):
            state[section] = joined(state[section], shardings)
        return state

    def _load_state_dict(self, state: Mapping[str, Any]) -> None:
        anchors = [x for x in map(state.get, ("anchor", "weights")) if isinstance(x, Mapping)]
        anchor = {name: tensor for each in anchors for name, tensor in each.items()}
        if not any(map(Sharding.of, anchor.values())):
            return super()._load_state_dict(state)
        own, view = self.internals.schema, self.internals.look()

        def parts() -> dict[str, Section]:
            own.check_header(state)
            shapes = {name: tuple(p.shape) for name, p in view.parameters.items()}
            schema.require_shapes({n: tuple(t.shape) for n, t in anchor.items()}, shapes, grow=True)
            local_state = dict(state)
            for section in filter(state.get, own.sections):
                if any(Sharding.of(t) != view.shardings.get(n) for n, t in state[section].items()):
                    raise ValueError("its tensors are sharded otherwise than the model's.")
                local_state[section] = {name: local(t) for name, t in state[section].items()}
            own.check_values(sections := schema.sections_of(local_state, own))
            return sections

        with schema.reading("the state dict"):
            return self.internals.restore_parts(state, parts)

    def _save(self, path: Path) -> None:
        state = self.internals
        if not (shardings := state.shardings()):
            return super()._save(path)
        ranks = Ranks.sharding(self.model)
        return _checkpoint.save(path, state.schema, state.export(), shardings, ranks)

    def _load(self, path: Path) -> None:
        if not path.is_dir():
            return super()._load(path)
        state = self.internals
        with schema.reading(repr(os.fspath(path))), contextlib.ExitStack() as stack:
            with Ranks.sharding(self.model).together():
                header, whole = stack.enter_context(_checkpoint.opened(path, state.schema))
                state.schema.check_values(parts := state.own_parts(whole))
            return state.restore_parts(header, lambda: parts)

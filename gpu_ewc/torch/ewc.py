"""EWC on a PyTorch model, task by task."""

import json
import operator
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from gpu_ewc import ops
from gpu_ewc._buffers import Buffers
from gpu_ewc._tasks import Penalty
from gpu_ewc.checkpoint import Checkpointed, FilePath, Section, require_shapes
from gpu_ewc.consolidation import ElasticWeightConsolidation
from gpu_ewc.report import LayerReport
from gpu_ewc.torch import _model, distributed, lora, sharded_checkpoint, task_state
from gpu_ewc.torch.attach import Group, Protector
from gpu_ewc.torch.distributed import Sharding, local
from gpu_ewc.torch.fisher import diagonal_fisher
from gpu_ewc.torch.lora import View
from gpu_ewc.torch.terms import Terms

T = TypeVar("T")


class EWC(Protector, Checkpointed):
    """Protects what a model has learnt, with the penalty λ/2 · Σ F (θ − θ*)².

    Parameters are found by name at every call, so a replaced or grown layer stays protected.
    On a peft model the merged weights are what is penalised. Under DDP and FSDP2 every rank must
    make the same calls.

    Parameters
    ----------
    model : torch.nn.Module
    ewc_lambda : float
        The strength λ.
    mode, decay, fisher_dtype, backend
        As in `gpu_ewc.ElasticWeightConsolidation`, but `mode` is "online" by default.

    Examples
    --------
    >>> model = torch.nn.Linear(4, 3)
    >>> optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    >>> ewc = EWC(model, ewc_lambda=100.0)
    >>> ewc.consolidate([torch.randn(8, 4)])
    >>> handle = ewc.attach(optimizer)
    >>> ewc.penalty().item()
    0.0
    """

    _KIND, _SECTIONS = ElasticWeightConsolidation._KIND, ElasticWeightConsolidation._SECTIONS

    def __init__(
        self,
        model: nn.Module,
        ewc_lambda: float,
        *,
        mode: str = "online",
        decay: float = 1.0,
        fisher_dtype: Any = None,
        backend: str | None = None,
    ) -> None:
        self.model = _model.unwrap(model)
        super().__init__(model)
        self._core = ElasticWeightConsolidation(
            ewc_lambda, mode=mode, decay=decay, fisher_dtype=fisher_dtype, backend=backend
        )
        distributed.refuse_unsupported(model)
        self._view()
        self._shardings: dict[str, Sharding] = {}  # of the state
        self._nonzero: frozenset[str] = frozenset()
        self._aliases: dict[str, str] = {}  # the other names of tied parameters
        self._revision = 0

    def _fingerprint(self) -> tuple[Any, ...]:
        """Something that changes whenever a checkpoint would."""
        penalty = self._placed(self._view())
        versions = [array._version for array in penalty.arrays] if penalty else None
        return self._revision, self.ewc_lambda, versions

    def _view(self) -> View:
        distributed.reshard(self.model)
        return lora.view_of(self.model)

    def consolidate(
        self,
        batches: Iterable[Any] | None = None,
        *,
        fisher: Mapping[str, Tensor] | None = None,
        **options: Any,
    ) -> None:
        """End a task: estimate its Fisher on `batches`, or take `fisher`, and anchor the weights.

        `options` go to `diagonal_fisher`.
        """
        if (batches is None) == (fisher is None) or (options and batches is None):
            raise TypeError("consolidate takes either batches, with any options, or fisher=.")
        distributed.refuse_unsupported(self._wrapper)
        view, core = self._view(), self._core
        old = self._placed(view, check=True) if core._rule.grows else None
        targets = {n: p for n, p in view.parameters.items() if p.requires_grad or n in view.adapted}
        if batches is not None:
            options.setdefault("parameters", targets or None)
            options.setdefault(
                "process_group", distributed.replica_group(self._wrapper, search=True)
            )
            fisher = diagonal_fisher(self.model, batches, **options)
        assert fisher is not None
        info = json.loads(json.dumps(getattr(fisher, "info", {"method": "given"})))
        view = self._view()
        shardings = distributed.shardings_of(view.parameters)
        with distributed.Ranks.sharding(self.model).together(), torch.no_grad():
            given = (
                fisher if batches is not None else task_state.checked_fisher(fisher, view, targets)
            )
            names = {*given, *(old.anchor.structure.keys if old else ())}
            estimate, weights = task_state.columns(view, names, given, copy=batches is None)
            ops.require_fisher(estimate, "fisher", core._requested)
            spare = {
                id(a) for n, a in zip(weights.structure.keys, weights.arrays) if n in view.adapted
            }
            penalty = core._rule.merge(old, estimate, weights, core._requested, spare)
        shardings = {name: s for name, s in shardings.items() if name in names}
        if old and shardings and core.mode == "separate":
            penalty.constant = old.constant + task_state.constant_over_ranks(
                penalty.constant - old.constant, shardings, names
            )
        nonzero = task_state.nonzero_names(penalty, shardings)
        if not nonzero:
            raise ValueError("The Fisher is zero everywhere, so it would protect nothing.")
        core._info, self._aliases = info, _model.aliases(self.model)
        self._install(penalty, shardings, nonzero)

    def _install(
        self, penalty: Penalty, shardings: dict[str, Sharding], nonzero: frozenset[str]
    ) -> Penalty:
        # Even under "replace", a layer may grow before the next task is consolidated.
        penalty = Penalty(penalty.fisher, penalty.anchor, penalty.constant, True, penalty.backend)
        self._revision += 1
        self._core._active, self._shardings, self._nonzero = penalty, shardings, nonzero
        return penalty

    def _placed(self, view: View, check: bool = False) -> Penalty | None:
        """The penalty, after following the model if it has been sharded or, with `check`, moved."""
        penalty = self._core._active
        if penalty is None:
            return None
        keys = penalty.anchor.structure.keys
        if not view.parameters.keys() >= set(keys):
            distributed.refuse_unsupported(self._wrapper)
            name = next(name for name in keys if name not in view.parameters)
            raise ValueError(f"The protected parameter {name} has vanished from the model.")
        shardings = {}
        if distributed.is_running():
            shardings = distributed.shardings_of({name: view.parameters[name] for name in keys})
        if shardings != self._shardings:
            penalty = task_state.resharded(penalty, self._shardings, shardings)
        elif penalty.anchor.placed and not check:
            return penalty
        with torch.no_grad():
            weights = Buffers.of({name: local(view.parameters[name]) for name in keys}, "weights")
        moved = penalty.moved_beside(weights)
        if penalty is self._core._active and all(map(operator.is_, moved.arrays, penalty.arrays)):
            return penalty
        return self._install(moved, shardings, self._nonzero)

    def _with_terms(self, use: Callable[[Terms], T]) -> T | None:
        """Call `use` on the penalty as it applies right now, unless there is none."""
        if not self.is_active:
            return None
        view = self._view()
        for alias in self._aliases.keys() & view.parameters.keys():
            raise ValueError(
                f"{alias} was tied to {self._aliases[alias]} when it was consolidated, and would "
                "now be unprotected. Consolidate again."
            )

        def attempt(check: bool) -> T:
            penalty = self._placed(view, check)
            assert penalty
            return use(Terms(penalty, view, self._shardings, self._nonzero, self.ewc_lambda))

        try:
            return attempt(False)
        except ops.MovedError:
            return attempt(True)

    def _protect(self, groups: list[Group], optimizer: Optimizer | None) -> None:
        scale = getattr(optimizer, "grad_scale", None)
        with torch.no_grad(), _model.no_autocast():
            self._with_terms(lambda terms: terms.add_gradients(groups, scale))

    def _value(self) -> Tensor:
        with torch.no_grad():
            return self.penalty()

    def penalty(self) -> Tensor:
        """The penalty as a differentiable scalar, for `loss + ewc.penalty()` without `attach`."""
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.penalty)()  # type: ignore[no-any-return]
        value = self._with_terms(Terms.differentiable)
        if value is None:
            device = next((p.device for p in self.model.parameters()), None)
            return torch.zeros((), device=device, requires_grad=torch.is_grad_enabled())
        return value

    def report(self) -> LayerReport:
        """Each layer's importance, distance from the anchor and share of the penalty."""
        with torch.no_grad(), _model.no_autocast():
            measures = self._with_terms(lambda terms: list(terms.measures()))
        if measures is None:
            raise RuntimeError("There is nothing to report before the first consolidate.")
        return LayerReport.of(measures, self.ewc_lambda)

    def reset(self) -> None:
        """Drop the Fisher and the anchor."""
        self._core.reset()
        self._shardings = {}

    def _named(self, which: str) -> dict[str, Tensor] | None:
        if (penalty := self._placed(self._view(), check=True)) is None:
            return None
        tensors = getattr(penalty, which).by_key().items()
        return {n: self._shardings[n].join(t) if n in self._shardings else t for n, t in tensors}

    @property
    def fisher(self) -> dict[str, Tensor] | None:
        """F by name, or None until consolidated. Under FSDP2 these are DTensors."""
        return self._named("fisher")

    @property
    def anchor(self) -> dict[str, Tensor] | None:
        """θ* by name, or None until consolidated. Under FSDP2 these are DTensors."""
        return self._named("anchor")

    @property
    def fisher_info(self) -> dict[str, Any] | None:
        """How the latest Fisher was estimated."""
        return self._core.fisher_info

    @property
    def ewc_lambda(self) -> float:
        """The strength λ. It can be set at any time."""
        return self._core.ewc_lambda

    @ewc_lambda.setter
    def ewc_lambda(self, value: float) -> None:
        self._core.ewc_lambda = value

    @property
    def is_active(self) -> bool:
        return self._core.is_active

    @property
    def backend(self) -> str | None:
        return self._core.backend

    def _export(self) -> tuple[dict[str, Any], dict[str, Buffers | None]]:
        return self._core._export()

    def _restore(self, settings: Mapping[str, Any], sections: dict[str, Section]) -> None:
        view = self._view()
        if "anchor" in sections:
            shapes = {name: tuple(p.shape) for name, p in view.parameters.items()}
            require_shapes(sections["anchor"].shapes, shapes, grow=True)
        self._adopt(settings, sections, {})

    def _adopt(
        self,
        settings: Mapping[str, Any],
        sections: dict[str, Section],
        shardings: dict[str, Sharding],
    ) -> None:
        if "new_fisher" in sections:
            raise ValueError(
                "it holds an estimate that was never consolidated, which would be lost."
            )
        self._core._restore(settings, sections, any_model=True)
        self._shardings, self._aliases = shardings, _model.aliases(self.model)
        if loaded := self._core._active:
            loaded.grows = True
        if penalty := self._placed(self._view()):
            self._nonzero = task_state.nonzero_names(penalty, self._shardings)

    def state_dict(self) -> dict[str, Any]:
        """A snapshot of the settings and the tensors. Under FSDP2 those are DTensors."""
        self._placed(self._view())
        state = super().state_dict()
        for name, sharding in self._shardings.items():
            for section in "fisher", "anchor":
                state[section][name] = sharding.join(state[section][name])
        return state

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take on a copy of what `state_dict` returned."""
        if not sharded_checkpoint.is_sharded(state):
            return super().load_state_dict(state)
        return sharded_checkpoint.load_state_dict(self, state)

    def save(self, path: FilePath) -> None:
        """Write a safetensors file or, under FSDP2, a folder. Either replaces `path` atomically."""
        self._placed(self._view())
        if self._shardings:
            return sharded_checkpoint.save(self, Path(path))
        return super().save(path)

    def load(self, path: FilePath) -> None:
        """Take on what `save` wrote, on any device and at any number of ranks."""
        if Path(path).is_dir():
            return sharded_checkpoint.load(self, Path(path))
        return super().load(path)

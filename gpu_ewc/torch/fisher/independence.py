"""Checking that a model's samples do not affect each other, and that it is not random."""

import contextlib
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from gpu_ewc._compat import torch as compat
from gpu_ewc.torch._distributed import Ranks
from gpu_ewc.torch.fisher import batches
from gpu_ewc.torch.fisher.evaluation import seeded
from gpu_ewc.torch.fisher.objective import Objective


def precision_of(model: nn.Module, seen: Iterable[torch.dtype]) -> torch.dtype:
    """The coarsest float that the model computes in. Accelerate hides autocast inside it."""
    parameters = list(model.parameters())
    dtypes = {p.dtype for p in parameters if p.is_floating_point()} | set(seen)
    if any(p.dtype is torch.int8 for p in parameters):  # Such layers round their inputs too.
        dtypes.add(torch.bfloat16)
    if torch.is_autocast_enabled(device := parameters[0].device.type):
        dtypes.add(torch.get_autocast_dtype(device))
    return torch.float16 if torch.float16 in dtypes else min(dtypes, key=lambda d: d.itemsize)


def _thinned(output: Tensor) -> Tensor:
    """A vocabulary's logits take much memory, and a few hundred of them show as much as all."""
    if output.ndim < 2 or output.shape[-1] <= 512:
        return output
    return output[..., :: output.shape[-1] // 256].clone()


class Independence:
    """Runs a few samples in other company, and compares.

    The user's own function may draw at random or use the whole batch. That only stops us from
    running its samples alone.
    """

    def __init__(self, objective: Objective, device: torch.device, precision: torch.dtype) -> None:
        self._objective, self._device, coarse = objective, device, precision.itemsize == 2
        # Batches of one shape run the same kernels, and those of another may not.
        self._tight, self._loose = (3e-2, 0.15) if coarse else (1e-4, 1e-3)
        # In 16 bits, rounding sends the odd token to another expert, and changes all its logits.
        self._share = 0.25 if coarse else 0.0

    def _run(self, batch: Any, rows: list[int] | None, seed: int = 0) -> Tensor:
        with seeded(seed, self._device):
            part = batch if rows is None else self._objective.take(batch, rows)
            return _thinned(self._objective.forward(part).detach())

    def _differ(self, a: Tensor, b: Tensor, loose: bool = False) -> bool:
        if not a.numel():
            return False
        tolerance, floor = (self._loose, 1.0) if loose else (self._tight, 0.01)
        a, b = (x.detach().float().nan_to_num(0, 0, 0) for x in (a, b))
        wrong = (a - b).abs() > tolerance * (b.abs().clamp(max=100).max() + b.abs() + floor)
        return bool(wrong.sum() > self._share * wrong.numel())

    def can_split(self, batch: Any, output: Tensor) -> bool:
        """Whether samples can be run alone. Raises if they affect each other."""
        last, output = len(output) - 1, _thinned(output)
        try:
            runs = [self._run(batch, rows) for rows in ([0, last], [0, 0], [last, last]) if last]
        except Exception:  # The model works on the whole batch, so it is our slicing that fails.
            runs = []
        if not runs or any(run.shape != (2, *output.shape[1:]) for run in runs):
            self._check_whole(batch, output)
            return False
        if self._differ(runs[0], torch.stack([runs[1][0], runs[2][1]])):
            self._explain(batch, output)
            return False
        return self.confirm(runs[0], batch, output, [0, last])

    def check_in_step(self, ranks: Ranks, batch: Any, output: Tensor) -> bool:
        """The same test in as many passes on every rank. Returns whether it is settled."""
        if self._objective.custom:
            return True
        last, runs = len(output) - 1, list[Tensor]()
        cuts = batches.has_only_rows(batch.kwargs or batch.args)
        able, several = zip(*ranks.gathered((cuts, last > 0)))
        if not (all(able) and any(several)):
            return False
        with contextlib.suppress(Exception), torch.no_grad():  # Some models need a whole batch.
            runs = [self._run(batch, rows) for rows in ([0, last], [0, 0], [last, last])]
        with ranks.together():
            fits = runs and all(run.shape == _thinned(output[[0, last]]).shape for run in runs)
            if fits and self._differ(runs[0], torch.stack([runs[1][0], runs[2][1]])):
                raise _refusal(None)
        return True

    def _check_whole(self, batch: Any, output: Tensor) -> None:
        """The checks that are left for one sample, or for a batch that cannot be cut."""
        if self._objective.custom:
            return
        self._refuse_randomness(batch, output, 1)
        for name, module in self._objective.model.named_modules() if len(output) > 1 else ():
            if isinstance(module, compat.BatchNorm) and module.running_mean is None:
                raise _refusal(f"{name} ({type(module).__name__})")

    def confirm(self, apart: Tensor, batch: Any, output: Tensor, rows: list[int]) -> bool:
        """Whether these rows came out as in the whole batch."""
        output = _thinned(output)
        if self._differ(_thinned(apart), output[rows], loose=not self._objective.custom):
            self._explain(batch, output)
            return False
        return True

    def _explain(self, batch: Any, output: Tensor) -> None:
        """A sample's output has changed, which only the user's own function may do."""
        if not self._objective.custom:
            self._refuse_randomness(batch, output, 8)
            raise _refusal(self._culprit(batch, len(output) - 1))

    def _refuse_randomness(self, batch: Any, output: Tensor, tries: int) -> None:
        if any(self._differ(self._run(batch, None, 1 + seed), output) for seed in range(tries)):
            raise ValueError(
                "The model's output is random even in eval mode, which would inflate the Fisher. "
                "Look for a call such as dropout(x) that lacks training=self.training."
            )

    def _culprit(self, batch: Any, last: int) -> str | None:
        """The first module whose output for the middle sample depends on its neighbours."""
        runs: list[list[tuple[str, Tensor]]] = []
        with contextlib.ExitStack() as stack:
            for name, module in self._objective.model.named_modules():

                def record(module: nn.Module, _: Any, output: Any, name: str = name) -> None:
                    output = output[0] if isinstance(output, tuple) else output
                    if name and isinstance(output, Tensor) and output.shape[:1] == (3,):
                        runs[-1].append((f"{name} ({type(module).__name__})", output[1].clone()))

                if not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                    stack.enter_context(module.register_forward_hook(record))
            for rows in [last, 0, last], [0, 0, 0]:
                runs.append([])
                self._run(batch, rows)
        pairs = ((name, a, b) for (name, a), (_, b) in zip(*runs) if a.shape == b.shape)
        return next((name for name, a, b in pairs if self._differ(a, b)), None)


def _refusal(culprit: str | None) -> ValueError:
    where = f" It first shows in the output of {culprit}." if culprit else ""
    return ValueError(
        "The samples of a batch affect each other, so none has a gradient of its own: a "
        f"sample's output changes with the rest of its batch.{where} Usual causes are "
        "BatchNorm with track_running_stats=False, a mean over the batch, and a layer that "
        "lacks batch_first=True. If it is meant, pass distribution= or log_likelihood=, with which "
        "each sample gets the gradient of its value within its batch."
    )

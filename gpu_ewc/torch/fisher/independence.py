"""Checking that a model's samples do not affect each other."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from gpu_ewc._compat import torch as compat
from gpu_ewc.torch.fisher import batches
from gpu_ewc.torch.fisher.objective import Objective


def precision_of(model: nn.Module, device: torch.device) -> torch.dtype:
    """The coarsest float that the model computes in."""
    dtypes = {p.dtype for p in model.parameters() if p.is_floating_point()}
    if torch.is_autocast_enabled(device.type):
        dtypes.add(torch.get_autocast_dtype(device.type))
    return torch.float16 if torch.float16 in dtypes else min(dtypes, key=lambda d: d.itemsize)


class Independence:
    """Runs a few samples in other company, and compares."""

    def __init__(self, objective: Objective, device: torch.device) -> None:
        model, self._may_be_random = objective.model, bool(objective.custom)
        self._model, self._forward, self._device = model, objective.forward, device
        coarse = precision_of(model, device).itemsize == 2
        # Batches of one shape run the same kernels, and those of another may not (TF32, on a GPU).
        self._tight = 3e-2 if coarse else 1e-4
        self._loose = 0.15 if coarse else 1e-3 if device.type == "cpu" else 2e-2

    def _run(self, batch: Any, rows: list[int], seed: int = 0) -> Tensor:
        devices = [self._device] if self._device.type == "cuda" else []
        with torch.random.fork_rng(devices):
            torch.default_generator.manual_seed(seed)
            for device in devices:
                torch.cuda.default_generators[device.index].manual_seed(seed)
            return self._forward(batches.take(batch, rows)).detach()

    def can_split(self, batch: Any, output: Tensor) -> bool:
        """Whether samples can be run alone. Raises if they affect each other."""
        last = len(output) - 1
        try:
            mixed, alike = self._run(batch, [last, 0, last]), self._run(batch, [0, 0, 0])
            sliced = mixed.shape == alike.shape == (3, *output.shape[1:])
        except Exception:  # The model works on the whole batch, so it is our slicing that fails.
            sliced = False
        if not sliced or batches.size_of(batch) != len(output):
            for name, module in self._model.named_modules():
                if isinstance(module, compat.BatchNorm) and module.running_mean is None:
                    raise self._refusal(f"{name} ({type(module).__name__})")
            return False
        if _differ(mixed[1], alike[1], self._tight, 0.01):
            self.explain(batch, output)
            return False
        return self.confirm(mixed, batch, output, [last, 0, last])

    def confirm(self, apart: Tensor, batch: Any, output: Tensor, rows: list[int]) -> bool:
        """Whether these rows came out as in the whole batch. Raises unless chance explains it."""
        if _differ(apart, output[rows], self._loose, 1.0):
            self.explain(batch, output)
            return False
        return True

    def explain(self, batch: Any, output: Tensor) -> None:
        """A sample's output has changed. Raise, unless the user's own function draws at random."""
        everything = list(range(len(output)))
        again = (self._run(batch, everything, seed) for seed in range(1, 9))
        if not any(_differ(other, output, self._tight, 0.01) for other in again):
            raise self._refusal(self._culprit(batch, len(output) - 1))
        if not self._may_be_random:
            raise ValueError(
                "The model's output is random even in eval mode, which would inflate the Fisher. "
                "Look for a call such as dropout(x) that lacks training=self.training."
            )

    def _culprit(self, batch: Any, last: int) -> str | None:
        """The first module whose output for the middle sample depends on its neighbours."""
        runs: list[list[tuple[str, Tensor]]] = []
        with contextlib.ExitStack() as stack:
            for name, module in self._model.named_modules():

                def record(module: nn.Module, _: Any, output: Any, name: str = name) -> None:
                    output = output[0] if isinstance(output, tuple) else output
                    if name and isinstance(output, Tensor) and output.shape[:1] == (3,):
                        runs[-1].append((f"{name} ({type(module).__name__})", output[1].clone()))

                stack.enter_context(module.register_forward_hook(record))
            for rows in [last, 0, last], [0, 0, 0]:
                runs.append([])
                self._run(batch, rows)
        pairs = ((name, a, b) for (name, a), (_, b) in zip(*runs) if a.shape == b.shape)
        return next((name for name, a, b in pairs if _differ(a, b, self._tight, 0.01)), None)

    def _refusal(self, culprit: str | None) -> ValueError:
        where = f" It first shows in the output of {culprit}." if culprit else ""
        return ValueError(
            "The samples of a batch affect each other, so none has a gradient of its own: a "
            f"sample's output changes with the rest of its batch.{where} Usual causes are "
            "BatchNorm with track_running_stats=False, a mean over the batch, and a layer that "
            "lacks batch_first=True. Remove the cause, or use batches of one sample."
        )


def _differ(a: Tensor, b: Tensor, tolerance: float, floor: float) -> bool:
    if not a.numel():
        return False
    a, b = (x.detach().float().nan_to_num(0, 0, 0) for x in (a, b))
    return bool(
        ((a - b).abs() > tolerance * (b.abs().clamp(max=100).max() + b.abs() + floor)).any()
    )

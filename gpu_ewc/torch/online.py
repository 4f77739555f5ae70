"""EWC on a PyTorch model, for a stream with no task boundaries."""

from typing import Any

from torch import Tensor, nn

from gpu_ewc import _backends
from gpu_ewc._arrays.buffers import Buffers
from gpu_ewc._state.running import Live, Running
from gpu_ewc._state.watch import Watch
from gpu_ewc.drift import DriftSignal
from gpu_ewc.torch._front import OnModel
from gpu_ewc.torch._stream import StreamProtector


class OnlineEWC(OnModel[StreamProtector]):
    """Streaming EWC on a model, whose anchor moves when the data changes.

    Attach it to the optimizer, and report each loss or error to `update`. The Fisher is a moving
    average of the squared training gradients. The anchor moves when the loss rises for good, or
    when the inputs of the model's first linear layer change.

    Parameters
    ----------
    model : torch.nn.Module
        Its trainable parameters are protected. They may be replaced, moved, grown or added.
    ewc_lambda, fisher_alpha, hold_fisher, backend
        As in `gpu_ewc.StreamingEWC`, but the Fisher is held by default.
    detector, snapshot_every
        As in `gpu_ewc.DriftMonitor`.
    hold_statistics : bool
        As in `EWC`. The statistics are those of the moment that the anchor is from.

    Raises
    ------
    TypeError, ValueError
        If a setting is out of range, or the model is sharded or has adapters.

    Examples
    --------
    >>> import torch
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

    def __init__(
        self,
        model: nn.Module,
        ewc_lambda: float,
        *,
        fisher_alpha: float = 0.99,
        hold_fisher: bool = True,
        hold_statistics: bool = True,
        detector: Any = None,
        snapshot_every: int = 50,
        backend: str | None = None,
    ) -> None:
        def make_watch(params: Buffers) -> Watch:
            _backends.summary(_backends.check_name(backend), params.library, params.layouts)
            running = Running(params, ewc_lambda, fisher_alpha, hold_fisher, backend)
            return Watch(running, detector, snapshot_every)

        self.internals = StreamProtector(model, ewc_lambda, hold_statistics, make_watch)

    def update(self, value: Tensor | float) -> DriftSignal:
        """Report how the latest step went. Under DDP the ranks' values are averaged.

        Parameters
        ----------
        value : Tensor or float
            The latest loss or error, without the penalty.

        Returns
        -------
        DriftSignal
            DRIFT if the anchor moved.

        Raises
        ------
        TypeError, ValueError
            If `value` is not one finite number, or a protected parameter has shrunk or vanished.
        ImportError
            If the detector is the default one, and river is not installed.
        """
        if isinstance(value, Tensor):
            if value.numel() != 1:
                raise ValueError(f"value must be one number, but has shape {tuple(value.shape)}.")
            value = value.detach()
        return self.internals.update(value)

    def consolidate(self) -> None:
        """Anchor at the current weights, for a task boundary that is known.

        Raises
        ------
        RuntimeError
            If the Fisher is all zeros, as it is before any step of an attached optimizer.
        ValueError
            If a weight is not finite, or the held Fisher would overflow.
        """
        self.internals.consolidate()

    def penalty(self) -> float:
        """The penalty's value, for logging.

        Returns
        -------
        float
            λ/2 · Σ F (θ − θ*)², or 0.0 with no anchor.

        Raises
        ------
        ValueError
            If a protected parameter has shrunk, vanished or been untied.
        """
        return self.internals.value()

    def _live(self) -> Live:
        self.internals.weights()
        return self.internals.running.live

    @property
    def fisher(self) -> dict[str, Tensor]:
        """The running F by name."""
        return self._live().fisher.by_key()

    @property
    def held_fisher(self) -> dict[str, Tensor] | None:
        """The F that the penalty uses, or None without `hold_fisher`."""
        return held.by_key() if (held := self._live().held) else None

    @property
    def anchor(self) -> dict[str, Tensor] | None:
        """θ* by name, or None until the first drift."""
        return live.anchor.by_key() if (live := self._live()).anchored else None

    @property
    def n_drifts(self) -> int:
        """How often a drift has moved the anchor."""
        return self.internals.monitor.counters.drifts

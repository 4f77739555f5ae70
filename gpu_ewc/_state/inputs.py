"""Whether the inputs have changed, which a gradual drift does without raising the loss.

The Fisher of a layer that reads the inputs, summed over its outputs, says how much each input
counts. Wrong labels and the learning rate hardly change these shares.
"""

import statistics
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from gpu_ewc import _settings

_REFERENCE = 4  # windows after an anchor, with which later ones are compared
_FAR, _NOISE = 0.025, 4.0  # a change is this large, and this many times the noise
_JUMP = 0.1  # from one window to the next
_NEIGHBOURS = 8  # distances between neighbouring windows, whose median is the noise
_REGIMES = 16  # earlier ones that are recognised when they return


def _distance(a: NDArray[Any], b: NDArray[Any]) -> float:
    """The squared Hellinger distance: 0 for equal shares, and 1 where no input counts in both."""
    return 1 - float(np.sqrt(a / a.sum()) @ np.sqrt(b / b.sum()))


class Inputs(NamedTuple):
    #: For each input: the running Fisher when the last window ended, what that window added to it,
    #: the sum of the reference windows' shares, and then that sum for each earlier regime.
    rows: NDArray[Any] | None = None
    windows: int = 0
    noise: tuple[float, ...] = ()
    #: For how many windows in a row the shares have been far from the reference.
    changed: int = 0
    loss: float = 0.0  # when the reference was begun

    def after(self, running: NDArray[Any], kept: float, loss: float) -> "Inputs":
        """The state at the end of a window, through which the running Fisher has `kept` so much."""
        if self.rows is None or self.rows.shape[1] != len(running):
            return Inputs(np.stack([running, 0 * running, 0 * running]))
        earlier, previous, reference, *regimes = self.rows
        added = np.maximum(running - kept * earlier, 0)
        if not added.sum() > 1e-4 * running.sum():  # What is left is rounding.
            return self._replace(rows=np.stack([running, *self.rows[1:]]), changed=0)
        noise = (*self.noise, _distance(added, previous))[-_NEIGHBOURS:] if self.windows else ()
        shares, windows, far = added / added.sum(), self.windows + 1, False
        # Learning shifts the shares too, as the errors come to depend on other inputs. So they are
        # compared only until the loss has halved, unless they have jumped by then.
        jumped = self.changed or (windows > _REFERENCE and noise[-1] > _JUMP)
        if not self.windows or (0 <= loss < self.loss / 2 and not jumped):
            return Inputs(np.stack([running, added, shares, *regimes]), 1, noise, 0, loss)
        if windows <= _REFERENCE:
            reference = reference + shares
        else:
            far = _distance(added, reference) > max(_FAR, _NOISE * statistics.median(noise))
        rows = np.stack([running, added, reference, *regimes])
        return Inputs(rows, windows, noise, self.changed + 1 if far else 0, self.loss)

    @property
    def is_repeat(self) -> bool:
        """Whether an earlier regime had the inputs that this one began with."""
        if self.rows is None or not self.windows:
            return False
        return any(_distance(self.rows[2], regime) < _FAR for regime in self.rows[3:])

    def restarted(self, running_restarts: bool) -> "Inputs":
        """The state after a new anchor."""
        if self.rows is None:
            return self
        running, _, reference, *regimes = self.rows
        regimes += [reference] if self.windows and not self.is_repeat else []
        blank = 0 * running
        return Inputs(
            np.stack([blank if running_restarts else running, blank, blank, *regimes[-_REGIMES:]])
        )

    def settings(self) -> dict[str, Any]:
        return {name: x for name, x in self._asdict().items() if name != "rows"}

    @classmethod
    def saved(cls, settings: Mapping[str, Any], rows: NDArray[Any]) -> "Inputs":
        if rows.ndim != 2 or len(rows) < 3:
            raise ValueError(
                f"its inputs have shape {rows.shape}, but must have three rows or more."
            )
        windows, changed = (_settings.count(x, settings[x]) for x in ("windows", "changed"))
        return cls(
            rows, windows, tuple(map(float, settings["noise"])), changed, float(settings["loss"])
        )

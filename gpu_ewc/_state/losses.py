"""Whether a loss has risen: the default detector, and the monitor's own test of its alarms."""

import bisect
import collections
import math
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

#: A loss is compared with this many windows before it. The short span serves a falling loss, and
#: the long one a rise that is small or slow.
SPANS = 4, 64
_SETTLED = 16  # windows of a regime, after which its learning curve no longer looks like a swing
_TRACE = 0.03  # of a peak
_RANKED = 1000


class RankedADWIN:
    """river's ADWIN on each value's percentile among the latest thousand.

    On the values themselves, its bound hides any change in a small loss, or after one huge one.
    """

    def __init__(self) -> None:
        self._latest, self._sorted = collections.deque[float](), list[float]()
        self.drift_detected = False

    @cached_property
    def _adwin(self) -> Any:
        try:
            from river.drift import ADWIN
        except ImportError:
            raise ImportError(
                'The default detector is river\'s: install the "drift" extra, or pass your own.'
            ) from None
        # It looks often, because a network recovers within tens of steps.
        return ADWIN(clock=4)

    def update(self, value: float) -> None:
        adwin, known = self._adwin, self._sorted
        below, up_to = bisect.bisect_left(known, value), bisect.bisect_right(known, value)
        adwin.update(50 * (below + up_to + 1) / (len(known) + 1))
        self.drift_detected = adwin.drift_detected
        known.insert(below, value)
        self._latest.append(value)
        if len(known) > _RANKED:
            del known[bisect.bisect_left(known, self._latest.popleft())]


def _median_ratio(numerators: NDArray[Any], denominators: NDArray[Any], default: float) -> float:
    known = denominators > 0
    return float(np.median(numerators[known] / denominators[known])) if known.any() else default


def _dependence(windows: NDArray[Any], usual: int) -> float:
    """How many of these values it takes to tell as much about their mean as an independent one."""
    length, variances = windows.shape[1], windows.var(1)
    # From neighbouring values: their mean squared difference is 2 (1 − ρ) variances.
    differ = _median_ratio(np.mean(np.diff(windows) ** 2, 1), variances, 2.0)
    near = max(1.0, 4 / max(differ, 1 / length) - 1)
    if usual < _SETTLED:
        return near
    # From neighbouring windows, which also show slow swings. Second differences leave out a steady
    # fall. Their median square is 0.455 · 6 variances, and so rough that its error is taken off.
    pooled = np.convolve(variances[-usual:], np.ones(3) / 3, "valid")
    far = _median_ratio(np.diff(windows[-usual:].mean(1), 2) ** 2, pooled, 0.0)
    return max(near, far * length / (0.455 * 6) - 32 / usual)


def _error(after: NDArray[Any], variance: float, count: int, dependence: float) -> float:
    """The standard error of the mean of `after`, less that of `count` earlier values."""
    # A higher loss often swings more. Past that, the variance is an outlier's or a steep fall's.
    now = float(after.var())
    swings = min(max(now, variance), 9 * variance)
    square = dependence * (swings / after.size + 1.2 * variance / count)
    # The values of a smooth loss are all alike, and yet their mean strays only so far.
    return math.sqrt(max(min(square, 20 * variance), now / after.size))


def excess(after: NDArray[Any], peak: float, before: NDArray[Any], usual: int) -> float:
    """By how many standard errors the values `after` a `peak` lie above the usual loss.

    `before` has a row for each earlier window, of which the last `usual` are of this regime.
    The extreme windows are left out, so that a burst in one of them does not hide a later rise.
    """
    dependence, scores = _dependence(before, usual), [0.0]
    for span in {min(span, usual) for span in SPANS}:
        earlier, trimmed = before[-span:], (span + 5) // 8
        level = float(np.sort(earlier.mean(1))[trimmed : span - trimmed].mean())
        variance = float(np.median(earlier.var(1))) + (1e-9 * level) ** 2
        rise = float(after.mean()) - level
        # A model takes a while to undo the damage of a burst, and that trace of it is no rise.
        if rise > max(0.0, min(_TRACE * (peak - level), 3 * math.sqrt(variance))):
            # The more the values resemble each other, the less is known about how much they do.
            doubt = min(9.0, dependence ** (0.24 + 0.5 / math.sqrt(span)))
            error = _error(after, variance, earlier.size, dependence * doubt)
            scores.append(rise / error if error else math.inf)
    return max(scores)

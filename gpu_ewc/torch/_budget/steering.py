"""From one measurement of the drift to the next λ."""

import dataclasses
import math
from collections.abc import Callable

#: The share of the budget that is aimed at. The rest is for the noise of training and measuring.
AIM = 0.75
#: How far λ may go from its first value.
_RISE, _FALL = 1e6, 1e-6
#: The most that log λ rises at a time.
_LEAP = 2.0
#: A mean over so many samples is taken at its word. One sample's drift is often off by 150%.
_ENOUGH = 32


def first_strength(budget: float, predictions: float) -> float:
    """For a curvature of one prediction, and samples that each make so many.

    The tokens of a text drift together, which the quadratic does not see, so they need more.
    """
    return min(2 * predictions, 40) / max(math.sqrt(budget), 5 * budget)


@dataclasses.dataclass
class Steering:
    """log λ follows a blend of two rules: one for measurements on many samples, and one for few."""

    first: float
    strength: float
    #: A running mean of the measurements, their number, and that of their samples.
    drift: float = 0.0
    count: int = 0
    samples: float = 0.0
    #: The sign of the latest error, times the number of measurements that it has lasted, or
    #: for an excess, that it has lasted without shrinking.
    streak: int = 0
    #: Whether the drift has ever been above the aim.
    binds: bool = False

    def update(
        self, drift: float, samples: float, budget: float, is_pinned: Callable[[], bool]
    ) -> bool:
        """Returns whether the budget is exceeded, and a higher λ would not mend that."""
        aim, before = AIM * budget, self.drift
        self.count, self.samples = self.count + 1, self.samples + samples
        self.drift += (drift - before) * samples / min(self.samples, max(_ENOUGH / 2, 2 * samples))
        sign = 1 if drift > aim else -1
        is_mending = aim < drift < 0.9 * before
        self.streak = self.streak + sign if self.streak * sign > 0 and not is_mending else sign
        self.binds |= self.drift > aim
        if self.streak > 3 and (self.strength >= _RISE * self.first or is_pinned()):
            return min(drift, self.drift) > budget
        trust = 1 if self._is_far_off(drift / aim, self.drift / aim) else min(1, samples / _ENOUGH)
        step = trust * self._quickly(drift / aim, before / aim, self.drift / aim)
        step += (1 - trust) * self._patiently(drift / aim, samples)
        strength = self.strength * math.exp(min(step, _LEAP))
        self.strength = min(max(strength, _FALL * self.first), _RISE * self.first)
        return False

    def _is_far_off(self, ratio: float, mean: float) -> bool:
        """Whether the error is so large and so lasting that even a few samples show it."""
        if self.streak > 2:
            return min(ratio, mean) > 2
        return self.streak < -1 and max(ratio, mean) < (0.125 if self.streak == -2 else 0.25)

    def _quickly(self, ratio: float, before: float, mean: float) -> float:
        """Proportional and integral control, for a drift that follows λ with a delay.

        The error adds up only while it is not already shrinking. Under Adam a λ that was far too
        high does lasting harm: its gradients enter the second moments, and slow all later steps.
        λ falls more slowly than it rises, or the two would chase each other.
        """
        is_first, haste = self.count == 1, 1.2 ** min(max(abs(self.streak) - 2, 0), 8)
        step = 0 if is_first else 1.25 * (_level(mean) - _level(before))
        if is_first or (ratio > 0.9 * before if ratio > 1 else 0.9 * ratio < before):
            error = ratio - 1 if ratio < 2 else 1 + math.log(min(ratio, 20) / 2)
            gain = max(0.3, 0.7 / math.sqrt(self.count)) * haste
            step += gain * (error if error > 0 else 0.7 * error)
        if not self.binds and max(ratio, mean) < 0.125:  # The first λ was far too high.
            return 2 * step
        return max(step, -0.27 * (haste if self.streak < 0 else 1))

    def _patiently(self, ratio: float, samples: float) -> float:
        """Stochastic approximation, for a drift that falls as 1/√λ.

        It is linear in the drift, most of which comes from rare samples.
        """
        if ratio < 1 and self.count <= 2:  # The weights are still on their way out.
            return 0
        share = samples / min(self.samples + 4, max(_ENOUGH, 2 * samples))
        return 2 * math.log1p(share * (min(ratio, 20) - 1))


def _level(ratio: float) -> float:
    return math.log(min(max(ratio, 0.6), 4))

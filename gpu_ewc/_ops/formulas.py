"""Every formula, for one element. `kernels/formulas.cuh` holds the same ones for CUDA.

The array-API backend calls these on whole arrays and Numba compiles them on scalars, so they use
arithmetic and the four primitives below only. Arithmetic with a literal would turn Numba's
float32 into float64.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from gpu_ewc._arrays.libraries import library_of

X = Any


def _namespace(x: X) -> Any:
    library = library_of(x)
    return library.xp if library else x.__array_namespace__()


def select(condition: X, if_true: X, if_false: X) -> X:
    return _namespace(if_true).where(condition, if_true, if_false)


def sqrt(x: X) -> X:
    return _namespace(x).sqrt(x)


def one(like: X) -> X:
    return 1.0


def smallest_normal(like: X) -> X:
    return float(_namespace(like).finfo(like.dtype).smallest_normal)


def pull(params: X, fisher: X, anchor: X, strength: X) -> X:
    """λ·F·(θ − θ*)."""
    return strength * fisher * (params - anchor)


def moving_average(fisher: X, gradients: X, alpha: X, beta: X) -> X:
    """α·F + β·g², or F where that is not finite."""
    average = alpha * fisher + beta * (gradients * gradients)
    zero = average - average  # NaN unless the average is finite
    # An unused weight's F would decay to a subnormal number and stay there, which many processors
    # multiply a hundred times more slowly. CUDA flushes these as well.
    return select(zero == zero, select(average < smallest_normal(average), zero, average), fisher)


def compensated(term: X, total: X, carry: X) -> X:
    """One step of Kahan's summation, which keeps a float32 sum accurate at any length."""
    term = term - carry
    new_total = total + term
    return new_total, (new_total - total) - term


def share(estimate: X, fisher: X) -> X:
    """F_new / (F + F_new), or 0 where both are 0."""
    total = fisher + estimate
    return select(total == 0, total, estimate / total)


def proximal(
    params: X, gradients: X, fisher: X, anchor: X, scale: X, strength: X, rate: X, decay: X
) -> X:
    """(g + wd·θ + λF(θ − θ*)) / (1 + lr·λF) − wd·θ, arranged to leave g alone where F is 0.

    `scale` is what the gradients are multiplied by: a loss scale, and −1 when maximising. `rate` is
    lr·λ. `strength` is λ, or 0 where g holds the penalty's gradient already.
    """
    stiffness = rate * fisher
    extra = pull(params, fisher, anchor, strength) - stiffness * decay * params
    return (gradients + scale * extra) / (one(stiffness) + stiffness)


def damping(strength: X, learning_rate: X) -> tuple[X, ...]:
    """The scalars of `proximal` for plain gradient descent."""
    return 1.0, strength, learning_rate * strength, 0.0


def adam(
    params: X, gradients: X, mean: X, square: X, shrink: X, w1: X, b2: X, w2: X, rate: X, eps: X
) -> X:
    """AdamW, with the bias corrections already in `rate` and `eps`."""
    mean = mean + w1 * (gradients - mean)
    square = b2 * square + w2 * (gradients * gradients)
    return params * shrink - rate * mean / (sqrt(square) + eps), mean, square


def unless_finite(values: X) -> X:
    """0, or NaN for a value that is not finite."""
    return values - values


def unless_fisher(values: X) -> X:
    """0, or something else for a value that is negative or not finite. No two of those cancel."""
    return select(values < 0, values, values - values)


HELPERS = (pull, moving_average, compensated, share, proximal, adam, unless_finite, unless_fisher)


class Formula(NamedTuple):
    """An operation on arrays of one shape.

    `function` takes one value of each of `columns`, then the scalars. It returns the new values
    of the columns in `writes` and then, if the formula `sums`, one term of a float64 sum.
    """

    name: str
    function: Callable[..., Any]
    columns: tuple[str, ...]
    writes: tuple[int, ...]
    scalars: tuple[str, ...]
    sums: bool = False
    #: Whether it has a sum that is 0 unless a value is unfit, in the arrays' own precision.
    checks: bool = False
    #: Whether it needs the registers of a division, so that fewer blocks fit on a multiprocessor.
    divides: bool = False
    #: Whether one CuPy array runs through `cupy.ElementwiseKernel`.
    elementwise: bool = False
    #: Columns that are checked as if they were written, because a later step will write them.
    reserves: tuple[str, ...] = ()
    #: Whether the written columns are our own, and may be the very arrays that are read.
    into_own: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        return _named, (self.name,)


FORMULAS: dict[str, Formula] = {}


def _named(name: str) -> Formula:
    return FORMULAS[name]


def _formula(arrays: int, *writes: str, **traits: Any) -> Callable[[Callable[..., Any]], Formula]:
    def declare(function: Callable[..., Any]) -> Formula:
        name, names = function.__name__, tuple(inspect.signature(function).parameters)
        written = tuple(map(names.index, writes))
        traits.setdefault("sums", traits.get("checks", False))
        FORMULAS[name] = Formula(name, function, names[:arrays], written, names[arrays:], **traits)
        return FORMULAS[name]

    return declare


@_formula(4, "fisher", elementwise=True, reserves=("gradients",))
def fisher_step(params: X, gradients: X, fisher: X, anchor: X, strength: X, alpha: X, beta: X) -> X:
    return (moving_average(fisher, gradients, alpha, beta),)


@_formula(4, "gradients", "fisher", elementwise=True)
def streaming_step(
    params: X, gradients: X, fisher: X, anchor: X, strength: X, alpha: X, beta: X
) -> X:
    fisher = moving_average(fisher, gradients, alpha, beta)
    return gradients + pull(params, fisher, anchor, strength), fisher


@_formula(5, "gradients", "fisher", elementwise=True)
def held_step(
    params: X, gradients: X, fisher: X, anchor: X, held: X, strength: X, alpha: X, beta: X
) -> X:
    fisher = moving_average(fisher, gradients, alpha, beta)
    return gradients + pull(params, held, anchor, strength), fisher


@_formula(4, "gradients")
def add_gradient(params: X, gradients: X, fisher: X, anchor: X, strength: X) -> X:
    return (gradients + pull(params, fisher, anchor, strength),)


@_formula(4, "gradients", divides=True)
def add_proximal(
    params: X, gradients: X, fisher: X, anchor: X, scale: X, strength: X, rate: X, decay: X
) -> X:
    return (proximal(params, gradients, fisher, anchor, scale, strength, rate, decay),)


@_formula(4, "gradients", divides=True)
def redamp(params: X, gradients: X, fisher: X, anchor: X, before: X, after: X) -> X:
    """What `proximal` gave at lr·λ = `before`, as it would have been at `after`."""
    return (gradients * ((one(fisher) + before * fisher) / (one(fisher) + after * fisher)),)


# fmt: off
@_formula(4, "gradients", "fisher", divides=True)
def streaming_proximal(params: X, gradients: X, fisher: X, anchor: X,
                       scale: X, strength: X, rate: X, decay: X, alpha: X, beta: X) -> X:
    fisher = moving_average(fisher, gradients, alpha, beta)
    return proximal(params, gradients, fisher, anchor, scale, strength, rate, decay), fisher


@_formula(5, "gradients", "fisher", divides=True)
def held_proximal(params: X, gradients: X, fisher: X, anchor: X, held: X,
                  scale: X, strength: X, rate: X, decay: X, alpha: X, beta: X) -> X:
    fisher = moving_average(fisher, gradients, alpha, beta)
    return proximal(params, gradients, held, anchor, scale, strength, rate, decay), fisher


@_formula(4, "params", "mean", "square", divides=True)
def adamw(params: X, gradients: X, mean: X, square: X,
          sign: X, shrink: X, w1: X, b2: X, w2: X, rate: X, eps: X) -> X:
    return adam(params, sign * gradients, mean, square, shrink, w1, b2, w2, rate, eps)


@_formula(6, "params", "mean", "square", divides=True)
def protected_adamw(params: X, gradients: X, mean: X, square: X, fisher: X, anchor: X,
                    sign: X, shrink: X, w1: X, b2: X, w2: X, rate: X, eps: X, strength: X) -> X:
    gradients = sign * gradients + pull(params, fisher, anchor, strength)
    return adam(params, gradients, mean, square, shrink, w1, b2, w2, rate, eps)
# fmt: on


@_formula(3, "params")
def gradient_in_place(params: X, fisher: X, anchor: X, strength: X) -> X:
    return (pull(params, fisher, anchor, strength),)


@_formula(4, "result")
def gradient(params: X, result: X, fisher: X, anchor: X, strength: X) -> X:
    return (pull(params, fisher, anchor, strength),)


@_formula(3, sums=True)
def penalty(params: X, fisher: X, anchor: X) -> X:
    distance = params - anchor
    return (fisher * distance * distance,)


@_formula(3, sums=True)
def squared_distance(params: X, fisher: X, anchor: X) -> X:
    return ((params - anchor) * (params - anchor),)


@_formula(3, sums=True)
def importance(params: X, fisher: X, anchor: X) -> X:
    return (fisher,)


# A running mean of squares. `weight` is the new samples' share of all that it covers.


@_formula(2, "mean", checks=True, into_own=True)
def first_square(a: X, mean: X) -> X:
    return a * a, unless_finite(a * a)


@_formula(2, "mean", checks=True, into_own=True)
def next_square(a: X, mean: X, weight: X) -> X:
    mean = mean + weight * (a * a - mean)
    return mean, unless_finite(mean)


@_formula(5, "mean", checks=True, into_own=True)
def first_four_squares(a: X, b: X, c: X, d: X, mean: X, quarter: X) -> X:
    mean = quarter * ((a * a + b * b) + (c * c + d * d))
    return mean, unless_finite(mean)


@_formula(5, "mean", checks=True, into_own=True)
def next_four_squares(a: X, b: X, c: X, d: X, mean: X, quarter: X, weight: X) -> X:
    mean = mean + weight * (quarter * ((a * a + b * b) + (c * c + d * d)) - mean)
    return mean, unless_finite(mean)


@_formula(3, "mean", "carry", into_own=True)
def join_means(recent: X, mean: X, carry: X, weight: X) -> X:
    return compensated(weight * (recent - mean), mean, carry)


@_formula(1, "values", checks=True, into_own=True)
def scale(values: X, multiplier: X) -> X:
    return values * multiplier, unless_finite(values * multiplier)


@_formula(2, "new_anchor", checks=True, into_own=True)
def copy_anchor(weights: X, new_anchor: X) -> X:
    return weights, unless_finite(weights)


@_formula(4, "new_fisher", "new_anchor", checks=True, into_own=True)
def first_task(estimate: X, weights: X, new_fisher: X, new_anchor: X) -> X:
    return estimate, weights, unless_fisher(estimate) + unless_finite(weights)


@_formula(5, "new_fisher", "new_anchor", checks=True, into_own=True)
def online_task(estimate: X, weights: X, new_fisher: X, new_anchor: X, fisher: X, decay: X) -> X:
    total = decay * fisher + estimate
    return total, weights, unless_fisher(estimate) + unless_finite(weights) + unless_finite(total)


@_formula(6, "new_fisher", "new_anchor", checks=True, into_own=True, divides=True)
def separate_task(estimate: X, weights: X, new_fisher: X, new_anchor: X, fisher: X, anchor: X) -> X:
    total, w = fisher + estimate, share(estimate, fisher)
    mean = select(w == 1, weights, anchor + w * (weights - anchor))
    return total, mean, unless_fisher(estimate) + unless_finite(mean) + unless_finite(total)


@_formula(4, sums=True, divides=True)
def separate_constant(estimate: X, weights: X, fisher: X, anchor: X) -> X:
    """What is left over when two quadratics are written as one."""
    distance = weights - anchor
    return (fisher * share(estimate, fisher) * distance * distance,)


@_formula(2, "fisher", "held", into_own=True)
def hold(fisher: X, held: X, decay: X, weight: X) -> X:
    """Move a running Fisher into the held one. A second time changes nothing.

    A weight that the running one has not used keeps all that is held for it.
    """
    return fisher - fisher, select(fisher == 0, held, decay * held + weight * fisher)


@_formula(2, checks=True)
def check_hold(fisher: X, held: X) -> X:
    return (unless_finite(held + fisher),)


@_formula(1, checks=True)
def check_fisher(values: X) -> X:
    return (unless_fisher(values),)


@_formula(1, checks=True)
def check_finite(values: X) -> X:
    return (unless_finite(values),)

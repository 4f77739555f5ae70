"""What a pass requires of its arrays' layouts."""

import functools
from collections.abc import Sequence

from gpu_ewc._arrays.libraries import Layout, wide
from gpu_ewc._arrays.overlap import overlaps_itself


def fits(inner: Sequence[int], outer: Sequence[int]) -> bool:
    """Whether the shape `inner` is a leading corner of the shape `outer`."""
    return len(inner) == len(outer) and all(a <= b for a, b in zip(inner, outer))


def _shape_problem(shape: tuple[int, ...], expected: tuple[int, ...], grow: bool) -> str | None:
    if shape == expected or (grow and fits(expected, shape)):
        return None
    if grow:
        return (
            f"has shape {shape} but was consolidated with {expected}. "
            "A parameter may grow along its axes, but not shrink."
        )
    return (
        f"has shape {shape} but the parameter has {expected}. "
        "Pass each array in its parameter's shape: nothing is broadcast."
    )


def require_shape(name: str, shape: tuple[int, ...], expected: tuple[int, ...], grow: bool) -> None:
    if problem := _shape_problem(shape, expected, grow):
        raise ValueError(f"{name} {problem}")


@functools.lru_cache(maxsize=4096)
def row_problem(
    layouts: tuple[Layout, ...],
    state: Layout,
    changed: tuple[bool, ...],
    grow: bool,
    same_precision: bool,
) -> tuple[int, type[Exception], str] | None:
    """The first of one parameter's arrays that does not suit its `state`, and what is wrong."""
    for k, layout in enumerate(layouts):
        expected = layouts[0].shape if k else state.shape
        if problem := _shape_problem(layout.shape, expected, grow and not k):
            return k, ValueError, problem
        if layout.device != state.device:
            return k, ValueError, f"is on {layout.device} but must be on {state.device}."
        if same_precision and not k and wide(layout.dtype, state.dtype) != state.dtype:
            advice = "Construct the object from parameters of this dtype."
            return (
                k,
                TypeError,
                f"has dtype {layout.dtype} but the state is {state.dtype}. {advice}",
            )
        if changed[k] and not layout.writable:
            return k, ValueError, "is read-only, but must be writable: it changes in place."
        if changed[k] and overlaps_itself(layout):
            problem = (
                f"overlaps itself (shape {layout.shape}, strides {layout.strides}), "
                "but each element needs its own memory: it changes in place. Pass a copy."
            )
            return k, ValueError, problem
    return None

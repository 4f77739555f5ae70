"""Numba's dispatcher and its code-generation helpers."""

import contextlib
from collections.abc import Callable
from typing import Any

import numba
from numba.core.cgutils import alloca_once_value, for_range, gep, unpack_tuple
from numba.core.cgutils import get_or_insert_function as declared

__all__ = [
    "alloca_once_value",
    "array_data",
    "callee",
    "compiled",
    "declared",
    "for_range",
    "gep",
    "unpack_tuple",
]


def compiled(kernel: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """The native function itself, which skips the dispatcher's look at the arguments' types."""
    dispatcher = numba.njit(kernel, nogil=True, error_model="numpy")
    with contextlib.suppress(RuntimeError):  # No cache folder is writable.
        dispatcher.enable_caching()
    return dispatcher.compile(arguments)


def array_data(context: Any, builder: Any, array_type: Any, array: Any) -> Any:
    """In an intrinsic, the pointer to an array's elements."""
    return context.make_array(array_type)(context, builder, array).data


def callee(context: Any, function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """In an intrinsic, `call(builder, values)` for a jitable function on these types."""
    typed = context.typing_context.resolve_value_type(function)
    return context.get_function(typed, typed.get_call_type(context.typing_context, arguments, {}))

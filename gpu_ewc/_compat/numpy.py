"""NumPy's array struct."""

import ctypes
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

_word_at, _HEADER = ctypes.c_size_t.from_address, object.__basicsize__


def addresses_from_struct(arrays: Sequence[Any]) -> list[int]:
    """The data pointer is an array's first field. This takes an eighth of the public way's time."""
    return [_word_at(id(array) + _HEADER).value for array in arrays]


def public_addresses(arrays: Sequence[Any]) -> list[int]:
    return [array.ctypes.data for array in arrays]


def _struct_is_as_expected() -> bool:
    whole = np.zeros(4)
    probes = whole, whole[1:], whole[::-1]
    is_address = sys.implementation.name == "cpython"  # what `id` returns
    return is_address and addresses_from_struct(probes) == public_addresses(probes)


#: The address of each NumPy array's first element.
addresses = addresses_from_struct if _struct_is_as_expected() else public_addresses

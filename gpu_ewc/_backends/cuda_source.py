"""The CUDA source of each kernel variant, assembled from the files in `kernels/`."""

import functools
import re
from pathlib import Path

from gpu_ewc._arrays.libraries import ITEMSIZE, wide
from gpu_ewc._backends import Variant

THREADS = 256
CHUNK = 4096  # elements that one block takes at a time
AXES = 32
OPTIONS = ("--std=c++17",)
# Every driver takes 4,096 bytes of arguments. The rest is for the scalars and three more words.
_TABLE_BYTES = 3968

_PACKAGE = Path(__file__).parents[1]
FOLDER = _PACKAGE / "_kernels" if (_PACKAGE / "_kernels").is_dir() else _PACKAGE.parent / "kernels"


@functools.cache
def _read(name: str) -> str:
    # CuPy's cache is keyed on the source text, and would miss a change to an included file.
    text = (FOLDER / name).read_text(encoding="utf-8")
    return re.sub(r'#include "(.+)"', lambda match: _read(match[1]), text)


def _source(name: str, **macros: object) -> str:
    return "".join(f"#define EWC_{key} {value}\n" for key, value in macros.items()) + _read(name)


def width(*dtypes: str) -> int:
    """The elements that each thread takes, so that every array is read 16 bytes at a time."""
    return 16 // min(map(ITEMSIZE.__getitem__, dtypes))


def table_rows(variant: Variant) -> int:
    return _TABLE_BYTES // (8 * (2 + len(variant.dtypes)))


def work(variant: Variant) -> str:
    """The dtype of the arithmetic. The terms of a sum are not float64 unless the arrays are."""
    return wide(*variant.dtypes) if variant.formula.sums else variant.work


def scalar_count(variant: Variant) -> int:
    return max(1, len(variant.formula.scalars))


def _formula_macros(variant: Variant) -> dict[str, object]:
    formula = variant.formula
    columns = [f"X({k}, {d}, {int(k in formula.writes)})" for k, d in enumerate(variant.dtypes)]
    arguments = [f"x[{k}]" for k in range(len(columns))]
    arguments += [f"s[{k}]" for k in range(len(formula.scalars))]
    return {
        "WORK": work(variant),
        "COLUMNS(X)": " ".join(columns),
        "APPLY(x, s)": f"{formula.name}({', '.join(arguments)})",
        "COLUMN_COUNT": len(columns),
        "SUMS": int(formula.sums),
        "CHECKS": int(formula.checks),
        "WIDTH": width(*variant.dtypes),
    }


def tensors(variant: Variant) -> str:
    sizes = {"ROWS": table_rows(variant), "SCALARS": scalar_count(variant), "AXES": AXES}
    # Formulas that divide need more than the 64 registers that four resident blocks allow.
    sizes["RESIDENT"] = 3 if variant.formula.divides else 4
    return _source("tensors.cu", **_formula_macros(variant), **sizes, THREADS=THREADS, CHUNK=CHUNK)


def batch(source: str, target: str, columns: int) -> str:
    return _source(
        "batch.cu", SOURCE=source, TARGET=target, WIDTH=columns, THREADS=THREADS, AXES=AXES
    )


def elementwise(variant: Variant, packed: bool) -> dict[str, str]:
    """The arguments of `cupy.ElementwiseKernel`: read arrays, scalars, count, written arrays.

    CuPy hands a kernel one element at a time, and follows strides. A `packed` kernel takes raw
    arrays instead, and 16 bytes of each at a time.
    """
    formula = variant.formula
    raw, first = ("raw ", "[0]") if packed else ("", "")
    arrays = [f"{raw}{letter} {column}" for letter, column in zip("ABCDEFGH", formula.columns)]
    inputs = [array for k, array in enumerate(arrays) if k not in formula.writes]
    inputs += [f"{variant.work} {scalar}" for scalar in formula.scalars]
    visit = "visit_pack(data, i * EWC_WIDTH, count," if packed else "visit<1>(data, 0,"
    return {
        "in_params": ", ".join([*inputs, "int64 count"]),
        "out_params": ", ".join(arrays[k] for k in formula.writes),
        "operation": (
            f"char* const data[] = {{{', '.join(f'(char*)&{c}{first}' for c in formula.columns)}}};"
            f"const ewc::Work scalars[] = {{{', '.join(formula.scalars) or 0}}};"
            f"ewc::{visit} scalars)"
        ),
        "name": f"ewc_{formula.name}",
        "preamble": _source("visit.cuh", **_formula_macros(variant)),
    }

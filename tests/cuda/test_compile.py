"""Every kernel compiles for real GPUs, loads 16 bytes at a time and keeps to its registers."""

import re

import pytest

from gpu_ewc._arrays.libraries import ITEMSIZE, wide
from gpu_ewc._backends import Variant, cuda_source
from gpu_ewc._ops.formulas import FORMULAS

pytest.importorskip("cupy")
pytest.importorskip("cuda.bindings")

from . import nvrtc

FISHERS = {"fisher", "held", "estimate", "new_fisher", "recent", "mean", "carry"}
#: Parameters, gradients, consolidated Fisher and anchor.
MODELS = [
    *((dtype, dtype, wide(dtype), dtype) for dtype in ITEMSIZE),
    ("float32", "bfloat16", "float32", "float32"),
    ("bfloat16", "bfloat16", "bfloat16", "bfloat16"),
    ("bfloat16", "float32", "float32", "float32"),
]


def variants():
    for formula in FORMULAS.values():
        for params, gradients, fisher, anchor in MODELS:
            dtypes = dict.fromkeys(FISHERS, wide(params)) | {
                "gradients": gradients,
                "anchor": anchor,
            }
            if "alpha" not in formula.scalars and "held" not in formula.columns:
                dtypes["fisher"] = fisher
            if "square" in formula.columns:  # AdamW's moments are like the parameters.
                dtypes["mean"] = params
            yield Variant(formula, tuple(dtypes.get(column, params) for column in formula.columns))


VARIANTS = list(dict.fromkeys(variants()))
each_arch = pytest.mark.parametrize(
    "arch", [pytest.param("sm_80", marks=pytest.mark.slow), "sm_90"]
)


def name(variant):
    return "-".join([variant.formula.name, *variant.dtypes])


def assert_no_spills(compiled, kernels):
    reports = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+)", compiled.log)
    assert reports == [("0", "0", "0")] * kernels, compiled.log


def wide_accesses(compiled, instruction):
    return len(re.findall(rf"{instruction}\.global\S*\.(v4\.[buf]32|v2\.[buf]64)", compiled.ptx))


def assert_wide(compiled, variant):
    words = [cuda_source.width(*variant.dtypes) * ITEMSIZE[d] // 16 for d in variant.dtypes]
    unread = {"fisher_step": ("params", "anchor"), "importance": ("params", "anchor")}
    unread |= {"gradient": ("result",), "squared_distance": ("fisher",)}
    unread["redamp"] = "params", "anchor"
    unread |= dict.fromkeys(["first_square", "first_four_squares"], ("mean",))
    skipped = *unread.get(variant.formula.name, ()), "new_fisher", "new_anchor"
    loads = sum(n for n, column in zip(words, variant.formula.columns) if column not in skipped)
    stores = sum(words[k] for k in variant.formula.writes)
    actual = wide_accesses(compiled, "ld"), wide_accesses(compiled, "st")
    assert actual in [(loads, stores), (2 * loads, 2 * stores)]  # The compiler may clone the loop.


def test_a_sum_of_float32_widens_once_for_each_pack():
    variant = Variant(FORMULAS["penalty"], ("float32",) * 3)
    ptx = nvrtc.compile_source(cuda_source.tensors(variant), "sm_86").ptx
    blocks = re.split(r"\$L__BB\w+:|\bbra\b", ptx)
    (packed,) = (block for block in blocks if "ld.global" in block and ".v4." in block)
    assert ".f32" in packed and len(re.findall(r"^\s*(?!mov)\S*\.f64", packed, re.M)) <= 2


@each_arch
@pytest.mark.parametrize("variant", VARIANTS, ids=name)
def test_many_tensors(variant, arch):
    compiled = nvrtc.compile_source(cuda_source.tensors(variant), arch)
    assert_no_spills(compiled, kernels=2)
    assert_wide(compiled, variant)


@each_arch
@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("variant", [v for v in VARIANTS if v.formula.elementwise], ids=name)
def test_elementwise(variant, packed, arch):
    compiled = nvrtc.compile_source(nvrtc.elementwise_source(variant, packed), arch)
    assert_no_spills(compiled, kernels=1)
    if packed:
        assert_wide(compiled, variant)


@each_arch
@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("dtype", ITEMSIZE)
def test_batch(dtype, packed, arch):
    width = cuda_source.width(dtype) if packed else 1
    compiled = nvrtc.compile_source(cuda_source.batch(dtype, wide(dtype), width), arch)
    assert_no_spills(compiled, kernels=1)
    assert (wide_accesses(compiled, "ld") >= 4) == packed

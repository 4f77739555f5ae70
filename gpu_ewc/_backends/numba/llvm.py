"""What Numba lacks: typed access to raw addresses, 16-bit floats and an atomic counter."""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, overload, register_jitable

from gpu_ewc._backends import Variant
from gpu_ewc._compat import numba as compat
from gpu_ewc._ops import formulas

_I16, _I32, _F32 = ir.IntType(16), ir.IntType(32), ir.FloatType()
_STORED = {"float16": ir.HalfType(), "bfloat16": _I16, "float32": _F32, "float64": ir.DoubleType()}
# Division by zero gives inf or NaN, as in NumPy. An exception path would stop vectorisation.
_OPTIONS = {"error_model": "numpy", "forceinline": True}
_jitable = register_jitable(**_OPTIONS)

for _function in (*formulas.HELPERS, *(each.function for each in formulas.FORMULAS.values())):
    _jitable(_function)


def _primitive(function: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    return overload(function, jit_options=_OPTIONS, strict=False)  # type: ignore[no-any-return]


def _returning(value: Any) -> Callable[[Any], Any]:
    return lambda like: value


_primitive(formulas.select)(lambda c, a, b: lambda c, a, b: a if c else b)
_primitive(formulas.sqrt)(lambda x: lambda x: np.sqrt(x))
_primitive(formulas.one)(lambda like: _returning(np.dtype(like.name).type(1)))
_primitive(formulas.smallest_normal)(lambda like: _returning(np.finfo(like.name).smallest_normal))


def encode(variant: Variant) -> str:
    """A variant as a string, which Numba can hold as a constant and use in a cache key."""
    return "-".join((variant.formula.name, *variant.dtypes))


def _decode(text: str) -> Variant:
    name, *dtypes = text.split("-")
    return Variant(formulas.FORMULAS[name], tuple(dtypes))


def _convert(builder: Any, value: Any, target: Any) -> Any:
    if value.type == target:
        return value
    widens = target == ir.DoubleType() or value.type == ir.HalfType()
    return builder.fpext(value, target) if widens else builder.fptrunc(value, target)


def _widen(builder: Any, stored: Any, work: Any) -> Any:
    if stored.type == _I16:
        stored = builder.bitcast(builder.shl(builder.zext(stored, _I32), _I32(16)), _F32)
    return _convert(builder, stored, work)


def _narrow(builder: Any, value: Any, stored: Any) -> Any:
    if stored == ir.HalfType():
        value = _convert(builder, value, _F32)
    if stored != _I16:
        return _convert(builder, value, stored)
    # bfloat16, to nearest and ties to even. The carry could turn a NaN into a number.
    value = _convert(builder, value, _F32)
    bits = builder.bitcast(value, _I32)
    odd = builder.and_(builder.lshr(bits, _I32(16)), _I32(1))
    rounded = builder.add(bits, builder.add(odd, _I32(0x7FFF)))
    bits = builder.select(builder.fcmp_unordered("uno", value, value), _I32(0x7FC00000), rounded)
    return builder.trunc(builder.lshr(bits, _I32(16)), _I16)


def _element(builder: Any, dtype: str, address: Any, index: Any) -> Any:
    pointer = builder.inttoptr(address, _STORED[dtype].as_pointer())
    return builder.gep(pointer, [index], inbounds=True)


def _alias_tags(module: Any, count: int) -> list[Any]:
    """Tags that tell LLVM that no written element is another one's input."""
    root, zero = module.add_metadata(["gpu_ewc"]), ir.IntType(64)(0)
    kinds = [module.add_metadata([f"column {k}", root, zero]) for k in range(count)]
    return [module.add_metadata([kind, kind, zero]) for kind in kinds]


def _sweep(_: Any, name: Any, addresses: Any, steps: Any, length: Any, scalars: Any) -> Any:
    """Apply a variant to `length` elements, and return their sum if the formula is one.

    Column k starts at `addresses[k]` and advances by `steps[k]` bytes, or is packed where `steps`
    is None.
    """
    variant = _decode(name.literal_value)
    formula, work = variant.formula, getattr(types, variant.work)
    inputs = (work,) * (len(formula.columns) + len(formula.scalars))

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def items(position: int) -> list[Any]:
            data = compat.array_data(
                context, builder, signature.args[position], arguments[position]
            )
            return [builder.load(compat.gep(builder, data, k)) for k in range(len(variant.dtypes))]

        starts, strides = items(1), None if steps is types.none else items(2)
        float_type, tags = _STORED[variant.work], _alias_tags(builder.module, len(starts))
        given = compat.unpack_tuple(builder, arguments[4], len(formula.scalars))
        constants = [_convert(builder, scalar, float_type) for scalar in given]
        call = compat.callee(context, formula.function, inputs)
        total = compat.alloca_once_value(builder, float_type(0))
        with compat.for_range(builder, arguments[3]) as loop:
            pointers, values = [], []
            for k, dtype in enumerate(variant.dtypes):
                address, index = starts[k], loop.index
                if strides:
                    address = builder.add(address, builder.mul(index, strides[k]))
                    index = index.type(0)
                pointers.append(_element(builder, dtype, address, index))
                stored = builder.load(pointers[k], align=1)
                stored.set_metadata("tbaa", tags[k])
                values.append(_widen(builder, stored, float_type))
            results = call(builder, values + constants)
            if formula.sums:
                term = builder.extract_value(results, len(formula.writes))
                builder.store(builder.fadd(builder.load(total), term, flags=["reassoc"]), total)
            for position, k in enumerate(formula.writes):
                value = builder.extract_value(results, position)
                value = _narrow(builder, value, _STORED[variant.dtypes[k]])
                builder.store(value, pointers[k], align=1).set_metadata("tbaa", tags[k])
        return _convert(builder, builder.load(total), ir.DoubleType())

    return types.float64(name, addresses, steps, types.int64, scalars), generate


def _read(_: Any, name: Any, address: Any, index: Any) -> Any:
    """Element `index` of the array of dtype `name` at `address`, as at least a float32."""
    dtype = name.literal_value
    work = "float64" if dtype == "float64" else "float32"

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        stored = builder.load(_element(builder, dtype, *arguments[1:]), align=1)
        return _widen(builder, stored, _STORED[work])

    return getattr(types, work)(name, types.int64, types.int64), generate


def _write(_: Any, name: Any, address: Any, index: Any, value: Any) -> Any:
    """The inverse of `read`, for float32 and float64. Returns the value as it was stored."""
    dtype = name.literal_value

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[3], _element(builder, dtype, *arguments[1:3]), align=1)
        return arguments[3]

    stored = getattr(types, dtype)
    return stored(name, types.int64, types.int64, stored), generate


def _claim(_: Any, counter: Any) -> Any:
    """Add one to `counter[0]` atomically, and return what it held."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = compat.array_data(context, builder, counter, arguments[0])
        return builder.atomic_rmw("add", data, ir.IntType(64)(1), "monotonic")

    return types.int64(counter), generate


sweep, read, write, claim = map(intrinsic(prefer_literal=True), (_sweep, _read, _write, _claim))

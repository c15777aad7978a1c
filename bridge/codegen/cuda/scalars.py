"""Spells each elementwise operation in C++. `prelude.cuh` names the types as `DType` does."""

import math
import struct

from paddle_bridge.codegen import halves
from paddle_bridge.ir import DType

_OPERATORS = {
    "add": "+",
    "subtract": "-",
    "multiply": "*",
    "divide": "/",
    "bit_and": "&",
    "bit_or": "|",
    "bit_xor": "^",
    "shift_left": "<<",
    "shift_right": ">>",
    "equal": "==",
    "not_equal": "!=",
    "less": "<",
    "less_equal": "<=",
}
_MAY_OVERFLOW = {"add", "subtract", "multiply", "shift_left"}
_IN_PRELUDE = {"maximum", "minimum", "floor_divide"}
_LIBM_NAMES = {"absolute": "fabs", "round_even": "rint", "power": "pow"}


def literal(value: float, dtype: DType) -> str:
    if dtype.is_half:
        return f"{dtype}({halves.bits_of(value, dtype)})"
    if not dtype.is_float:  # the lowest integer has no literal of its own
        return f"{dtype}({int(value)})" if value > -(2**63) else f"int64({int(value) + 1} - 1)"
    if math.isfinite(value):
        return f"{dtype}({float(value)!r})"
    return f"{dtype}(__uint_as_float(0x{struct.pack('>f', value).hex()}))"


def cast(x: str, old: DType, new: DType) -> str:
    if old.is_float and new.is_integer and not (new.is_signed and new.itemsize >= 4):
        x = f"int64({x})"  # and then wrap, as on the CPU, where a GPU would saturate
    return f"{new}({x})"


def apply(op: str, dtype: DType, x: str, *others: str) -> str:
    """Returns the C++ expression for `op`. `dtype` is that of the first operand."""
    if op in _MAY_OVERFLOW and dtype.is_integer:  # only unsigned arithmetic is sure to wrap
        unsigned = "uint64" if dtype.itemsize == 8 else "uint32"
        return f"{dtype}({unsigned}({x}) {_OPERATORS[op]} {unsigned}({others[0]}))"
    if op in _OPERATORS:
        return f"{x} {_OPERATORS[op]} {others[0]}"
    arguments = ", ".join((x, *others))
    match op:
        case _ if op in _IN_PRELUDE:
            return f"{op}<{dtype}>({arguments})"
        case "select":
            return f"{x} ? {others[0]} : {others[1]}"
        case "bitcast" if dtype.itemsize == 2:
            return x
        case "bitcast":
            return f"__float_as_uint({x})" if dtype.is_float else f"__uint_as_float({x})"
        case "invert":
            return f"!{x}" if dtype is DType.bool else f"~{x}"
        case "negate":
            return f"-{x}" if dtype.is_float else apply("subtract", dtype, "0", x)
        case "absolute" if dtype.is_integer:
            return apply("maximum", dtype, x, apply("negate", dtype, x)) if dtype.is_signed else x
    assert dtype.is_float, f"CUDA has no {op} of {dtype}"
    return f"{_LIBM_NAMES.get(op, op)}{'f' * (dtype is DType.float32)}({arguments})"

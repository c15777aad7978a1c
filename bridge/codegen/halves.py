"""Converts between float32 and the 16-bit floats with integer arithmetic, for any processor.

Rounding is to the nearest, with ties to even. No step reads or makes a float32 denormal, so the
floating-point mode does not matter.
"""

from paddle_bridge.ir import DType

from .expr import Expr, apply, bitcast, cast, select

_INFINITY, _SIGN = 0x7F800000, 0x8000
# These describe float16: the bits that it lacks, and some of its numbers as bit patterns.
_DROPPED_BITS, _REBIAS = 13, (127 - 15) << 23
_SMALLEST_NORMAL, _HALF_INFINITY, _HALF_NAN = 0x0400, 0x7C00, 0x7E00


def bits_of(value: float, dtype: DType) -> int:
    """Returns the bit pattern of a number in a 16-bit float type."""
    return int(dtype.array(value).view("uint16"))


def converted(x: Expr, dtype: DType) -> Expr:
    """Returns a cast from or to a 16-bit float, as simpler steps. All go by way of float32."""
    if DType.float32 not in (x.dtype, dtype):
        return cast(cast(x, DType.float32), dtype)
    if dtype.is_half:
        bits = _to_bfloat16(x) if dtype is DType.bfloat16 else _to_float16(x)
        return bitcast(cast(bits, DType.uint16), dtype)
    bits = cast(bitcast(x, DType.uint16), DType.uint32)
    wide = _shifted_left(bits, 16) if x.dtype is DType.bfloat16 else _from_float16(bits)
    return bitcast(wide, dtype)


def _shifted_left(bits: Expr, count: int) -> Expr:
    return apply("multiply", bits, 1 << count)


def _rounded_off(bits: Expr, count: int) -> Expr:
    """Drops the `count` lowest bits. A carry out of the mantissa rightly raises the exponent."""
    is_odd = apply("bit_and", apply("shift_right", bits, count), 1)
    raised = apply("add", apply("add", bits, (1 << (count - 1)) - 1), is_odd)
    return apply("shift_right", raised, count)


def _to_bfloat16(x: Expr) -> Expr:
    return select(apply("not_equal", x, x), 0x7FC0, _rounded_off(bitcast(x, DType.uint32), 16))


def _to_float16(x: Expr) -> Expr:
    size = apply("absolute", x)
    normal = _rounded_off(apply("subtract", bitcast(size, DType.uint32), _REBIAS), _DROPPED_BITS)
    # Beside 0.5, the last bit of a float32 is worth 2**-24, as is that of a float16 denormal.
    denormal = apply("bit_and", bitcast(apply("add", size, 0.5), DType.uint32), 0xFFFF)
    bits = select(apply("less", size, 2**-14), denormal, apply("minimum", normal, _HALF_INFINITY))
    sign = apply("bit_and", apply("shift_right", bitcast(x, DType.uint32), 16), _SIGN)
    return apply("bit_or", select(apply("not_equal", x, x), _HALF_NAN, bits), sign)


def _from_float16(bits: Expr) -> Expr:
    size = apply("bit_and", bits, _SIGN - 1)
    moved = _shifted_left(size, _DROPPED_BITS)
    is_finite = apply("less", size, _HALF_INFINITY)
    normal = select(is_finite, apply("add", moved, _REBIAS), apply("bit_or", moved, _INFINITY))
    units = cast(cast(size, DType.int32), DType.float32)
    denormal = bitcast(apply("multiply", units, 2**-24), DType.uint32)
    wide = select(apply("less", size, _SMALLEST_NORMAL), denormal, normal)
    return apply("bit_or", wide, _shifted_left(apply("bit_and", bits, _SIGN), 16))

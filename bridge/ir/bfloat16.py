"""Stores bfloat16 as the upper 16 bits of a float32. Only products and attention accept it."""

from .dtypes import DType
from .elementwise import BITCAST, is_nan, shift_right, where
from .graph import Value

BITS = DType.uint16
_QUIET_NAN = 0x7FC0


def narrowed(x: Value) -> Value:
    """Rounds float32 to the nearest bfloat16, with ties to even."""
    bits = BITCAST(x, dtype=DType.uint32)
    rounded = shift_right(bits + 0x7FFF + (shift_right(bits, 16) & 1), 16)
    return where(is_nan(x), _QUIET_NAN, rounded).astype(BITS)


def widened(x: Value) -> Value:
    """Converts bfloat16 to float32, and leaves any other type as it is."""
    if x.dtype is not BITS:
        return x
    return BITCAST(x.astype(DType.uint32) * 0x10000, dtype=DType.float32)

"""Dropout. Its mask is a hash of each element's position, so any loop can compute any part."""

from paddle_bridge import ir
from paddle_bridge.ir import DType, Shape, Value

from .registry import Outputs, translates


def random_bits(key: Value, shape: Shape) -> Value:
    """Uniform 32-bit numbers, of which the high bits are the best.

    The key's halves enter on either side of a round of mixing, so that two keys do not give
    shifted copies of one sequence. The multipliers are those of Chris Wellons's `lowbias32`.
    """
    low, high = (half.astype(DType.uint32) for half in (key, ir.shift_right(key, 32)))
    bits = ir.positions(shape).astype(DType.uint32) * 0x9E3779B9 + low
    bits = (bits ^ ir.shift_right(bits, 16)) * 0x7FEB352D + high
    return (bits ^ ir.shift_right(bits, 15)) * 0x846CA68B


def kept_at_random(key: Value, shape: Shape, p: float) -> Value:
    """False with probability `p`."""
    ir.expect(0 <= p <= 1, f"the probability {p} is not between 0 and 1")
    threshold = round(p * 2**32)
    if threshold in (0, 2**32):
        return ir.full(shape, threshold == 0, DType.bool)
    return random_bits(key, shape) >= threshold


def _masked(x: Value, kept: Value, p: float, is_test: bool, mode: str) -> Value:
    upscale = mode == "upscale_in_train"
    if is_test:
        return x if upscale else x * (1 - p)
    return ir.where(kept, x * (1 / (1 - p)) if upscale and p < 1 else x, 0)


@translates("dropout")
def dropout(x: Value, *, p: float, is_test: bool, mode: str, seed: int, fix_seed: bool) -> Outputs:
    if is_test:
        kept = ir.full(x.shape, True, DType.bool)
    else:  # a seed of 0 means none
        key = ir.full((), seed, DType.int64) if fix_seed and seed else ir.random_key()
        kept = kept_at_random(key, x.shape, p)
    return {"out": _masked(x, kept, p, is_test, mode), "mask": kept.astype(DType.uint8)}


@translates("dropout_grad")
def dropout_grad(mask: Value, out_grad: Value, *, p: float, is_test: bool, mode: str) -> Value:
    return _masked(out_grad, mask.astype(DType.bool), p, is_test, mode)

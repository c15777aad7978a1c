"""Translates dropout. The mask is a graph input, drawn as Paddle's kernel would draw it."""

from paddle_bridge import ir
from paddle_bridge.ir import DType, Shape, Value

from .registry import Outputs, translates


def kept_at_random(shape: Shape, p: float, seed: int) -> Value:
    """Returns a mask whose elements are false with probability `p`.

    As in Paddle, no random numbers are drawn if `p` is 1.
    """
    ir.expect(0 <= p <= 1, f"the probability {p} is not between 0 and 1")
    if DType.float32.round(p) == 1:
        return ir.full(shape, False, DType.bool)
    return ir.random_mask(shape, ir.Draw(p, seed))


def _masked(x: Value, kept: Value, p: float, is_test: bool, mode: str) -> Value:
    upscale = mode == "upscale_in_train"
    if is_test:
        return x if upscale else x * (1 - p)
    return ir.where(kept, x * (1 / (1 - p)) if upscale and p < 1 else x, 0)


@translates("dropout")
def dropout(x: Value, *, p: float, is_test: bool, mode: str, seed: int, fix_seed: bool) -> Outputs:
    if is_test:
        kept = ir.full(x.shape, True, DType.bool)
    else:
        kept = kept_at_random(x.shape, p, seed if fix_seed else 0)
    return {"out": _masked(x, kept, p, is_test, mode), "mask": kept.astype(DType.uint8)}


@translates("dropout_grad")
def dropout_grad(mask: Value, out_grad: Value, *, p: float, is_test: bool, mode: str) -> Value:
    return _masked(out_grad, mask.astype(DType.bool), p, is_test, mode)

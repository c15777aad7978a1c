"""Translates the ops with which `paddle.amp` scales a loss, and skips a step that overflowed."""

from paddle_bridge import ir
from paddle_bridge.ir import DType, Value

from .comparison import isfinite
from .registry import Outputs, require, scalar, translates


@translates("check_finite_and_unscale_")
def check_finite_and_unscale(x: list[Value] | None, scale: Value) -> Outputs:
    """Divides gradients by the scale. From the first that is not finite on, the factor is 0."""
    found, unscaled = ir.full((), False, DType.bool), []
    for gradient in x or ():
        found |= (~isfinite(gradient)).max()
        unscaled.append(gradient * ir.where(found, 0, 1 / scalar(scale, gradient.dtype)))
    return {"out": unscaled, "found_infinite": found.reshape([1])}


@translates("update_loss_scaling_")
def update_loss_scaling(
    x: list[Value] | None,
    found_infinite: Value,
    prev_loss_scaling: Value,
    in_good_steps: Value,
    in_bad_steps: Value,
    stop_update: Value,
    *,
    incr_every_n_steps: int,
    decr_every_n_nan_or_inf: int,
    incr_ratio: float,
    decr_ratio: float,
) -> Outputs:
    """Zeroes gradients that overflowed, and changes the scale after a run of good or bad steps."""
    found, stops = scalar(found_infinite, DType.bool), scalar(stop_update, DType.bool)
    good, bad = ir.where(found, 0, in_good_steps + 1), ir.where(found, in_bad_steps + 1, 0)
    grows = ~found & ir.equal(good, incr_every_n_steps)
    shrinks = found & ir.equal(bad, decr_every_n_nan_or_inf)
    larger, smaller = prev_loss_scaling * incr_ratio, ir.maximum(prev_loss_scaling * decr_ratio, 1)
    scale = ir.where(
        grows & isfinite(larger), larger, ir.where(shrinks, smaller, prev_loss_scaling)
    )

    def updated(old: Value, new: Value) -> Value:
        return ir.where(stops, old, new.reshape(old.shape))

    return {
        "out": [ir.where(found, 0, gradient) for gradient in x or ()],
        "loss_scaling": updated(prev_loss_scaling, scale),
        "out_good_steps": updated(in_good_steps, ir.where(grows, 0, good)),
        "out_bad_steps": updated(in_bad_steps, ir.where(shrinks, 0, bad)),
    }


@translates("memcpy")
def memcpy(x: Value, *, dst_place_type: int) -> Value:
    """Translates the copy by which Adam is told of an overflow."""
    require(dst_place_type == 0, "it copies to another device")
    return x

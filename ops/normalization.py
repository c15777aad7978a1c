"""Normalisation."""

from paddle_bridge import ir
from paddle_bridge.ir import Value, fused

from . import images
from .registry import Outputs, translates


@translates("batch_norm", mistyped=["reserve_space", "saved_mean", "saved_variance"])
def batch_norm(
    x: Value,
    mean: Value,
    variance: Value,
    scale: Value | None,
    bias: Value | None,
    *,
    momentum: float,
    epsilon: float,
    data_format: str,
    is_test: bool,
    use_global_stats: bool,
    trainable_statistics: bool,
) -> Outputs:
    x = images.channels_first(x, data_format)
    if use_global_stats or (is_test and not trainable_statistics):
        saved_mean, inv_std = mean, ir.rsqrt(variance + epsilon)
        out = fused.normalize_by_statistics(x, mean, inv_std, scale, bias)
    else:
        out, saved_mean, batch_variance, inv_std = fused.batch_norm(x, scale, bias, epsilon=epsilon)
        mean = mean * momentum + saved_mean * (1 - momentum)
        variance = variance * momentum + batch_variance * (1 - momentum)
    return {
        "out": images.in_format(out, data_format),
        "mean_out": mean,
        "variance_out": variance,
        "saved_mean": saved_mean,
        "saved_variance": inv_std,  # whatever its name says
        "reserve_space": ir.full([0], 0, x.dtype),
    }


@translates("batch_norm_grad")
def batch_norm_grad(
    x: Value,
    scale: Value | None,
    bias: Value | None,
    mean_out: Value | None,
    variance_out: Value | None,
    saved_mean: Value,
    saved_variance: Value,
    reserve_space: Value | None,
    out_grad: Value,
    *,
    epsilon: float,
    data_format: str,
    is_test: bool,
    use_global_stats: bool,
) -> Outputs:
    x, dy = (images.channels_first(value, data_format) for value in (x, out_grad))
    mean, inv_std = saved_mean, saved_variance
    if frozen := use_global_stats or is_test:
        assert mean_out and variance_out
        mean, inv_std = mean_out, ir.rsqrt(variance_out + epsilon)
    dx, dscale, dbias = fused.batch_norm_grad(x, dy, mean, inv_std, scale, frozen=frozen)
    return {"x_grad": images.in_format(dx, data_format), "scale_grad": dscale, "bias_grad": dbias}

"""Translates normalisation."""

from typing import NamedTuple

from paddle_bridge import ir
from paddle_bridge.errors import Declined
from paddle_bridge.ir import Shape, Value, WindowGeometry, dims, fused
from paddle_bridge.ir.fused.normalization import NormOutputs

from . import images
from .registry import Ints, Outputs, corrects_paddle, is_bug_compatible, require, translates


def _asked_for(**libraries: bool) -> tuple[str, ...]:
    return tuple(name for name, asked in libraries.items() if asked)


def _has_no_spread(x: Value) -> bool:
    """Says whether the batch has fewer than two values for each channel.

    Paddle passes such a batch through unchanged, and learns nothing from it.
    """
    count = dims.product((x.shape[0], *x.shape[2:]))
    if isinstance(count, int):
        return count < 2
    ir.assume_nonnegative(count - 2, "")
    return False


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
    use_onednn: bool = False,
    use_cudnn: bool = True,
) -> Outputs:
    libraries = _asked_for(onednn=use_onednn, cudnn=use_cudnn)
    x = images.channels_first(x, data_format)
    if use_global_stats or (is_test and not trainable_statistics):
        saved_mean, inv_std = mean, ir.rsqrt(variance + epsilon)
        out = fused.normalize_by_statistics(x, mean, inv_std, scale, bias, libraries=libraries)
    elif _has_no_spread(x):
        out, saved_mean, inv_std = x, ir.full_like(mean, 0), ir.full_like(variance, 0)
    else:
        out, saved_mean, batch_variance, inv_std = fused.batch_norm(
            x, scale, bias, epsilon=epsilon, libraries=libraries
        )
        mean = mean * momentum + saved_mean * (1 - momentum)
        variance = variance * momentum + batch_variance * (1 - momentum)
    return {
        "out": images.in_format(out, data_format),
        "mean_out": mean,
        "variance_out": variance,
        "saved_mean": saved_mean,
        "saved_variance": inv_std,  # despite its name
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
    trainable_statistics: bool = False,
    use_onednn: bool = False,
    use_cudnn: bool = True,
) -> Outputs:
    libraries = _asked_for(onednn=use_onednn, cudnn=use_cudnn)
    x, dy = (images.channels_first(value, data_format) for value in (x, out_grad))
    corrects_paddle(is_test and trainable_statistics, "scoring by the batch's statistics")
    mean, inv_std = saved_mean, saved_variance
    if frozen := use_global_stats or (is_test and not trainable_statistics):
        if mean_out is None or variance_out is None:
            raise Declined("the running statistics are missing")
        mean, inv_std = mean_out, ir.rsqrt(variance_out + epsilon)
    elif _has_no_spread(x):
        zeros = ir.full([x.shape[1]], 0, x.dtype)
        return {"x_grad": out_grad, "scale_grad": zeros, "bias_grad": zeros}
    dx, dscale, dbias = fused.batch_norm_grad(
        x, dy, mean, inv_std, scale, frozen=frozen, libraries=libraries
    )
    return {"x_grad": images.in_format(dx, data_format), "scale_grad": dscale, "bias_grad": dbias}


class _Groups(NamedTuple):
    """Views a tensor as `shape`, in which each group spans the axes from `first_axis` on."""

    shape: Shape
    first_axis: int
    affine: Shape  # of the scale and the bias, as they broadcast

    @staticmethod
    def trailing(x: Value, first_axis: int) -> "_Groups":
        return _Groups(x.shape, x.axis(first_axis), x.shape[first_axis:])

    @staticmethod
    def of_channels(x: Value, count: ir.Dim) -> "_Groups":
        ir.expect(x.rank >= 2 and count != 0, f"cannot split {x.type} into {count} groups")
        batch, channels, *image = x.shape
        split = (count, channels // count)
        return _Groups((batch, *split, *image), 2, (*split, *(1 for _ in image)))

    def normalize(
        self, x: Value, scale: Value | None, bias: Value | None, epsilon: float, centre: bool = True
    ) -> NormOutputs:
        scale, bias = (value and value.reshape(self.affine) for value in (scale, bias))
        out, *statistics = fused.layer_norm(
            x.reshape(self.shape), scale, bias,
            first_axis=self.first_axis, epsilon=epsilon, centre=centre,
        )  # fmt: skip
        outer = self.shape[: self.first_axis]
        return NormOutputs(out.reshape(x.shape), *(value.reshape(outer) for value in statistics))

    def gradients(
        self, x: Value, dy: Value, mean: Value, inv_std: Value, scale: Value | None
    ) -> dict[str, Value]:
        kept = [n if axis < self.first_axis else 1 for axis, n in enumerate(self.shape)]
        dx, dscale, dbias = fused.layer_norm_grad(
            x.reshape(self.shape),
            ir.with_shape(dy, x.shape, "the output's gradient").reshape(self.shape),
            mean.reshape(kept),
            inv_std.reshape(kept),
            scale and scale.reshape(self.affine),
            first_axis=self.first_axis,
            affine=self.affine,
        )
        stored = scale.shape if scale else [dims.product(self.affine)]
        return {
            "x_grad": dx.reshape(x.shape),
            "scale_grad": dscale.reshape(stored),
            "bias_grad": dbias.reshape(stored),
        }


@translates("layer_norm")
def layer_norm(
    x: Value, scale: Value | None, bias: Value | None, *, epsilon: float, begin_norm_axis: int
) -> Outputs:
    return _Groups.trailing(x, begin_norm_axis).normalize(x, scale, bias, epsilon)._asdict()


@translates("layer_norm_grad")
def layer_norm_grad(
    x: Value,
    scale: Value | None,
    bias: Value | None,
    mean: Value,
    variance: Value,
    out_grad: Value,
    *,
    epsilon: float,
    begin_norm_axis: int,
) -> Outputs:
    groups = _Groups.trailing(x, begin_norm_axis)
    return groups.gradients(x, out_grad, mean, ir.rsqrt(variance + epsilon), scale)


def _rms_rows(x: Value, normalized_shape: Shape) -> _Groups:
    """Returns the rows to normalise. With no shape given, they lie along the last axis."""
    row = normalized_shape or x.shape[-1:]
    ir.with_shape(x, x.shape[: -len(row)] + row, "the input")
    return _Groups.trailing(x, -len(row))


@translates("rms_norm")
def rms_norm(x: Value, scale: Value | None, *, normalized_shape: Ints, epsilon: float) -> Outputs:
    rows = _rms_rows(x, normalized_shape)
    y, _, _, inv_std = rows.normalize(x, scale, None, epsilon, centre=False)
    return {"y": y, "invvar": inv_std}


@translates("rms_norm_grad")
def rms_norm_grad(
    x: Value, scale: Value | None, invvar: Value, y_grad: Value, *, normalized_shape: Ints
) -> Outputs:
    _, first_axis, row = _rms_rows(x, normalized_shape)
    inv_std = invvar.reshape(x.shape[:first_axis] + (1,) * len(row))
    normed, dnormed = x * inv_std, y_grad * scale.reshape(row) if scale else y_grad
    through_variance = normed * (dnormed * normed).mean(range(first_axis, x.rank), keepdims=True)
    return {
        "x_grad": (dnormed - through_variance) * inv_std,
        "scale_grad": scale and ir.sum_to(y_grad * normed, row).reshape(scale.shape),
    }


@translates("fused_rms_norm_quant")
def fused_rms_norm(
    x: Value,
    bias: Value | None,
    residual: Value | None,
    norm_weight: Value,
    norm_bias: Value | None,
    *,
    epsilon: float,
    begin_norm_axis: int,
    quant_scale: float,
) -> Outputs:
    """Translates RMS norm, for which Paddle's CPU build has no gradient op."""
    require(quant_scale <= 0, "quantised results are not supported")
    require(residual or not bias, "a bias without a residual is not supported")
    rows = _Groups.trailing(x, begin_norm_axis)
    if residual:
        x = x + residual + bias.reshape(rows.affine) if bias else x + residual
    out, _, _, inv_std = rows.normalize(x, norm_weight, norm_bias, epsilon, centre=False)
    return {"out": out, "residual_out": x, "inv_var": inv_std}


@translates("group_norm")
def group_norm(
    x: Value,
    scale: Value | None,
    bias: Value | None,
    *,
    epsilon: float,
    groups: int,
    data_format: str,
) -> Outputs:
    x = images.channels_first(x, data_format)
    y, mean, variance, _ = _Groups.of_channels(x, groups).normalize(x, scale, bias, epsilon)
    return {"y": images.in_format(y, data_format), "mean": mean, "variance": variance}


@translates("group_norm_grad")
def group_norm_grad(
    x: Value,
    scale: Value | None,
    bias: Value | None,
    y: Value | None,
    mean: Value,
    variance: Value,
    y_grad: Value,
    *,
    epsilon: float,
    groups: int,
    data_format: str,
) -> Outputs:
    x, dy = (images.channels_first(value, data_format) for value in (x, y_grad))
    inv_std = ir.rsqrt(variance + epsilon)
    corrects_paddle(not scale, "a group norm without a weight")
    split = _Groups.of_channels(x, groups)
    if scale and is_bug_compatible():
        # Paddle recovers `x` from the result, which has lost it wherever the weight is 0.
        centre = mean.reshape((*split.shape[:2], *(1 for _ in split.shape[2:])))
        is_lost = ir.equal(scale.reshape(split.affine), 0)
        x = ir.where(is_lost, centre, x.reshape(split.shape)).reshape(x.shape)
    grads = split.gradients(x, dy, mean, inv_std, scale)
    return grads | {"x_grad": images.in_format(grads["x_grad"], data_format)}


@translates("instance_norm")
def instance_norm(x: Value, scale: Value | None, bias: Value | None, *, epsilon: float) -> Outputs:
    y, mean, _, inv_std = _Groups.of_channels(x, x.shape[1]).normalize(x, scale, bias, epsilon)
    flat = [mean.size]
    return {"y": y, "saved_mean": mean.reshape(flat), "saved_variance": inv_std.reshape(flat)}


@translates("instance_norm_grad")
def instance_norm_grad(
    x: Value,
    scale: Value | None,
    bias: Value | None,
    saved_mean: Value,
    saved_variance: Value,
    y_grad: Value,
) -> Outputs:
    groups = _Groups.of_channels(x, x.shape[1])
    return groups.gradients(x, y_grad, saved_mean, saved_variance, scale)


def _neighbour_sums(x: Value, n: int, data_format: str) -> Value:
    """Returns the sum over the `n` channels centred on each channel."""
    ir.expect(n % 2 == 1, f"a window of {n} channels has no middle")
    axis = -1 if images.is_channels_last(data_format) else 1
    around = WindowGeometry((1,), (1,), (n // 2,), (n // 2,))
    return ir.move_axis(
        ir.windows.unfold(ir.move_axis(x, axis, -1), (n,), around).sum(-1), -1, axis
    )


@translates("lrn")
def lrn(x: Value, *, n: int, k: float, alpha: float, beta: float, data_format: str) -> Outputs:
    energy = _neighbour_sums(x * x, n, data_format) * alpha + k
    return {"out": x * ir.power(energy, -beta), "mid_out": energy}


@translates("lrn_grad")
def lrn_grad(
    x: Value,
    out: Value,
    mid_out: Value,
    out_grad: Value,
    *,
    n: int,
    alpha: float,
    beta: float,
    data_format: str,
) -> Value:
    through_energy = _neighbour_sums(out_grad * out / mid_out, n, data_format) * x
    return out_grad * ir.power(mid_out, -beta) - through_energy * (2 * alpha * beta)

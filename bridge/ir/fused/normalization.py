"""Defines batch norm, layer norm and their gradients.

Batch norm takes `[batch, channel, ...]`, and vectors with one entry for each channel. Its
`libraries` are those whose own batch norm the program asked for: "onednn", "cudnn" or both. They
choose a kernel, and have no effect on the meaning.
"""

from typing import NamedTuple

from paddle_bridge.ir import dims, elementwise, primitives, views
from paddle_bridge.ir.dtypes import DType
from paddle_bridge.ir.fused_op import fused_op
from paddle_bridge.ir.graph import Value

Libraries = tuple[str, ...]


class NormOutputs(NamedTuple):
    out: Value
    mean: Value
    variance: Value  # biased
    inv_std: Value


@fused_op
def batch_norm(
    x: Value, scale: Value | None, bias: Value | None, *, epsilon: float, libraries: Libraries = ()
) -> NormOutputs:
    """Normalises by the batch's own statistics."""
    # Both moments come from one pass. Double precision keeps their difference exact enough
    # for any mean at which float32 can still tell the values apart.
    wide = x.astype(DType.float64)
    mean = wide.mean(_all_but_channels(x))
    if x.dtype is DType.float64:
        centred = x - _per_channel(mean, x)
        variance = (centred * centred).mean(_all_but_channels(x))
    else:
        variance = elementwise.maximum((wide * wide).mean(_all_but_channels(x)) - mean * mean, 0)
    mean, variance = mean.astype(x.dtype), variance.astype(x.dtype)
    inv_std = elementwise.rsqrt(variance + epsilon)
    out = normalize_by_statistics(x, mean, inv_std, scale, bias, libraries=libraries)
    return NormOutputs(out, mean, variance, inv_std)


@fused_op
def normalize_by_statistics(
    x: Value,
    mean: Value,
    inv_std: Value,
    scale: Value | None,
    bias: Value | None,
    *,
    libraries: Libraries = (),
) -> Value:
    gain = inv_std if scale is None else inv_std * scale
    out = (x - _per_channel(mean, x)) * _per_channel(gain, x)
    return out if bias is None else out + _per_channel(bias, x)


class NormGrads(NamedTuple):
    dx: Value
    dscale: Value
    dbias: Value


@fused_op
def batch_norm_grad(
    x: Value,
    dy: Value,
    mean: Value,
    inv_std: Value,
    scale: Value | None,
    *,
    frozen: bool,
    libraries: Libraries = (),
) -> NormGrads:
    """Returns batch norm's gradients. If `frozen`, `mean` and `inv_std` do not depend on `x`."""
    axes = _all_but_channels(x)
    dy = views.with_shape(dy, x.shape, "the output's gradient")
    centred = x - _per_channel(mean, x)
    dbias = dy.sum(axes)
    dscale = (dy * centred).sum(axes) * inv_std
    if not frozen:
        count = dims.product(x.shape[axis] for axis in axes)
        through_variance = centred * _per_channel(dscale * inv_std / count, x)
        dy = dy - _per_channel(dbias / count, x) - through_variance
    gain = inv_std if scale is None else inv_std * scale
    return NormGrads(dy * _per_channel(gain, x), dscale, dbias)


@fused_op
def layer_norm(
    x: Value,
    scale: Value | None,
    bias: Value | None,
    *,
    first_axis: int,
    epsilon: float,
    centre: bool = True,
) -> NormOutputs:
    """Normalises over the axes from `first_axis` on, which the statistics keep at size 1.

    `scale` and `bias` broadcast against `x`, so this is group and instance norm too. It is RMS
    norm if it does not `centre`.
    """
    axes = range(first_axis, x.rank)
    mean = x.mean(axes, keepdims=True)
    centred = x - mean if centre else x
    variance = (centred * centred).mean(axes, keepdims=True)
    inv_std = elementwise.rsqrt(variance + epsilon)
    out = centred * inv_std if scale is None else centred * inv_std * scale
    return NormOutputs(out if bias is None else out + bias, mean, variance, inv_std)


@fused_op
def layer_norm_grad(
    x: Value,
    dy: Value,
    mean: Value,
    inv_std: Value,
    scale: Value | None,
    *,
    first_axis: int,
    affine: dims.Shape,
) -> NormGrads:
    """Returns layer norm's gradients. `affine` is the shape of the scale and of the bias."""
    axes = range(first_axis, x.rank)
    dy = views.with_shape(dy, x.shape, "the output's gradient")
    normed = (x - mean) * inv_std
    dnormed = dy if scale is None else dy * scale
    through_variance = normed * (dnormed * normed).mean(axes, keepdims=True)
    dx = dnormed - dnormed.mean(axes, keepdims=True) - through_variance
    dscale, dbias = primitives.sum_to(dy * normed, affine), primitives.sum_to(dy, affine)
    return NormGrads(dx * inv_std, dscale, dbias)


def _all_but_channels(x: Value) -> list[int]:
    return [0, *range(2, x.rank)]


def _per_channel(vector: Value, x: Value) -> Value:
    return views.along(views.with_shape(vector, [x.shape[1]], "a per-channel operand"), 1, x.rank)

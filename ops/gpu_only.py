"""Translates ops that only GPU builds can run.

A CPU build has no kernel for them. Each gives what the same layer does there.
"""

import math

from paddle_bridge import ir
from paddle_bridge.ir import DType, Value, fused

from . import images
from .convolution import conv
from .matmul import matmul
from .normalization import batch_norm, rms_norm
from .ranking import argmax, argmin
from .registry import Ints, Outputs, require, translates


@translates("depthwise_conv2d_bias", "depthwise_conv3d_bias")
def depthwise_conv_bias(
    input: Value,
    filter: Value,
    bias: Value | None,
    *,
    strides: Ints,
    paddings: Ints,
    padding_algorithm: str,
    dilations: Ints,
    groups: int,
    data_format: str,
) -> Value:
    out = conv(
        input, filter, strides=strides, paddings=paddings, padding_algorithm=padding_algorithm,
        dilations=dilations, groups=groups, data_format=data_format,
    )  # fmt: skip
    axis = -1 if images.is_channels_last(data_format) else 1
    return out + ir.along(bias, axis, out.rank) if bias else out


@translates("sync_batch_norm", mistyped=["reserve_space", "saved_mean", "saved_variance"])
def sync_batch_norm(
    x: Value,
    mean: Value,
    variance: Value,
    scale: Value | None,
    bias: Value | None,
    *,
    epsilon: float,
    data_format: str,
    is_test: bool,
    trainable_statistics: bool,
) -> Outputs:
    require(is_test and not trainable_statistics, "its statistics need the other processes")
    return batch_norm(
        x, mean, variance, scale, bias, momentum=1, epsilon=epsilon, data_format=data_format,
        is_test=True, use_global_stats=True, trainable_statistics=False,
    )  # fmt: skip


@translates("fused_rms_norm_ext", "fast_rms_norm", private=["invvar"])
def rms_norm_of_rows(x: Value, scale: Value, *, epsilon: float) -> Outputs:
    return rms_norm(x, scale, normalized_shape=(), epsilon=epsilon)


def _values_and_indices(x: Value, positions: Value, axis: int, keepdim: bool) -> Outputs:
    shape = [n for a, n in enumerate(positions.shape) if keepdim or a != x.axis(axis)]
    values = ir.gather(x, positions, axis)
    return {"values": values.reshape(shape), "indices": positions.reshape(shape)}


@translates("max_with_index")
def max_with_index(x: Value, *, dim: int, keepdim: bool, flatten: bool) -> Outputs:
    require(not flatten, "it flattens its operand")
    positions = argmax(x, axis=dim, keepdims=True, flatten=False, dtype=None)
    return _values_and_indices(x, positions, dim, keepdim)


@translates("min_with_index")
def min_with_index(x: Value, *, dim: int, keepdim: bool, flatten: bool) -> Outputs:
    require(not flatten, "it flattens its operand")
    positions = argmin(x, axis=dim, keepdims=True, flatten=False, dtype=None)
    return _values_and_indices(x, positions, dim, keepdim)


def _attention(
    query: Value, key: Value, value: Value, mask: Value | None, causal: bool, scale: float = -1
) -> Value:
    """Returns attention over operands of the shape `[batch, position, head, feature]`.

    A negative `scale` stands for one over the root of the number of features.
    """
    ir.expect(query.rank == key.rank == value.rank == 4, "attention needs four axes")
    batch, _, heads, width = query.shape
    if scale < 0:
        require(isinstance(width, int), "the heads' width is known only at run time")
        scale = ir.dims.estimate(width) ** -0.5

    def by_head(x: Value) -> Value:
        """Puts the heads before the positions, and repeats those that several queries share."""
        _, length, count, features = x.shape
        repeated = ir.unsqueeze(x, 3).broadcast_to((batch, length, count, heads // count, features))
        return ir.move_axis(repeated.reshape((batch, length, heads, features)), 2, 1)

    scores = matmul(by_head(query) * scale, by_head(key), transpose_y=True)
    if mask:
        require(mask.dtype.is_float, f"its mask has the type {mask.dtype}")
        scores += mask.broadcast_to(scores.shape)
    if causal:
        square = scores.shape[2:]
        scores = ir.where(ir.iota(square, 1) <= ir.iota(square, 0), scores, -math.inf)
    return ir.move_axis(matmul(fused.softmax(scores, axis=3), by_head(value)), 1, 2)


_FLASH_RESIDUALS = ("softmax", "softmax_lse", "seed_offset")
_EFFICIENT_RESIDUALS = ("logsumexp", "seed_and_offset")


def _placeholders(names: tuple[str, ...]) -> dict[str, Value]:
    """Returns empty tensors for the results that only a GPU's gradient kernel reads."""
    return dict.fromkeys(names, ir.full([0], 0, DType.float32))


@translates("flash_attn", private=_FLASH_RESIDUALS)
def flash_attn(
    q: Value,
    k: Value,
    v: Value,
    fixed_seed_offset: Value | None,
    attn_mask: Value | None,
    *,
    dropout: float,
    causal: bool,
    return_softmax: bool,
    is_test: bool,
) -> Outputs:
    require(is_test or not dropout, "its dropout needs a GPU's random numbers")
    require(not return_softmax, "it returns its weights")
    if causal:
        ir.assume_equal(q.shape[1], k.shape[1], "a causal mask needs as many queries as keys")
    return {"out": _attention(q, k, v, attn_mask, causal), **_placeholders(_FLASH_RESIDUALS)}


@translates("memory_efficient_attention", private=_EFFICIENT_RESIDUALS)
def memory_efficient_attention(
    query: Value,
    key: Value,
    value: Value,
    bias: Value | None,
    max_seqlen_q: Value | None,
    max_seqlen_k: Value | None,
    *,
    causal: bool,
    dropout_p: float,
    scale: float,
    is_test: bool,
) -> Outputs:
    require(is_test or not dropout_p, "its dropout needs a GPU's random numbers")
    output = _attention(query, key, value, bias, causal, scale)
    return {"output": output, **_placeholders(_EFFICIENT_RESIDUALS)}

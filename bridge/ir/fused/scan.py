"""Defines scans: running sums, products and extremes, and linear recurrences.

Sums decompose into short reductions, which vectorise and accumulate little rounding error. The
others decompose into steps that each double the span which an element stands for.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from paddle_bridge.ir import dims, sources, views
from paddle_bridge.ir.builder import bit_length
from paddle_bridge.ir.dtypes import DType
from paddle_bridge.ir.elementwise import absolute, copysign, equal, is_nan, where
from paddle_bridge.ir.fused_op import fused_op
from paddle_bridge.ir.graph import Value

BLOCK = 16
LEVELS_FOR_ANY_LENGTH = 3  # levels of blocks for a symbolic length; the top one is quadratic
MAX_DOUBLINGS = 24  # A symbolic length is guarded to need no more steps than this.


@fused_op
def cumsum(x: Value, *, axis: int, exclusive: bool, reverse: bool) -> Value:
    """Returns running sums along `axis`. An `exclusive` sum leaves out each element's own term."""

    def in_order(rows: Value) -> Value:
        length = rows.shape[-1]
        return views.slice_axis(rows, -1, length - 1, length, -1) if reverse else rows

    sums = _running_sums(in_order(views.move_axis(x, axis, -1)), LEVELS_FOR_ANY_LENGTH)
    return views.move_axis(in_order(_delayed(sums) if exclusive else sums), -1, axis)


def _running_sums(x: Value, levels: int) -> Value:
    """Scans the last axis, adding the totals of earlier blocks to the sums within each block."""
    *batch, length = x.shape
    if levels == 0 or (isinstance(length, int) and length <= BLOCK):
        shape = (*batch, length, length)
        *outer, term, position = dims.indices(shape)
        return views.reindex(x, shape, (*outer, term), [position - term]).sum(-2)
    count = dims.ceil_div(length, BLOCK)
    blocks = views.pad(x, [0], [count * BLOCK - length]).reshape((*batch, count, BLOCK))
    earlier = _delayed(_running_sums(blocks.sum(-1), levels - isinstance(length, dims.Poly)))
    sums = _running_sums(blocks, 0) + views.unsqueeze(earlier, -1)
    return views.slice_axis(sums.reshape((*batch, count * BLOCK)), -1, 0, length)


def _delayed(x: Value) -> Value:
    return views.pad(x, [1], [-1])


def _by_doubling(
    join: Callable[..., tuple[Value, ...]], identities: dict[Value, float], axis: int, reverse: bool
) -> tuple[Value, ...]:
    """Scans some tensors together by the Hillis-Steele algorithm.

    `identities` maps each tensor to its identity element. `join` is associative. It takes their
    values for one span, and then those for the next.
    """
    spans = tuple(identities)
    for step in range(bit_length(spans[0].shape[axis] - 1, MAX_DOUBLINGS)):
        distance, fills = (-1 if reverse else 1) << step, identities.values()
        earlier = (views.shifted(x, axis, distance, f) for x, f in zip(spans, fills, strict=True))
        spans = join(*earlier, *spans)
    return spans


@fused_op
def cumprod(x: Value, *, axis: int, exclusive: bool, reverse: bool) -> Value:
    """Returns running products along `axis`, as `cumsum` does sums."""
    factors = views.shifted(x, axis, -1 if reverse else 1, 1) if exclusive else x
    if not x.dtype.is_float:
        return _by_doubling(lambda a, b: (a * b,), {factors: 1}, axis, reverse)[0]

    def join(a: Value, a_is_finite: Value, b: Value, b_is_finite: Value) -> tuple[Value, Value]:
        """Keeps a zero through a later span of finite factors, even if their product overflows."""
        return a * where(equal(a, 0) & b_is_finite, copysign(1, b), b), a_is_finite & b_is_finite

    identities = {factors.astype(DType.float64): 1.0, absolute(factors) < math.inf: True}
    return _by_doubling(join, identities, axis, reverse)[0].astype(x.dtype)


class Extremes(NamedTuple):
    out: Value
    positions: Value


@fused_op
def running_extreme(x: Value, *, axis: int, largest: bool) -> Extremes:
    """Finds the last of the largest or smallest elements so far. NaN beats any number."""

    def join(a: Value, i: Value, b: Value, j: Value) -> tuple[Value, Value]:
        is_replaced = (b >= a if largest else b <= a) | is_nan(b)
        return where(is_replaced, b, a), where(is_replaced, j, i)

    identities = {x: x.dtype.lowest if largest else x.dtype.highest, sources.iota(x.shape, axis): 0}
    return Extremes(*_by_doubling(join, identities, axis, reverse=False))


def absorbing_product(a: Value, b: Value) -> Value:
    """Multiplies so that zero times anything is zero, for where the other factor may overflow."""
    return where(equal(a, 0) | equal(b, 0), 0, a * b)


@fused_op
def linear_recurrence(x: Value, factors: Value, *, axis: int, reverse: bool) -> Value:
    """Returns `out[i] = x[i] + absorbing_product(factors[i], out[i - 1])` along `axis`."""

    def join(u: Value, f: Value, v: Value, g: Value) -> tuple[Value, Value]:
        return v + absorbing_product(g, u), absorbing_product(f, g)

    return _by_doubling(join, {x: 0, factors: 1}, axis, reverse)[0]

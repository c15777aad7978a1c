"""Turns attention's masks into the one moderate bias that the kernels of tensor cores can add."""

from __future__ import annotations

from typing import NamedTuple

from paddle_bridge import ir
from paddle_bridge.ir import DType, Value, views
from paddle_bridge.ir.elementwise import CAST, SELECT, bit_and
from paddle_bridge.ir.fused.absorbed import largest_product

from .factors import number_in

# cuDNN gives NaN for a bias near float32's lowest. These hide a score just as well.
_LOWEST_BIAS = {DType.bfloat16: -(2.0**40), DType.float16: -65504.0}
# Only the rows whose mask absorbs the first of these, and not the second, are worth measuring.
_SMALL_SCORE, _IMPOSSIBLE_SCORE = 0.25, 2.0**40
_HIDING_FILL = -9984.0  # the mildest usual mask, -1e4, in bfloat16
_HIDING_SCORE = -1000.0  # what a temperature must leave of that
_ABSORBING_FILL = -1e30


class Masking(NamedTuple):
    """Holds a bias, and flags for the queries that the kernels must get as zeros."""

    bias: Value
    is_blind: Value | None = None  # it sees no key, so its scores have no gradient
    is_absorbed: Value | None = None  # its scores vanish in their sum with the mask, but have one


def hiding(visible: Value, dtype: DType) -> Masking:
    """Returns the masking for a fill that hides, which gives a blind query the mean of all keys."""
    is_blind = ~visible.max(3, keepdims=True)
    zeros = ir.full(visible.shape, 0, DType.float32)
    return Masking(ir.where(visible | is_blind, zeros, _LOWEST_BIAS[dtype]).astype(dtype), is_blind)


def adding(
    mask: Value, query: Value, keys: Value, *, scale: float, gain: float, summed_in: DType
) -> Masking:
    """Returns a bias with the mask's softmax, whose rows reach up to 0 and not very far down.

    If even a row's largest term absorbs all its scores, they are dropped, as Paddle's sum drops
    them. Otherwise they are kept whole, and differ from Paddle's by that sum's rounding.
    """
    mask = ir.widened(mask.astype(summed_in))
    top = mask.max(3, keepdims=True)
    relative = ir.where(ir.equal(mask, top), 0, mask - top) * gain
    bias = ir.maximum(relative, _LOWEST_BIAS[query.dtype]).astype(query.dtype)
    size = ir.absolute(top).broadcast_to((*query.shape[:3], 1))

    def absorbs(score: Value | float) -> Value:
        return ir.equal(ir.widened((size - score).astype(summed_in)), size)

    is_huge = absorbs(_SMALL_SCORE)
    largest = largest_product(query, keys, is_huge & ~absorbs(_IMPOSSIBLE_SCORE)) * abs(scale)
    return Masking(bias, is_absorbed=is_huge & absorbs(largest))


def only_hides(mask: Value, gain: float) -> bool:
    """Says whether a mask leaves the visible scores alone, and fills in one that hides the rest."""
    term, fill = _term_and_fill(mask)
    return term == 0 and fill is not None and fill <= min(_HIDING_FILL, _HIDING_SCORE / gain)


def fills_as_if_adding(mask: Value, visible: Value) -> bool:
    """Says whether a mask has one fill, which would absorb any score that it were added to."""
    _, fill = _term_and_fill(mask)
    has_one_fill = _behind_views(visible).node.op is not bit_and
    return has_one_fill and fill is not None and fill <= _ABSORBING_FILL


def _behind_views(x: Value) -> Value:
    while x.node.op is CAST or (
        isinstance(x.node.op, views.View) and not x.node.attrs.get("where")
    ):
        x = x.node.operands[0]
    return x


def _term_and_fill(mask: Value) -> list[float | None]:
    select = _behind_views(mask).node
    if select.op is not SELECT:
        return [None, None]
    return [number_in(_behind_views(x)) for x in select.operands[1:]]

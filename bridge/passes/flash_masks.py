"""Turns attention's masks into the one moderate bias that the kernels of tensor cores can add."""

from __future__ import annotations

from typing import NamedTuple

from paddle_bridge import ir
from paddle_bridge.ir import DType, Value, views
from paddle_bridge.ir.elementwise import CAST, SELECT, bit_and

from .factors import number_in

# cuDNN gives NaN for a bias near float32's lowest. These hide a score just as well.
_LOWEST_BIAS = {DType.bfloat16: -(2.0**40), DType.float16: -65504.0}
_EPSILON = {DType.float32: 2.0**-23, DType.bfloat16: 2.0**-7, DType.float16: 2.0**-10}
_LOOSENESS = 4  # of a bound on the scores, as queries and keys are far from parallel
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
    mask: Value, largest_score: Value, gain: float, summed_in: DType, dtype: DType
) -> Masking:
    """Returns a bias with the mask's softmax, whose rows reach up to 0 and not very far down.

    A row's sums are multiples of about `spacing`. Where that is large beside the scores, they are
    dropped, and otherwise kept whole. Either way each is within a few roundings of Paddle's.
    """
    mask = ir.widened(mask.astype(summed_in))
    top = mask.max(3, keepdims=True)
    relative = ir.where(ir.equal(mask, top), 0, mask - top) * gain
    spacing = ir.absolute(top) * _EPSILON[summed_in]
    is_absorbed = (spacing >= 1) & (largest_score <= spacing * _LOOSENESS)
    return Masking(ir.maximum(relative, _LOWEST_BIAS[dtype]).astype(dtype), None, is_absorbed)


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

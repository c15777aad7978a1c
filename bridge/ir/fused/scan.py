"""Defines running sums.

They decompose into short reductions, which vectorise and accumulate little rounding error.
"""

from paddle_bridge.ir import dims, views
from paddle_bridge.ir.fused_op import fused_op
from paddle_bridge.ir.graph import Value

BLOCK = 16
LEVELS_FOR_ANY_LENGTH = 3  # levels of blocks for a symbolic length; the top one is quadratic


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

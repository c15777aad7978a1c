"""Running sums. They are built from short reductions, so they vectorise and hardly drift."""

from paddle_bridge import ir
from paddle_bridge.ir import Value, dims

from .registry import translates
from .shifting import flip

BLOCK = 16
LEVELS_FOR_ANY_LENGTH = 3  # the top level is quadratic in what is left


def _running_sums(x: Value, levels: int) -> Value:
    """Along the last axis: the sums within each block, plus those of all earlier blocks."""
    *batch, length = x.shape
    if levels == 0 or (isinstance(length, int) and length <= BLOCK):
        shape = (*batch, length, length)
        *outer, term, position = dims.indices(shape)
        return ir.reindex(x, shape, (*outer, term), [position - term]).sum(-2)
    count = dims.ceil_div(length, BLOCK)
    blocks = ir.pad(x, [0], [count * BLOCK - length]).reshape((*batch, count, BLOCK))
    earlier = _delayed(_running_sums(blocks.sum(-1), levels - isinstance(length, dims.Poly)))
    sums = _running_sums(blocks, 0) + ir.unsqueeze(earlier, -1)
    return ir.slice_axis(sums.reshape((*batch, count * BLOCK)), -1, 0, length)


def _delayed(x: Value) -> Value:
    return ir.pad(x, [1], [-1])


@translates("cumsum")
def cumsum(x: Value, *, axis: int, flatten: bool, exclusive: bool, reverse: bool) -> Value:
    if x.rank == 0 and not flatten:
        return ir.full_like(x, 0) if exclusive else x
    x = x.reshape([x.size]) if flatten else x
    mirrored = (-1,) * reverse
    sums = _running_sums(flip(ir.move_axis(x, axis, -1), axis=mirrored), LEVELS_FOR_ANY_LENGTH)
    return ir.move_axis(flip(_delayed(sums) if exclusive else sums, axis=mirrored), -1, axis)


@translates("cumsum_grad")
def cumsum_grad(
    x: Value, out_grad: Value, *, axis: int, flatten: bool, exclusive: bool, reverse: bool
) -> Value:
    sums = cumsum(out_grad, axis=axis, flatten=flatten, exclusive=exclusive, reverse=not reverse)
    return sums.reshape(x.shape)

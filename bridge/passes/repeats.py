"""Finds the copies in a tensor that was tiled, expanded or repeated, and returns just one.

It goes by the index at which each element is read, so it does not matter which ops made the copies,
or which views and elementwise steps came after them.
"""

from __future__ import annotations

import functools

from paddle_bridge import ir
from paddle_bridge.ir import Dim, Shape, Value, dims, sources, views
from paddle_bridge.ir.elementwise import Elementwise

_MAX_DEPTH = 32


def without_repeats(x: Value, axis: int, times: Dim) -> Value | None:
    """Returns the tensor of which `x` repeats each slice `times` in a row, if that is provable."""
    shape = ir.replaced(x.shape, axis, x.shape[axis] // times)
    copy, own = dims.Symbol("copy", times), dims.indices(shape)

    @functools.cache
    def read(value: Value, index: Shape, depth: int) -> Value | None:
        node = value.node
        if not any(copy in dims.symbols(i) for i in index):
            return ir.reindex(value, shape, index)
        if node.op is sources.FULL:
            return ir.full(shape, node.attrs["value"], value.dtype)
        if node.op is sources.INDEX:
            [position] = views.at([node.attrs["expression"]], value.shape, index)
            is_same = copy not in dims.symbols(position)
            return sources.INDEX(expression=position, shape=shape) if is_same else None
        if depth and isinstance(node.op, views.View) and not node.attrs.get("where"):
            return read(node.operands[0], views.source_of(node, index).position, depth - 1)
        if not (depth and isinstance(node.op, Elementwise)):
            return None
        operands = []
        for operand in node.operands:
            if not (one := read(operand, index, depth - 1)):
                return None
            operands.append(one)
        return node.op.node(*operands, **node.attrs).out

    return read(x, ir.replaced(own, axis, own[axis] * times + copy.dim), _MAX_DEPTH)


def as_broadcast(x: Value, axes: range) -> Value:
    """Returns `x` as a broadcast along those of the `axes` in which it does not vary."""
    compact = x
    for axis in axes:
        if x.shape[axis] not in (0, 1):
            compact = without_repeats(compact, axis, x.shape[axis]) or compact
    return compact.broadcast_to(x.shape)

"""Defines the extension of a cache that has room to grow."""

from paddle_bridge.ir import dims, elementwise, sources, views
from paddle_bridge.ir.dims import Dim
from paddle_bridge.ir.dtypes import DType
from paddle_bridge.ir.fused_op import fused_op
from paddle_bridge.ir.graph import Value


@fused_op
def append(cache: Value, rows: Value, *, axis: int, length: Dim) -> Value:
    """Returns the cache with `rows` after its first `length` entries along the axis."""
    index = dims.indices(cache.shape)
    row = index[axis] - length
    where = [row, rows.shape[axis] - 1 - row]
    is_new, placed = (
        views.reindex(x, cache.shape, views.replaced(index, axis, row), where)
        for x in (sources.full(rows.shape, True, DType.bool), rows)
    )
    return elementwise.where(is_new, placed, cache)

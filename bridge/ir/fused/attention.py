"""Defines scaled dot-product attention, for when no gradient needs its weights."""

from paddle_bridge.ir import dims, elementwise, views
from paddle_bridge.ir.dtypes import DType
from paddle_bridge.ir.fused_op import fused_op
from paddle_bridge.ir.graph import Value

from .linear import matmul
from .softmax import softmax


@fused_op
def attention(
    query: Value,
    keys: Value,
    values: Value,
    mask: Value | None,
    visible: Value | None,
    *,
    scale: float,
    gain: float = 1.0,
    roundings: tuple[tuple[str, DType], ...] = (),
) -> Value:
    """Computes attention on `[batch, head, row, column]` operands, where each key is a column.

    Consecutive heads of the query share a head of the keys and values, if those have fewer. A score
    that is not `visible` is its `mask` alone. `roundings` gives the half type in which a model
    stores a stage. The result has the type of the query.
    """

    def stored(stage: str, x: Value) -> Value:
        return x.astype(dict(roundings).get(stage, x.dtype)).astype(x.dtype)

    keys, values = (_for_each_head(x, query.shape[1]) for x in (keys, values))
    scores = stored("scaled", stored("product", matmul(query, keys)) * scale)
    scores = scores if visible is None else elementwise.where(visible, scores, 0)
    scores = stored("masked", scores if mask is None else scores + mask)
    weights = stored("weights", softmax(scores * gain, axis=-1))
    return matmul(weights, values).astype(query.dtype)


def _for_each_head(x: Value, heads: dims.Dim) -> Value:
    if x.shape[1] == heads:
        return x
    batch, shared, *matrix = x.shape
    copies = views.unsqueeze(x, 2).broadcast_to((batch, shared, heads // shared, *matrix))
    return copies.reshape((batch, heads, *matrix))

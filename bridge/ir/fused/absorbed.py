"""Defines what `flash_attention_grad` misses of the queries whose scores a huge mask absorbs.

The kernels get zeros for those queries, which is right for every result but the keys' gradient.
"""

from paddle_bridge.ir import elementwise, views
from paddle_bridge.ir.fused_op import fused_op
from paddle_bridge.ir.graph import Value

from .linear import matmul


@fused_op
def absorbed_grad(
    query: Value,
    is_absorbed: Value,
    values: Value,
    bias: Value,
    out: Value,
    log_sum_exp: Value,
    dout: Value,
    *,
    scale: float,
) -> Value:
    """Returns the absorbed queries' share of the keys' gradient, in float32.

    `is_absorbed` has the shape of `log_sum_exp`. The weights of such a query come from its bias.
    """
    wide, transposed = elementwise.widened, views.swap_last_axes
    weights = elementwise.exp(wide(bias) - log_sum_exp)
    expected = (wide(dout) * wide(out)).sum(-1, keepdims=True)
    dproduct = weights * (matmul(dout, transposed(values)) - expected) * scale
    dproduct, query = (elementwise.where(is_absorbed, x, 0) for x in (dproduct, wide(query)))
    return matmul(transposed(dproduct), query)

"""Defines the ops for the queries whose scores vanish in their sum with a huge mask.

`flash_attention` gets zeros for those, which is right for every result but the keys' gradient.
"""

from paddle_bridge.ir import elementwise, views
from paddle_bridge.ir.fused_op import fused_op
from paddle_bridge.ir.graph import Value

from .attention import for_each_head
from .linear import matmul


@fused_op
def largest_product(query: Value, keys: Value, is_wanted: Value) -> Value:
    """Returns the largest magnitude of each wanted query's products with the keys, or else 0."""
    products = matmul(query, views.swap_last_axes(for_each_head(keys, query)))
    return elementwise.where(is_wanted, elementwise.absolute(products).max(-1, keepdims=True), 0)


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

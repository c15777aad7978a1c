"""Finds cross entropy that was written out by hand, and puts the fused op in its place.

Written by hand, it takes the logarithm of a probability, which cannot be as small as logits can
make it. The fused op works from the logits.
"""

from functools import reduce

from paddle_bridge.ir import Graph, Value, elementwise, fused, sources

from .pattern import P, Rules
from .simplify import IDENTITIES
from .zeros import drop_added_zeros

_RULES = Rules()
_MAX_DEPTH = 6  # of the nested multiplications that are searched for factors


def fuse_cross_entropy(graph: Graph) -> Graph:
    if not any(node.op is elementwise.log for node in graph.nodes):
        return graph
    return _RULES(IDENTITIES(drop_added_zeros(graph)))


@_RULES.rule(P.reduce(P.terms).named("total"))
def fuse_loss(terms: Value, total: Value) -> Value | None:
    """Fuses a sum, over the classes at least, of log(softmax) times labels and other weights."""
    factors = _factors(terms, _MAX_DEPTH)
    logs = [factor for factor in factors if _is_log_of_softmax(factor)]
    if total.node.attrs["combine"] != "add" or len(logs) != 1:
        return None
    [probabilities] = logs[0].node.operands
    [logits], axis = probabilities.node.operands, probabilities.node.attrs["axis"]
    weights = [factor for factor in factors if factor is not logs[0]]
    has_labels = any(sources.uniform_value(weight) is None for weight in weights)
    if axis not in total.node.attrs["axes"] or not has_labels or probabilities in weights:
        return None
    label = reduce(elementwise.multiply, weights)
    loss = fused.softmax_cross_entropy(logits, label, axis=axis, ignore_index=None).loss
    return -loss.sum(total.node.attrs["axes"], keepdims=True)


@_RULES.rule(P.softmax_grad(P.probabilities, P.divide(P.weights, P.probabilities)).named("dx"))
def fuse_gradient(probabilities: Value, weights: Value, dx: Value) -> Value | None:
    """Cancels the division in the logarithm's gradient against the softmax gradient's product."""
    if weights.node.op is not elementwise.multiply:
        return None
    axis = dx.node.attrs["axis"]
    sign = sources.full((), -1, dx.dtype)  # the fused loss is minus the weighted sum
    return fused.softmax_cross_entropy_grad(
        probabilities, weights, sign, axis=axis, ignore_index=None
    )


def _factors(product: Value, depth: int) -> list[Value]:
    node = product.node
    if depth and node.op is elementwise.multiply:
        return [factor for x in node.operands for factor in _factors(x, depth - 1)]
    if depth and node.op is elementwise.negate:
        return [*_factors(node.operands[0], depth - 1), sources.full_like(product, -1)]
    return [product]


def _is_log_of_softmax(x: Value) -> bool:
    return x.node.op is elementwise.log and x.node.operands[0].node.op is fused.softmax

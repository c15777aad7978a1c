"""Moves a bias and an activation into the library kernel before them, saving a pass over memory."""

from paddle_bridge.ir import Value, fused, views

from .pattern import P, Pattern, Rules

EPILOGUES = Rules()

_MATMUL = P.matmul(P.a, P.b).single_use()


def _relu(producer: Pattern) -> Pattern:
    x = producer.named("producer").used_at_most(2)  # by the comparison and by the select
    return P.select(P.less(0, x), x, 0)


def vector_along(spread: Value, axis: int) -> Value | None:
    """Returns the vector that `spread` broadcasts along every axis but this one, or None."""
    source = spread.node.operands[0] if spread.node.op is views.BROADCAST else spread
    length = spread.shape[axis]
    return source.reshape([length]) if source.size == source.shape[axis] == length else None


@EPILOGUES.rule(P.add(_MATMUL, P.spread))
def fold_bias_into_matmul(a: Value, b: Value, spread: Value) -> Value | None:
    bias = vector_along(spread, -1)
    return bias and fused.linear(a, b, bias)


@EPILOGUES.rule(P.add(P.reshape(_MATMUL).single_use(), P.spread))
def fold_bias_through_reshape(a: Value, b: Value, spread: Value) -> Value | None:
    bias = vector_along(spread, -1) if spread.shape[-1:] == b.shape[-1:] else None
    return bias and fused.linear(a, b, bias).reshape(spread.shape)


@EPILOGUES.rule(P.add(P.conv(P.a, P.b, None).single_use().named("producer"), P.spread))
def fold_bias_into_conv(a: Value, b: Value, producer: Value, spread: Value) -> Value | None:
    bias = None if producer.node.attrs["activation"] else vector_along(spread, 1)
    return bias and fused.conv(a, b, bias, **producer.node.attrs)


@EPILOGUES.rule(_relu(P.matmul(P.a, P.b)))
@EPILOGUES.rule(_relu(P.linear(P.a, P.b, P.bias)))
@EPILOGUES.rule(_relu(P.conv(P.a, P.b, P.bias)))
def fold_relu(a: Value, b: Value, bias: Value | None, producer: Value) -> Value | None:
    attrs = producer.node.attrs
    if attrs.get("activation"):
        return None
    kernel = fused.conv if producer.node.op is fused.conv else fused.linear
    return kernel(a, b, bias, **{**attrs, "activation": "relu"})

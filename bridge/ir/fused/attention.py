"""Defines scaled dot-product attention: one op for inference, and a pair for training."""

from typing import NamedTuple

from paddle_bridge.ir import elementwise, views
from paddle_bridge.ir.dtypes import DType
from paddle_bridge.ir.fused_op import fused_op
from paddle_bridge.ir.graph import Value

from .linear import matmul
from .softmax import log_sum_exp, softmax, softmax_grad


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

    keys, values = (for_each_head(x, query) for x in (keys, values))
    scores = stored("scaled", stored("product", matmul(query, keys)) * scale)
    scores = scores if visible is None else elementwise.where(visible, scores, 0)
    scores = stored("masked", scores if mask is None else scores + mask)
    weights = stored("weights", softmax(scores * gain, axis=-1))
    return matmul(weights, values).astype(query.dtype)


class AttentionOutputs(NamedTuple):
    out: Value
    logsumexp: Value  # of each row of scores, with a last axis of size 1
    weights: Value  # the softmax, before dropout


@fused_op
def training_attention(
    query: Value,
    keys: Value,
    values: Value,
    bias: Value | None,
    mask: Value | None,
    visible: Value | None,
    kept: Value | None,
    *,
    scale: float,
    gain: float = 1.0,
    upscale: float = 1.0,
) -> AttentionOutputs:
    """Computes attention with dropout, on `[*batch, head, position, feature]` operands.

    Heads are shared and scores are masked as in `attention`, but `bias` is added before `mask`.
    Dropout zeroes the weights that are not `kept`, and multiplies the rest by `upscale`. These four
    operands have size 1 where they are broadcast. `out` has the type of the query.
    """
    scores = _scores(query, keys, bias, mask, visible, scale) * gain
    weights = softmax(scores, axis=-1)
    out = matmul(_only(kept, weights * upscale), for_each_head(values, query))
    return AttentionOutputs(out.astype(query.dtype), log_sum_exp(scores, -1), weights)


class AttentionGrads(NamedTuple):
    dquery: Value
    dkeys: Value  # for each head of the query, even where those share their keys
    dvalues: Value  # likewise
    dscores: Value  # of the softmax's operand, from which a bias gets its gradient


@fused_op
def attention_grad(
    query: Value,
    keys: Value,
    values: Value,
    bias: Value | None,
    mask: Value | None,
    visible: Value | None,
    kept: Value | None,
    dout: Value,
    weights: Value | None = None,
    out: Value | None = None,
    logsumexp: Value | None = None,
    *,
    scale: float,
    gain: float = 1.0,
    upscale: float = 1.0,
) -> AttentionGrads:
    """Returns the gradients of `training_attention`, whose outputs are the last three operands.

    Without `weights`, it computes them again. `out` and `logsumexp` change no result, but let a
    kernel do that a part of a row at a time.
    """
    weights = weights or softmax(_scores(query, keys, bias, mask, visible, scale) * gain, axis=-1)
    keys, values = (for_each_head(x, query) for x in (keys, values))
    dweights = _only(kept, matmul(dout, views.swap_last_axes(values)) * upscale)
    dscores = softmax_grad(weights, views.with_shape(dweights, weights.shape), axis=-1)
    dproduct = _only(visible, dscores * (scale * gain))
    dquery = matmul(dproduct, keys)
    dkeys = matmul(views.swap_last_axes(dproduct), query)
    dvalues = matmul(views.swap_last_axes(_only(kept, weights * upscale)), dout)
    dquery, dkeys, dvalues = (x.astype(query.dtype) for x in (dquery, dkeys, dvalues))
    return AttentionGrads(dquery, dkeys, dvalues, dscores)


def _scores(
    query: Value,
    keys: Value,
    bias: Value | None,
    mask: Value | None,
    visible: Value | None,
    scale: float,
) -> Value:
    product = matmul(query, views.swap_last_axes(for_each_head(keys, query)))
    scores = _only(visible, product * scale)
    for term in filter(None, (bias, mask)):
        scores = scores + elementwise.widened(term)
    return scores


def _only(flags: Value | None, x: Value) -> Value:
    return x if flags is None else elementwise.where(flags.astype(DType.bool), x, 0)


def for_each_head(x: Value, query: Value) -> Value:
    """Repeats shared keys or values, so that each head of the query has its own."""
    *batch, shared, rows, columns = x.shape
    heads = query.shape[-3]
    if shared == heads:
        return x
    copies = views.unsqueeze(x, -3).broadcast_to((*batch, shared, heads // shared, rows, columns))
    return copies.reshape((*batch, heads, rows, columns))

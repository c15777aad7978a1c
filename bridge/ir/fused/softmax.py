"""Softmax along one axis, and cross entropy on top of it. None of them can overflow."""

from typing import NamedTuple

from .. import elementwise, sources, views
from ..dtypes import DType
from ..fused_op import fused_op
from ..graph import Value


@fused_op
def softmax(x: Value, *, axis: int) -> Value:
    exponentials = elementwise.exp(x - x.max(axis, keepdims=True))
    return exponentials / exponentials.sum(axis, keepdims=True)


@fused_op
def softmax_grad(out: Value, dy: Value, *, axis: int) -> Value:
    return (dy - (dy * out).sum(axis, keepdims=True)) * out


@fused_op
def log_softmax(x: Value, *, axis: int) -> Value:
    shifted = x - x.max(axis, keepdims=True)
    return shifted - elementwise.log(elementwise.exp(shifted).sum(axis, keepdims=True))


@fused_op
def log_softmax_grad(out: Value, dy: Value, *, axis: int) -> Value:
    return dy - elementwise.exp(out) * dy.sum(axis, keepdims=True)


class CrossEntropyOutputs(NamedTuple):
    softmax: Value
    loss: Value


@fused_op
def softmax_cross_entropy(
    logits: Value, label: Value, *, axis: int, ignore_index: int | None
) -> CrossEntropyOutputs:
    """`label` holds a class (with `axis` at size 1) or, if it is a float, each class's weight."""
    log_probabilities = log_softmax(logits, axis=axis)
    loss = negative_log_likelihood(log_probabilities, label, axis, ignore_index)
    return CrossEntropyOutputs(softmax(logits, axis=axis), loss)


@fused_op
def softmax_cross_entropy_grad(
    softmax: Value, label: Value, dloss: Value, *, axis: int, ignore_index: int | None
) -> Value:
    """The gradient of the logits."""
    if label.dtype.is_float:
        return (softmax * label.sum(axis, keepdims=True) - label) * dloss
    gradient = (softmax - one_hot(label, softmax, axis).astype(softmax.dtype)) * dloss
    return unless_ignored(gradient, label, ignore_index)


def negative_log_likelihood(
    log_probabilities: Value, label: Value, axis: int, ignore_index: int | None
) -> Value:
    shape = log_probabilities.shape
    if label.dtype.is_float:
        weights = views.with_shape(label, shape, "the label")
        # A class of no weight adds nothing, even where its probability is zero.
        terms = elementwise.where(elementwise.equal(weights, 0), 0, weights * log_probabilities)
        return -terms.sum(axis, keepdims=True)
    label = views.with_shape(label, views.replaced(shape, axis, 1), "the label")
    picked = elementwise.where(one_hot(label, log_probabilities, axis), log_probabilities, 0)
    return unless_ignored(-picked.sum(axis, keepdims=True), label, ignore_index)


def one_hot(label: Value, like: Value, axis: int) -> Value:
    return elementwise.equal(sources.iota(like.shape, axis), label.astype(DType.int64))


def unless_ignored(x: Value, label: Value, ignore_index: int | None) -> Value:
    if ignore_index is None:
        return x
    return elementwise.where(elementwise.equal(label.astype(DType.int64), ignore_index), 0, x)

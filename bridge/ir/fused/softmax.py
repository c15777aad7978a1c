"""Defines softmax along one axis, and cross entropy on top of it. None of them can overflow."""

from typing import NamedTuple

import numpy as np

from paddle_bridge.ir import elementwise, sources, views
from paddle_bridge.ir.dtypes import DType
from paddle_bridge.ir.fused_op import fused_op
from paddle_bridge.ir.graph import Value

# Paddle takes no logit to be further than this below the largest. So no probability is zero, and
# scripts that take its logarithm rely on that.
FLOOR = -64.0
# A logit below this is a mask and not a score. It keeps the floor even in logarithms, where it
# would otherwise outweigh the tiny weight that an entropy or a smoothed label gives it. The mildest
# usual mask is -1e4, which a temperature may have divided.
MASK = -2048.0


@fused_op
def softmax(x: Value, *, axis: int) -> Value:
    exponentials = elementwise.exp(elementwise.maximum(shifted(x, axis), FLOOR))
    return exponentials / exponentials.sum(axis, keepdims=True)


@fused_op
def softmax_grad(out: Value, dy: Value, *, axis: int) -> Value:
    return (dy - (dy * out).sum(axis, keepdims=True)) * out


@fused_op
def log_softmax(x: Value, *, axis: int) -> Value:
    relative = shifted(x, axis)
    floored = elementwise.maximum(relative, FLOOR)
    total = elementwise.exp(floored).sum(axis, keepdims=True)
    return elementwise.where(x < MASK, floored, relative) - elementwise.log(total)


@fused_op
def log_softmax_grad(out: Value, dy: Value, *, axis: int) -> Value:
    return dy - elementwise.exp(out) * dy.sum(axis, keepdims=True)


def shifted(x: Value, axis: int) -> Value:
    """Subtracts the maximum along `axis`.

    The shift is kept finite, so that a row of only -inf gives a uniform softmax and not NaN.
    """
    return x - elementwise.maximum(x.max(axis, keepdims=True), float(np.finfo(x.dtype.numpy).min))


class CrossEntropyOutputs(NamedTuple):
    softmax: Value
    loss: Value


@fused_op
def softmax_cross_entropy(
    logits: Value, label: Value, *, axis: int, ignore_index: int | None
) -> CrossEntropyOutputs:
    """Returns the softmax of `logits`, and their cross entropy with `label`.

    `label` holds a class index (with `axis` at size 1) or, if it is a float, each class's weight.
    """
    log_probabilities = log_softmax(logits, axis=axis)
    loss = negative_log_likelihood(log_probabilities, label, axis, ignore_index)
    return CrossEntropyOutputs(softmax(logits, axis=axis), loss)


@fused_op
def softmax_cross_entropy_grad(
    softmax: Value, label: Value, dloss: Value, *, axis: int, ignore_index: int | None
) -> Value:
    """Returns the gradient of the logits."""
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
        return -(weights * log_probabilities).sum(axis, keepdims=True)
    label = views.with_shape(label, views.replaced(shape, axis, 1), "the label")
    picked = elementwise.where(one_hot(label, log_probabilities, axis), log_probabilities, 0)
    return unless_ignored(-picked.sum(axis, keepdims=True), label, ignore_index)


def one_hot(label: Value, like: Value, axis: int) -> Value:
    return elementwise.equal(sources.iota(like.shape, axis), label.astype(DType.int64))


def unless_ignored(x: Value, label: Value, ignore_index: int | None) -> Value:
    if ignore_index is None:
        return x
    return elementwise.where(elementwise.equal(label.astype(DType.int64), ignore_index), 0, x)

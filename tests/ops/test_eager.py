"""Kernels that only eager mode calls, its strided views, and the mistakes that it has to keep."""

import paddle
import paddle.nn.functional as F

from support import optest
from support.optest import Case, given, integers, normal, uniform, whole

X, ROWS, COLUMNS = normal(7, 5, 6), integers(-5, 5, 3, 4), integers(0, 5, 4)
TARGETS, bce = uniform(0, 1, 7, 5).without_grad(), F.binary_cross_entropy_with_logits


def doubled_in_place(view_of):
    def function(x):
        y = x + 1
        view_of(y).scale_(2)
        return y

    return function


def normed(x, weight, bias):
    return paddle._C_ops.group_norm(x, weight, bias, 1e-5, 2, "NCHW")


def weighted_bce(x, y):
    return bce(x, y, pos_weight=paddle.arange(5, dtype="float32") + 0.5)


CASES = [
    Case("contiguous permutation", lambda x: x.transpose([2, 0, 1]).exp(), X),
    Case("contiguous steps", lambda x: x[1::2, 1:, ::3].exp(), X),
    Case("contiguous diagonal", lambda x: x.diagonal(1, 1, 2).exp(), X, grad=False),
    Case("contiguous overlapping windows", lambda x: x.unfold(1, 3, 1).exp(), X, grad=False),
    Case("contiguous repeats", lambda x: x.as_strided([4, 9], [0, 2]).exp(), X, grad=False),
    Case("contiguous of a result", lambda x: (x * x)[:, 2].transpose([1, 0]).reshape([-1]), X),
    Case("assign_to_view with steps", doubled_in_place(lambda y: y[1:, ::2, 3]), X, grad=False),
    Case(
        "assign_to_view permuted", doubled_in_place(lambda y: y.transpose([1, 2, 0])), X, grad=False
    ),
    Case("scale of some rows", doubled_in_place(lambda y: y[2:4]), X, grad=False),
    Case("fill", lambda x: (x + 1).fill_(3), X, grad=False),
    Case("div_scale", lambda x: x / 3, X),
    Case("index_elementwise_get of rows", lambda x, i: x[i], X, COLUMNS),
    Case("index_elementwise_get in the middle", lambda x, i: x[:, i], X, ROWS),
    Case("index_elementwise_get at the end", lambda x, i: x[:, :, i], X, COLUMNS),
    Case("index_elementwise_get by two", lambda x, i, j: x[i, :, j], X, ROWS, COLUMNS),
    Case("index_elementwise_get with slices", lambda x, i: x[2:, i, 1::2], X, ROWS),
    Case("group_norm with a weight of 0", normed, normal(3, 4, 5), given([0, 1, 2, 0]), normal(4)),
    Case("sigmoid_cross_entropy_with_logits at 0", bce, whole(7, 5), TARGETS),
    Case("sigmoid_cross_entropy_with_logits weighted", weighted_bce, whole(7, 5), TARGETS),
    Case(
        "cross_entropy_with_softmax of far logits",
        lambda x, y: F.cross_entropy(x * 99, y),
        normal(4, 5),
        COLUMNS,
    ),
    Case(
        "log of a softmax by hand",
        lambda x, y: (F.softmax(x * 99).log() * y).sum(),
        normal(7, 5),
        TARGETS,
    ),
    Case("assign by copy_", lambda x: paddle.zeros_like(x).copy_(x.exp()), X, grad=False),
]
test_op = optest.eager_table(CASES)

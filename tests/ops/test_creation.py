import numpy as np
import paddle
import pytest
from paddle import _C_ops

from support import optest
from support.optest import Case, given, integers, normal

X = normal(5, 3).without_grad()


def batch(x):
    return paddle.shape(x)[0]


def like_batch(x):
    return _C_ops.full_batch_size_like(x, [2, 1], paddle.int64, 7, 0, 1, paddle.CPUPlace())


def overwritten(x, y):
    target = y * 2
    before = target + 1
    paddle.assign(x, target)
    return before, target + 1


CASES = [
    Case("full_like", lambda x: paddle.full_like(x, 3, "int32"), X),
    Case("full_with_tensor", lambda x: paddle.full([batch(x), 2], 1.5), X),
    Case("full_batch_size_like", like_batch, X),
    Case("eye", lambda x: paddle.eye(batch(x), 4), X),
    Case("sequence_mask", lambda x: paddle.nn.functional.sequence_mask(x, 6), integers(0, 9, 3, 4)),
    Case("arange", lambda x: paddle.arange(batch(x)), X),
    Case("arange downwards", lambda x: paddle.arange(batch(x), -3, -2, "int32"), X),
    Case("arange of nothing", lambda x: paddle.arange(7, batch(x)), X),
    Case("arange of floats", lambda x: paddle.arange(batch(x), dtype="float32"), X),
    Case("arange of fractions", lambda x: x.sum() + paddle.arange(0, 1, 0.1, "float32"), X),
    Case("linspace", lambda x: x.sum() + paddle.linspace(-1, 2, 7), X),
    Case("assign", paddle.assign, normal(3, 4)),
    Case("assign_value", lambda x: x + paddle.assign(np.float32([1, 2, 3])), X),
    Case(
        "assign_value of large integers",
        lambda x: x + paddle.assign(np.int64([2**53 + 1, -5])),
        integers(0, 9, 2),
    ),
    Case("assign_out_", overwritten, X, X, dynamic=False),
    Case(
        "increment", lambda x: paddle.increment(x + 1, 2), integers(2**60, 2**61, 1), dynamic=False
    ),
    Case("numel", paddle.numel, X),
    Case("shape", _C_ops.shape, X),
    Case("shape64", paddle.shape, X),
    Case("shape64 of a scalar", paddle.shape, normal(), grad=False),
    Case("cast", lambda x: x.cast("float64"), normal(3, 4)),
    Case(
        "cast to integers",
        lambda x: [x.cast(dtype) for dtype in ("int64", "int32", "int8", "bool")],
        given([-2.7, -0.5, 0, 0.5, 100.9]),
        grad=False,
    ),
]
test_op = optest.table(CASES)


@pytest.mark.covers("full", "full_int_array")
def test_constants_are_part_of_the_segment_that_reads_them():
    Case(
        "reshape", lambda x: (x + paddle.full([5, 3], 2.5)).reshape([3, 5]), X, dynamic=False
    ).check()

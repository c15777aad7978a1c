from functools import partial

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import _C_ops

from support import optest
from support.optest import Case, booleans, given, integers, normal, whole


def spreads(x, axis, keepdim=False, correction=1.0):
    """Calls the ops that a GPU build has for `var` and `std`."""
    return [op(x, axis, keepdim, True, correction) for op in (_C_ops.var, _C_ops.std)]


CASES = [
    Case("sum", paddle.sum, normal(3, 50)),
    Case("sum of columns", lambda x: x.sum(0), normal(300, 21)),
    Case("sum of some axes", lambda x: x.sum([0, 2], keepdim=True), normal(3, 4, 20)),
    Case("sum of int32", lambda x: x.sum(1), integers(0, 2**31, 3, 9, dtype="int32")),
    Case("mean", paddle.mean, normal(3, 50)),
    Case("mean of rows", lambda x: x.mean(-1), normal(3, 50)),
    Case(
        "mean of a long column",
        lambda x: x.mean(0),
        normal(4_000_000, 2, mean=3),
        reference=lambda x: np.mean(x, 0),
        eager=False,
        grad=False,
    ),
    Case("sum of nothing", lambda x: x.sum(0), normal(0, 3)),
    Case("sum of a scalar", paddle.sum, normal()),
    Case("mean_all", paddle._C_ops.mean_all, normal(3, 5)),
    Case("max with ties", lambda x: x.max(1), whole(4, 20)),
    Case("max of a scalar", paddle.max, normal()),
    Case("min", lambda x: x.min([0, 2], keepdim=True), whole(3, 4, 5)),
    Case("min of large integers", paddle.min, integers(2**60, 2**60 + 99, 40)),
    Case("amax", lambda x: x.amax(1), whole(4, 20)),
    Case("amin", paddle.amin, whole(4, 20)),
    Case("prod", lambda x: x.prod(1), normal(4, 6)),
    Case("prod of integers", paddle.prod, integers(1000, 1400, 6)),
    Case(
        "prod with zeros",
        lambda x: x.prod(1),
        given([[1, 2, 3], [4, 0, 5], [0, 6, 0]]),
        reference=lambda x: x.prod(1),
    ),
    Case("any", lambda x: x.any(1), booleans(20, 2)),
    Case("all", lambda x: x.all(0, keepdim=True), booleans(2, 20)),
    Case("all of nothing", paddle.all, booleans(0)),
    Case("logsumexp", lambda x: x.logsumexp([0, 2]), normal(3, 4, 5)),
    Case(
        "logsumexp of extremes",
        lambda x: x.logsumexp(1),
        given([[1000, 1000], [-np.inf, -np.inf], [np.inf, 0]]),
        reference=lambda x: np.logaddexp(*x.T),
        grad=False,
    ),
    Case("squared_l2_norm", paddle._C_ops.squared_l2_norm, normal(30, 7)),
    *(
        Case(f"p_norm {p}", partial(paddle.linalg.vector_norm, p=p, axis=1), whole(4, 9))
        for p in (1, 2, 3, np.inf, -np.inf)
    ),
    Case("p_norm 0", partial(paddle.linalg.vector_norm, p=0, axis=1), whole(4, 9), grad=False),
    Case("p_norm of everything", paddle.linalg.vector_norm, normal(4, 9)),
    Case("p_norm of zeros", F.normalize, given([[0, 0], [3, 4]])),
    Case("norm", lambda x: paddle._C_ops.norm(x, 1, 1e-10, False)[0], normal(3, 4, 5)),
    Case("frobenius_norm", partial(paddle.norm, p="fro", axis=[1, 2]), normal(3, 4, 5)),
    Case("var", partial(spreads, axis=[0, -1]), normal(4, 3, 9), also=["std", "std_grad"]),
    Case(
        "var of a constant and about a large mean",
        partial(spreads, axis=[1], keepdim=True, correction=0.0),
        given([[2, 2, 2, 2], [1e6, 1e6 + 1, 1e6 + 2, 1e6 + 5]]),
    ),
    Case("var of one element", partial(spreads, axis=[]), normal(), eager=False),
    Case(
        "nansum",
        lambda x: [_C_ops.nansum(x, [0], None, True), _C_ops.nansum(x, [], None, False)],
        given([[np.nan, np.nan, 1, np.inf], [np.nan, 2, 3, 4]]),
    ),
    Case(
        "dist",
        lambda x, y: [paddle.dist(x, y, p) for p in (0, 1, 2, 3, np.inf, -np.inf)],
        whole(5, 1, 4),
        whole(3, 4),
    ),
    Case("dist of zero", lambda x, y: paddle.dist(x, y), given([1, 2]), given([1, 2])),
    Case(
        "p_norm whose squares vanish",
        partial(paddle.linalg.vector_norm, axis=1),
        given([[1e-30, 0], [1e-12, 1e-12]]),
    ),
]
test_op = optest.table(CASES)

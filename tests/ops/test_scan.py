import numpy as np
import paddle
from paddle import _C_ops

from support import optest
from support.optest import Case, given, integers, normal, whole

CASES = [
    Case("cumsum", lambda x: x.cumsum(1), normal(3, 300)),
    Case("cumsum of columns", lambda x: x.cumsum(0), normal(37, 5)),
    Case("cumsum of everything", paddle.cumsum, normal(3, 5)),
    Case(
        "cumsum exclusive and reversed",
        lambda x: _C_ops.cumsum(x, 1, False, True, True),
        normal(2, 20),
    ),
    Case("cumsum of large integers", lambda x: x.cumsum(0), integers(0, 2**55, 40)),
    Case("cumsum of infinity", lambda x: x.cumsum(0), given([1, 2, np.inf, 3]), grad=False),
    Case("cumsum of a scalar", lambda x: x.cumsum(0), normal()),
    Case("cumsum of nothing", lambda x: x.cumsum(0), normal(0, 3)),
    Case(
        "cumsum of a long row",
        lambda x: x.cumsum(0),
        given(np.full(1_000_000, 0.1)),
        reference=np.cumsum,
        eager=False,
        grad=False,
    ),
    Case("cumprod with zeros", lambda x: [x.cumprod(0), x.cumprod(1)], whole(6, 9), kernel="scan"),
    Case(
        "cumprod exclusive or reversed",
        lambda x: [_C_ops.cumprod(x, 1, True, False), _C_ops.cumprod(x, 1, False, True)],
        whole(3, 5, 2),
        dynamic=False,
    ),
    Case(
        "cumprod beyond the range of floats",
        lambda x: x.cumprod(1),
        given([[0, 0, *[1e30] * 38], [2, 3, np.nan, *[1] * 37]]),
        dynamic=False,
    ),
    Case("cumprod of integers", lambda x: x.cumprod(0), integers(1, 99, 30), dynamic=False),
    Case(
        "cummax",
        lambda x: [*paddle.cummax(x, 1), *paddle.cummin(x, -1, "int32")],
        given([[1, 1, 0, 3, 3, np.nan, 5, np.nan], [-np.inf, -np.inf, 2, np.inf, 0, 0, np.inf, 1]]),
        also=["cummin", "cummin_grad"],
    ),
    Case(
        "cumprod of infinities",
        lambda x: [x.cumprod(1), _C_ops.cumprod(x, 1, True, False)],
        given([[0, 2, np.inf, 0], [2, 0, 3, np.nan], [np.nan, 1, 2, 3]]),
        dynamic=False,
    ),
]
test_op = optest.table(CASES)

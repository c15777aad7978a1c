import numpy as np
import paddle
from paddle import _C_ops

from support import optest
from support.optest import Case, given, integers, normal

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
]
test_op = optest.table(CASES)

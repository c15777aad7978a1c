import numpy as np
import paddle

from support import optest
from support.optest import Case, booleans, given, integers, normal, whole

COMPARISONS = ["equal", "not_equal", "less_than", "less_equal", "greater_than", "greater_equal"]
SPECIAL = given([np.nan, np.inf, -np.inf, 0, 1])
NEAR = integers(2**60, 2**60 + 3, 20)
BITS = integers(-(2**62), 2**62, 20)
COUNTS = given([[-1], [0], [1], [7], [8], [31], [32], [63], [64], [127]], "int64")


def shifts(x, counts):
    return [
        shift(x.astype(dtype), counts.astype(dtype), is_arithmetic)
        for dtype in ("int64", "int32", "int8", "uint8")
        for shift, is_arithmetic in [
            (paddle.bitwise_left_shift, True),
            (paddle.bitwise_right_shift, True),
            (paddle.bitwise_right_shift, False),
        ]
    ]


def row(label, *inputs):
    return Case(label, getattr(paddle, label.split()[0]), *inputs, grad=False, dynamic=False)


CASES = [
    *(row(op, given([[np.nan], [np.inf], [0], [2]]), SPECIAL) for op in COMPARISONS),
    row("less_than large integers", NEAR, NEAR),
    row("equal large integers", NEAR, NEAR),
    row("equal_all", given([[1, 2], [3, 4]]), given([[1, 2], [3, 4]])),
    row("equal_all but one", given([1, 2, 3]), given([1, 2, 4])),
    *(row(op, SPECIAL) for op in ["isnan", "isinf", "isfinite"]),
    row("logical_and", booleans(4, 5), booleans(5)),
    row("logical_or", whole(4, 5), whole(4, 1)),
    row("logical_xor", booleans(20), booleans(20)),
    row("logical_not", whole(20)),
    *(row(op, BITS, BITS) for op in ["bitwise_and", "bitwise_or", "bitwise_xor"]),
    row("bitwise_not", BITS),
    row("bitwise_not of booleans", booleans(20)),
    Case("where", paddle.where, booleans(4, 5), normal(4, 5), normal(4, 5)),
    Case("where broadcasting", paddle.where, booleans(4, 1), normal(4, 5), normal(5)),
    Case("masked_fill", lambda x, mask: x.masked_fill(mask, -9.0), normal(4, 5), booleans(5)),
    Case("bitwise_left_shift", shifts, BITS, COUNTS, also=["bitwise_right_shift"], dynamic=False),
    Case(
        "isclose",
        lambda x, y: [paddle.isclose(x, y), paddle.isclose(x, y, 0.1, 0.5, equal_nan=True)],
        given([np.nan, np.nan, np.inf, np.inf, 1, np.inf, 0, 1, 10, 11.55, 0]),
        given([np.nan, 1, np.inf, -np.inf, np.inf, 1, 1e-9, 1.00002, 11.55, 10, 0.5]),
        grad=False,
    ),
]
test_op = optest.table(CASES)

import numpy as np
import paddle

from support import optest
from support.optest import Case, booleans, given, integers, normal, whole

COMPARISONS = ["equal", "not_equal", "less_than", "less_equal", "greater_than", "greater_equal"]
SPECIAL = given([np.nan, np.inf, -np.inf, 0, 1])
NEAR = integers(2**60, 2**60 + 3, 20)
BITS = integers(-(2**62), 2**62, 20)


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
]
test_op = optest.table(CASES)

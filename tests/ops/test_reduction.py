import numpy as np
import paddle

from support import optest
from support.optest import Case, integers, normal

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
        grad=False,
    ),
]
test_op = optest.table(CASES)

import paddle

from support import optest
from support.optest import Case, integers, normal, uniform

CASES = [
    Case("add", paddle.add, normal(3, 37), normal(3, 37)),
    Case("add a bias", paddle.add, normal(100, 5, 19), normal(19)),
    Case("add broadcasting both ways", paddle.add, normal(4, 1, 5), normal(3, 1)),
    Case("add a first size of one", paddle.add, normal(1, 6), normal(5, 6)),
    Case("add large integers", paddle.add, integers(2**60, 2**61, 9), integers(0, 9, 9)),
    Case("subtract", paddle.subtract, normal(3, 5), normal(5)),
    Case("multiply", paddle.multiply, normal(2, 3, 4), normal(2, 1, 4)),
    Case("multiply scalars", paddle.multiply, normal(), normal()),
    Case("divide", paddle.divide, normal(3, 5), uniform(1, 2, 3, 1)),
    Case(
        "divide float64",
        paddle.divide,
        normal(7, dtype="float64"),
        uniform(1, 2, 7, dtype="float64"),
    ),
    Case("add_n", lambda *xs: paddle.add_n(xs), normal(2, 3), normal(2, 3), normal(2, 3)),
    Case("scale", lambda x: paddle.scale(x, 2.5, -1), normal(4, 5)),
    Case("scale after the bias", lambda x: paddle.scale(x, 2.5, -1, False), normal(4, 5)),
    Case("sign", paddle.sign, integers(-2, 3, 20, dtype="float32"), grad=False),
]
test_op = optest.table(CASES)

import numpy as np
import paddle
import pytest

from support import optest
from support.optest import Case, booleans, given, integers, normal, uniform, whole
from support.programs import Program, bridged

LARGE = integers(-(2**61), 2**61, 5, 4)
DIVISORS = given([7, -7, 1, -(2**40)], "int64")
DIVIDENDS, FLOAT_DIVISORS = given([1, -1, 6, 1e30, 1, 5]), given([0.1, 0.1, -3, 7, 0, np.inf])

CASES = [
    Case("add", paddle.add, normal(3, 37), normal(3, 37)),
    Case("add a bias", paddle.add, normal(100, 5, 19), normal(19)),
    Case("add broadcasting both ways", paddle.add, normal(4, 1, 5), normal(3, 1)),
    Case("add a first size of one", paddle.add, normal(1, 6), normal(5, 6)),
    Case("add large integers", paddle.add, integers(2**60, 2**61, 9), integers(0, 9, 9)),
    Case("add and multiply booleans", lambda x, y: [x + y, x * y], booleans(20), booleans(20)),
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
    Case("maximum with ties", paddle.maximum, whole(5, 7), whole(7)),
    Case("maximum of NaN", paddle.maximum, given([np.nan, 1]), given([1, np.nan]), grad=False),
    Case("minimum with ties", paddle.minimum, whole(5, 7), whole(5, 7)),
    Case("minimum of large integers", paddle.minimum, LARGE, LARGE),
    Case("clip", lambda x: x.clip(-1, 1), whole(5, 7)),
    Case("clip from below", lambda x: x.clip(min=0.5), given([np.nan, 0, 1, 1e30])),
    Case("clip integers", lambda x: x.clip(0, 5), integers(-9, 9, 20)),
    Case("lerp", paddle.lerp, normal(3, 5), normal(5), uniform(0, 1, 3, 1).without_grad()),
    Case("floor_divide", paddle.floor_divide, LARGE, DIVISORS),
    Case("floor_divide floats", paddle.floor_divide, DIVIDENDS, FLOAT_DIVISORS, grad=False),
    Case("remainder", paddle.remainder, normal(4, 6), given([0.3, -0.3, 2, -2, 1, -1])),
    Case("remainder of integers", paddle.remainder, LARGE, DIVISORS),
    Case("remainder of extremes", paddle.remainder, DIVIDENDS, FLOAT_DIVISORS, grad=False),
    Case("pow", lambda x: [x.pow(y) for y in (0, 1, 2, 3, 7, -2, 11)], uniform(-1.2, -0.8, 20)),
    Case(
        "pow of fractions", lambda x: [x.pow(y) for y in (0.5, -0.5, 2.5, 0.3)], uniform(1, 2, 20)
    ),
    Case("pow of integers", lambda x: x.pow(19), integers(-9, 9, 20), reference=lambda x: x**19),
    Case("elementwise_pow", paddle.pow, uniform(0.5, 2, 3, 5), normal(5)),
    Case("elementwise_pow by a constant", lambda x: x**2, normal(3, 5)),
    Case("elementwise_pow of zeros", paddle.pow, given([0, 0, 0, 2]), given([0, 1, 2, 0])),
    Case(
        "fmax fmin heaviside copysign",
        lambda x, y: [
            f(x, y) for f in (paddle.fmax, paddle.fmin, paddle.heaviside, paddle.copysign)
        ],
        given([[np.nan, np.inf, -2, -0.0, 0, 1]] * 7),
        given([[np.nan], [-np.inf], [-2], [-0.0], [0], [1], [3]]),
        also=["fmin", "fmin_grad", "heaviside", "heaviside_grad", "copysign", "copysign_grad"],
    ),
    Case(
        "trunc_divide",
        lambda x, y: [
            paddle.divide(x.astype(t), y.astype(t), rounding_mode="trunc")
            for t in ("int64", "float32")
        ],
        integers(-15, 15, 9, 4),
        DIVISORS,
    ),
]
test_op = optest.table(CASES)


def test_an_integer_divisor_of_zero_is_an_error():
    session = Program(paddle.floor_divide, {"x": np.arange(3), "y": np.arange(1, 4)}).start()
    with bridged():
        session.run()
        with pytest.raises(ValueError, match="floor_divide: an integer divisor must not be zero"):
            session.run(y=np.arange(3))

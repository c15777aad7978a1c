import numpy as np
import paddle
import pytest

from support import optest
from support.optest import Case, given, integers, normal, uniform, whole
from support.programs import Program, bridged

ANYWHERE = ["square", "exp", "expm1", "sin", "cos", "sinh", "cosh", "erf"]
POSITIVE = ["sqrt", "rsqrt", "reciprocal", "log", "log1p", "log2", "log10", "tan"]
ROUNDING = ["floor", "ceil", "trunc", "round"]


def row(op, values):
    return Case(op, getattr(paddle, op), values, dynamic=False)


CASES = [
    *(row(op, normal(3, 21)) for op in ANYWHERE),
    *(row(op, uniform(0.1, 1.4, 3, 21)) for op in POSITIVE),
    *(row(op, given(np.arange(-12, 13) / 4)) for op in ROUNDING),
    Case("sign", paddle.sign, given([-2, 0, 0.5, np.nan]), grad=False),
    Case("abs", paddle.abs, whole(20)),
    Case("abs of large integers", paddle.abs, integers(-(2**62), 2**62, 20)),
    Case("round to decimals", lambda x: [x.round(1), (x * 100).round(-1)], normal(20)),
    Case("log2 of powers", lambda x: x.log2().floor(), given(2.0 ** np.arange(-60, 60))),
    Case("rint", paddle._C_ops.rint, given([-1.5, -0.5, 0.5, 2.5, 2.6])),
]
test_op = optest.table(CASES)


@pytest.mark.parametrize("op", ["expm1", "log1p", "sinh", "cosh"])
def test_each_result_is_accurate_relative_to_itself(op):
    x = np.float32([0, 1e-30, -1e-9, 1e-4, -0.3, -1, 5, 89, np.inf, -np.inf, np.nan])
    with bridged(), np.errstate(all="ignore"):
        [actual] = Program(getattr(paddle, op), {"x": x}).start().run()
        expected = getattr(np, op)(x.astype("float64")).astype("float32")
    np.testing.assert_allclose(actual, expected, rtol=1e-6)

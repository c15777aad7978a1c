import numpy as np
import paddle
import pytest

from support import optest
from support.optest import Case, given, uniform
from support.programs import Program, bridged

ORACLES = {
    name: getattr(np, f"arc{name[1:]}")
    for name in ("atan", "asin", "acos", "asinh", "acosh", "atanh")
}
EDGES = [0, -0.0, 1, -1, 3, np.inf, -np.inf, np.nan]

CASES = [
    Case(
        "atan and the others",
        lambda x: [x.atan(), x.asin(), x.acos(), x.asinh(), x.atanh(), (x + 3).acosh()],
        uniform(-0.9, 0.9, 5, 7),
        also=[*ORACLES, *(f"{name}_grad" for name in ORACLES)],
    ),
    Case("atan2", paddle.atan2, given(np.repeat(EDGES, 8)), given(np.tile(EDGES, 8))),
    Case("logit", paddle.logit, given([*EDGES, 0.05, 0.3])),
    Case("logit with a margin", lambda x: x.logit(0.1), given([*EDGES, 0.05, 0.3]), eager=False),
]
test_op = optest.table(CASES)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_each_result_is_exact_to_its_last_digits(dtype):
    limits = np.finfo(dtype)
    near = np.geomspace(limits.eps, 1, 200)
    sizes = np.concatenate([np.geomspace(limits.tiny * 4, limits.max / 2, 999), 1 - near, 1 + near])
    x = np.concatenate([sizes, -sizes, EDGES]).astype(dtype)
    program = Program(lambda x: [getattr(paddle, name)(x) for name in ORACLES], {"x": x})
    with bridged(), np.errstate(all="ignore"):
        for actual, (name, oracle) in zip(program.start().run(), ORACLES.items(), strict=True):
            expected = oracle(x.astype("float64"))
            np.testing.assert_allclose(actual, expected, 4 * limits.eps, err_msg=name)
            assert (np.signbit(actual) == np.signbit(expected))[expected == 0].all(), name

import numpy as np
import paddle
import pytest

from support import optest
from support.optest import Case, given, integers, normal, whole
from support.programs import Program, bridged

WITH_NAN = given([[1, np.nan, 3, np.nan], [np.inf, 0, np.inf, -np.inf], [np.nan, 1, 2, 0]])

CASES = [
    Case("topk", lambda x: paddle.topk(x, 3), normal(4, 10)),
    Case("topk smallest", lambda x: paddle.topk(x, 2, 0, False), normal(4, 10)),
    Case("topk of a scalar", lambda x: paddle.topk(x, 1), normal()),
    Case("argsort", lambda x: paddle.sort(x, 1), normal(3, 9, 2)),
    Case("argsort stable", lambda x: x.argsort(0, True, True), whole(30, 2), grad=False),
    Case("argsort of NaN", lambda x: x.argsort(stable=True), WITH_NAN, grad=False),
    Case("argmax with ties", lambda x: x.argmax(-1), whole(4, 40), grad=False),
    Case(
        "argmax of everything",
        lambda x: [x.argmax(), x.argmax(keepdim=True)],
        integers(0, 99, 4, 5),
    ),
    Case("argmax of a scalar", paddle.argmax, integers(0, 9)),
    Case("argmax of NaN", lambda x: x.argmax(1), WITH_NAN, grad=False),
    Case("argmin", lambda x: x.argmin(0, True, "int32"), whole(9, 20), grad=False),
    Case("accuracy", paddle.static.accuracy, normal(50, 4), integers(0, 4, 50, 1), grad=False),
    Case(
        "accuracy top two",
        lambda x, label: paddle.metric.accuracy(x, label, k=2),
        normal(50, 4),
        integers(0, 4, 50, 1),
        grad=False,
    ),
]
test_op = optest.table(CASES)


@pytest.mark.parametrize("length", [10, 100, 700])
@pytest.mark.parametrize("descending", [False, True])
def test_ties_come_in_paddles_order(length, descending):
    def build(x):
        tops = (paddle.topk(x, 7, -1, descending, in_order)[1] for in_order in (True, False))
        return x.argsort(-1, descending), *tops

    program = Program(build, {"x": whole(4, length).make(np.random.default_rng(0))})
    expected = program.start().run()
    with bridged():
        for pair in zip(program.start().run(), expected, strict=True):
            np.testing.assert_array_equal(*pair)

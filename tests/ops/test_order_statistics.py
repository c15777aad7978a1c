import numpy as np
import paddle

from support import optest
from support.coverage import assert_engine_ran
from support.graphs import assert_close
from support.optest import Case, Input, given, integers, normal, whole
from support.programs import bridged

WITH_NAN = given([[2, np.nan, np.nan, 1], [np.inf, 0, 1, -np.inf], [np.nan, 1, 1, 0]])
SORTED = Input(lambda rng: np.sort(rng.integers(-3, 4, (3, 11))).astype("float32"))

CASES = [
    Case("kthvalue", lambda x: [*x.kthvalue(2, 1), *x.kthvalue(3, -1, True)], normal(3, 150, 6)),
    Case("median of even and odd counts", lambda x: [x.median(0), x.median(1, True)], normal(4, 7)),
    Case("median of everything", lambda x: [x.median(), x.median(mode="min")], normal(4, 6)),
    Case("median with its position", lambda x: x.median(1, mode="min"), normal(3, 20, 2)),
    Case("median of NaN", lambda x: [*x.median(1, mode="min"), x.median()], WITH_NAN),
    Case("median of a scalar", paddle.median, normal(), eager=False),
    Case(
        "searchsorted",
        lambda rows, x: [paddle.searchsorted(rows, x), paddle.searchsorted(rows, x, True, True)],
        SORTED,
        whole(3, 9),
        grad=False,
    ),
    Case(
        "searchsorted among unsorted integers",
        lambda edges, x: paddle.bucketize(x, edges),
        integers(-2, 3, 8),
        given([[np.nan, np.inf, -np.inf], [-0.5, 0, 1.5]]),
        grad=False,
    ),
]
test_op = optest.table(CASES)


def test_ties_take_paddles_positions_and_shares_of_the_gradient():
    def statistics(x):
        return [*x.kthvalue(9, 1), *x.median(1, mode="min"), x.median(1), x.median(mode="min")]

    program = Case("ties", statistics, whole(5, 40)).program()
    expected = program.start().run()
    with bridged():
        for pair in zip(program.start().run(), expected, strict=True):
            assert_close(*pair)


def test_nan_in_one_row_moves_the_gradient_of_another_only_in_dygraph():
    """There Paddle's own kernel runs the first calls, and mixes up the rows' positions."""
    x = given([[4, 1, 3, 2], [np.nan, 1, 2, 3]])
    case = Case("median", lambda x: x.median(1), x)
    assert_engine_ran(case.check_eagerly(), case.ops)
    with bridged():
        _, gradient = case.program().start().run()
    assert gradient[0].nonzero()[0].tolist() == [2, 3]

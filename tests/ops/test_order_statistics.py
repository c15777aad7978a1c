import numpy as np
import paddle

from support import optest
from support.optest import Case, Input, given, integers, normal, whole

WITH_NAN = given([[2, np.nan, np.nan, 1], [np.inf, 0, np.inf, -np.inf], [np.nan, 1, 1, 0]])
SORTED = Input(lambda rng: np.sort(rng.integers(-3, 4, (3, 11))).astype("float32"))

CASES = [
    Case("kthvalue", lambda x: [*x.kthvalue(2, 1), *x.kthvalue(3, -1, True)], whole(3, 150, 6)),
    Case("median of even and odd counts", lambda x: [x.median(0), x.median(1, True)], whole(4, 7)),
    Case("median of everything", lambda x: [x.median(), x.median(mode="min")], whole(4, 6)),
    Case("median with its position", lambda x: x.median(1, mode="min"), whole(3, 20, 2)),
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

from functools import partial

import paddle.nn.functional as F

from support import optest
from support.optest import Case, given, integers, normal

CE = "cross_entropy_with_softmax"

CASES = [
    Case("softmax", F.softmax, normal(4, 37)),
    Case("softmax first axis", partial(F.softmax, axis=0), normal(4, 37)),
    Case("log_softmax", F.log_softmax, normal(4, 37)),
    Case(CE, F.cross_entropy, normal(6, 10), integers(0, 10, 6)),
    Case(
        f"{CE} ignoring", partial(F.cross_entropy, ignore_index=1), normal(9, 3), integers(0, 3, 9)
    ),
    Case(
        f"{CE} does not overflow",
        F.cross_entropy,
        given([[1000, -1000]]),
        given([1], "int64"),
        reference=lambda x, label: x[0, 0] - x[0, 1],
    ),
]
test_op = optest.table(CASES)

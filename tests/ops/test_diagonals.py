from functools import partial

import paddle

from support import optest
from support.optest import Case, normal

CASES = [
    Case("diag of a vector", partial(paddle.diag, offset=-2, padding_value=3), normal(4)),
    Case("diag of a matrix", partial(paddle.diag, offset=1), normal(4, 6), dynamic=False),
    Case("diagonal", paddle.diagonal, normal(5, 3, 2)),
    Case("diagonal below", partial(paddle.diagonal, offset=-1, axis1=-1, axis2=1), normal(2, 5, 4)),
    Case("trace", lambda x: [x.trace(), x.trace(-1, 2, 1), x.trace(9)], normal(4, 5, 3)),
    Case(
        "diag_embed",
        lambda x: [paddle.diag_embed(x), paddle.diag_embed(x, -2, 3, 0)],
        normal(2, 3, 4),
        grad=False,
    ),
]
test_op = optest.table(CASES)

import paddle

from support import optest
from support.optest import Case, integers, normal

CASES = [
    Case("concat", lambda *xs: paddle.concat(xs, -2), normal(2, 3, 4), normal(2, 5, 4)),
    Case("concat rows", lambda *xs: paddle.concat(xs), normal(2, 4).without_grad(), normal(3, 4)),
    Case("concat with nothing", lambda *xs: paddle.concat(xs), normal(0, 4), normal(3, 4)),
    Case("concat a tensor twice", lambda x: paddle.concat([x, x], 1), normal(3, 4)),
    Case("split", lambda x: x.split([1, -1, 2]), normal(7, 3)),
    Case("split with a part unused", lambda x: x.split([1, 2], 1)[1], normal(7, 3)),
    Case("split_with_num", lambda x: x.split(3, -1), normal(2, 6)),
    Case("stack", lambda *xs: paddle.stack(xs, -1), normal(3, 4), normal(3, 4)),
    Case("stack scalars", lambda *xs: paddle.stack(xs), integers(0, 9), integers(0, 9)),
    Case("unstack", lambda x: paddle.unstack(x, 1), normal(4, 3, 2)),
    Case("unbind", lambda x: x.unbind(-1), normal(4, 3)),
]
test_op = optest.table(CASES)

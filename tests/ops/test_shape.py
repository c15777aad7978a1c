import paddle

from support import optest
from support.optest import Case, normal

CASES = [
    Case("reshape", lambda x: x.reshape([0, -1, 2]), normal(3, 4, 5)),
    Case(
        "reshape a transpose", lambda x: x.transpose([2, 0, 1]).reshape([-1, 10]), normal(3, 4, 5)
    ),
    Case("flatten", lambda x: paddle.flatten(x, 1), normal(3, 4, 5)),
    Case("unsqueeze", lambda x: x.unsqueeze([0, -1]), normal(3, 4)),
    Case("squeeze", lambda x: x.squeeze([1, 2]), normal(3, 1, 4, 1)),
    Case("squeeze the first axis", lambda x: x.squeeze(0), normal(1, 4), dynamic=False),
    Case("transpose", lambda x: x.transpose([1, 2, 0]), normal(3, 18, 5)),
]
test_op = optest.table(CASES)

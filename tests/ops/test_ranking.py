import paddle

from support import optest
from support.optest import Case, integers, normal

CASES = [
    Case("topk", lambda x: paddle.topk(x, 3), normal(4, 10), grad=False),
    Case("topk smallest", lambda x: paddle.topk(x, 2, 0, False), normal(4, 10), grad=False),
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

import paddle
import paddle.nn.functional as F

from support import optest
from support.optest import Case, normal

CASES = [
    Case("matmul", paddle.matmul, normal(5, 7), normal(7, 3), kernel="onednn.matmul"),
    Case(
        "matmul transposed",
        lambda x, y: paddle.matmul(x, y, True, True),
        normal(7, 5),
        normal(3, 7),
    ),
    Case("matmul batched", paddle.matmul, normal(2, 5, 7), normal(2, 7, 3)),
    Case("matmul of y alone", paddle.matmul, normal(2, 5, 7).without_grad(), normal(7, 3)),
    Case(
        "matmul float64",
        paddle.matmul,
        normal(5, 7, dtype="float64"),
        normal(7, 3, dtype="float64"),
    ),
    Case(
        "matmul bias relu",
        lambda *xs: F.relu(F.linear(*xs)),
        normal(9, 7),
        normal(7, 20),
        normal(20),
    ),
]
test_op = optest.table(CASES)

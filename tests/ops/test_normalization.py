import paddle.nn.functional as F

from support import optest
from support.optest import Case, normal, uniform


def batch_norm(**options):
    return lambda x, mean, variance, *affine: F.batch_norm(x, mean, variance, *affine, **options)


VECTORS = normal(5).without_grad(), uniform(1, 2, 5).without_grad(), normal(5), normal(5)

CASES = [
    Case(
        "batch_norm training",
        batch_norm(training=True),
        normal(4, 5, 6, 7),
        *VECTORS,
        dynamic=False,
    ),
    Case("batch_norm scoring", batch_norm(), normal(4, 5, 6, 7), *VECTORS),
]
test_op = optest.table(CASES)

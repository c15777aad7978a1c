from functools import partial

import paddle.nn.functional as F

from support import optest
from support.optest import Case, normal

UNEVEN = {"kernel_sizes": [3, 2], "strides": [2, 1], "paddings": [1, 0, 2, 1], "dilations": [1, 2]}
CASES = [
    Case("unfold", partial(F.unfold, kernel_sizes=2, strides=2), normal(2, 3, 5, 6)),
    Case("unfold unevenly", partial(F.unfold, **UNEVEN), normal(2, 3, 7, 6)),
    # `F.fold` refuses an open batch.
    Case(
        "fold",
        partial(F.fold, output_sizes=[4, 5], kernel_sizes=2),
        normal(2, 12, 12),
        dynamic=False,
    ),
    Case(
        "fold unevenly",
        partial(F.fold, output_sizes=[7, 6], **UNEVEN | {"paddings": [1, 0]}),
        normal(2, 18, 16),
        dynamic=False,
    ),
]
test_op = optest.table(CASES)

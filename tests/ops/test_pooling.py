from functools import partial

import paddle.nn.functional as F

from support import optest
from support.optest import Case, integers, normal

IMAGE = normal(2, 3, 9, 8)
TIES = integers(0, 2, 2, 3, 9, 8, dtype="float32")

CASES = [
    Case("pool2d max", partial(F.max_pool2d, kernel_size=2), IMAGE),
    Case("pool2d max with ties", partial(F.max_pool2d, kernel_size=3, stride=2, padding=1), TIES),
    Case("pool2d average", partial(F.avg_pool2d, kernel_size=3, stride=2, padding=1), IMAGE),
    Case(
        "pool2d inclusive", partial(F.avg_pool2d, kernel_size=3, padding=1, exclusive=False), IMAGE
    ),
    Case("pool2d global", partial(F.adaptive_avg_pool2d, output_size=1), IMAGE),
]
test_op = optest.table(CASES)

from functools import partial

import paddle.nn.functional as F

from support import optest
from support.optest import Case, normal, uniform, whole

CASES = [
    *(
        Case(
            f"grid_sample {padding} {aligned=}",
            partial(F.grid_sample, padding_mode=padding, align_corners=aligned),
            normal(2, 3, 5, 4),
            uniform(-3, 3, 2, 6, 7, 2) if padding == "reflection" else normal(2, 6, 7, 2),
        )
        for padding in ("zeros", "border", "reflection")
        for aligned in (False, True)
    ),
    Case("grid_sample on pixels", F.grid_sample, normal(1, 2, 3, 5), whole(1, 6, 6, 2)),
    Case(
        "grid_sample of one row",
        partial(F.grid_sample, padding_mode="reflection"),
        normal(1, 2, 1, 5),
        normal(1, 2, 3, 2),
    ),
    Case("grid_sample of a volume", F.grid_sample, normal(2, 2, 3, 4, 5), normal(2, 3, 2, 4, 3)),
    Case("affine_grid", partial(F.affine_grid, out_shape=[2, 1, 4, 5]), normal(2, 2, 3)),
    Case(
        "affine_grid of a volume",
        partial(F.affine_grid, out_shape=[2, 1, 3, 4, 5], align_corners=False),
        normal(2, 3, 4),
    ),
]
test_op = optest.table(CASES)

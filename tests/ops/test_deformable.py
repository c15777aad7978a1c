from paddle.vision.ops import deform_conv2d

from support import optest
from support.optest import Case, normal, whole

CASES = [
    Case(
        "deformable_conv on whole pixels",
        lambda x, offset, w: deform_conv2d(x, offset, w, padding=1),
        normal(2, 3, 4, 5),
        whole(2, 18, 4, 5),
        normal(4, 3, 3, 3),
    ),
    Case(
        "deformable_conv with a mask and groups",
        lambda x, offset, w, mask: deform_conv2d(
            x, offset, w, None, [2, 1], [1, 0], [1, 2], deformable_groups=3, groups=2, mask=mask
        ),
        normal(2, 6, 7, 6),
        normal(2, 36, 4, 4),
        normal(6, 3, 3, 2),
        normal(2, 18, 4, 4),
        dynamic=False,  # Paddle cannot divide an open number of filters into groups
    ),
]
test_op = optest.table(CASES)

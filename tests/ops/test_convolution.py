from functools import partial

import paddle.nn.functional as F

from support import optest
from support.optest import Case, normal

IMAGE, FILTER = normal(2, 4, 9, 8), normal(6, 4, 3, 2)

CASES = [
    Case("conv2d", F.conv2d, IMAGE, FILTER, kernel="onednn.conv_weight_grad"),
    Case("conv2d strided", partial(F.conv2d, stride=2, padding=1), IMAGE, FILTER),
    Case("conv2d same", partial(F.conv2d, stride=2, padding="SAME"), IMAGE, FILTER),
    Case("conv2d uneven padding", partial(F.conv2d, padding=[0, 2, 1, 0]), IMAGE, FILTER),
    Case("conv2d dilated", partial(F.conv2d, dilation=2, stride=[2, 1]), IMAGE, FILTER),
    Case("conv2d grouped", partial(F.conv2d, groups=2), IMAGE, normal(6, 2, 3, 3)),
    Case("conv2d NHWC", partial(F.conv2d, data_format="NHWC"), normal(2, 9, 8, 4), FILTER),
    Case("conv2d bias relu", lambda *xs: F.relu(F.conv2d(*xs)), IMAGE, FILTER, normal(6)),
]
test_op = optest.table(CASES)

from functools import partial

import paddle.nn.functional as F

from support import optest
from support.optest import Case, normal
from support.sizes import open_sizes

LINE, IMAGE, VOLUME = normal(2, 4, 9), normal(2, 4, 9, 8), normal(2, 4, 5, 4, 6)
FILTER, TRANSPOSED = normal(6, 4, 3, 2), normal(4, 3, 3, 2)


def case(op, function, x, weight, **options):
    axes = range(1, len(options["data_format"]) - 1) if "data_format" in options else None
    axes = () if "output_padding" in options else axes  # which Paddle would add to a size of -1
    function = open_sizes(partial(function, **options), axes, 4 if "transpose" in op else None)
    return Case(f"{op} {options}", function, x, weight, kernel="*_weight_grad")


conv2d = partial(case, "conv2d", F.conv2d)
conv2d_transpose = partial(case, "conv2d_transpose", F.conv2d_transpose)

CASES = [
    conv2d(IMAGE, FILTER),
    conv2d(IMAGE, FILTER, stride=2, padding=1),
    conv2d(IMAGE, FILTER, stride=2, padding="SAME"),
    conv2d(IMAGE, FILTER, padding=[0, 2, 1, 0]),
    conv2d(IMAGE, FILTER, dilation=2, stride=[2, 1]),
    conv2d(IMAGE, normal(6, 2, 3, 3), groups=2),
    conv2d(normal(2, 9, 8, 4), FILTER, data_format="NHWC"),
    Case(
        "depthwise_conv2d",
        open_sizes(partial(F.conv2d, groups=4, stride=2, padding=1), channels=8),
        IMAGE,
        normal(8, 1, 3, 3),
    ),
    case("conv2d 1-D", F.conv1d, LINE, normal(6, 2, 3), groups=2, dilation=2, padding=1),
    case("conv3d", F.conv3d, VOLUME, normal(6, 2, 2, 3, 2), groups=2, dilation=[2, 1, 1], stride=2),
    Case(
        "conv2d of too small an image",
        open_sizes(partial(F.conv2d, stride=2)),
        normal(2, 4, 2, 5),
        FILTER,
    ),
    Case("conv2d of no images", F.conv2d, normal(0, 4, 9, 8), FILTER),
    Case(
        "conv2d float64",
        F.conv2d,
        normal(2, 2, 5, 4, dtype="float64"),
        normal(3, 2, 3, 2, dtype="float64"),
    ),
    *(
        Case(
            f"{op} float64 {options}",
            partial(function, **options),
            normal(2, 6, 7, 5, dtype="float64"),
            normal(*weight, dtype="float64"),
            dynamic=False,
        )
        for op, function, weight, options in [
            ("conv2d", F.conv2d, (7, 6, 3, 2), {"padding": 1}),
            ("conv2d", F.conv2d, (7, 6, 3, 2), {"padding": [4, 0], "stride": 2}),
            ("conv2d", F.conv2d, (6, 3, 3, 2), {"groups": 2, "padding": [0, 2, 1, 0]}),
            ("depthwise_conv2d", F.conv2d, (12, 1, 3, 4), {"groups": 6, "dilation": [2, 1]}),
            ("depthwise_conv2d", F.conv2d, (6, 1, 3, 3), {"groups": 6, "stride": 2, "padding": 1}),
            ("conv2d_transpose", F.conv2d_transpose, (6, 2, 3, 3), {"groups": 2, "padding": 1}),
        ]
    ),
    conv2d(IMAGE, FILTER, padding=4),
    Case(
        "conv2d_transpose of no images",
        open_sizes(F.conv2d_transpose, channels=4),
        normal(0, 4, 9, 8),
        TRANSPOSED,
    ),
    Case("conv2d bias relu", lambda *xs: F.relu(F.conv2d(*xs)), IMAGE, FILTER, normal(6)),
    conv2d_transpose(IMAGE, normal(4, 3, 2, 2), stride=2),
    conv2d_transpose(IMAGE, TRANSPOSED, stride=[2, 3], padding=[2, 0, 0, 1], output_padding=1),
    Case(
        "conv2d_transpose with a window wholly in padding, which oneDNN does not get",
        open_sizes(
            partial(F.conv2d_transpose, stride=[2, 3], padding=[1, 0, 2, 1], output_padding=1),
            (),
            4,
        ),
        IMAGE,
        TRANSPOSED,
    ),
    conv2d_transpose(IMAGE, TRANSPOSED, stride=2, padding="SAME"),
    conv2d_transpose(IMAGE, TRANSPOSED, stride=2, output_size=[20, 16]),
    conv2d_transpose(IMAGE, TRANSPOSED, stride=2, dilation=2, groups=2),
    conv2d_transpose(normal(2, 9, 8, 4), TRANSPOSED, data_format="NHWC"),
    case("depthwise_conv2d_transpose", F.conv2d_transpose, IMAGE, normal(4, 1, 3, 3), groups=4),
    case("conv2d_transpose 1-D", F.conv1d_transpose, LINE, normal(4, 3, 3), stride=2, padding=1),
    case("conv3d_transpose", F.conv3d_transpose, VOLUME, normal(4, 2, 2, 3, 2), stride=2, groups=2),
]
test_op = optest.table(CASES)

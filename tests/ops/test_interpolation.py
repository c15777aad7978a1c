from functools import partial

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

from support import optest
from support.optest import Case, normal
from support.programs import Program, bridged
from support.sizes import open_sizes

LINE, IMAGE, VOLUME = normal(2, 3, 7), normal(2, 3, 6, 7), normal(2, 2, 3, 4, 5)


def resize(mode, x, **options):
    function = partial(F.interpolate, mode=mode, **options)
    axes = (1, 2) if options.get("data_format") == "NHWC" else None
    return Case(f"{mode}_interp {options}", open_sizes(function, axes), x)


def resize_to_tensors(x):
    return F.interpolate(x, size=[paddle.full([1], 9, "int32"), 4], mode="bilinear")


CASES = [
    resize("nearest", IMAGE, scale_factor=2),
    resize("nearest", IMAGE, scale_factor=[3, 0.7]),
    resize("nearest", IMAGE, size=[13, 3], data_format="NHWC"),
    resize("nearest", VOLUME, scale_factor=1.5),
    resize("linear", LINE, size=[12], data_format="NCW"),
    Case(
        "linear_interp to one pixel, where Paddle's gradient goes to another than it read",
        partial(F.interpolate, mode="linear", size=[1], data_format="NCW"),
        LINE,
        reference=lambda x: x[..., 3:4],
    ),
    resize("bilinear", IMAGE, scale_factor=2),
    resize("bilinear", IMAGE, scale_factor=1.1),
    resize("bilinear", IMAGE, scale_factor=[1.1, 1.7], align_mode=1),
    resize("bilinear", IMAGE, size=[1, 10]),
    resize("bilinear", IMAGE, size=[4, 11], align_corners=True, data_format="NHWC"),
    resize("trilinear", VOLUME, size=[5, 1, 8], data_format="NCDHW"),
    resize("bicubic", IMAGE, scale_factor=[1.5, 0.6]),
    resize("bicubic", IMAGE, size=[1, 9]),
    resize("bicubic", IMAGE, size=[9, 5], align_corners=True),
    Case("bilinear_interp to sizes in tensors", resize_to_tensors, IMAGE),
    Case(
        "nearest_interp by a scale in a tensor",
        lambda x: F.interpolate(x, scale_factor=paddle.full([1], 1.5)),
        IMAGE,
    ),
    Case(
        "nearest_interp with aligned corners",
        lambda x: paddle._C_ops.nearest_interp(
            x, None, None, None, "NCHW", -1, 11, 5, [], "nearest", True, 0
        ),
        IMAGE,
    ),
]
test_op = optest.table(CASES)


@pytest.mark.parametrize(
    "options", [{"size": [2, 47]}, {"scale_factor": 0.58}, {"scale_factor": 7}]
)
def test_every_width_picks_the_pixels_that_paddle_does(options):
    """At some widths, rounding moves a pixel or changes the size: 50 * 0.58 is just under 29."""
    function = open_sizes(partial(F.interpolate, **options))
    images = [np.arange(2 * n, dtype="float32").reshape(1, 1, 2, n) for n in range(2, 60)]
    program = Program(function, {"x": images[0]}, dynamic=True)
    stock = program.start()
    expected = [stock.run(x=image) for image in images]
    with bridged():
        session = program.start()
        for image, [want] in zip(images, expected, strict=True):
            np.testing.assert_array_equal(session.run(x=image)[0], want)

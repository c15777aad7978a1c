from functools import partial

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

from support import optest
from support.graphs import assert_close
from support.optest import Case, given, integers, normal, uniform
from support.programs import Program, bridged
from support.sizes import open_sizes

LINE, IMAGE, VOLUME = normal(2, 3, 11), normal(2, 3, 9, 8), normal(2, 2, 5, 6, 7)
TIES = integers(0, 2, 2, 3, 9, 8, dtype="float32")
INDEXED = "max_pool2d_with_index"


def case(op, function, x, *arguments, **options):
    axes = (1, 2) if "data_format" in options else None
    pool = open_sizes(lambda x: function(x, *arguments, **options), axes)
    return Case(f"{op} {function.__name__}{arguments} {options}", pool, x)


def relu_then_max(x, *arguments):
    return F.max_pool2d(F.relu(x), *arguments)


def adaptive_max_by_pool2d(x):
    return paddle._C_ops.pool2d(
        x, [1, 2], [1, 1], [0, 0], False, True, "NCHW", "max", False, True, "EXPLICIT"
    )


CASES = [
    case("pool2d", F.max_pool2d, IMAGE, 2),
    case("pool2d", F.max_pool2d, TIES, 3, 2, 1),
    case("pool2d", F.max_pool2d, TIES, 3, 2, ceil_mode=True),
    case("pool2d", F.max_pool2d, TIES, 3, 2, "SAME", data_format="NHWC"),
    case("pool2d", relu_then_max, integers(-2, 2, 2, 3, 9, 8, dtype="float32"), 2),
    case("pool2d", relu_then_max, IMAGE, 3, 2, 1),
    case("pool2d past the edge", F.max_pool2d, IMAGE, 2, 2, 1, ceil_mode=True),
    case("pool2d", F.avg_pool2d, IMAGE, 3, 2, 1),
    case("pool2d", F.avg_pool2d, IMAGE, 3, 1, 1, exclusive=False),
    case("pool2d", F.avg_pool2d, IMAGE, 3, 2, 1, ceil_mode=True),
    case("pool2d", F.avg_pool2d, IMAGE, [3, 4], 3, [1, 0, 1, 2], ceil_mode=True, exclusive=False),
    case("pool2d too small", F.avg_pool2d, normal(2, 3, 2, 5), 3, 2),
    case("pool2d no images", F.max_pool2d, normal(0, 3, 4, 4), 2),
    case("pool2d an axis at a time", F.max_pool2d, TIES, [7, 5], 1, [3, 2]),
    case("pool2d an axis at a time", relu_then_max, IMAGE, 5, 1, 2),
    case("pool2d an axis at a time", F.avg_pool2d, IMAGE, [5, 7], 1, 2),
    case("pool2d an axis at a time", F.avg_pool2d, IMAGE, [9, 7], [2, 1], 3, exclusive=False),
    case("pool3d an axis at a time", F.max_pool3d, VOLUME, 3, 1, 1),
    case("pool3d an axis at a time", F.avg_pool3d, VOLUME, 3, 1, [1, 0, 1]),
    case(f"{INDEXED} an axis at a time", F.max_pool2d, TIES, 5, 1, 2, return_mask=True),
    case("pool2d", F.avg_pool1d, LINE, 3, 2, 1),
    case("pool3d", F.max_pool3d, VOLUME, 2, ceil_mode=True),
    case("pool3d", F.avg_pool3d, VOLUME, 3, 2, 1, exclusive=False),
    case("pool2d", F.adaptive_avg_pool2d, IMAGE, 1),
    case("pool2d", F.adaptive_avg_pool2d, IMAGE, [3, 4]),
    case("pool2d", F.adaptive_avg_pool2d, IMAGE, [4, 11]),
    case("pool2d", F.adaptive_avg_pool2d, IMAGE, [2, 1], data_format="NHWC"),
    case("pool3d", F.adaptive_avg_pool3d, VOLUME, [2, 4, 3]),
    case(INDEXED, F.max_pool2d, TIES, 3, 2, 1, return_mask=True),
    case(INDEXED, F.max_pool2d, TIES, 2, ceil_mode=True, return_mask=True),
    case(INDEXED, F.adaptive_max_pool2d, TIES, 1, return_mask=True),
    case(INDEXED, F.adaptive_max_pool2d, TIES, [4, 11], return_mask=True),
    case(INDEXED, F.adaptive_max_pool1d, LINE, 4),
    case("max_pool3d_with_index", F.max_pool3d, VOLUME, 2, return_mask=True),
    case("max_pool3d_with_index", F.adaptive_max_pool3d, VOLUME, [2, 4, 3], return_mask=True),
    Case(
        "pool2d adaptive maxima, which Paddle takes for plain ones",
        adaptive_max_by_pool2d,
        normal(2, 1, 2, 3),
        reference=lambda x: np.stack([x[..., :2], x[..., 1:]], 2).max((3, 4))[:, :, None],
    ),
    Case(
        "lp_pool2d",
        lambda x: [
            F.lp_pool2d(x, 2, 3, 2, 1, ceil_mode=True),
            F.lp_pool2d(x, 2.7, 2, data_format="NHWC"),
            F.lp_pool2d(x, np.inf, 2, 1),
        ],
        uniform(0.1, 2, 2, 3, 6, 7),
    ),
    Case(
        "lp_pool2d of zeros and negatives",
        lambda x: [F.lp_pool2d(x, p, [1, 2]) for p in (1, 2, 3)],
        given([[[[0, 0, -1, -2, 3, 0]]]]),
        dynamic=False,
    ),
    Case(
        "unpool with repeated indices",
        partial(F.max_unpool2d, kernel_size=2, output_size=[7, 8]),
        normal(2, 3, 3, 4),
        integers(40, 56, 2, 3, 3, 4, dtype="int32"),
    ),
    Case(
        "unpool3d",
        lambda x: F.max_unpool3d(*F.max_pool3d(x, 2, return_mask=True), 2),
        normal(2, 2, 4, 2, 6),
    ),
]
test_op = optest.table(CASES)


@pytest.mark.parametrize(
    "pool",
    [
        partial(F.max_pool2d, kernel_size=3, stride=2, ceil_mode=True),
        partial(F.avg_pool2d, kernel_size=3, stride=3, padding=1, ceil_mode=True),
        partial(F.adaptive_avg_pool2d, output_size=[3, 5]),
        partial(F.adaptive_max_pool2d, output_size=[3, 5]),
    ],
    ids=lambda pool: pool.func.__name__,
)
def test_one_program_serves_every_size(pool):
    def build(x):
        x.stop_gradient = False
        out = pool(x)
        return out, *paddle.static.gradients([out], [x])

    rng = np.random.default_rng(0)
    images = [rng.standard_normal((2, 2, n, 17 - n), "float32") for n in range(2, 16)]
    program = Program(open_sizes(build), {"x": images[0]}, dynamic=True)
    stock = program.start()
    expected = [stock.run(x=image) for image in images]
    with bridged():
        session = program.start()
        for image, wanted in zip(images, expected, strict=True):
            for pair in zip(session.run(x=image), wanted, strict=True):
                assert_close(*pair, what=f"{image.shape}")


@pytest.mark.parametrize("position", range(4))
def test_a_maximum_keeps_nan_wherever_it_is(position):
    x = np.where(np.arange(4) == position, np.nan, 1).astype("float32").reshape(1, 1, 2, 2)
    program = Program(
        lambda x: [F.max_pool2d(x, 2), *F.max_pool2d(x, 2, return_mask=True)], {"x": x}
    )
    with bridged():
        plain, indexed, index = program.start().run()
    assert np.isnan(plain.item()) and np.isnan(indexed.item()) and index.item() == position


@pytest.mark.parametrize("index", [-1, 4])
def test_unpooling_refuses_an_index_outside_the_image(index):
    feed = {"x": np.ones((1, 2, 1, 1), "float32"), "i": np.full((1, 2, 1, 1), index, "int32")}
    session = Program(partial(F.max_unpool2d, kernel_size=2), feed).start()
    with bridged():
        session.run(i=feed["i"] * 0)
        with pytest.raises(ValueError, match=r"unpool: an index must be in \[0, 4\)"):
            session.run()

"""Batch norm, by generated loops and by oneDNN's primitive."""

import numpy as np
import paddle
import pytest

from support.graphs import assert_close
from support.programs import Program, bridged
from support.sizes import open_sizes

EPSILON, MOMENTUM = 1e-3, 0.8
KERNELS = {"onednn.batch_norm", "onednn.batch_norm_grad"}
RESULTS = [
    "out",
    "mean",
    "variance",
    "saved mean",
    "saved inverse deviation",
    "dx",
    "dscale",
    "dbias",
]

# is_test, use_global_stats and trainable_statistics; and whether they mean the running statistics.
MODES = {
    "training": ((False, False, False), False),
    "scoring": ((True, False, False), True),
    "global statistics": ((False, True, False), True),
    "scoring by the batch": ((True, False, True), False),
}


def ask_for(*flags):
    """As the ops of an old program do."""
    for op in paddle.static.default_main_program().global_block().ops:
        for flag in flags if "batch_norm" in op.name() else ():
            op.set_bool_attr(flag, True)


def make_feed(shape, axis, mean=0.0):
    rng = np.random.default_rng(0)
    arrays = {name: rng.standard_normal(shape) for name in ("x", "dy")}
    arrays |= {
        name: rng.uniform(1, 2, shape[axis]) for name in ("mean", "variance", "scale", "bias")
    }
    arrays["x"] += mean
    return {name: array.astype("float32") for name, array in arrays.items()}


def make_program(feed, mode="training", data_format="NCHW", flags=(), dynamic=False):
    is_test, *statistics = MODES[mode][0]

    def build(x, dy, mean, variance, scale, bias):
        x.stop_gradient = scale.stop_gradient = bias.stop_gradient = False
        out, *others = paddle._C_ops.batch_norm(
            x, mean, variance, scale, bias, is_test, MOMENTUM, EPSILON, data_format, *statistics
        )
        dy.set_type(out.type())
        gradients = paddle.static.gradients([out], [x, scale, bias], [dy])
        ask_for(*flags)
        return out, *others[:4], *gradients

    def opened(x, dy, *vectors):
        return open_sizes(lambda x, *vectors: build(x, dy, *vectors), channels=len(feed["mean"]))(
            x, *vectors
        )

    return Program(opened, feed, dynamic)


def exact(feed, axis, frozen):
    x, dy = (np.moveaxis(feed[name].astype("float64"), axis, -1) for name in ("x", "dy"))
    axes, running = tuple(range(x.ndim - 1)), (feed["mean"], feed["variance"])
    mean, variance = batch = running if frozen else (x.mean(axes), x.var(axes))
    inv_std = (variance + EPSILON) ** -0.5
    normed = (x - mean) * inv_std
    dnormed = dy if frozen else dy - dy.mean(axes) - normed * (dy * normed).mean(axes)
    return [
        np.moveaxis(normed * feed["scale"] + feed["bias"], -1, axis),
        *(old * MOMENTUM + new * (1 - MOMENTUM) for old, new in zip(running, batch, strict=True)),
        mean,
        inv_std,
        np.moveaxis(dnormed * feed["scale"] * inv_std, -1, axis),
        (dy * normed).sum(axes),
        dy.sum(axes),
    ]


def run(program):
    with bridged() as activity:
        results = program.start().run(**{name: a.copy() for name, a in program.feed.items()})
    return results, KERNELS.intersection(activity.kernels)


def compare(actual, expected, **options):
    for name, result, wanted in zip(RESULTS, actual, expected, strict=True):
        assert_close(result, wanted.astype("float32"), what=name, **options)


with_each_kernel = pytest.mark.parametrize("flags", [(), ("use_onednn",)], ids=["loops", "onednn"])


@with_each_kernel
@pytest.mark.parametrize(
    ("shape", "data_format", "mode"),
    [
        *(((4, 19, 3, 5), "NCHW", mode) for mode in MODES),
        ((6, 5), "NCHW", "training"),
        ((3, 5, 7), "NCHW", "training"),
        ((3, 7, 5), "NHWC", "global statistics"),
        ((4, 3, 5, 19), "NHWC", "training"),
        ((2, 3, 2, 4, 5), "NCHW", "training"),
        ((2, 3, 2, 4, 5), "NHWC", "training"),
    ],
)
@pytest.mark.covers("batch_norm", "batch_norm_grad")
def test_against_the_definition(shape, data_format, mode, flags):
    axis = -1 if data_format == "NHWC" else 1
    feed = make_feed(shape, axis)
    results, kernels = run(make_program(feed, mode, data_format, flags))
    compare(results, exact(feed, axis, frozen=MODES[mode][1]))
    assert kernels == (KERNELS if flags else set())


@with_each_kernel
@pytest.mark.parametrize("shape", [(4, 3, 5, 6), (1, 3, 1, 1), (0, 3, 2, 2)])
def test_against_paddle_with_open_sizes(shape, flags):
    """Paddle passes a batch of fewer than two values a channel through."""
    feed = make_feed(shape, 1)
    results, _ = run(make_program(feed, flags=flags, dynamic=True))
    expected = make_program(feed).start().run()
    if 0 in shape:  # Paddle leaves the saved statistics unwritten
        expected[3:5] = results[3:5]
    compare(results, expected)


@with_each_kernel
def test_a_large_mean_does_not_swamp_the_variance(flags):
    feed = make_feed((16, 3, 32, 32), 1, mean=1e4)
    results, _ = run(make_program(feed, flags=flags))
    compare(results, exact(feed, 1, frozen=False), tolerance=1e-3)  # float32's step at 1e4


def test_asking_for_cudnn_on_the_cpu_changes_nothing():
    feed = make_feed((4, 3, 5), 1)
    assert run(make_program(feed, flags=["use_cudnn"]))[1] == set()
    assert run(make_program(feed, flags=["use_cudnn", "use_onednn"]))[1] == KERNELS


@with_each_kernel
@pytest.mark.parametrize("affine", [None, False], ids=["affine", "plain"])
def test_a_layer_updates_its_running_statistics_in_place(affine, flags):
    def make(flags):
        def build(x):
            x.stop_gradient = affine is None
            layer = paddle.nn.BatchNorm2D(3, weight_attr=affine, bias_attr=affine)
            out = layer(x)
            gradients = paddle.static.gradients(
                [out * out * out], [layer.weight if affine is None else x]
            )
            ask_for(*flags)
            return out, *gradients

        return Program(build, {"x": make_feed((4, 3, 5, 6), 1, mean=2)["x"]})

    stock, session = make(()).start(), make(flags).start()
    for _ in range(3):
        with bridged():
            results = session.run()
        for pair in zip(results, stock.run(), strict=True):
            assert_close(*pair)
    for pair in zip(session.state().values(), stock.state().values(), strict=True):
        assert_close(*pair)

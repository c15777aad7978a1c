import numpy as np
import paddle
import paddle.incubate.nn.functional as incubate
import paddle.nn.functional as F
import pytest

import paddle_bridge
from support import optest
from support.dygraph import ignoring_costs
from support.graphs import HALF_STEPS, TOLERANCE, assert_close
from support.optest import Case, normal
from support.programs import bridged
from support.sizes import open_sizes


def group_norm(groups, axes=None, **options):
    return open_sizes(lambda x, *affine: F.group_norm(x, groups, 1e-5, *affine, **options), axes, 6)


def instance_norm(x, *affine):
    return F.instance_norm(x, None, None, *affine)


def fused_rms_norm(x, scale, shift, bias, residual):
    return incubate.fused_rms_norm(x, scale, shift, 1e-5, 1, bias, residual)[:2]


def exact_rms_norm(x, scale, shift, bias, residual):
    x = x + bias + residual
    return x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-5) * scale + shift, x


def statistics(op, function):
    """What the op saves for its gradient, which may be left to Paddle."""
    return Case(
        f"{op} statistics",
        lambda x: function(x).get_defining_op().results(),
        normal(2, 6, 5, 4),
        grad=False,
    )


def standardized(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


def rms_norm(x, scale):
    """As a model must spell it to be trained by Paddle's CPU build."""
    return x * paddle.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * scale


CASES = [
    Case(
        "layer_norm",
        open_sizes(lambda x, *affine: F.layer_norm(x, 20, *affine), [1]),
        normal(2, 3, 20),
        normal(20),
        normal(20),
    ),
    Case("layer_norm plain over two axes", lambda x: F.layer_norm(x, [3, 7]), normal(4, 3, 7)),
    Case("layer_norm bias only", lambda x, b: F.layer_norm(x, 7, bias=b), normal(4, 7), normal(7)),
    Case("group_norm", group_norm(2), normal(2, 6, 4, 5), normal(6), normal(6)),
    Case(
        "group_norm NHWC",
        group_norm(3, (1, 2), data_format="NHWC"),
        normal(2, 4, 5, 6),
        normal(6),
        normal(6),
    ),
    Case(
        "group_norm plain 1-D",
        group_norm(2, data_format="NCL"),
        normal(2, 6, 5),
        reference=lambda x: standardized(x.reshape(2, 2, -1), 2).reshape(x.shape),
    ),
    Case(
        "instance_norm",
        open_sizes(instance_norm, channels=6),
        normal(2, 6, 4, 5),
        normal(6),
        normal(6),
    ),
    Case("instance_norm plain 1-D", instance_norm, normal(2, 6, 5)),
    Case(
        "layer_norm of no rows",
        lambda x, *affine: F.layer_norm(x, 7, *affine),
        normal(0, 7),
        normal(7),
        normal(7),
        reference=lambda x, scale, bias: x,
    ),
    Case(
        "layer_norm with a large mean",
        lambda x: F.layer_norm(x, 50),
        normal(2, 50, mean=1000),
        reference=lambda x: standardized(x, 1),
        tolerance=2e-4,  # float32's step at 1000
    ),
    statistics("layer_norm", lambda x: F.layer_norm(x, 4)),
    statistics("group_norm", group_norm(2)),
    statistics("instance_norm", instance_norm),
    Case(
        "fused_rms_norm_quant",
        fused_rms_norm,
        normal(3, 32),
        normal(32),
        normal(32),
        normal(32),
        normal(3, 32),
        reference=exact_rms_norm,  # Paddle's own kernel needs AVX-512
        eager=False,
        grad=False,
        dynamic=False,
    ),
    Case("rsqrt in RMS norm", rms_norm, normal(2, 3, 20), normal(20)),
    Case(
        "pool3d in local response norm",
        lambda x: F.local_response_norm(x, 3, 0.5),
        normal(2, 6, 4, 5),
    ),
]
test_op = optest.table(CASES)


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
def test_rms_norm_in_dygraph_before_and_after_it_is_compiled(dtype):
    """Stock Paddle has no CPU kernel for it, so the first calls run the bridge's own."""
    rng, wide = np.random.default_rng(0), "float64" if dtype == "float64" else "float32"
    arrays = [rng.integers(-16, 17, shape) / 8 for shape in [(2, 3, 20), (20,), (2, 3, 20)]]

    def results(function, dtype):
        x, scale, dy = (paddle.to_tensor(array, dtype, stop_gradient=False) for array in arrays)
        y = function(x, scale)
        return [each.astype(wide).numpy() for each in (y, *paddle.grad(y, [x, scale], dy))]

    expected = results(rms_norm, wide)
    with ignoring_costs(), bridged() as activity:
        for _ in range(4):
            actual = results(lambda x, scale: F.rms_norm(x, [20], scale, 1e-6)[0], dtype)
            for pair in zip(actual, expected, strict=True):
                assert_close(*pair, HALF_STEPS.get(dtype, TOLERANCE))
        with pytest.raises(ValueError):
            F.rms_norm(paddle.ones([2, 20], dtype), [20], paddle.ones([5], dtype))[0].numpy()
    assert {"rms_norm", "rms_norm_grad"} <= set(activity.ran)


@pytest.mark.covers("rms_norm", "rms_norm_grad")
@pytest.mark.parametrize("inputs", [[normal(4, 3, 2)], [normal(4, 3, 2), normal(6)]], ids=len)
def test_rms_norm_over_two_axes(inputs):
    def by_hand(x, scale=None):
        y = x * paddle.rsqrt(x.square().mean([1, 2], keepdim=True) + 5e-4)
        return y if scale is None else y * scale.reshape([3, 2])

    def op(x, scale=None):
        return F.rms_norm(x, [3, 2], None if scale is None else scale.reshape([3, 2]), 5e-4)[0]

    expected = Case("rms_norm", by_hand, *inputs).program().start().run()
    with paddle_bridge.enable():  # Paddle builds only an op that has a kernel
        program = Case("rms_norm", op, *inputs).program(dynamic=len(inputs) == 1)
    with bridged():
        for pair in zip(program.start().run(), expected, strict=True):
            assert_close(*pair)

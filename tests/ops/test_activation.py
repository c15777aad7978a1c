from functools import partial

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle.incubate.nn.functional import swiglu

from support import optest
from support.optest import Case, given, normal, whole

EXTREMES = given([np.nan, np.inf, -np.inf, 0, 1e-20, 100, -100])
RANGE = given(np.arange(-32, 33) / 4)  # with every kink

ACTIVATIONS = {
    "celu": partial(F.celu, alpha=2),
    "elu": partial(F.elu, alpha=0.5),
    "elu negative": partial(F.elu, alpha=-0.5),
    "gelu": F.gelu,
    "gelu approximate": partial(F.gelu, approximate=True),
    "hardshrink": F.hardshrink,
    "hardsigmoid": F.hardsigmoid,
    "hardsigmoid shallow": partial(F.hardsigmoid, slope=0.125, offset=0.25),
    "hardswish": F.hardswish,
    "hardtanh": partial(F.hardtanh, min=-2, max=3),
    "leaky_relu": partial(F.leaky_relu, negative_slope=0.2),
    "logsigmoid": F.log_sigmoid,
    "mish": F.mish,
    "relu6": F.relu6,
    "selu": F.selu,
    "silu": F.silu,
    "softplus": partial(F.softplus, beta=2, threshold=5),
    "softshrink": F.softshrink,
    "softsign": F.softsign,
    "stanh": paddle.stanh,
    "swish": F.swish,
    "tanh_shrink": F.tanhshrink,
    "thresholded_relu": partial(F.thresholded_relu, value=-1.0),
}

CASES = [
    Case("relu", F.relu, normal(5, 21)),
    Case("relu extremes", F.relu, EXTREMES, grad=False),
    Case("tanh", F.tanh, normal(5, 21)),
    Case("tanh extremes", F.tanh, EXTREMES, grad=False),
    Case("sigmoid", F.sigmoid, normal(5, 21)),
    Case("sigmoid extremes", F.sigmoid, EXTREMES, grad=False),
    *(Case(op, function, RANGE, dynamic=False) for op, function in ACTIVATIONS.items()),
    Case("gelu float64", F.gelu, normal(3, 5, dtype="float64")),
    Case("hardswish of a scalar", F.hardswish, normal()),
    Case("hardswish of nothing", F.hardswish, normal(0, 3)),
    Case("swiglu", swiglu, normal(3, 20), normal(3, 20)),
    Case("swiglu of halves", swiglu, normal(3, 20)),
    Case("prelu", F.prelu, whole(2, 3, 4, 5), normal(3), dynamic=False),
    Case("prelu with one slope", F.prelu, normal(4, 5), normal(1), dynamic=False),
    Case(
        "prelu NHWC",
        partial(F.prelu, data_format="NHWC"),
        normal(2, 3, 4, 5),
        normal(5),
        dynamic=False,
    ),
]
test_op = optest.table(CASES)


def test_far_from_zero():
    def every_activation(x):
        return [function(x) for function in ACTIVATIONS.values()]

    for value in (-80, -30, 30, 1e4):
        Case("gelu", every_activation, given([value]), grad=False, dynamic=False).check()

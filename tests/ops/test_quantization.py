"""Quantising and dequantising, which must give Paddle's very bits."""

import numpy as np
import paddle
import pytest
from paddle import _C_ops as ops
from paddle import nn
from paddle.quantization import QAT, ImperativeQuantAware, QuantConfig
from paddle.quantization.quanters import FakeQuanterWithAbsMaxObserver

import paddle_bridge
from support import optest
from support.coverage import assert_engine_ran
from support.dygraph import assert_same_when_compiled, tensor
from support.optest import Case, given, integers, normal, uniform
from support.programs import Program

X, SCALE, STATE = normal(4, 3, 5), given([1.5]).without_grad(), given([2.5]).without_grad()
WHOLE, SCALES = integers(-128, 128, 4, 3, 5, dtype="float32"), uniform(0.5, 2, 3)
# With a scale of 127 these are ties, their neighbours, and values beyond the range.
HALVES = np.arange(-130, 130, dtype="float32") + 0.5
EDGES = given([*HALVES, *np.nextafter(HALVES, 0), np.inf, -np.inf, np.nan])


def exact(label, function, *inputs, grad=False, **options):
    return Case(label, function, *inputs, grad=grad, tolerance=0, **options)


def linear(op, axis, bits=8, round_type=0, is_test=True, only_observer=False):
    """Returns a function of an operand and its scales, which also stand in for the rest."""
    highest = 2 ** (bits - 1) - 1
    attrs = axis, bits, -highest - 1, highest, round_type, is_test, only_observer
    return lambda x, scale: op(x, scale, scale, scale, scale, *attrs)[0]


CASES = [
    exact("fake_quantize_abs_max", lambda x: ops.fake_quantize_abs_max(x, 8, 1), X),
    exact(
        "fake_quantize_abs_max zeros and NaN",
        lambda x: ops.fake_quantize_abs_max(x, 8, 0),
        given([0, np.nan, 0]),
    ),
    exact(
        "fake_channel_wise_quantize_abs_max",
        lambda x: ops.fake_channel_wise_quantize_abs_max(x, 4, 0, 1, False),
        X,
    ),
    exact(
        "fake_quantize_dequantize_abs_max",
        lambda x: ops.fake_quantize_dequantize_abs_max(x, 8, 1)[0],
        X,
        grad=True,
    ),
    exact(
        "fake_channel_wise_quantize_dequantize_abs_max",
        lambda x: ops.fake_channel_wise_quantize_dequantize_abs_max(x, 8, 1, 0)[0],
        X,
        grad=True,
    ),
    *(
        exact(
            f"fake_quantize_moving_average_abs_max rounding {kind}",
            lambda x, s, kind=kind: ops.fake_quantize_moving_average_abs_max(
                x, s, s, s, 0.9, 8, True, kind
            )[0],
            EDGES,
            given([127]),
        )
        for kind in (0, 1)
    ),
    Case(
        "fake_quantize_moving_average_abs_max",
        lambda x, s, a: ops.fake_quantize_moving_average_abs_max(x, s, a, s, 0.8, 8, False, 1),
        *(X, SCALE, STATE),
        grad=False,
    ),
    Case(
        "fake_quantize_dequantize_moving_average_abs_max",
        lambda x, s, a: ops.fake_quantize_dequantize_moving_average_abs_max(
            x, s, a, s, 0.8, 8, False, 1
        )[0],
        *(X, SCALE, STATE),
    ),
    Case(
        "moving_average_abs_max_scale",
        lambda x, s, a: ops.moving_average_abs_max_scale(x, a, s, 0.8, False)[:2],
        *(X, SCALE, STATE),
        grad=False,
    ),
    exact(
        "fake_dequantize_max_abs", lambda x, s: ops.fake_dequantize_max_abs(x, s, 127), WHOLE, SCALE
    ),
    exact(
        "dequantize_abs_max",
        lambda x, s: ops.dequantize_abs_max(x, s, 127),
        integers(-128, 128, 4, 5, dtype="int8"),
        SCALE,
    ),
    exact(
        "fake_channel_wise_dequantize_max_abs weights",
        lambda x, s: ops.fake_channel_wise_dequantize_max_abs(x, [s], [8], 1, 1),
        *(WHOLE, SCALES),
    ),
    exact(
        "fake_channel_wise_dequantize_max_abs product",
        lambda x, s, t: ops.fake_channel_wise_dequantize_max_abs(x, [s, t], [8, 4], 1, 2),
        *(WHOLE, uniform(0.5, 2, 5), SCALE),
    ),
    exact("quantize_linear", linear(ops.quantize_linear, -1), EDGES, given([127])),
    exact("quantize_linear channels", linear(ops.quantize_linear, 1, 4, 1), X, SCALES),
    exact(
        "quantize_linear observer", linear(ops.quantize_linear, -1, only_observer=True), X, SCALE
    ),
    Case(
        "quantize_linear training",
        linear(ops.quantize_linear, -1, is_test=False),
        *(X, SCALE),
        grad=False,
    ),
    *(
        Case(  # in PIR, stock Paddle quantises instead
            f"dequantize_linear axis {axis}",
            linear(ops.dequantize_linear, axis),
            *(WHOLE, scale),
            reference=lambda x, scale: x * scale[:, None] / 127,
            grad=False,
        )
        for axis, scale in ((-1, SCALE), (1, SCALES))
    ),
]
test_op = optest.table(CASES)


@pytest.mark.parametrize("op", [ops.quantize_linear, ops.dequantize_linear])
@pytest.mark.parametrize("is_dynamic", [False, True])
def test_scales_that_do_not_fit_are_an_error(op, is_dynamic):
    feed = {"x": np.ones((4, 3), "float32"), "scale": np.ones(3, "float32")}
    session = Program(linear(op, 0), feed, is_dynamic).start()
    with (
        paddle_bridge.enable(),
        pytest.raises(ValueError, match=r"scales do not fit.* 4, but got 3"),
    ):
        session.run()


@pytest.mark.parametrize("is_imperative", [False, True])
def test_quantisation_aware_training_in_dygraph(is_imperative):
    def scenario():
        model = nn.Sequential(nn.Linear(16, 8))
        if is_imperative:
            ImperativeQuantAware(weight_quantize_type="channel_wise_abs_max").quantize(model)
        else:
            quanter = FakeQuanterWithAbsMaxObserver()
            model = QAT(QuantConfig(activation=quanter, weight=quanter)).quantize(model)
        optimizer = paddle.optimizer.SGD(0.1, model.parameters())
        for step in range(3):
            model(tensor(4, 16, seed=step)).square().mean().backward()
            optimizer.step()
            optimizer.clear_grad()
        model.eval()
        return model(tensor(4, 16)), list(model.state_dict().values())

    activity = assert_same_when_compiled(scenario, strict=False)
    assert_engine_ran(activity, ["fake_quantize_dequantize_moving_average_abs_max"])

"""The pass that finds cross entropy written out by hand."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

from paddle_bridge.passes.cross_entropy import fuse_cross_entropy
from support.graphs import assert_close
from support.programs import Program, bridged, recorded_calls

LOGITS = np.array([[1000, -1000, 0], [1, 2, 3], [-500, 500, 0]], "float32")
CLASSES = np.array([1, 0, 2])
ONE_HOT = np.eye(3, dtype="float32")[CLASSES]
KEPT = np.array([[1], [1], [0]], "float32")
FORWARD, BACKWARD = "softmax_cross_entropy", "softmax_cross_entropy_grad"


def logs(x, axis=-1):
    return paddle.log(F.softmax(x, axis))


def mask(classes):
    return (classes != 2).astype("float32").unsqueeze(1)


# A loss of the logits, the labels and the classes; the weight of each log-probability; the axis.
LOSSES = {
    "labels": (lambda x, y, c: -(y * logs(x)).sum(1).mean(), ONE_HOT / 3, 1),
    "one-hot": (
        lambda x, y, c: -(logs(x) * F.one_hot(c, 3)).sum(-1, keepdim=True).sum(),
        ONE_HOT,
        1,
    ),
    "one sum": (lambda x, y, c: paddle.sum(-y * logs(x)), ONE_HOT, 1),
    "one mean": (lambda x, y, c: paddle.mean(y * -logs(x)), ONE_HOT / 9, 1),
    "mask inside": (lambda x, y, c: -(y * logs(x) * mask(c)).sum(), ONE_HOT * KEPT, 1),
    "mask outside": (
        lambda x, y, c: -((y * logs(x)).sum(1, keepdim=True) * mask(c)).sum(),
        ONE_HOT * KEPT,
        1,
    ),
    "first axis": (lambda x, y, c: -(y * logs(x, 0)).sum(0).sum(), ONE_HOT, 0),
}

NEAR_MISSES = {
    "summed over another axis": lambda x, y, c: (y * logs(x, 1)).sum(0),
    "softmax over another axis": lambda x, y, c: (y * logs(x, 0)).sum(1),
    "a maximum": lambda x, y, c: (y * logs(x)).max(1),
    "an epsilon": lambda x, y, c: (y * paddle.log(F.softmax(x) + 1e-7)).sum(1),
    "no logarithm": lambda x, y, c: (y * F.softmax(x)).sum(1),
    "no labels": lambda x, y, c: (2 * logs(x)).sum(1),
    "labels added": lambda x, y, c: (y + logs(x)).sum(1),
    "an entropy": lambda x, y, c: ((p := F.softmax(x)) * paddle.log(p)).sum(1),
}


def program_of(loss, dynamic=False):
    def build(x, y, classes):
        x.stop_gradient = False
        value = loss(x, y, classes)
        return value, *paddle.static.gradients([value], [x])

    return Program(build, {"x": LOGITS, "y": ONE_HOT, "classes": CLASSES}, dynamic)


def run(program):
    """The results, and the ops that the pass leaves."""
    with recorded_calls() as calls, bridged():
        results = program.start().run()
    [(graph, _)] = calls
    return results, {node.op.name for node in fuse_cross_entropy(graph).nodes}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", LOSSES)
def test_it_is_fused_and_does_not_overflow(name, dynamic):
    loss, weights, axis = LOSSES[name]
    (value, gradient), ops = run(program_of(loss, dynamic))
    assert {FORWARD, BACKWARD} <= ops and "log" not in ops
    exact = LOGITS - np.logaddexp.reduce(LOGITS.astype("float64"), axis, keepdims=True)
    assert_close(value, np.float32(-(weights * exact).sum()))
    assert_close(gradient, np.float32(np.exp(exact) * weights.sum(axis, keepdims=True) - weights))


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_left_alone(name):
    program = program_of(NEAR_MISSES[name])
    results, ops = run(program)
    assert FORWARD not in ops
    for pair in zip(results, program.start().run(), strict=True):
        assert_close(*pair)


@pytest.mark.parametrize("name", ["an epsilon", "no logarithm", "labels added"])
def test_so_is_its_gradient(name):
    assert BACKWARD not in run(program_of(NEAR_MISSES[name]))[1]


def test_the_pass_can_be_skipped():
    program = program_of(LOSSES["labels"][0])
    with bridged(deny="hand_written_loss"):
        value, _ = program.start().run()
    assert_close(value, program.start().run()[0])

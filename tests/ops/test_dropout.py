import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

from support import optest
from support.graphs import assert_close, check_graph
from support.optest import Case, normal
from support.programs import Program, bridged, recorded_calls

CASES = [
    Case("dropout of everything", lambda x: F.dropout(x, 1.0), normal(4, 5)),
    Case("dropout in a test", lambda x: F.dropout(x, 0.3, training=False), normal(4, 5)),
    Case(
        "dropout scaled down in a test",
        lambda x: F.dropout(x, 0.3, training=False, mode="downscale_in_infer"),
        normal(4, 5),
    ),
]
test_op = optest.table(CASES)


@pytest.mark.parametrize(("mode", "scale"), [("upscale_in_train", 1.25), ("downscale_in_infer", 1)])
def test_gradient_has_the_mask_and_the_scale_of_the_result(mode, scale):
    def build(x):
        x.stop_gradient = False
        y = F.dropout(x, 0.2, mode=mode)
        return y, *paddle.static.gradients(y, x)

    x = np.random.default_rng(0).uniform(1, 2, (30, 37)).astype("float32")
    with recorded_calls() as calls, bridged():
        y, dx = Program(build, {"x": x}).start().run()
    assert_close(np.unique(dx), np.float32([0, scale]))
    assert_close(y, x * dx)
    check_graph(*calls[0])


def assert_same_draws(program, feeds=({},) * 2, **options):
    """The generator must also be left where Paddle leaves it."""

    def history():
        session = program.start(seed=3)
        return [*(x for feed in feeds for x in session.run(**feed)), paddle.rand([4]).numpy()]

    expected = history()
    with bridged(**options) as activity:
        actual = history()
    for pair in zip(actual, expected, strict=True):
        assert_close(*pair)
    assert "dropout" in activity.offloaded
    return activity


def ones(*shape):
    return {"x": np.ones(shape, "float32")}


@pytest.mark.parametrize("p", [0.0, 1e-6, 0.1, 0.5, 0.999, 1.0])
@pytest.mark.parametrize("seed", [0, 5])
def test_masks_are_paddles_at_every_size(p, seed):
    def build(x):
        drawn = [paddle._C_ops.dropout(x, None, p, False, "", seed, bool(seed)) for _ in range(3)]
        return drawn[1:]  # the first is drawn though nobody reads it

    feeds = [ones(rows, 13) for rows in (24, 1, 0, 20_000, 7)]
    assert_same_draws(Program(build, feeds[0], dynamic=True), feeds)


@pytest.mark.parametrize("check", [False, True])
def test_a_call_that_needs_a_new_plan_draws_once(check):
    program = Program(lambda x, y: F.dropout(x + y), ones(3, 9) | {"y": ones(3, 9)["x"]}, True)
    assert_same_draws(program, [{}, ones(1, 9), ones(1, 9)], check=check)


def test_masks_keep_their_place_among_the_draws_of_paddles_own_ops():
    def build(x):
        first, noise = F.dropout(x.exp()), paddle.rand([9000])
        return first, noise, F.dropout(x), paddle.randn([3]), F.dropout(x * 2)

    # Paddle's threads would otherwise race for the generator.
    with paddle.base.framework.flag_guard("FLAGS_new_executor_sequential_run", True):
        assert len(assert_same_draws(Program(build, ones(9000)), strict=False).segments) == 3

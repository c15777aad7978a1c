"""Programs that stock Paddle runs, though they are not as declared or not for the engine."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

import paddle_bridge
from support.graphs import assert_close
from support.old_ir import check
from support.programs import Activity, Program, bridged

ONES = np.ones((2, 4), "float32")


@pytest.mark.parametrize("shape", [(6,), (3, 2), (2, 1, 3), ()])
def test_a_feed_need_not_be_as_declared(shape):
    program = Program(lambda x: paddle.tanh(x * 2), {"x": np.ones((3, 1), "float32")})
    activity = check(program, [{"x": np.full(shape, 0.5, "float32")}] * 2)
    assert activity.engine_runs == 2


def test_an_op_whose_declared_rank_is_wrong():
    def build(x, theta):
        return paddle.tanh(F.affine_grid(theta, paddle.shape(x)) * 0.5 + 1)

    theta = np.tile(np.eye(2, 3, dtype="float32"), (2, 1, 1))
    feed = {"x": np.ones((2, 1, 64, 64), "float32"), "theta": theta}
    assert "tanh" in check(Program(build, feed), strict=False).offloaded


def test_a_complex_constant_leaves_only_itself_to_paddle():
    def build(x):
        return paddle.tanh(x @ x), paddle.assign(np.complex64([1 + 2j])).real()

    activity = check(Program(build, {"x": np.eye(99, dtype="float32")}), strict=False)
    assert activity.offloaded == ["matmul", "tanh"]


@pytest.mark.parametrize("is_fed", [True, False])
def test_a_loops_start_value_is_read_after_the_loop(is_fed):
    def build(x):
        start = x if is_fed else x.exp()
        _, h = paddle.static.nn.while_loop(
            lambda i, h: i < 2,
            lambda i, h: [i + 1, (h * 2).tanh() + 1],
            [paddle.zeros([1], "int64"), start],
        )
        return h * 3 + start.sin().mean() * 2

    x = np.linspace(0, 1, 8192, dtype="float32")
    with bridged(strict=False):
        [actual] = Program(build, {"x": x}).start().run()
    h = start = x if is_fed else np.exp(x)
    for _ in range(2):
        h = np.tanh(h * 2) + 1
    assert_close(actual, h * 3 + np.sin(start).mean() * 2)


EMPTY = {
    "index_fill": lambda x: paddle.index_fill(x, paddle.to_tensor([1]), 0, 2.0),
    "scatter": lambda x: paddle.scatter(x, paddle.to_tensor([1]), paddle.ones([1, 4])),
    "max_pool": lambda x: F.max_pool2d(x.reshape([1, 1, -1, 4]), 2, padding=1),
}


@pytest.mark.parametrize("name", EMPTY)
def test_paddle_decides_what_becomes_of_an_empty_operand(name):
    program = Program(lambda x: EMPTY[name](x + 1) * 2, {"x": ONES}, dynamic=True)
    activity = check(program, [{}, {"x": ONES[:0]}, {"x": ONES[:0]}, {}], strict=False)
    assert activity.engine_runs == 2


def test_in_strict_mode_such_a_call_is_an_error():
    session = Program(EMPTY["scatter"], {"x": ONES}, dynamic=True).start()
    with bridged():
        session.run()
        with pytest.raises(Exception, match="cannot be offloaded: scatter: there is nothing"):
            session.run(x=ONES[:0])


def test_indices_that_paddle_would_follow_past_the_end_never_reach_it():
    feed = {"x": ONES, "i": np.zeros((2, 2), "int64")}
    session = Program(lambda x, i: x.take_along_axis(i, 1, broadcast=False), feed, True).start()
    with bridged(strict=False), pytest.raises(ValueError, match="must not exceed 2, but got 90000"):
        session.run(i=np.zeros((90_000, 2), "int64"))


def test_check_nan_inf_sees_every_op(checking_nan_inf):
    session = Program(lambda x: F.relu(x.log()) + 1, {"x": np.float32([1, 2])}).start()
    with paddle_bridge.enable(strict=True):
        activity, fine = Activity(), session.run()
        with checking_nan_inf():
            assert_close(session.run()[0], fine[0])
            with pytest.raises(Exception, match=r"NAN or INF.*log"):
                session.run(x=np.float32([-1, 2]))
        assert session.run(x=np.float32([-1, 1]))[0].tolist() == [1, 1]
    assert activity.engine_runs == 2

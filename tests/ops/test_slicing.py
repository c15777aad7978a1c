from unittest import mock

import numpy as np
import paddle
import pytest
from paddle.static import setitem

from paddle_bridge.runtime.segment import Segment
from support import optest
from support.optest import Case, normal
from support.programs import Program, bridged

X = normal(6, 5, 4)

CASES = [
    Case("slice", lambda x: x[1:4, :, -3:], X),
    Case("slice by numbers", lambda x: x[-1, 2], X),
    Case("slice to a scalar", lambda x: x[3], normal(6)),
    Case("slice beyond the ends", lambda x: paddle.slice(x, [0, 1], [-99, 3], [99, 99]), X),
    Case("slice of nothing", lambda x: x[4:2], X),
    Case("slice by a size", lambda x: x[paddle.shape(x)[0] // 2 :], X),
    Case(
        "reshape to sizes gathered from a shape",
        lambda x: x.reshape(paddle.shape(x).gather(paddle.to_tensor([2, 0, 1]))),
        X,
        also=["gather"],
    ),
    Case("strided_slice", lambda x: x[1::2, ::3], X),
    Case("strided_slice backwards", lambda x: x[::-1, 3:0:-2, -2::-1], X),
    Case("set_value", lambda x: setitem(x + 1, np.s_[1:, ::2], 7.0), X, grad=False),
    Case("set_value_with_tensor", lambda x, y: setitem(x + 1, np.s_[-2, 1:4], y), X, normal(4)),
    Case(
        "set_value_with_tensor backwards",
        lambda x, y: setitem(x + 1, np.s_[:, ::-2], y),
        X,
        normal(6, 3, 1),
    ),
]
test_op = optest.table(CASES)


@pytest.mark.parametrize("step", [1, 2, -1, -3])
def test_any_bounds_on_an_open_size_select_what_python_does(step):
    bounds = [None, -9, -4, -1, 0, 2, 3, 9]
    slices = [slice(start, stop, step) for start in bounds for stop in bounds]
    session = Program(lambda x: [x[s] for s in slices], {"x": np.arange(5)}, dynamic=True).start()
    with bridged():
        for size in (12, 9, 5, 4, 1):
            x = np.arange(size)
            assert [list(y) for y in session.run(x=x)] == [list(x[s]) for s in slices]


def test_sizes_that_are_read_from_a_shape_stay_symbolic():
    def build(x):
        batch = paddle.shape(x)[0]
        rows = x.reshape([batch * 2, -1]) + paddle.full([batch + batch, 1], 1.0)
        return rows[:100] - rows[:1] + paddle.arange(batch * 2).unsqueeze(1).cast("float32")[:100]

    session = Program(build, {"x": np.ones((1, 6), "float32")}, dynamic=True).start()
    with bridged(), mock.patch.object(Segment, "run_new_variant") as recompile:
        for size in (3, 2, 70):
            x = np.arange(size * 6, dtype="float32").reshape(size, 6)
            expected = x.reshape(-1, 3) + np.arange(size * 2)[:, None] - x[:1, :3]
            np.testing.assert_array_equal(session.run(x=x)[0], expected[:100])
    recompile.assert_not_called()


def test_a_number_beyond_the_axis_is_an_error():
    session = Program(lambda x: x[3], {"x": np.arange(5)}, dynamic=True).start()
    with bridged():
        assert session.run() == [3]
        with pytest.raises(ValueError, match="slice: the index 3 is out of range for a size of 3"):
            session.run(x=np.arange(3))


@pytest.mark.parametrize("by_statement", [False, True])
@pytest.mark.parametrize("is_tensor", [False, True])
def test_no_gradient_reaches_what_an_assignment_overwrote(is_tensor, by_statement):
    def build(x):
        x.stop_gradient = False
        y, value = x * 2, paddle.full([], 5.0) if is_tensor else 5.0
        if by_statement:
            y[1:, ::2] = value
        else:
            y = setitem(y, np.s_[1:, ::2], value)
        return paddle.static.gradients([(y * y).sum()], [x])

    with bridged():
        [gradient] = Program(build, {"x": np.ones((2, 3), "float32")}).start().run()
    assert gradient.tolist() == [[8, 8, 8], [0, 8, 0]]

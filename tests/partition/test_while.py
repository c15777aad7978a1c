"""These tests run `while` loops that the engine takes whole, through the Executor."""

import contextlib
from unittest import mock

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.static import setitem
from paddle.static.nn import cond, while_loop

import paddle_bridge
from paddle_bridge.backends.backend import Backend
from paddle_bridge.frontend.interop.process_state import holding_flags
from support.graphs import assert_close
from support.programs import Program, bridged
from support.serving import normal

X = normal(3, 7, 8)


def counter(start=0):
    return paddle.full([], start, "int64")


def agrees(build, *more_feeds, feed=None, **options):
    """Compares the results with stock Paddle's, for the first feed and for changes to it."""
    program = Program(build, feed or {"x": X, "n": np.array(5)}, dynamic=True)
    feeds = [{}, *({k: np.array(v) for k, v in each.items()} for each in more_feeds)]
    stock, session = program.start(), program.start()
    expected = [stock.run(**each) for each in feeds]
    with bridged(**options) as activity:
        for each, wanted in zip(feeds, expected, strict=True):
            for pair in zip(session.run(**each), wanted, strict=True):
                assert_close(*pair)
    for name, array in stock.state().items():
        assert_close(session.state()[name], array)
    return activity


@contextlib.contextmanager
def compiled_variants():
    variants, compile_graph = [], Backend.compile

    def spy(*arguments):
        variants.append(compile_graph(*arguments))
        return variants[-1]

    with mock.patch.object(Backend, "compile", spy):
        yield variants


def recurrence(x, n):
    cell = nn.Linear(8, 8)

    def step(i, h, out):
        h = cell(h + x[:, i]).tanh()
        return i + 1, h, setitem(out, (slice(None), i), h)

    i, h, out = while_loop(lambda i, *_: i < n, step, [counter(), x[:, 0], paddle.zeros_like(x)])
    return i, h, out[:, : i + 1] * 2


@pytest.mark.parametrize("check", [False, True])
def test_a_program_with_a_loop_is_one_call_of_the_engine(check):
    activity = agrees(recurrence, {"n": 0}, {"n": 6, "x": normal(1, 7, 8)}, check=check)
    [segment] = activity.segments
    assert {"while", "matmul", "slice", "set_value_with_tensor_"} <= set(segment["ops"])
    assert activity.engine_runs == segment["runs"] == 3


@pytest.mark.parametrize(
    "index", [lambda i, n: i - n - 1, lambda i, n: n - 1 - i, lambda i, n: i % 3]
)
def test_no_index_needs_a_plan_for_each_of_its_values(index):
    def build(x, n):
        def step(i, h, out):
            h = h * 0.5 + x[:, index(i, n)]
            return i + 1, h, setitem(setitem(out, (1, index(i, n)), h[0]), (2, i), 4.0)

        return while_loop(lambda i, *_: i < n, step, [counter(), x[:, 0], x * 2])

    assert agrees(build, {"n": 6}).segments[0]["variants"] == 1


def test_a_write_at_minus_one_goes_to_the_end():
    """Against NumPy, as Paddle's programs drop that write."""

    def build(x):
        step = lambda i, y: (i + 1, setitem(y, (1, i), y[0, 0]))  # noqa: E731
        return while_loop(lambda i, _: i < 1, step, [counter(-1), x * 2])[1]

    with bridged():
        [actual] = Program(build, {"x": X}).start().run()
    expected = X * 2
    expected[1, [-1, 0]] = expected[0, 0]
    assert_close(actual, expected)


def test_the_counter_may_be_a_size():
    def build(x, n):
        def step(i, h, out):
            h = h + x[:, n - 1 - i : n - i] * x[:, : i + 1].sum(1, keepdim=True)
            return i + 1, h, setitem(out, (slice(None), slice(i, i + 1)), h)

        return while_loop(lambda i, *_: i < n, step, [counter(), x[:, :1], x * 2])

    assert agrees(build, {"n": 7}).segments[0]["variants"] == 1


def test_a_size_may_come_from_the_data():
    def build(x, n):
        lengths = (x[0, :, 0].abs() * 3).astype("int64") + 1

        def step(i, h):
            return i + 1, h + x[:, : lengths[i]].sum(1) * x[:, x[0, i].argmin() % 7]

        return while_loop(lambda i, _: i < n, step, [counter(), x[:, 0]])

    assert agrees(build, {"n": 7}).segments[0]["variants"] == 1


def test_a_counter_that_defeats_every_plan_stops_the_compiler():
    def build(x, n):
        def step(i, h):
            return i + 1, h + x[i - n :].sum()

        return while_loop(lambda i, _: i < n, step, [counter(), x.sum()])

    with mock.patch("paddle_bridge.runtime.routine.InnerSegment._variants_left", 2):
        activity = agrees(build, feed={"x": normal(9), "n": np.array(8)}, strict=False)
    assert activity.segments[0]["variants"] == 3


@pytest.mark.parametrize("writes", [False, True])
def test_an_index_out_of_range_is_an_error(writes):
    def build(x, n):
        def step(i, y):
            return i + 1, setitem(y, (0, i), y[1, 0]) if writes else y + x[0, i]

        return while_loop(lambda i, _: i < n, step, [counter(), x * 2])

    session = Program(build, {"x": X, "n": np.array(7)}).start()
    with bridged():
        expected = session.run()[1]
        with pytest.raises(ValueError, match=r"an index must be in \[-7, 7\), but got 7"):
            session.run(n=np.array(9))
        assert_close(session.run()[1], expected)


def test_variables_swap_and_grow_around_nested_control_flow():
    def build(x, n):
        layer = nn.Linear(8, 8)

        def step(i, a, b, rows):
            chosen = cond(i % 2 == 0, lambda: layer(a), lambda: b)
            inner = lambda j, y: (j + 1, y.tanh() + x[:, j])  # noqa: E731
            _, chosen = while_loop(lambda j, _: j < i, inner, [counter(), chosen])
            return paddle.increment(i), b, chosen, paddle.concat([rows, a * 2])

        start = [counter(), x[:, 0], x[:, 1], x[:, 2]]
        return while_loop(lambda i, *_: i < n, step, start)

    assert agrees(build, {"n": 0}, {"n": 2}).engine_runs == 3


def test_invariant_work_is_done_once_and_not_at_all_without_iterations():
    def build(x, n):
        layer = nn.Linear(8, 8)

        def step(i, h):
            return i + 1, (h + layer(x[:, 6]).exp().sum(0)).tanh()

        return while_loop(lambda i, _: i < n, step, [counter(), x.sum([0, 1])])

    with compiled_variants() as compiled:
        agrees(build, {"n": 0}, deny="frozen_weights")
    runs = {
        origin.op: variant.executable.statistics().runs
        for variant in compiled
        for _, origins in variant.kernels
        for origin in origins
    }
    assert (runs["matmul"], runs["exp"], runs["tanh"]) == (1, 1, 5)


@pytest.mark.parametrize("op", ["set_value_with_tensor", "set_value_with_tensor_"])
def test_a_write_at_the_counter_copies_nothing(op):
    assign = getattr(paddle._C_ops, op)

    def build(x, n):
        table = nn.Embedding(8, 8)

        def step(i, h, cache):
            cache = assign(cache, h, [i], [i + 1], [1], [1], [1], [])
            return i + 1, table(cache.sum(1).argmax(1)), cache

        return while_loop(lambda i, *_: i < n, step, [counter(), x[:, 0], x * 2])[1]

    x = normal(2, 4000, 8)
    with compiled_variants() as variants:
        [segment] = agrees(build, feed={"x": x, "n": np.array(3)}).segments
    assert any(variant.plan.updated for variant in variants)
    assert segment["arena_bytes"] < x.nbytes / 2


@pytest.mark.parametrize("steps", [0, 3])
def test_a_loop_overwrites_tensors_that_are_read_after_it(steps):
    """Against NumPy, as Paddle's loop frees a start value that is read later."""

    def build(x):
        weight = paddle.create_parameter([8], "float32")
        start, outside = x * 2, x * 3

        def step(i, y):
            paddle._C_ops.scale_(weight, 0.5, 0.0, True)
            paddle._C_ops.scale_(outside, 1.0, 1.0, True)
            return i + 1, paddle._C_ops.scale_(y, 2.0, 0.0, True)

        _, end = while_loop(lambda i, _: i < steps, step, [counter(), start])
        return end + 1, start + 1, outside + weight

    session = Program(build, {"x": X}).start()
    [weight] = session.state().values()
    with bridged():
        for _ in range(2):
            weight = weight / 2**steps
            expected = [X * 2 * 2**steps + 1] * 2 + [X * 3 + steps + weight]
            for pair in zip(session.run(), expected, strict=True):
                assert_close(*pair)
    assert_close(*session.state().values(), weight)


def test_lists_are_written_read_and_joined():
    def build(x, n):
        history = paddle.tensor.array_write(x[:, 0], paddle.zeros([1], "int64"))

        def step(i, history):
            last = paddle.tensor.array_read(history, i)
            return i + 1, paddle.tensor.array_write(last.tanh() + 1, i + 1, history)

        start = [paddle.zeros([1], "int64"), history]
        _, history = while_loop(lambda i, _: i < n, step, start)
        joined = [paddle.stack(history, 1), paddle.stack(history, 2), paddle.concat(history, 1)]
        return *joined, paddle.tensor.array_length(history)

    assert agrees(build, {"n": 0}).engine_runs == 2


def test_paddle_runs_only_the_loop_that_it_has_to():
    def build(x, n):
        _, y = while_loop(lambda i, _: i < n, lambda i, y: (i + 1, y.sin()), [counter(), x])
        return while_loop(lambda i, _: i < n, lambda i, y: (i + 1, y.cos()), [counter(), y])

    activity = agrees(build, strict=False, deny="cos")
    assert {"while", "sin"} <= set(activity.ran)
    assert "(cos: denied by FLAGS_bridge_deny)" in dict(activity.fallbacks)["while"]
    session = Program(build, {"x": X, "n": np.array(5)}).start()
    refusal = pytest.raises(paddle_bridge.BridgeError, match="while cannot be offloaded")
    with paddle_bridge.enable(strict=True, deny="cos"), refusal:
        session.run()


def test_paddles_ops_run_inside_a_loop_while_it_looks_for_nans():
    program = Program(recurrence, {"x": X, "n": np.array(2)})
    expected, session = program.start().run(), program.start()
    with bridged(), holding_flags({"FLAGS_check_nan_inf": True}):
        for pair in zip(session.run(), expected, strict=True):
            assert_close(*pair)


def test_a_loop_stays_with_paddle_if_it_is_denied():
    assert "while" in dict(agrees(recurrence, strict=False, deny="while").fallbacks)

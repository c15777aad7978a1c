"""These tests overwrite a tensor that control flow has given a second name."""

import numpy as np
import paddle
import pytest
from paddle.static.nn import cond, while_loop

from paddle_bridge.frontend.interop.process_state import IN_ORDER, holding_flags
from support.graphs import assert_close
from support.programs import Program, bridged
from support.serving import normal

X = normal(3, 4000)  # too large to stay with Paddle for its size


def repeat(n, step, *start):
    def counted(i, *variables):
        return i + 1, *step(*variables)

    return while_loop(lambda i, *_: i < n, counted, [paddle.full([], 0, "int64"), *start])[1:]


def bump(x):
    """Overwrites `x`."""
    return paddle._C_ops.scale_(x, 0.5, 1.0, True)


def yielded_twice(x, n):
    def step(a, b, total):
        total = total + bump(a).sin() * b
        return (new := total.cos()), new, total

    return repeat(n, step, x * 2, x * 3, x * 4)


def started_twice(x, n):
    return repeat(n, lambda a, b: (bump(a).sin() + b, b.cos()), start := x * 2, start)


def started_and_captured(x, n):
    start = x * 2
    return repeat(n, lambda a: [bump(a).sin() + start], start)


def captured_and_yielded(x, n):
    outside = x * 2
    _, total = repeat(n, lambda a, b: (outside, b + bump(a).sin() * outside), x * 3, x * 4)
    return [total]


def swapped(x, n):
    def step(a, b, total):
        return b, a, total + bump(a).sin() * b

    return repeat(n, step, start := x * 2, start, x * 3)


def results_of_a_loop(x, n):
    a, b = repeat(n, lambda a, b: [(a + b).sin()] * 2, x * 2, x * 3)
    return [bump(a).sin() + b]


def result_of_a_branch(x, n):
    y = x * 2
    chosen = cond(n > 0, lambda: y, lambda: y.sin())
    return [bump(chosen).sin() + y]


def source_of_a_branch(x, n):
    y = x * 2
    chosen = cond(n > 0, lambda: y, lambda: y.sin())
    before = chosen.cos()
    return [bump(y).sin() + chosen + before]


def overwritten_in_a_later_branch(x, n):
    y = x * 2
    chosen = cond(n > 0, lambda: y, lambda: y.sin())
    return [cond(n > 1, lambda: bump(y).sin(), lambda: y.cos()) + chosen.cos()]


def branch_in_a_loop(x, n):
    def step(a):
        b, c = cond(a.mean() < 9, lambda: [a.sin()] * 2, lambda: [a.cos(), a * 2])
        return [bump(b).sin() + c]

    return repeat(n, step, x * 2)


def loop_after_a_branch(x, n):
    y = x * 2
    chosen = cond(n > 0, lambda: y, lambda: y.sin())
    return repeat(n, lambda a: [bump(a).sin() + y], chosen)


CONFLICTS = [
    *(yielded_twice, started_twice, started_and_captured, captured_and_yielded, swapped),
    *(results_of_a_loop, result_of_a_branch, source_of_a_branch, overwritten_in_a_later_branch),
    *(branch_in_a_loop, loop_after_a_branch),
]


def assert_as_in_paddle(build, **options):
    program = Program(build, {"x": X, "n": np.array(3)})

    def results():
        session = program.start()
        fetched = [array for n in (3, 0, 1, 2) for array in session.run(n=np.array(n))]
        return [*fetched, *session.state().values()]

    # Paddle's scheduler and its in-place pass are themselves blind to second names.
    with holding_flags(IN_ORDER | {"FLAGS_pir_apply_inplace_pass": False}):
        expected = results()
    with bridged(**options) as activity:
        for pair in zip(results(), expected, strict=True):
            assert_close(*pair)
    return activity


@pytest.mark.parametrize("build", CONFLICTS)
def test_a_write_shows_under_both_names(build):
    activity = assert_as_in_paddle(build, strict=False)
    assert "sin" in activity.ran
    assert "while" not in activity.ran
    assert "under another name" in str(activity.fallbacks) or "if" in dict(activity.fallbacks)


@pytest.mark.parametrize("deny", [[], ["while"], ["cos"]])
@pytest.mark.parametrize("steps", [0, 2])
def test_a_start_value_that_is_read_later_shows_the_writes_of_its_loop(steps, deny):
    """Against NumPy, as Paddle's loop frees a start value that is read later."""

    def build(x):
        start = x * 2
        end, _ = repeat(steps, lambda a, b: (bump(a), b.cos()), start, x * 3)
        return bump(end).sin() + start

    with bridged(strict=False, deny=deny):
        [actual] = Program(build, {"x": X}).start().run()
    y = (X * 2 - 2) / 2 ** (steps + 1) + 2
    assert_close(actual, np.sin(y) + y)


@pytest.mark.parametrize("name", [0, 1])
def test_no_reader_is_moved_past_an_op_that_paddle_may_run_in_place(name):
    def build(x, n):
        a, b = repeat(n, lambda a, b: [(a - b).sin()] * 2, x * 2, x * 3)
        if name:
            return [(x - x.cos()).sin() * b + (a - x)]
        return [(a - b.cos()) + a.sin() + b]

    assert_as_in_paddle(build, strict=False, deny="subtract")


def test_the_engine_keeps_a_write_whose_other_name_is_dead():
    def build(x, n):
        def step(a):
            return [bump(cond(a.mean() > 1, lambda: a, lambda: a.sin()))]

        return [bump(*repeat(n, step, x * 2)).sin()]

    assert assert_as_in_paddle(build).engine_runs == 4


@pytest.mark.parametrize("order", [1, -1])
def test_a_loop_may_assign_its_state_to_each_other(order):
    def build(x, n):
        pair = [paddle.create_parameter(X.shape, "float32") for _ in range(2)]
        start = x + pair[0] + pair[1]  # which gives the two their order in the engine op
        previous, current = pair[::order]

        def step(a):
            paddle.assign(current, previous)
            paddle.assign(a.sin(), current)
            return [a + previous]

        return repeat(n, step, start)

    assert assert_as_in_paddle(build).engine_runs == 4

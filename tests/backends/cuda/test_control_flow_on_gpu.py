"""Paddle runs a loop around the GPU's segments, whose sizes may change in each iteration."""

import paddle

from support.graphs import assert_close
from support.programs import Program, bridged
from support.serving import normal


def test_a_loop_whose_state_grows(gpu):
    def build(x):
        def step(i, rows):
            return i + 1, paddle.concat([rows, (rows[-1:] * 0.5 + 1).tanh()])

        start = [paddle.zeros([], "int64"), x * 2]
        return paddle.static.nn.while_loop(lambda i, _: i < 12, step, start)[1]

    program = Program(build, {"x": normal(2, 8)}, dynamic=True)
    [expected], session = program.start().run(), program.start()
    with bridged(strict=False, device="gpu") as activity:
        for _ in range(3):  # each size is launched, captured and replayed
            assert_close(*session.run(), expected)
    assert "while" in dict(activity.fallbacks) and "concat" in activity.ran

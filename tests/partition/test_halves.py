"""Translators serve the half types without knowing of them."""

import numpy as np
import paddle
import pytest
from paddle.nn import functional

import paddle_bridge
from paddle_bridge.ir.elementwise import CAST
from support.programs import Program, bridged, recorded_calls

TABLE = np.random.default_rng(0).standard_normal((6, 4)).astype("float16")
FEED = {"x": TABLE, "rows": np.array([4, 0, 2])}

MOVES = {
    "embedding": lambda x, rows: functional.embedding(rows, x, padding_idx=2),
    "concat": lambda x, rows: paddle.concat([x, x[1::2]]).T.flatten(),
    "gather": lambda x, rows: paddle.gather(x, rows).tile([2, 1]),
    "scatter": lambda x, rows: paddle.scatter(x, rows, x[:3]),
    "assignment": lambda x, rows: paddle.static.setitem(x.clone(), slice(2, 4), x[:2]),
    "filling": lambda x, rows: paddle.static.setitem(x.clone(), 1, 0.1),
    "padding": lambda x, rows: functional.pad(x, [1, 0, 0, 2], value=0.1).tril(),
}


def run(function, feed=FEED):
    """Returns the result, and the graph that gave it."""
    with recorded_calls() as calls, paddle_bridge.enable(strict=True):
        [result] = Program(function, feed).start().run()
    [(graph, _)] = calls
    return result, graph


@pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
def test_what_is_only_moved_stays_in_16_bits(move):
    [expected] = Program(move, FEED | {"x": TABLE.astype("float32")}).start().run()
    result, graph = run(move)
    np.testing.assert_array_equal(result, expected.astype("float16"), strict=True)
    assert not any(node.op is CAST and node.operands[0].dtype.is_half for node in graph.nodes)


def test_each_op_rounds_its_result_and_nothing_else():
    feed = {"x": np.float16([2048, 1, 1])}
    assert run(lambda x: x[0] + x[1] + x[2], feed)[0] == 2048
    assert run(lambda x: x.cumsum()[2], feed)[0] == 2050


def test_a_product_keeps_no_float32_copy_of_a_weight():
    feed = {"x": np.ones((2, 512), "float16"), "weight": np.ones((2048, 512), "float16")}
    with bridged() as activity:
        program = Program(lambda x, weight: paddle.matmul(x, weight, transpose_y=True), feed)
        assert (program.start().run()[0] == 512).all()
    [segment] = activity.segments
    assert (
        "half_matmul" in activity.kernels and segment["arena_bytes"] < feed["weight"].size * 4 / 2
    )

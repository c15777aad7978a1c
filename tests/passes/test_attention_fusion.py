"""Attention as models write it becomes one kernel in every entry point, with Paddle's results."""

import math

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

from paddle_bridge import ir
from paddle_bridge.ir import fused
from paddle_bridge.passes.attention import fuse_attention
from support.dygraph import assert_same_when_compiled
from support.graphs import assert_close, check_compiled, compile_graph, trace, type_of
from support.programs import Program, bridged
from support.serving import Net, assert_matches, create, normal, save

# Paddle gives NaN for a row of -inf unless it fills whole vectors, as 16 positions do.
SHAPES = (2, 5, 6, 8), (2, 16, 2, 8), (2, 16, 2, 8)  # batch, position, head, feature
HEADS_FIRST = [0, 2, 1, 3]


def tiled(x):
    return x.unsqueeze(-2).tile([1, 1, 1, 3, 1]).reshape([0, 0, 6, 8]).transpose(HEADS_FIRST)


def expanded(x):
    return x.transpose(HEADS_FIRST)[:, :, None].expand([-1, -1, 3, -1, -1]).flatten(1, 2)


def interleaved(x):
    return x.transpose(HEADS_FIRST).repeat_interleave(3, axis=1)


def cycled(x):
    return x.tile([1, 1, 3, 1]).transpose(HEADS_FIRST)


REPEATS = {
    "tile": tiled,
    "expand": expanded,
    "repeat_interleave": interleaved,
    "tile of all heads": cycled,
}


def seen(scores):
    """Returns a mask that hides every position from the first query."""
    return paddle.tril(paddle.ones(scores.shape[-2:]), -1).astype("bool")


def hidden(scores, fill):
    return paddle.where(seen(scores), 0.0, fill).astype("float32")


MASKS = {
    "none": lambda s: s / math.sqrt(8),
    "lowest": lambda s: s * 0.3 + hidden(s, -3.4e38),
    "infinite": lambda s: hidden(s, -math.inf) + s,
    "upper triangle": lambda s: s + paddle.triu(paddle.full_like(s, -1e4), 1),
    "subtracted": lambda s: s - hidden(s, 1e9),
    "scaled afterwards": lambda s: (s + hidden(s, -1e9)) * 0.5,
    "where": lambda s: paddle.where(seen(s), s, paddle.full_like(s, -1e4)),
    "masked_fill and a bias": lambda s: (
        s.masked_fill(~seen(s), -1e9) + paddle.tril(paddle.ones([5, 16]), 3)
    ),
    "with its heads in the batch": lambda s: (s.flatten(0, 1) + hidden(s, -1e9)).reshape(s.shape),
}


def attend(query, keys, values, repeat="tile", mask=None):
    keys, values = REPEATS[repeat](keys), REPEATS[repeat](values)
    scores = paddle.matmul(query.transpose(HEADS_FIRST), keys, transpose_y=True)
    weights = F.dropout(F.softmax(mask(scores) if mask else scores * 0.3), 0.1, training=False)
    return paddle.matmul(weights, values).transpose(HEADS_FIRST).flatten(2)


def arrays():
    return [normal(*shape) + i for i, shape in enumerate(SHAPES)]


def in_dygraph(function):
    return assert_same_when_compiled(
        lambda: function(*map(paddle.to_tensor, arrays())).numpy()
    ).kernels


def in_executor(function):
    feed = dict(zip(("query", "keys", "values"), arrays(), strict=True))
    program = Program(lambda query, keys, values: [function(query, keys, values)], feed)
    [expected] = program.start().run(**feed)
    with bridged() as activity:
        assert_close(*program.start().run(**feed), expected)
    return activity.kernels


def in_to_static(function):
    inputs = list(map(paddle.to_tensor, arrays()))
    expected = function(*inputs).numpy()
    with bridged() as activity, paddle.no_grad():
        assert_close(paddle.jit.to_static(function, full_graph=True)(*inputs).numpy(), expected)
    return activity.kernels


@pytest.mark.parametrize("run", [in_dygraph, in_executor, in_to_static])
@pytest.mark.parametrize("name", REPEATS)
def test_grouped_heads_are_not_expanded(run, name):
    def grouped(query, keys, values):
        return attend(query, keys, values, name)

    reordering = ["loop"] * (name == "tile of all heads")  # of the queries, and back
    assert run(grouped) == [*reordering, "attention", *reordering]


@pytest.mark.parametrize("run", [in_dygraph, in_executor])
@pytest.mark.parametrize("name", MASKS)
def test_masks(run, name):
    assert set(run(lambda *inputs: attend(*inputs, mask=MASKS[name]))) - {"loop"} == {"attention"}


def causal(query, keys, values):
    return F.scaled_dot_product_attention(query, keys, values, is_causal=True)


def three_axes(query, keys, values):
    query, keys, values = (x[:, :, 0] for x in (query, keys, values))
    return paddle.bmm(F.softmax(paddle.bmm(query, keys.transpose([0, 2, 1]))), values)


def five_axes(query, keys, values):
    query = query.transpose(HEADS_FIRST).reshape([2, 2, 3, 5, 8])
    keys, values = (x.transpose(HEADS_FIRST).unsqueeze(2) for x in (keys, values))
    return F.softmax(paddle.matmul(query, keys, transpose_y=True)) @ values


@pytest.mark.parametrize("run", [in_dygraph, in_executor])
@pytest.mark.parametrize("function", [causal, three_axes, five_axes])
def test_other_forms(run, function):
    assert set(run(function)) - {"loop"} == {"attention"}


@pytest.mark.parametrize(
    "mask", [lambda s: s * seen(s).astype("float32"), lambda s: s.tanh(), lambda s: s * 1e30]
)
def test_steps_that_the_kernel_lacks_stay_as_they_are(mask):
    assert "attention" not in in_executor(lambda *inputs: attend(*inputs, mask=mask))


def test_weights_that_a_gradient_reads_are_kept():
    def gradient(query, keys, values):
        values.stop_gradient = False
        return paddle.grad(attend(query, keys, values), values)[0]

    assert "attention" not in in_dygraph(gradient)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_a_half_cache_is_read_as_it_is_and_the_roundings_stay(dtype):
    def attend(query, keys, values, mask):
        keys, values = (x.broadcast_to((1, 4, *x.shape[2:])) for x in (keys, values))
        scores = fused.matmul(ir.widened(query), ir.widened(keys)).astype(half) * 0.25 + mask
        weights = fused.softmax(ir.widened(scores), axis=-1).astype(half)
        return fused.matmul(ir.widened(weights), ir.widened(values))

    half, shapes = ir.DType(dtype), [(1, 4, 1, 8), (1, 1, 8, 70), (1, 1, 70, 8), (1, 1, 1, 70)]
    inputs = [half.array(np.round(normal(*shape) * 32) / 32) for shape in shapes]
    graph = trace(attend, *map(type_of, inputs))
    [node] = (n for n in fuse_attention(graph, lambda _: True).nodes if n.op.name == "attention")
    assert [x.type for x in node.operands[1:3]] == [x.type for x in graph.inputs[1:3]]
    assert list(dict(node.attrs["roundings"])) == ["product", "scaled", "masked", "weights"]
    check_compiled(compile_graph(graph), graph, inputs)


def test_a_served_decoding_step_is_a_few_kernels_at_any_length(tmp_path):
    project = paddle.nn.Linear(48, 48, bias_attr=paddle.nn.initializer.Normal())

    def rotated(x):
        cos, sin = project.bias[:8], project.bias[8:16]
        return x * cos + paddle.concat([-x[..., 4:], x[..., :4]], -1) * sin

    def step(x, cache):
        query = rotated(project(x).reshape([0, 0, 6, 8]))
        return attend(query, cache, cache)

    net = Net(step, project)
    files = save(net, tmp_path, [-1, -1, 48], [-1, -1, 2, 8])
    with bridged() as activity:
        predictor = create(files)
        for new, length in [(9, 9), (1, 10), (1, 131), (2, 70)]:
            assert_matches(net, predictor, normal(2, new, 48), normal(2, length, 2, 8))
    assert activity.kernels == ["layer", "loop", "attention"]
    assert activity.segments[0]["variants"] == 1

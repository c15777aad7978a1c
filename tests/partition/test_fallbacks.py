"""Programs that the engine runs only parts of."""

import numpy as np
import paddle
import pytest
from paddle import nn

import paddle_bridge
from support.graphs import assert_close
from support.models import batch, classifier, small_convnet
from support.programs import Activity, Program, bridged

X = {"x": np.random.default_rng(0).standard_normal((100, 64), "float32")}
unsupported = paddle.i0e


@pytest.fixture(autouse=True)
def stock_runs_in_order():
    """Left to its threads, stock Paddle races where a tensor is read and overwritten."""
    before = paddle.get_flags("FLAGS_enable_pir_in_executor_trace_run")
    paddle.set_flags(dict.fromkeys(before, True))
    yield
    paddle.set_flags(before)


def follows_stock(program, steps=3, **options):
    def run():
        session = program.start()
        return [r for _ in range(steps) for r in session.run()] + list(session.state().values())

    expected = run()
    with bridged(strict=False, **options) as activity:
        actual = run()
    for pair in zip(actual, expected, strict=True):
        assert_close(*pair)
    return activity


def test_an_unsupported_op_stays_with_paddle():
    activity = follows_stock(Program(lambda x: paddle.tanh(unsupported(x * 2) + x), X))
    assert activity.fallbacks == [("i0e", "there is no translator for it")]
    assert [segment["ops"] for segment in activity.segments] == [["scale"], ["add", "tanh"]]


def test_independent_fallbacks_do_not_multiply_segments():
    def build(x):
        return sum(unsupported(paddle.tanh(x * k)) for k in range(1, 6))

    assert len(follows_stock(Program(build, X)).segments) == 2


@pytest.mark.parametrize(
    "denied",
    [
        "conv2d", "conv2d_grad", "batch_norm", "pd_op.batch_norm_grad", "pool2d", "pool2d_grad",
        "relu,matmul_grad", "momentum_", "cross_entropy_with_softmax",
        "cross_entropy_with_softmax_grad", "topk", "flatten,add_grad",
    ],
)  # fmt: skip
def test_any_op_of_a_training_step_can_fall_back(denied):
    activity = follows_stock(classifier(small_convnet, batch(8, 3, 8, 8)), deny=denied)
    assert "denied by FLAGS_bridge_deny" in dict(activity.fallbacks).values()


def test_passes_and_kernels_can_be_denied():
    program = classifier(small_convnet, batch(8, 3, 8, 8))
    activity = follows_stock(program, deny=["epilogues", "simplify", "onednn.conv"])
    assert not activity.fallbacks
    assert "onednn.conv" not in activity.kernels


def test_strict_mode_names_the_op():
    session = Program(unsupported, X).start()
    with paddle_bridge.enable(strict=True), pytest.raises(paddle_bridge.BridgeError, match="i0e"):
        session.run()


def test_an_unsupported_type_is_a_reason():
    activity = follows_stock(
        Program(lambda x: (x * 2).astype("complex64").astype("float32") + x, X)
    )
    assert ("cast", "an operand is a complex64 tensor") in activity.fallbacks


def test_tiny_clusters_between_fallbacks_are_not_offloaded():
    def build(x):
        for _ in range(25):
            x = unsupported(x * 2)
        return x

    activity = Activity()
    with paddle_bridge.enable():
        Program(build, {"x": np.ones(8, "float32")}).start().run()
    assert activity.engine_runs == 0
    assert ("scale", "too little work between fallbacks") in activity.fallbacks


def test_a_fallback_reads_a_weight_before_the_engine_updates_it():
    def build(x):
        layer = nn.Linear(64, 64)
        loss = (layer(x) * layer(x)).mean()
        late = unsupported(unsupported(loss.detach()) * layer.weight.detach() * 2 + 1)
        before = paddle.i1e(layer.weight) + late
        paddle.optimizer.SGD(1.0).minimize(loss)
        return before, unsupported(layer.weight)

    follows_stock(Program(build, X))


def test_a_tensor_that_is_overwritten_on_both_sides():
    def build(x):
        y = x * 2
        first = paddle.tanh(y) + 1
        paddle._C_ops.i0_(y)
        second = y * 3
        paddle._C_ops.relu_(paddle._C_ops.scale_(y, -1.0, 1.5, True))
        return first, second, unsupported(y), y

    follows_stock(Program(build, X))


def test_a_constant_that_is_overwritten():
    def build(x):
        total = paddle.full([100, 64], 1.0)
        before = total + x
        paddle._C_ops.add_(total, x)
        return before, total * 2

    follows_stock(Program(build, X))


def test_random_fallbacks_keep_their_order():
    def build(x):
        first = paddle.poisson(paddle.tanh(x) + 2)
        return first * 2, paddle.poisson(paddle.full([100, 64], 3.0)) + x

    follows_stock(Program(build, X))


def test_if():
    def build(x):
        hidden = nn.Linear(64, 64)(x)
        chosen = paddle.static.nn.cond(hidden.mean() > 0, lambda: hidden * 2, lambda: hidden - 1)
        loss = (chosen * chosen).mean()
        paddle.optimizer.SGD(0.1).minimize(loss)
        return loss

    activity = follows_stock(Program(build, X))
    assert {op for op, _ in activity.fallbacks} >= {"if"}
    assert {"matmul", "scale", "sgd_"} <= set(activity.offloaded)
    assert ("scale", "inside if") in follows_stock(Program(build, X), deny="if").fallbacks


def test_while():
    def build(x):
        step = paddle.tanh(x)
        _, total = paddle.static.nn.while_loop(
            lambda i, total: i < 3,
            lambda i, total: (i + 1, total + step),
            [paddle.zeros([1], "int64"), x * 2],
        )
        return total * step

    assert {"tanh", "add", "multiply"} <= set(follows_stock(Program(build, X)).offloaded)


def test_nested_bodies_whose_tensors_swap_and_grow():
    def build(x):
        layer = nn.Linear(64, 64)

        def body(i, a, b, rows):
            chosen = paddle.static.nn.cond(i % 2 == 0, lambda: layer(a), lambda: paddle.tanh(a) - x)
            return paddle.increment(i), b, chosen + unsupported(b), paddle.concat([rows, a * 2])

        start = [paddle.zeros([1], "int64"), x, x * 3, x[:2]]
        return paddle.static.nn.while_loop(lambda i, *_: i < 5, body, start)

    activity = follows_stock(Program(build, X))
    assert {"matmul", "tanh", "concat"} <= set(activity.offloaded), activity.fallbacks


def test_gradients_through_a_while():
    def build(x):
        layer = nn.Linear(64, 64)
        x.stop_gradient = False
        start = [paddle.zeros([1], "int64"), x]
        _, out = paddle.static.nn.while_loop(
            lambda i, h: i < 3, lambda i, h: (i + 1, paddle.tanh(layer(h))), start
        )
        return out, *paddle.static.gradients((out * out).sum(), [x, layer.weight])

    assert "matmul_grad" in follows_stock(Program(build, X)).offloaded


def test_a_body_overwrites_tensors_from_outside():
    def build(x):
        norm, hidden = nn.BatchNorm1D(64), paddle.tanh(x)
        same_memory = paddle._C_ops.relu_(hidden)

        def overwrite():
            before = unsupported(same_memory * 2)
            return norm(paddle._C_ops.scale_(hidden, 3.0, 0.0, True)) + before + same_memory

        return paddle.static.nn.cond(hidden.max() > 0, overwrite, lambda: hidden * 2), hidden

    assert "batch_norm_" in follows_stock(Program(build, X)).offloaded


def test_a_result_that_nobody_reads():
    follows_stock(Program(lambda x: [paddle.tanh(x * 2), unsupported(x)][1], X))


def test_a_program_with_no_inputs():
    follows_stock(Program(lambda: paddle.tanh(paddle.full([3], 2.0)), {}))


def test_one_value_fetched_twice_and_a_feed_fetched():
    follows_stock(Program(lambda x: [y := x * 2, y, x, paddle.assign(x)], X))


def test_paddles_onednn_flag_does_not_leak_its_layouts():
    program = classifier(small_convnet, batch(8, 3, 8, 8))
    expected = program.start().run()
    paddle.set_flags({"FLAGS_use_onednn": True})
    try:
        with bridged(strict=False, deny="conv2d"):
            session = program.start()
            assert_close(session.run()[0], expected[0])
    finally:
        paddle.set_flags({"FLAGS_use_onednn": False})

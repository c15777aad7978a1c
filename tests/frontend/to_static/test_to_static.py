from unittest import mock

import numpy as np
import paddle
import pytest
from paddle import nn

import paddle_bridge
from paddle_bridge.backends.backend import Backend
from support.dygraph import (
    ConvNet,
    assert_same_as_paddle,
    differentiated,
    entry_points,
    gradients,
    mlp,
    reasons,
    tensor,
)
from support.graphs import assert_close
from support.programs import bridged, with_broken_compiler

both_modes = pytest.mark.parametrize("full_graph", [True, False], ids=["AST", "SOT"])


def static_net(full_graph=True, **options):
    return paddle.jit.to_static(ConvNet(), full_graph=full_graph, **options)


@both_modes
def test_training_with_accumulation_then_evaluation(full_graph):
    def scenario():
        model = static_net(full_graph)
        outs = [model(tensor(4, 3, 8, 8, seed=seed)) for seed in range(3)]
        sum((out * out).mean() for out in outs).backward()
        model(tensor(4, 3, 8, 8)).sum().backward()
        with paddle.no_grad():
            untracked = model(tensor(4, 3, 8, 8))
        model.eval()
        return outs, untracked, model(tensor(4, 3, 8, 8)), gradients(model), model.buffers()

    activity = assert_same_as_paddle(scenario)
    assert set(entry_points(activity)) == {"to_static"}
    assert activity.engine_runs == 10
    assert not activity.fallbacks


def test_saved_images_keep_their_layout():
    """The two halves need no more kernels than the same step does as one static program."""
    model = paddle.jit.to_static(
        nn.Sequential(*(nn.Conv2D(8, 8, 3, bias_attr=False) for _ in range(5))), full_graph=True
    )
    with bridged() as activity:
        differentiated(model, tensor(2, 8, 16, 16))
    conversions = [
        kernel
        for segment in activity.segments
        for kernel in segment["kernels"]
        if kernel["kernel"] == "loop"
    ]
    assert len(conversions) <= 6  # of the input, the result and its gradient: none in between


def test_one_program_serves_every_batch_size():
    def scenario():
        model = static_net(input_spec=[paddle.static.InputSpec([None, 3, None, 8])])
        sizes = [(4, 8), (7, 6), (1, 5), (4, 8)]
        outs = [model(tensor(batch, 3, height, 8)) for batch, height in sizes]
        sum((out * out).mean() for out in outs).backward()
        return outs, gradients(model)

    assert entry_points(assert_same_as_paddle(scenario)) == ["to_static"]


def test_gradient_of_an_input():
    def scenario():
        x = tensor(4, 3, 8, 8, stop_gradient=False)
        return differentiated(static_net(), x), x.grad

    assert_same_as_paddle(scenario)


@both_modes
@pytest.mark.parametrize("denied", ["tanh", "tanh_grad", "batch_norm", "conv2d_grad"])
def test_an_op_left_to_paddle(full_graph, denied):
    def scenario():
        model = static_net(full_graph)
        outs = [model(tensor(4, 3, 8, 8, seed=seed)) for seed in range(2)]
        sum((out * out).mean() for out in outs).backward()
        return outs, gradients(model), model.buffers()

    activity = assert_same_as_paddle(scenario, deny=[denied])
    assert "conv2d" in activity.offloaded
    assert "denied" in reasons(activity)


def test_control_flow():
    class Branching(ConvNet):
        def forward(self, x):
            x = x * 2 if x.mean() > 0 else paddle.sin(x) - 1
            out = ConvNet.forward(self, x)
            if out.mean() > 100 or x.mean() > 0:
                out = paddle.cos(paddle.exp(out) * out + 1)
            return out

    def scenario():
        model = paddle.jit.to_static(Branching(), full_graph=True)
        return [differentiated(model, tensor(4, 3, 8, 8) + shift) for shift in (1, -1)]

    activity = assert_same_as_paddle(scenario, strict=False)
    assert "control flow" in reasons(activity)
    assert {"conv2d_grad", "cos", "cos_grad"} <= set(activity.offloaded)


def test_a_loop_in_inference():
    def halve(x):
        while x.abs().max() > 0.1:
            x = paddle.sin(paddle.tanh(x) * 0.5 + x * 0.1)
        return x

    def scenario():
        return paddle.jit.to_static(halve, full_graph=True)(tensor(128, 64))

    assert "sin" in assert_same_as_paddle(scenario, strict=False).offloaded


def test_an_lstm_with_another_op_left_to_paddle():
    class Recurrent(nn.Layer):
        def __init__(self):
            super().__init__()
            self.lstm, self.head = nn.LSTM(4, 256, 2, dropout=0.5), mlp()

        def forward(self, x):
            return self.head(self.lstm(x)[0])

    def scenario():
        return differentiated(paddle.jit.to_static(Recurrent(), full_graph=True), tensor(4, 8, 4))

    activity = assert_same_as_paddle(scenario, deny=["tanh"], strict=False)
    assert {"rnn", "rnn_grad"} <= {op for op, _ in activity.fallbacks}


@pytest.mark.parametrize("full_graph", [True, False], ids=["AST", "SOT"])
def test_dropout_has_paddles_masks(full_graph):
    class Dropping(nn.Layer):
        def __init__(self):
            super().__init__()
            self.body, self.dropout = mlp(), nn.Dropout(0.2)

        def forward(self, x):
            return self.dropout(self.body(self.dropout(x * 2 + 1)))

    def scenario():
        model = paddle.jit.to_static(Dropping(), full_graph=full_graph)
        return [differentiated(model, tensor(8, 256)) for _ in range(2)], paddle.rand([3])

    assert "dropout" in assert_same_as_paddle(scenario).offloaded


def test_sot_with_a_graph_break():
    class Chatty(nn.Layer):
        def __init__(self):
            super().__init__()
            self.first, self.second, self.seen = ConvNet(), ConvNet(), []

        def forward(self, x):
            out = self.first(x)
            self.seen.append(float(out.numpy().sum()))
            return out + self.second(x)

    def scenario():
        model = paddle.jit.to_static(Chatty())
        return [differentiated(model, tensor(4, 3, 8, 8)) for _ in range(2)], model.seen

    assert set(entry_points(assert_same_as_paddle(scenario))) == {"to_static"}


def test_saved_model_is_stock_paddles_and_loads_onto_the_engine(tmp_path):
    path, x = str(tmp_path / "model"), tensor(2, 3, 8, 8)
    with bridged():
        model = static_net()
        differentiated(model, x)
        model.eval()
        expected = model(x).numpy()
        paddle.jit.save(model, path, [paddle.static.InputSpec([None, 3, 8, 8])])
    assert "bridge" not in (tmp_path / "model.json").read_text().replace("paddle_bridge", "")
    loaded = paddle.jit.load(path)
    np.testing.assert_allclose(loaded(x).numpy(), expected, rtol=1e-4, atol=1e-5)
    with bridged() as activity:
        np.testing.assert_allclose(loaded(x).numpy(), expected, rtol=1e-4, atol=1e-5)
    assert entry_points(activity) == ["to_static"]


def test_disabling_returns_a_compiled_function_to_paddle():
    model, x = static_net(), tensor(4, 3, 8, 8)
    with bridged(deny=["tanh"]) as activity:
        differentiated(model, x)
        runs = activity.engine_runs
        paddle_bridge.disable()
        differentiated(model, x)
    assert activity.engine_runs == runs


class Tailed(nn.Layer):
    """Two layers, a buffer, and then `tail(self, hidden)`."""

    def __init__(self, tail):
        super().__init__()
        self.first, self.second, self.tail = nn.Linear(8, 8), nn.Linear(8, 8), tail
        self.register_buffer("queue", tensor(8, 8, seed=1))

    def forward(self, x):
        return self.tail(self, self.first(x))


def tailed(tail):
    return paddle.jit.to_static(Tailed(tail), full_graph=True)


@pytest.mark.parametrize(
    "tail", [lambda m, h: (h, m.second(h)), lambda m, h: (m.second(h).round(), h * h)]
)
def test_weights_behind_an_unused_result_get_zeros_and_so_decay(tail):
    def scenario():
        model = tailed(tail)
        optimizer = paddle.optimizer.AdamW(0.1, parameters=model.parameters(), weight_decay=0.5)
        model(tensor(4, 8))[0].sum().backward()
        optimizer.step()
        return model.parameters(), gradients(model)

    assert "to_static" in entry_points(assert_same_as_paddle(scenario))


READS = {
    "a copy": lambda m, h: h @ m.queue.clone().detach(),
    "a product with one": lambda m, h: h @ (m.queue * 1),
    "a transpose": lambda m, h: h @ m.queue.T,
    "the buffer itself": lambda m, h: h @ m.queue,
}
WRITES = {"set_value": lambda x: x.set_value(tensor(8, 8)), "in place": lambda x: x.scale_(2)}


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("read", READS)
def test_a_buffer_is_overwritten_before_backward(read, write):
    def scenario():
        model = tailed(READS[read])
        out = model(tensor(4, 8))
        WRITES[write](model.queue)
        out.sum().backward()
        return gradients(model)

    assert not assert_same_as_paddle(scenario).fallbacks


def with_open_rows(function):
    specs = [paddle.static.InputSpec([-1, 8], stop_gradient=False)] * 2
    return paddle.jit.to_static(function, specs, full_graph=True)


def rows(count):
    return tensor(count, 8, seed=count, stop_gradient=False)


@pytest.mark.parametrize("deny", [[], ["sin"]], ids=["whole", "rewritten"])
def test_after_a_fault_at_a_later_size_paddle_takes_over(deny):
    def function(x, y):
        return (x * y).exp().tanh().sin()

    static, x, y = with_open_rows(function), rows(3), rows(1)
    with bridged(strict=False, deny=deny):
        static(x, x).sum().backward()
        with with_broken_compiler():
            actual = [out := static(x, y), *paddle.grad(out, [x, y])]
    expected = [out := function(x, y), *paddle.grad(out, [x, y])]
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(ours.numpy(), theirs.numpy())


def test_a_backward_pass_survives_a_fault_and_is_the_last_in_the_engine():
    def function(x, y):
        return (x * y).exp()

    static, x, y = with_open_rows(function), rows(3), rows(1)
    with bridged(strict=False) as activity:
        out = static(x, y)
        broken = mock.patch.object(Backend, "compile", side_effect=ZeroDivisionError("planted"))
        with broken, pytest.warns(paddle_bridge.BridgeWarning, match="planted"):
            gradients = [*paddle.grad(out, y), *paddle.grad(static(x, y), y)]
    for gradient in gradients:
        assert_close(gradient.numpy(), (x * out).sum(0, keepdim=True).numpy())
    assert activity.engine_runs == 1


def test_check_nan_inf_sees_every_op(checking_nan_inf):
    model = tailed(lambda m, h: nn.functional.relu(h.log()))
    with bridged():
        model(tensor(4, 8))
        with checking_nan_inf(), pytest.raises(Exception, match="NAN or INF"):
            model(tensor(4, 8))


def test_no_gradient_reaches_what_an_assignment_overwrote():
    def function(x, count):
        y = x * 2
        y[0] = 5.0
        for i in range(count):
            y = y * 3
            y[i + 1, 1:] = 1.0
        return y

    def gradient(function, count):
        return paddle.grad(function(x := rows(4), count), x)[0].numpy()

    with bridged(strict=False):
        actual = gradient(paddle.jit.to_static(function, full_graph=True), 2)
    np.testing.assert_array_equal(actual, gradient(function, 2))

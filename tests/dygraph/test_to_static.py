import numpy as np
import paddle
import pytest
from paddle import nn

import paddle_bridge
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
from support.programs import bridged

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

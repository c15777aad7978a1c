import numpy as np
import paddle
import pytest
from paddle import nn

import paddle_bridge
from support import optest
from support.graphs import assert_close
from support.optest import Case, given, normal, uniform
from support.programs import Program, bridged

GATES = {"LSTM": 4, "GRU": 3, "RNN_TANH": 1, "RNN_RELU": 1}
LENGTHS = given([2, 5, 0], "int32")


def sigmoid(x):
    return (1 + np.tanh(x / 2)) / 2


def cell(mode, from_input, from_hidden, h, c=None):
    if mode == "LSTM":
        i, f, g, o = np.split(from_input + from_hidden, 4)
        c = sigmoid(f) * c + sigmoid(i) * np.tanh(g)
        return sigmoid(o) * np.tanh(c), c
    (xr, xz, xn), (hr, hz, hn) = np.split(from_input, 3), np.split(from_hidden, 3)
    z = sigmoid(xz + hz)
    return (z * h + (1 - z) * np.tanh(xn + sigmoid(xr + hr) * hn),)


def one_sequence_at_a_time(mode, x, states, weights, lengths):
    """Both ways. With lengths, stock Paddle's gradients are wrong for the reverse direction."""
    states, sweeps = np.array(states), len(states[0])
    for layer in range(sweeps // 2):
        out = np.zeros((2, *x.shape[:2], states.shape[-1]))
        for reverse, row in np.ndindex(2, len(lengths)):
            i = 2 * layer + reverse
            (w, u), (a, b) = weights[2 * i :][:2], weights[2 * (sweeps + i) :][:2]
            state = states[:, i, row]
            for time in range(lengths[row])[:: -1 if reverse else 1]:
                state[:] = cell(mode, w @ x[time, row] + a, u @ state[0] + b, *state)
                out[reverse, time, row] = state[0]
        x = np.concatenate(out, -1)
    return [x, *states]


def case(label, mode, *, layers=1, both=False, lengths=None, shape=(5, 3, 4), units=6, keep=None):
    """Every weight and state is an input, so that all their gradients are checked."""
    sweeps, width, kinds = layers * (1 + both), GATES[mode] * units, 1 + (mode == "LSTM")
    fan_ins = [shape[2] if i <= both else units * (1 + both) for i in range(sweeps)]
    matrices = [uniform(-0.4, 0.4, width, n) for fan_in in fan_ins for n in (fan_in, units)]
    weights = [*matrices, *[uniform(-0.4, 0.4, width)] * 2 * sweeps]

    def grouped(x, *rest):
        return x, rest[:kinds], rest[kinds:][: 4 * sweeps], lengths and rest[-1]

    def reference(*inputs):
        return one_sequence_at_a_time(mode, *grouped(*inputs))

    def network(*inputs):
        unused = paddle.zeros([0], "uint8")
        out, _, last = paddle._C_ops.rnn(
            *grouped(*inputs), unused, 0.0, both, shape[2], units, layers, mode, 0, False
        )
        results = [out, *last]
        return results if keep is None else results[keep]

    states = [normal(sweeps, shape[1], units)] * kinds
    inputs = [normal(*shape), *states, *weights, *([lengths] if lengths else [])]
    options = {"dynamic": not lengths, "reference": reference if lengths and both else None}
    return Case(f"rnn {label}", network, *inputs, kernel="onednn.recurrence_grad", **options)


CASES = [
    case("lstm", "LSTM"),
    case("lstm stacked both ways", "LSTM", layers=2, both=True),
    case("lstm lengths", "LSTM", layers=2, lengths=given([5, 1, 3], "int64")),
    case("lstm lengths both ways", "LSTM", layers=2, both=True, lengths=LENGTHS, units=2),
    case("lstm last memory only", "LSTM", keep=2),
    case("lstm one step of one", "LSTM", shape=(1, 1, 1), units=1),
    case("lstm wide", "LSTM", shape=(3, 17, 8), units=70),
    case("gru", "GRU", layers=3),
    case("gru both ways", "GRU", both=True, units=19),
    case("gru lengths", "GRU", lengths=LENGTHS),
    case("gru lengths both ways", "GRU", both=True, lengths=LENGTHS, units=3),
    case("tanh", "RNN_TANH", layers=2, lengths=given([4, 4, 2], "int64")),
    case("relu", "RNN_RELU", both=True),
]
test_op = optest.table(CASES)


def batch(size, steps, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((size, steps, 4), dtype="float32")
    return {"x": x, "lengths": rng.integers(1, steps + 1, size)}


def training(layer=nn.LSTM, dtype="float32", **options):
    def build():
        x = paddle.static.data("x", [-1, -1, 4], "float32").astype(dtype)
        network = layer(4, 8, 2, **options)
        out, _ = network(x, sequence_length=paddle.static.data("lengths", [-1], "int64"))
        loss = (out * out).mean()
        paddle.optimizer.SGD(1.0).minimize(loss)
        return loss

    return Program(build, {})


def train(program):
    session = program.start()
    losses = [session.run(**batch(*sizes))[0] for sizes in [(3, 5), (2, 9), (1, 1), (3, 5)]]
    return [*losses, *session.state().values()]


def check_training(program, **options):
    expected = train(program)
    with bridged(**options) as activity:
        for pair in zip(train(program), expected, strict=True):
            assert_close(*pair)
    return activity


@pytest.mark.covers("coalesce_tensor")
@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU, nn.SimpleRNN])
def test_layers_train_as_one_segment_at_any_size(layer):
    activity = check_training(training(layer))
    assert (len(activity.segments), activity.fallbacks) == (1, [])
    assert activity.kernels.count("onednn.recurrence") == 2  # the gradient repeats none


@pytest.mark.parametrize("denied", ["rnn", "rnn_grad"])
def test_the_forward_op_and_its_gradient_fall_back_together(denied):
    activity = check_training(training(), strict=False, deny=denied)
    assert {"rnn", "rnn_grad"} <= set(dict(activity.fallbacks))


def test_the_gradient_may_be_in_a_later_segment():
    activity = check_training(training(), deny="multiply")
    assert {"rnn", "rnn_grad"} <= set(activity.offloaded)
    assert not any({"rnn", "rnn_grad"} <= set(segment["ops"]) for segment in activity.segments)


def test_a_type_with_no_kernel_stays_with_paddle():
    paddle.set_default_dtype("float64")
    try:
        program = training(dtype="float64")
    finally:
        paddle.set_default_dtype("float32")
    activity = check_training(program, strict=False)
    assert "no kernel for a float64 recurrence" in dict(activity.fallbacks)["rnn"]


@pytest.mark.parametrize("length", [-1, 6])
def test_a_length_out_of_range_is_an_error_and_changes_no_weight(length):
    session = training().start()
    before = session.state()
    with paddle_bridge.enable(strict=True), pytest.raises(ValueError, match=f"but got {length}"):
        session.run(x=batch(2, 5)["x"], lengths=np.array([3, length]))
    np.testing.assert_equal(session.state(), before)


@pytest.mark.parametrize("sizes", [(0, 5), (3, 0)], ids=["no sequences", "no steps"])
def test_empty_inputs_leave_the_state_as_it_was(sizes):
    def build():
        x = paddle.static.data("x", [-1, -1, 4], "float32")
        state = paddle.static.data("state", [2, -1, 8], "float32")
        state.stop_gradient = False
        out, last = nn.GRU(4, 8, direction="bidirect")(x, state)
        return out, last, *paddle.static.gradients(last.sum() + out.sum(), state)

    state = np.random.default_rng(0).standard_normal((2, sizes[0], 8), "float32")
    with bridged():
        session = Program(build, {}).start()
        out, last, gradient = session.run(x=np.ones((*sizes, 4), "float32"), state=state)
    assert out.shape == (*sizes, 16)
    assert_close(last, state)
    assert_close(gradient, np.ones_like(state))


def test_cells_saturate_and_keep_nan():
    x = np.array([1e30, -1e30, 200, -200, 1e-6, np.nan], "float32").reshape(6, 1, 1)
    one, zero = nn.initializer.Constant(1), nn.initializer.Constant(0)
    ones = {"weight_ih_attr": one, "bias_ih_attr": zero, "bias_hh_attr": zero}
    program = Program(lambda x: nn.LSTM(1, 1, **ones)(x)[0], {"x": x})
    with bridged():
        [out] = program.start().run()
    gate = (1 + np.tanh(x.astype("float64") / 2)) / 2
    np.testing.assert_allclose(out, gate * np.tanh(gate * np.tanh(x)), rtol=1e-6, atol=1e-30)


@pytest.mark.parametrize("deny", ["", "multiply"], ids=["one segment", "two"])
def test_dropout_between_layers_has_the_same_masks_both_ways(deny):
    """With identity weights, the output and the gradient each show the layers' one mask."""

    def build(x):
        x.stop_gradient = False
        identity, zero = nn.initializer.Assign(np.eye(40)), nn.initializer.Constant(0)
        weights = dict.fromkeys(["weight_hh_attr", "bias_ih_attr", "bias_hh_attr"], zero)
        network = nn.SimpleRNN(
            40, 40, 3, dropout=0.2, activation="relu", weight_ih_attr=identity, **weights
        )
        out = network(x)[0]
        return out, *paddle.static.gradients((out * out).sum(), x)

    program = Program(build, {"x": np.ones((10, 25, 40), "float32")})
    expected, _ = program.start(seed=3).run()
    session = program.start(seed=3)
    with bridged(deny=deny):
        (out, gradient), (next_out, _) = session.run(), session.run()
    np.testing.assert_allclose(np.unique(out), [0, 1 / 0.8**2])
    assert_close(out, expected)
    assert_close(gradient, 2 * out * out)
    assert (out != next_out).any()

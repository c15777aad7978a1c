"""FLAGS_bridge_check finds planted faults, and nothing in sound programs."""

import re
from unittest import mock

import numpy as np
import paddle
import pytest
from click.testing import CliRunner

from paddle_bridge import cli, ir
from paddle_bridge.diagnostics.case import Case
from paddle_bridge.errors import BridgeWarning
from paddle_bridge.frontend.tools.sample import Sample
from paddle_bridge.ops.registry import TRANSLATORS
from paddle_bridge.passes import pipeline
from paddle_bridge.passes.rewrite import rewrite
from support.programs import Program, bridged

pytestmark = pytest.mark.usefixtures("empty_report")

X = np.random.default_rng(0).standard_normal((16, 32), "float32")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def network(x):
    hidden = paddle.nn.functional.relu(paddle.nn.Linear(32, 32)(x))
    squashed = paddle.tanh(hidden)
    return paddle.nn.Linear(32, 4)(squashed * 2)


def training(x):
    nn = paddle.nn
    images = nn.Sequential(nn.Conv2D(2, 4, 3), nn.BatchNorm2D(4), nn.Tanh(), nn.MaxPool2D(2))
    left, right = images(x.reshape([-1, 2, 4, 4])).flatten(1).split(2, axis=1)
    loss = paddle.concat([right, left * left], axis=1).mean()
    paddle.optimizer.Momentum(0.1).minimize(loss)
    return loss


def wrong_translator():
    return mock.patch.dict(TRANSLATORS, tanh=TRANSLATORS["sigmoid"])


def tanh_as_exp(graph):
    def visit(node, _):
        return {"out": ir.exp(node.operands[0])} if node.op.name == "tanh" else None

    return rewrite(graph, visit)


def replacing_pass(name, function):
    wrong = pipeline.Pass(name, lambda graph, options: function(graph))
    passes = [wrong if each.name == name else each for each in pipeline.PIPELINE]
    return mock.patch.object(pipeline, "PIPELINE", passes)


def wrong_pass(name="epilogues"):
    return replacing_pass(name, tanh_as_exp)


def wrong_kernel():
    def optimize(*args):
        return tanh_as_exp(pipeline.optimize(*args))

    return mock.patch("paddle_bridge.backends.backend.optimize", optimize)


def replay(path):
    result = CliRunner().invoke(cli.main, ["replay", str(path)])
    return result.exit_code, result.output


@pytest.mark.parametrize("build", [network, training, lambda x: paddle.nn.Dropout()(network(x))])
def test_checking_a_sound_program_changes_nothing(build, tmp_path):
    program, seen = Program(build, {"x": X}, dynamic=True), []
    for check in (False, True):
        session = program.start()
        with bridged(check=check):
            seen.append([session.run(), session.run(x=X[:5]), session.state()])
    np.testing.assert_equal(*seen)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("fault", "blame"),
    [(wrong_translator, "translation"), (wrong_pass, "pass epilogues"), (wrong_kernel, "kernel")],
)
def test_a_planted_fault_is_named_and_replayed(fault, blame, tmp_path):
    session = Program(network, {"x": X}).start()
    with fault():
        named = (
            rf"tanh#\d+ \(.*squashed = paddle.tanh.* disagrees with Paddle.* {blame} is at fault"
        )
        with bridged(check=True), pytest.raises(Exception, match=named) as caught:
            session.run()
        [path] = tmp_path.iterdir()
        assert f"paddle-bridge replay {path}" in str(caught.value)
        assert len(Case.read(path).graph.nodes) <= 8
        status, output = replay(path)
        assert status == 1 and f"{blame} is at fault" in output
    assert replay(path)[0] == (fault is wrong_translator)  # the file holds the translation


def test_a_fault_in_the_middle_of_a_training_step():
    fault = mock.patch.dict(TRANSLATORS, tanh_grad=TRANSLATORS["sigmoid_grad"])
    with fault, bridged(check=True), pytest.raises(Exception, match=r"check: tanh_grad#\d+"):
        Program(training, {"x": X}).start().run()


def test_a_fault_that_needs_two_ops(tmp_path):
    def drop_tanh_after_relu(graph):
        def visit(node, _):
            follows = node.op.name == "tanh" and node.operands[0].node.operands
            return {"out": node.operands[0]} if follows else None

        return rewrite(graph, visit)

    fault = replacing_pass("hand_written_loss", drop_tanh_after_relu)
    named = r"check: relu#\d+, tanh#\d+ went wrong.*pass hand_written_loss"
    with fault, bridged(check=True), pytest.raises(Exception, match=named):
        Program(network, {"x": X}, dynamic=True).start().run()
    assert replay(*tmp_path.iterdir()) == (0, "The engine gives the expected results\n")


def test_amplified_rounding_is_a_warning():
    def amplified(x):
        return (x.exp().sum(axis=1) * 1e6).sin()

    with bridged(check=True), pytest.warns(BridgeWarning, match="no op or pass goes wrong"):
        Program(amplified, {"x": np.tile(X, 8) / 100}).start().run()


def test_a_served_model_is_checked_even_when_it_is_cached(saved_model):
    sample = Sample(saved_model, {"image": [1, 3, 8, 8]})
    for _ in range(2):
        with bridged(check=True):
            sample.runner()()
    with wrong_translator(), bridged(check=True), pytest.raises(Exception, match=r"tanh#\d+ disag"):
        sample.runner()()


def test_a_fault_that_needs_constant_weights_replays(saved_model, tmp_path):
    with wrong_pass("layers"):
        with bridged(check=True), pytest.raises(Exception, match="pass layers is at fault"):
            Sample(saved_model, {"image": [1, 3, 8, 8]}).runner()()
        assert re.search("pass layers", replay(*tmp_path.iterdir())[1])


def test_to_static_is_checked_against_its_graph():
    def run(stop_gradient):
        @paddle.jit.to_static(full_graph=True)
        def function(x):
            return paddle.tanh(x + 1) * 2

        return function(paddle.to_tensor(X, stop_gradient=stop_gradient))

    with bridged(check=True):
        run(stop_gradient=False).sum().backward()
    with wrong_pass(), bridged(check=True), pytest.raises(Exception, match=r"tanh#\d+.* epilogues"):
        run(stop_gradient=True)


def test_numpy_checks_a_segment_that_paddle_cannot_repeat():
    def build(x, y):  # stock Paddle raises on this gradient
        x.stop_gradient = y.stop_gradient = False
        return paddle.static.gradients([paddle.matmul(x, y, transpose_x=True).sum()], [x, y])

    session = Program(build, {"x": X[0], "y": X.T.copy()}).start()
    with pytest.warns(BridgeWarning, match="NumPy checks it"), bridged(check=True):
        dx, _ = session.run()
    np.testing.assert_allclose(dx, X.sum(0), atol=1e-5)

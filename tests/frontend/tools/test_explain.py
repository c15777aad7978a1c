import json

import numpy as np
import paddle
import pytest
from click.testing import CliRunner

import paddle_bridge
from paddle_bridge import cli, flags
from support.programs import Program, static_mode

pytestmark = pytest.mark.usefixtures("empty_report")

SHAPE = "image=1x3x32x32"


def invoke(*arguments):
    return CliRunner().invoke(cli.main, list(map(str, arguments)), env={"COLUMNS": "200"})


class Noisy(paddle.nn.Layer):
    def __init__(self):
        super().__init__()
        self.linear, self.norm = paddle.nn.Linear(128, 128), paddle.nn.BatchNorm1D(128)

    def forward(self, x):
        bounded = paddle.tanh(self.norm(self.linear(x)))
        return paddle.nn.functional.dropout(bounded)


def test_a_layer_is_explained_and_left_as_it_was(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "300")
    flags.use(settings := flags.Settings(deny=frozenset(["tanh"])))
    layer, x = Noisy(), paddle.rand([64, 128])
    paddle.seed(1)
    explained = paddle_bridge.explain(layer, x)
    drawn = paddle.rand([4]).tolist()
    paddle.seed(1)
    assert drawn == paddle.rand([4]).tolist()
    assert not layer.norm._mean.any() and flags.current() is settings
    [fallback] = (f for program in explained["programs"] for f in program["fallbacks"])
    assert fallback["source"].startswith(__file__) and "bounded = paddle.tanh" in fallback["source"]
    shown = capsys.readouterr().out
    for text in (fallback["source"], fallback["reason"], "onednn.matmul"):
        assert text in shown


def test_explaining_a_training_program_does_not_train():
    def train(x):
        loss = paddle.nn.Linear(4, 1)(x).mean()
        paddle.optimizer.SGD(0.1).minimize(loss)
        return loss

    program = Program(train, {"x": np.ones((2, 4), "float32")})
    before = (session := program.start()).state()
    details = {"feed": program.feed, "fetch_list": program.fetches, "show": False}
    with session.active():
        explained = paddle_bridge.explain(program.main, **details)
    assert explained["ops_offloaded"] == explained["ops_total"] > 0
    np.testing.assert_equal(session.state(), before)
    with static_mode(), pytest.raises(TypeError, match="not a int"):
        paddle_bridge.explain(3)


@pytest.mark.parametrize("name", ["", "inference", "inference.json", "inference.pdiparams"])
def test_a_saved_model_goes_by_any_of_its_names(saved_model, name):
    result = invoke("explain", saved_model / name, "--shape", SHAPE)
    assert result.exit_code == 0, result.output
    assert "Segment 1" in result.output and "conv2d" in result.output


def test_the_command_prints_nothing_but_json(command, saved_model):
    done = command("explain", saved_model, "--json", "--shape", SHAPE)
    [program] = json.loads(done.stdout)["programs"]
    assert program["segments"][0]["arena_bytes"] >= 16 * 30 * 30 * 4


@pytest.mark.parametrize(
    ("name", "options", "problem"),
    [
        ("absent", [], "there is no model at"),
        ("", [], r"image is [-1, 3, -1, -1]: give its shape"),
        ("", ["--shape", "x=1"], "no input x. It has image"),
        ("", ["--shape", "image=1x3"], "[1, 3] does not fit"),
        ("", ["--shape", "image=1x4x9x9"], "conv2d"),
        ("", ["--shape", "big"], "write it like"),
    ],
)
def test_mistakes_get_a_message(saved_model, name, options, problem):
    result = invoke("explain", saved_model / name, *options)
    assert isinstance(result.exception, SystemExit) and problem in result.output

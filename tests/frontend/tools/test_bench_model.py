import json

import paddle
from click.testing import CliRunner

from paddle_bridge import cli
from paddle_bridge.frontend.tools.bench import display, model, predictors
from paddle_bridge.frontend.tools.bench.child import Child


def test_both_sides_run(command, saved_model, capsys):
    options = ("--shape", "image=1x3x32x32", "--seconds", 0, "--json")
    done = command("bench", saved_model, *options, FLAGS_use_bridge="1")
    result = json.loads(done.stdout)
    assert (done.returncode, result["mismatch"], result["baseline"]) == (0, None, "default")
    assert result["ops_offloaded"] == result["ops_total"] > 0 and not result["handed_back"]
    display.show_model(result)
    assert "Speed-up" in (printed := capsys.readouterr().out) and "agree" in printed
    display.show_model(result | {"values_compared": 0})
    assert "agree" not in capsys.readouterr().out


def test_a_crash_of_stock_paddle_and_a_hand_back_are_explained(command, tmp_path):
    layer = paddle.nn.Sequential(paddle.nn.Conv2D(3, 4, 3), paddle.nn.Upsample(scale_factor=2))
    paddle.jit.save(layer, str(tmp_path / "model"), [paddle.static.InputSpec([1, 3, 8, 8])])
    done = command("bench", "model", "--seconds", 0, FLAGS_bridge_deny="conv2d")
    assert done.returncode == 0 and "Traceback" not in done.stdout + done.stderr
    for text in (
        "Stock Paddle, with its default settings, raised an error",
        "ConvertPirAttribute2RuntimeAttribute",
        "Stock Paddle, without oneDNN",
        "handed back for its conv2d",
        "not compared",
    ):
        assert text in done.stdout


def test_a_call_that_the_engine_declined_counts_as_paddles():
    report = {"programs": [], "ops_offloaded": 4, "ops_total": 4, "engine_runs": 0}
    assert "declined" in predictors._coverage(report)["handed_back"]


def test_a_signal_is_blamed_on_the_side_that_ran(tmp_path, monkeypatch):
    """Stands in for the child with a script that dies where stock Paddle would run."""
    (child := tmp_path / "child.py").write_text("""
import json, os, sys
job = json.loads(sys.argv[1])
side = "bridge" if job["baseline"] == "none" else "stock"
with open(job["outcome"], "w") as file:
    json.dump({"side": side}, file)
os.kill(os.getpid(), 9)
""")
    monkeypatch.setattr(model, "Child", lambda line, *rest: Child([child, line[-1]], *rest))
    done = CliRunner().invoke(cli.main, ["bench", "model"])
    assert done.exit_code == 1 and "agree" not in done.stdout
    for subject in ("with its default settings,", "without oneDNN,", "With the bridge, the model"):
        assert f"{subject} was killed by signal 9" in done.stdout

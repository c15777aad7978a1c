import dataclasses
import json
import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from paddle_bridge import cli
from paddle_bridge.frontend.tools.bench import display
from paddle_bridge.frontend.tools.bench.losses import judge
from paddle_bridge.frontend.tools.bench.runs import Limits, Run, run_script
from paddle_bridge.frontend.tools.bench.script import Status, comparison


def test_every_way_of_training_is_seen(command, tmp_path):
    script = Path(__file__).with_name("train_in_every_way.py")
    done = command("bench", "--json", "--steps", 20, script, FLAGS_use_ngraph="1")
    result = json.loads(done.stdout)
    for number, side in enumerate(("stock", "bridge")):
        run = result[side]
        assert (run["failure"], run["steps"], run["stopped"]) == (None, 20, True)
        known = json.loads((tmp_path / f"known{number}.json").read_text())
        assert run["losses"][:-6] == pytest.approx(known, rel=1e-5)
    assert (done.returncode, result["agreement"]["verdict"]) == (0, "agree")
    assert result["stock"]["engine_runs"] == 0 < result["bridge"]["engine_runs"]
    assert result["speedup"] and "overruled" in " ".join(result["notes"])


def test_losses_that_the_check_took_from_paddle_show_no_agreement(command, tmp_path):
    (tmp_path / "train.py").write_text("""
import paddle
layer = paddle.nn.Linear(256, 256)
optimizer = paddle.optimizer.SGD(parameters=layer.parameters())
for _ in range(6):
    layer(paddle.ones([256, 256])).mean().backward()
    optimizer.step()
""")
    done = command("bench", "--json", "train.py", FLAGS_bridge_check="1")
    result = json.loads(done.stdout)
    assert result["bridge"]["engine_runs"] and done.returncode == Status.INCONCLUSIVE
    assert "keeps Paddle's results" in result["agreement"]["explanation"]


def test_the_baseline_is_stock_though_the_script_enables_the_bridge_first(tmp_path):
    (script := tmp_path / "train.py").write_text("""
import paddle_bridge
paddle_bridge.enable()
import paddle
layer = paddle.nn.Linear(256, 256)
optimizer = paddle.optimizer.SGD(parameters=layer.parameters())
while True:
    layer(paddle.ones([256, 256])).mean().backward()
    optimizer.step()
""")
    limits = Limits(steps=None, seconds=0, timeout=300)
    run = run_script([str(script)], limits, is_stock=True, echo=False)
    assert (run.steps, len(run.losses), run.total["ops_total"]) == (8, 8, 0)
    assert run.was_stopped and run.was_overruled


@pytest.fixture
def bench(tmp_path, monkeypatch):
    """Runs the command on a script with this text, in a folder with a space in its name."""
    monkeypatch.chdir(tmp_path)
    (folder := Path("my scripts")).mkdir()

    def bench(text, *arguments, options=()):
        (script := folder / "train.py").write_text(text, encoding="utf-8-sig", newline="\r\n")
        return CliRunner().invoke(cli.main, ["bench", *options, str(script), *arguments])

    return bench


def test_a_script_runs_as_it_does_under_python(bench, tmp_path, monkeypatch):
    Path("my scripts/sibling.py").write_text("")
    Path("sitecustomize.py").write_text("IS_USERS = True")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    text = """
import os, random, sibling, sitecustomize, sys, tempfile
if not (pid := os.fork()):
    print(random.random(), file=open("forked", "a"), flush=True)
    os._exit(0)
os.waitpid(pid, 0)
print(__name__, sitecustomize.IS_USERS, *sys.argv[1:], file=open("seen", "a"))
print(tempfile.mktemp(), file=open("names", "a"))
sys.exit(0)
"""
    done = bench(text, "--json", "--steps", "x", "--help")
    assert Path("seen").read_text() == 2 * "__main__ True --json --steps x --help\n"
    assert [len(set(Path(name).read_text().split())) for name in ("forked", "names")] == [1, 2]
    assert done.exit_code == Status.INCONCLUSIVE
    assert "computed no loss" in done.stdout and "agree" not in done.stdout


@pytest.mark.parametrize(
    ("side", "ending", "message"),
    [
        ("0", "sys.exit(7)", "WITHOUT the bridge, the script ended with status 7"),
        ("1", "os.kill(os.getpid(), 9)", "WITH the bridge, the script was killed by signal 9"),
    ],
)
def test_the_side_that_fails_is_named(bench, side, ending, message):
    text = "import os, sys\nsys.stdout.buffer.write(b'\\xff last words')\n"
    done = bench(text + f"if os.environ['FLAGS_use_bridge'] == '{side}': {ending}")
    assert done.exit_code == Status.FAILED
    assert message in done.stdout and "last words" in done.stdout


def test_a_failure_is_shown_in_the_terminals_own_encoding(tmp_path):
    text = "import sys\nsys.stdout.buffer.write(b'\\xff\\n')\nsys.exit('没有数据')"
    (script := tmp_path / "训练.py").write_text(f"# coding: gbk\n{text}", encoding="gbk")
    line = [sys.executable, "-m", "paddle_bridge", "bench", script]
    done = subprocess.run(line, env=os.environ | {"PYTHONIOENCODING": "gbk"}, capture_output=True)
    assert done.returncode == Status.FAILED and "没有数据".encode("gbk") in done.stdout


def test_a_script_that_hangs_is_ended_with_its_workers(bench):
    text = """
import subprocess, time
print(subprocess.Popen(["sleep", "999"], start_new_session=True).pid, file=open("workers", "a"))
time.sleep(999)
"""
    Path("workers").touch()
    done = bench(text, options=["--timeout", "1"])
    assert done.exit_code == Status.FAILED and "1 s without a step" in done.stdout
    for pid in Path("workers").read_text().split():
        status = Path("/proc", pid, "status")
        assert not status.exists() or "zombie" in status.read_text()


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (["absent.py"], "there is no script"),
        (["--shape", "x=1", __file__], "--shape is for a model"),
        ([os.devnull, "extra"], "takes no arguments"),
    ],
)
def test_mistakes_get_a_message(arguments, problem):
    done = CliRunner().invoke(cli.main, ["bench", *arguments])
    assert done.exit_code == 2 and problem in done.stderr


STEPS = np.arange(60)
CURVE = 2 * 0.95**STEPS
SIGNS = (-1.0) ** STEPS
GROWING = np.minimum(1e-7 * 2.0**STEPS, 0.05)


def by_step(losses):
    return {step: [float(loss)] for step, loss in enumerate(losses, 1)}


@pytest.mark.parametrize(
    ("stock", "bridge", "verdict"),
    [
        (CURVE, CURVE * (1 + 1e-6), "agree"),
        (0 * CURVE, 0 * CURVE, "agree"),
        (CURVE - CURVE[30], CURVE - CURVE[30] + 1e-7, "agree"),
        (0.5**STEPS, 0.5**STEPS + 1e-9, "agree"),
        (CURVE, CURVE * (1 + SIGNS * GROWING), "drift"),
        (CURVE, CURVE * (1 + 3e-4 * STEPS), "unclear"),
        (CURVE, CURVE + 3 * GROWING, "unclear"),
        (0.8**STEPS, 0.8**STEPS + GROWING / 100, "drift"),
        (CURVE, CURVE + 10 * GROWING, "differ"),
        (CURVE, CURVE * 1.002, "differ"),
        (CURVE, CURVE * (1 + 0.01 * (STEPS == 40)), "differ"),
        ([1e9, *CURVE], [1e9, *CURVE * 1.01], "differ"),
        ([1, math.nan], [1, math.nan], "not finite"),
        ([1, math.inf], [1, math.inf], "not finite"),
        ([1, 1], [1, math.nan], "not finite"),
        ([1], [], "none"),
    ],
)
def test_agreement(stock, bridge, verdict):
    assert judge(by_step(stock), by_step(bridge)).verdict == verdict


def run_of(durations, runs_per_step=0.0, losses=None, **details):
    steps = len(durations)
    engine = {n: {"engine_runs": int(n * runs_per_step)} for n in (steps // 2, steps)}
    ends = np.cumsum(durations).tolist()
    losses = by_step(losses or [1] * steps)
    return Run(ends, losses, engine, engine[steps], ends[-1], ends[-1], **details)


def only_evaluating():
    return dataclasses.replace(run_of([1] * 9), total={"engine_runs": 5})


def test_the_steady_step_leaves_out_compiling_and_a_checkpoint():
    stock, bridge = [5] + [1, 7] * 20, [5] + [1, 1] * 20
    bridge[2] = bridge[30] = 100
    result = comparison(run_of(stock[:40]), run_of(bridge[:40], 1))
    assert (result["speedup"], result["status"]) == (4, 0) and result["whole_speedup"] < 1


def test_compiling_in_the_timed_steps_is_mentioned():
    bridge = run_of([1] * 40, 1)
    assert not comparison(run_of([1] * 40), bridge)["notes"]
    bridge.engine[40]["compile_seconds"] = 5
    assert "compiled after step 20" in comparison(run_of([1] * 40), bridge)["notes"][0]


def test_steps_that_only_record_are_not_taken_for_fast():
    result = comparison(run_of([1] * 40), run_of(([0] * 9 + [10]) * 4, 0.1, defers_work=True))
    assert result["speedup"] == 1


@pytest.mark.parametrize(
    ("stock", "bridge", "status", "text"),
    [
        (run_of([1] * 9), run_of([1] * 7, 1), Status.DIFFER, "9 steps without the bridge and 7"),
        (run_of([1] * 9, 1), run_of([1] * 9, 1), Status.INCONCLUSIVE, "NOT stock Paddle"),
        (run_of([1] * 9), run_of([1] * 9), Status.INCONCLUSIVE, "engine did not run the steps"),
        (run_of([1] * 9), only_evaluating(), Status.INCONCLUSIVE, "engine did not run the steps"),
        (run_of([1] * 2), run_of([1] * 2, 1, [2, 2]), Status.DIFFER, "script is repeatable"),
        (run_of([1] * 2), run_of([1] * 2, 1, [1, math.nan]), Status.DIFFER, "and nan with it"),
    ],
)
def test_what_spoils_a_comparison_is_said(stock, bridge, status, text, capsys):
    result = json.loads(json.dumps(comparison(stock, bridge), allow_nan=False))
    display.show_script(result)
    assert result["status"] == status and text in (printed := capsys.readouterr().out)
    assert status != Status.INCONCLUSIVE or "agree" not in printed


def test_an_early_drift_is_no_success():
    stock, bridge = (run_of([1] * 60, 1, list(CURVE * (1 + 3e-4 * STEPS * n))) for n in (0, 1))
    result = comparison(dataclasses.replace(stock, total={}), bridge)
    assert result["status"] == Status.INCONCLUSIVE and "FLAGS_bridge_check" in result["notes"][0]


def test_half_types_have_a_wider_tolerance():
    bridge = run_of([1] * 2, 1, [1.004, 1])
    assert comparison(run_of([1] * 2), bridge)["status"] == Status.DIFFER
    assert comparison(run_of([1] * 2, has_halves=True), bridge)["status"] == Status.AGREE

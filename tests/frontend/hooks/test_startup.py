"""Whole processes, with the bridge turned on only by the environment."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from paddle_bridge.runtime.limits import allowed_cores

TRAIN = """
import numpy as np, paddle
paddle.enable_static()
loss = paddle.nn.Linear(4, 1)(paddle.static.data("x", [-1, 4])).mean()
paddle.optimizer.SGD(0.1).minimize(loss)
executor = paddle.static.Executor()
executor.run(paddle.static.default_startup_program())
step = lambda: executor.run(feed={"x": np.ones((2, 4), "float32")}, fetch_list=[loss])[0]
assert step() > step()
"""
CORES = len(os.sched_getaffinity(0))


def environment(**flags):
    ours = ("FLAGS_", "OMP_NUM_THREADS")
    return {name: v for name, v in os.environ.items() if not name.startswith(ours)} | flags


@pytest.fixture
def run(tmp_path):
    def run(script, **flags):
        command = [sys.executable, "-c", script]
        return subprocess.run(
            command, env=environment(**flags), cwd=tmp_path, capture_output=True, text=True
        )

    return run


@pytest.fixture
def report_of(run, tmp_path):
    def report_of(script, **flags):
        done = run(script, FLAGS_use_bridge="1", FLAGS_bridge_report="r é.json", **flags)
        assert done.returncode == 0, done.stderr
        return json.loads((tmp_path / "r é.json").read_bytes()), done.stderr

    return report_of


def test_the_flag_alone_offloads_on_every_core(report_of, tmp_path):
    (tmp_path / "ops.py").write_text("raise ImportError('a user may have an ops.py')")
    report, _ = report_of(TRAIN)
    [program] = report["programs"]
    assert (report["version"], report["engine_runs"], program["threads"]) == (1, 2, CORES)
    assert report["ops_offloaded"] == report["ops_total"] > 5


def test_the_users_thread_setting_is_kept(report_of):
    assert report_of(TRAIN, OMP_NUM_THREADS="1")[0]["programs"][0]["threads"] == 1


def test_a_script_sets_the_flag_and_its_children_get_its_threads():
    command = [sys.executable, Path(__file__).with_name("family.py")]
    done = subprocess.run(command, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    kinds = "parent", "fork", "spawn", "DataLoader"
    assert json.loads(done.stdout) == dict.fromkeys(kinds, allowed_cores())


def test_a_users_single_thread_is_kept_if_the_bridge_comes_after_paddle(run):
    script = """
import os
os.environ["OMP_NUM_THREADS"] = "1"
import paddle
try:
    paddle.set_flags({"FLAGS_use_bridge": True})
except ValueError as error:
    print(error)
from paddle_bridge.runtime.threads import users_thread_count
assert users_thread_count() == 1
"""
    done = run(script, FLAGS_use_bridge="0")
    assert done.returncode == 0, done.stderr
    assert "FLAGS_use_bridge" in done.stdout, "Paddle alone refuses the flag"


def test_the_old_name_and_the_text_report(run):
    done = run(TRAIN, FLAGS_use_ngraph="true", FLAGS_bridge_report="1", FLAGS_bridge_deny="mean")
    assert "Paddle Bridge: a call takes " in done.stderr
    assert "left to Paddle: 1 x mean: denied" in done.stderr
    assert " small_matmul" in done.stderr


def test_a_process_without_paddle_pays_nothing(run):
    script = "import sys; assert not {'paddle_bridge', '_paddle_bridge_switch'} & set(sys.modules)"
    assert run(script, FLAGS_use_bridge="1", FLAGS_bridge_typo="1").returncode == 0


def test_a_bad_flag_stops_the_import_of_paddle(run):
    done = run("import paddle", FLAGS_use_bridge="1", FLAGS_bridge_threads="many")
    assert "FLAGS_bridge_threads must be a whole number" in done.stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("disguise", "cause"),
    [
        ("native.__file__ = 'native.py'", "built for PaddlePaddle 3.3.0"),
        ("native.paddle_libraries = lambda: native.Path('nowhere')", "has no oneDNN"),
    ],
)
def test_beside_another_paddle_it_warns_once_and_stock_runs(report_of, disguise, cause, tmp_path):
    (tmp_path / "built_for.json").write_text('{"full_version": "3.3.0", "commit": "abc"}')
    report, errors = report_of(f"from paddle_bridge import native; {disguise}{TRAIN}")
    assert report["engine_runs"] == 0
    assert errors.count("BridgeWarning") == 1
    assert cause in errors and "pip install paddlepaddle==3.3." in errors


def test_ctrl_c_stops_a_training_loop():
    script = f"{TRAIN}print('running', flush=True)\nwhile True: step()"
    with subprocess.Popen(
        [sys.executable, "-c", script],
        env=environment(FLAGS_use_bridge="1", FLAGS_bridge_strict="1"),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as process:
        assert process.stdout.readline() == b"running\n"
        process.send_signal(signal.SIGINT)
        assert b"KeyboardInterrupt" in process.communicate(timeout=60)[1]


def test_data_loader_workers_fork_between_steps(report_of):
    script = f"""{TRAIN}
class Rows(paddle.io.Dataset):
    __len__ = lambda self: 8
    __getitem__ = lambda self, i: (np.full(4, i, "float32"),)

for epoch in range(2):
    for (x,) in paddle.io.DataLoader(Rows(), batch_size=4, num_workers=2, return_list=True):
        executor.run(feed={{"x": x}}, fetch_list=[loss])
"""
    assert report_of(script)[0]["engine_runs"] == 6


def test_another_openmp_that_came_first_does_not_capture_the_engine(run):
    script = f"""
import ctypes, os
gnu = ctypes.CDLL("libgomp.so.1", os.RTLD_GLOBAL)  # as `import torch` does
{TRAIN}
from paddle_bridge import _cpu
assert _cpu.CpuDevice(2).team_size() == 2
threads = len(os.listdir("/proc/self/task"))
gnu.GOMP_parallel(ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: None), None, 2, 0)
assert len(os.listdir("/proc/self/task")) > threads, "the engine had started GNU's team"
"""
    done = run(script, FLAGS_use_bridge="1", FLAGS_bridge_strict="1")
    assert done.returncode == 0, done.stderr

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from paddle_bridge.runtime.limits import allowed_cores

WORKER = Path(__file__).with_name("train_in_parallel.py")


def launch(folder, ranks, *script, flag="1"):
    environment = os.environ | {
        "FLAGS_use_bridge": flag,
        "FLAGS_bridge_strict": "1",
        "FLAGS_bridge_report": str(folder / "report.json"),
        "GLOO_SOCKET_IFNAME": "lo",
        "PADDLE_DISTRI_BACKEND": "gloo",
        "PYTHONPATH": str(WORKER.parents[2]),
    }
    environment.pop("OMP_NUM_THREADS", None)
    options = f"--host 127.0.0.1 --ips 127.0.0.1 --nproc_per_node {ranks}"
    run = subprocess.run(
        [sys.executable, "-m", "paddle.distributed.launch", *options.split(), *script],
        env=environment,
        cwd=folder,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert run.returncode == 0, run.stdout + run.stderr


def test_a_worker_does_not_inherit_the_launchers_single_thread(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(
        "import os; os.environ['FLAGS_use_bridge'] = '1'; import paddle\n"
        "for _ in range(4): paddle.ones([512, 512]).exp().numpy()"
    )
    launch(tmp_path, 1, script, flag="")
    [program] = json.loads((tmp_path / "report.json").read_text())["programs"]
    assert program["threads"] == allowed_cores()


@pytest.mark.parametrize("device", ["cpu", "gpu"])
def test_two_ranks_learn_what_they_do_without_the_bridge(tmp_path, device):
    if device == "gpu" and not importlib.util.find_spec("paddle_bridge._gpu"):
        pytest.skip("the GPU extension is not built: run scripts/install-gpu")
    launch(tmp_path, 2, WORKER, tmp_path, device)
    (stock, first), (_, second) = (np.load(tmp_path / f"weights{rank}.npy") for rank in (0, 1))
    np.testing.assert_array_equal(first, second)
    np.testing.assert_allclose(first, stock, rtol=1e-4, atol=1e-5)
    for name in ("report.json", "report.rank1.json"):
        report = json.loads((tmp_path / name).read_text())
        [recording] = report["programs"]
        ran = [trace for trace in recording["segments"] if trace["runs"]]
        assert any("conv2d_grad" in trace["ops"] for trace in ran)
        kernels = {step["kernel"] for trace in ran for step in trace["kernels"]}
        assert ("cublas.matmul" in kernels) == (device == "gpu")
        threads = {program["threads"] for program in report["programs"] if program["segments"]}
        assert threads == {max(1, allowed_cores() // 2)}

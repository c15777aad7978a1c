"""Checks an installed bridge. scripts/check-install runs this beside a copy of the demo."""

import importlib.metadata
import importlib.util
import io
import json
import os
import platform
import runpy
import subprocess
import sys
import warnings
from contextlib import redirect_stderr, redirect_stdout

import numpy as np
import paddle

bridge = sys.modules["paddle_bridge"]  # the flag alone must have imported it


def check_package() -> None:
    assert bridge.__file__.startswith(sys.prefix), bridge.__file__
    assert not any(map(importlib.util.find_spec, ["ops", "bridge"]))
    assert f"paddlepaddle=={paddle.__version__}" in importlib.metadata.requires("paddle-bridge")
    without_paddle = "from paddle_bridge import native; native.load_executor()"
    subprocess.run([sys.executable, "-c", without_paddle], check=True)


def check_demo() -> None:
    with redirect_stdout(io.StringIO()) as printed, redirect_stderr(io.StringIO()):
        runpy.run_path("demo_train.py", run_name="__main__")
    results, report = json.loads(printed.getvalue()), bridge.report()
    assert results["accuracy"] > 0.95, results
    assert report["engine_runs"] >= 100  # of the 105 steps, the first few are only recorded
    assert report["ops_offloaded"] > 0.9 * report["ops_total"]


def check_static_program() -> None:
    """Calls MKL and the C library's vector functions, and throws through Paddle's executor."""
    paddle.enable_static()
    x, labels = paddle.static.data("x", [8, 64], "float64"), paddle.static.data("y", [8], "int64")
    waves = (x.sin() + x.cos()).exp().log()
    loss = paddle.nn.functional.cross_entropy(waves, labels)
    outputs = [waves @ waves.T, loss]
    executor, values = paddle.static.Executor(), np.linspace(-9, 9, 512).reshape(8, 64)
    with bridge.enable(strict=True):
        actual, _ = executor.run(feed={"x": values, "y": np.arange(8)}, fetch_list=outputs)
        assert bridge.report()["engine_runs"] == 1
        with np.testing.assert_raises_regex(ValueError, "cross_entropy"):
            executor.run(feed={"x": values, "y": np.arange(8) + 60}, fetch_list=outputs)
    expected = np.sin(values) + np.cos(values)
    np.testing.assert_allclose(actual, expected @ expected.T)
    paddle.disable_static()


if __name__ == "__main__":
    warnings.simplefilter("error", bridge.BridgeWarning)
    check_package()
    check_static_program()  # first, as Paddle itself loads MKL in the demo
    check_demo()
    print(
        f"The engine ran {bridge.report()['engine_runs']} times on Python",
        f"{platform.python_version()}, Paddle {paddle.__version__},",
        f"llvmlite {importlib.metadata.version('llvmlite')} and",
        f"{os.confstr('CS_GNU_LIBC_VERSION')}.",
    )

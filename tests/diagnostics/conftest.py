import os
import subprocess
import sys

import paddle
import pytest

from paddle_bridge.diagnostics.report import PROGRAMS


@pytest.fixture(autouse=True)
def empty_report():
    earlier = PROGRAMS[:]
    PROGRAMS.clear()
    yield
    PROGRAMS[:0] = earlier


@pytest.fixture
def command(tmp_path):
    def command(*arguments, **flags):
        inherited = {name: v for name, v in os.environ.items() if not name.startswith("FLAGS_")}
        line = [sys.executable, "-m", "paddle_bridge", *map(str, arguments)]
        return subprocess.run(
            line, env=inherited | flags, cwd=tmp_path, capture_output=True, text=True
        )

    return command


@pytest.fixture(scope="session")
def saved_model(tmp_path_factory):
    """The folder of a small convnet whose batch and image sizes are open."""
    folder, nn = tmp_path_factory.mktemp("modèle"), paddle.nn
    model = nn.Sequential(nn.Conv2D(3, 16, 3), nn.ReLU(), nn.Conv2D(16, 16, 1), nn.Tanh())
    image = paddle.static.InputSpec([-1, 3, -1, -1], name="image")
    paddle.jit.save(model, str(folder / "inference"), input_spec=[image])
    return folder

"""Unedited models from PaddleNLP, PaddleClas and PaddleDetection, with their dropout."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
LIBRARIES = ROOT / "build" / "libraries" / "paddle"

pytestmark = pytest.mark.skipif(
    not (LIBRARIES / "installed").exists(), reason="needs scripts/install-libraries"
)


@pytest.mark.parametrize(
    ("name", "op"),
    [
        ("ernie_cls", "dropout_grad"),
        ("llama_lora", "swiglu_grad"),
        ("swin", "roll_grad"),
        ("ppyoloe", "batch_norm_grad"),
        ("trainer", "adamw"),
    ],
)
def test_the_losses_are_stock_paddles(name, op, tmp_path):
    variables = {
        "PYTHONPATH": f"{LIBRARIES}:{ROOT / 'scripts' / 'benchmark'}",
        "PYTHONWARNINGS": "error:Paddle Bridge",
        "PPNLP_HOME": str(tmp_path),
        "HF_HUB_OFFLINE": "1",
        "DROPOUT": "1",
    }
    command = [sys.executable, Path(__file__).with_name("train_library_model.py"), name]
    done = subprocess.run(
        command,
        env=os.environ | variables,
        cwd=tmp_path,
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stderr[-2000:]
    result = json.loads(done.stdout.splitlines()[-1])
    assert len(result["expected"]) >= 6
    np.testing.assert_allclose(result["actual"], result["expected"], rtol=2e-4)
    [recording] = result["report"]["programs"]
    assert any(op in trace["ops"] and trace["runs"] > 1 for trace in recording["segments"])
    assert recording["ops_offloaded"] > 0.5 * recording["ops_total"]

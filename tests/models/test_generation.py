"""PaddleNLP and PaddleOCR-VL generate text, unedited."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
LIBRARIES = ROOT / "build" / "libraries"

pytestmark = pytest.mark.skipif(
    not (LIBRARIES / "paddlex" / "installed").exists(), reason="needs scripts/install-libraries"
)

VISION_LANGUAGE = """
import json, paddle_bridge
from libraries.vision_language import paddleocr_vl

step = paddleocr_vl(narrower=8)
expected = step()
with paddle_bridge.enable():
    actual = [step() for _ in range(4)]
print(json.dumps([expected, actual, paddle_bridge.report()]))
"""


def run(script, folders, cwd, **variables):
    path = os.pathsep.join(map(str, folders))
    variables |= {"PYTHONPATH": path, "PYTHONWARNINGS": "error:Paddle Bridge", "PPNLP_HOME": cwd}
    variables |= {"PADDLE_PDX_CACHE_HOME": cwd, "HF_HUB_DISABLE_TELEMETRY": "1"}
    command, env = [sys.executable, "-c", script], os.environ | variables
    return subprocess.run(command, env=env, cwd=cwd, capture_output=True, text=True, timeout=400)


def kernels_that_ran(report):
    segments = (s for program in report["programs"] for s in program["segments"] if s["runs"])
    return {kernel["kernel"] for segment in segments for kernel in segment["kernels"]}


def test_paddleocr_vl_gives_stock_paddles_tokens_and_score(tmp_path):
    folders = [LIBRARIES / "paddlex", LIBRARIES / "paddle", ROOT / "scripts" / "benchmark"]
    done = run(VISION_LANGUAGE, folders, tmp_path, HF_HUB_OFFLINE="1")
    assert done.returncode == 0, done.stderr[-2000:]
    expected, actual, report = json.loads(done.stdout.splitlines()[-1])
    np.testing.assert_allclose(actual, expected, rtol=1e-5)
    assert kernels_that_ran(report) >= {"append", "attention", "layer"}


def test_the_manuals_example_answers_its_question(tmp_path):
    [script] = re.findall(r"(?ms)^```python\n(.*?)^```", (ROOT / "docs/generation.md").read_text())
    flags = {"FLAGS_use_bridge": "1", "FLAGS_bridge_report": "report.json"}
    done = run(script, [LIBRARIES / "paddle"], tmp_path, HF_HOME=ROOT / "build" / "hub", **flags)
    if done.returncode and "in snapshot_download" in done.stderr:
        pytest.skip("the model cannot be downloaded")
    assert done.returncode == 0, done.stderr[-2000:]
    assert "The capital of France is Paris" in done.stdout
    report = json.loads((tmp_path / "report.json").read_bytes())
    assert kernels_that_ran(report) >= {"append", "attention", "layer"}

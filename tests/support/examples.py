"""Runs the scripts in examples/ as a user would, on the libraries in build/libraries."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
LIBRARIES = ROOT / "build" / "libraries"
OFFLINE = Path(__file__).with_name("offline.py")


def needs(library):
    is_missing = not (LIBRARIES / library / "installed").exists()
    return pytest.mark.skipif(is_missing, reason="needs scripts/install-libraries")


def run_example(name, *arguments, folder, library="paddle", status=0, **variables):
    """Runs an example in a folder, with no network, and returns the finished process."""
    folder.mkdir(exist_ok=True)
    environment = {key: text for key, text in os.environ.items() if not key.startswith("FLAGS_")}
    environment |= variables | {
        "PYTHONPATH": str(LIBRARIES / library),
        "PYTHONDONTWRITEBYTECODE": "",  # Otherwise each run compiles the whole library.
        "PYTHONWARNINGS": "error:Paddle Bridge",
        "PPNLP_HOME": str(folder),
        "PADDLE_PDX_CACHE_HOME": str(folder),
        "PADDLE_PDX_DISABLE_MODEL_SOURCE_CHECK": "True",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }
    command = [sys.executable, OFFLINE, ROOT / "examples" / name, *map(str, arguments)]
    done = subprocess.run(
        command, env=environment, cwd=folder, capture_output=True, text=True, timeout=400
    )
    assert done.returncode == status, done.stderr[-2000:]
    return done


def run_bridged(name, *arguments, folder, **options):
    """Runs an example under the flag, and returns the finished process and the report."""
    flags = {"FLAGS_use_bridge": "1", "FLAGS_bridge_report": "report.json"}
    done = run_example(name, *arguments, folder=folder, **options, **flags)
    return done, json.loads((folder / "report.json").read_text())

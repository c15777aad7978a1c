"""The flag adds no line to a script's output, and takes away none that matters."""

import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

SCRIPTS = ["dygraph", "to_static", "sot", "executor", "old_ir", "predictor", "explain"]
# Paddle logs these about work that the engine has taken over.
PROGRESS = re.compile(r"I \w+\.cc:\d+\]|.*--- Running PIR pass")


def run_scripts(folder, flag):
    kept = {name: v for name, v in os.environ.items() if not name.startswith(("FLAGS_", "GLOG_"))}
    command = [sys.executable, Path(__file__).with_name("ordinary_scripts.py"), *SCRIPTS]
    flags = {"FLAGS_use_bridge": flag, "FLAGS_bridge_deny": "tanh"}
    with (folder / "import.out").open("w") as out, (folder / "import.err").open("w") as err:
        done = subprocess.run(command, env=kept | flags, cwd=folder, stdout=out, stderr=err)
    assert done.returncode == 0, (folder / "import.err").read_text()
    return folder


def lines(path):
    """Counts the lines, less the time and the process that Paddle's log puts in each."""
    return Counter(re.sub(r"(?<=[IWE])\d{4} [\d:.]+ +\d+", "", path.read_text()).splitlines())


def test_the_flag_adds_no_line_and_hides_no_message(tmp_path_factory):
    stock, bridged = (run_scripts(tmp_path_factory.mktemp("output"), flag) for flag in "01")
    assert [name for name in SCRIPTS if (bridged / f"{name}.runs").read_text() == "0"] == []
    for file in (f"{name}.{stream}" for name in ("import", *SCRIPTS) for stream in ("out", "err")):
        without, with_flag = lines(stock / file), lines(bridged / file)
        assert not with_flag - without, file
        assert not [line for line in without - with_flag if not PROGRESS.match(line)], file
    assert "not support input out tensor" in (bridged / "predictor.err").read_text()

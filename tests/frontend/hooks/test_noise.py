"""A script prints no line with the flag that it does not print without."""

import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

SCRIPTS = [
    *("dygraph", "to_static", "to_static_with_a_fallback", "sot", "jit_load"),
    *("executor", "no_operands", "old_ir", "predictor", "predictor_after_training"),
]


def run_scripts(folder, flag):
    kept = {name: v for name, v in os.environ.items() if not name.startswith(("FLAGS_", "GLOG_"))}
    command = [sys.executable, Path(__file__).with_name("ordinary_scripts.py"), *SCRIPTS]
    flags = {"FLAGS_use_bridge": flag, "FLAGS_bridge_deny": "tanh"}
    with (folder / "import.out").open("w") as out, (folder / "import.err").open("w") as err:
        done = subprocess.run(command, env=kept | flags, cwd=folder, stdout=out, stderr=err)
    assert done.returncode == 0, (folder / "import.err").read_text()
    return folder


def lines(path):
    """Counts the lines, less the time and the process that Paddle's log puts before each."""
    return Counter(re.sub(r"[IWE]\d{4} [\d:.]+ +\d+ ", "", path.read_text()).splitlines())


def test_the_flag_adds_no_line_at_any_entry_point(tmp_path_factory):
    stock, bridged = (run_scripts(tmp_path_factory.mktemp("output"), flag) for flag in "01")
    assert all(int((bridged / f"{name}.runs").read_text()) for name in SCRIPTS)
    files = [f"{name}.{stream}" for name in ("import", *SCRIPTS) for stream in ("out", "err")]
    added = {file: lines(bridged / file) - lines(stock / file) for file in files}
    assert {file: list(new) for file, new in added.items() if new} == {}
    for folder in (stock, bridged):
        assert "not support input out tensor" in (folder / "predictor.err").read_text()

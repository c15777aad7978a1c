"""The check on a GPU gives each row a result of its own, whatever the rows before it did."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from paddle_bridge.codegen.cuda.function import NAME_PREFIX

CHECK = Path(__file__).parents[2] / "scripts" / "gpu_check" / "check.py"

# This stands in for rows.py. A row's label says what it does.
ROWS = f"""
import json, sys, time
for _, _, label in json.load(sys.stdin):
    if label == "crashes":
        sys.exit(7)
    if label == "hangs":
        time.sleep(600)
    if label == "overruns":
        print("=========     at {NAME_PREFIX}loop+0x70")
    print("result:", json.dumps([label != "differs", "", True]), flush=True)
"""

SANITIZER = """#!/bin/sh
echo "sanitizer $*"
while [ "$1" != --tool ]; do shift; done
shift 2 && exec "$@"
"""


@pytest.fixture
def check(tmp_path):
    shutil.copy(CHECK, tmp_path)
    (tmp_path / "rows.py").write_text(ROWS)
    (sanitizer := tmp_path / "compute-sanitizer").write_text(SANITIZER)
    sanitizer.chmod(0o755)

    def run(labels, *arguments):
        index = {"paths": [["graph", "fp32", label] for label in labels], "ops": []}
        (tmp_path / "index.json").write_text(json.dumps(index))
        done = subprocess.run(
            [sys.executable, tmp_path / "check.py", tmp_path, *arguments],
            env=os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"},
            capture_output=True,
            text=True,
        )
        return done.returncode, done.stdout

    return run


def rows_in(printed):
    lines = (line.split() for line in printed.splitlines())
    return [tuple(words[:2]) for words in lines if words[0] in ("passed", "FAILED")]


def test_the_rows_after_a_crash_still_run(check):
    status, printed = check(["differs", "crashes", "matches"], "paths")
    assert rows_in(printed) == [("FAILED", "paths:0"), ("FAILED", "paths:1"), ("passed", "paths:2")]
    assert status == 1 and "ended with status 7" in printed


def test_a_part_goes_on_from_a_row(check):
    status, printed = check(["crashes", "matches", "matches"], "paths:1")
    assert (status, rows_in(printed)) == (0, [("passed", "paths:1"), ("passed", "paths:2")])


def test_when_time_is_up_it_says_where_to_go_on(check):
    status, printed = check(["matches", "hangs", "matches"], "paths:1", "--minutes", "0.01")
    assert (status, rows_in(printed)) == (3, [])
    assert "Go on with: scripts/gpu-check paths:1\n" in printed


def test_a_finding_of_the_sanitizer_fails_its_own_row(check):
    status, printed = check(["overruns", "matches"], "memcheck")
    assert (status, rows_in(printed)) == (1, [("FAILED", "memcheck:0"), ("passed", "memcheck:1")])
    assert f"--kernel-name kns={NAME_PREFIX} " in printed and "--separate-buffers" in printed

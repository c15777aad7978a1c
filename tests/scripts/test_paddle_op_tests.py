"""The script that runs Paddle's own op tests, on a folder that is laid out like theirs."""

import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "scripts" / "paddle_op_tests.py"
TESTS = """
import os, unittest
import numpy as np, paddle

class TestRelu(unittest.TestCase):
    def test_static(self):
        out = paddle.nn.functional.relu(paddle.static.data("x", [2]))
        [y] = paddle.static.Executor().run(feed={"x": np.float32([-1, 2])}, fetch_list=[out])
        assert y.tolist() == [0, 2]

    def test_nothing(self):
        pass

    def test_broken_anyway(self):
        assert False

    def test_crash_with_the_flag(self):
        if os.environ["FLAGS_use_bridge"]:
            os.abort()

if __name__ == "__main__":
    paddle.enable_static()
    unittest.main()
"""


def test_it_lists_what_fails_only_with_the_flag_and_counts_the_rest(tmp_path):
    (tmp_path / "test_relu_op.py").write_text(TESTS)
    (tmp_path / "test_untranslated_op.py").write_text(TESTS)
    done = subprocess.run([sys.executable, SCRIPT, tmp_path], capture_output=True, text=True)
    lines = [" ".join(line.split()) for line in done.stdout.splitlines()]
    assert done.returncode == 1
    assert lines[0] == "FAILS ONLY WITH THE FLAG test_relu_op.py TestRelu.test_crash_with_the_flag"
    assert lines[-4:] == [
        "1 tests that fail without the flag too",
        "2 tests that pass with the flag",
        "1 of which reached the engine",
        "1 tests that fail only with the flag",
    ]

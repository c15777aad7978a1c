"""A hook that cannot be installed costs its own entry point, and nothing else."""

import json
import os
import subprocess
import sys

SCRIPT = """
import json, sys, warnings
import numpy as np, paddle

assert "paddle_bridge" not in sys.modules
{damage}
with warnings.catch_warnings(record=True) as given:
    warnings.simplefilter("always")
    import paddle_bridge

    paddle_bridge.enable(strict=True)
    rows = np.random.default_rng(0).standard_normal((256, 256), "float32")
    square = lambda x: paddle.matmul(x.tanh(), x, transpose_y=True) + 1
    results = [square(paddle.to_tensor(rows)).numpy() for _ in range(5)]
    paddle.enable_static()
    fetched = square(paddle.static.data("x", [256, 256]))
    results += paddle.static.Executor().run(feed={{"x": rows}}, fetch_list=[fetched])

for result in results:
    np.testing.assert_allclose(result, np.tanh(rows) @ rows.T + 1, atol=1e-3)
ran = {{
    program["entry_point"]: [op for s in program["segments"] if s["runs"] for op in s["ops"]]
    for program in paddle_bridge.report()["programs"]
}}
ours = [str(w.message) for w in given if w.category is paddle_bridge.BridgeWarning]
print(json.dumps([ran, ours]))
"""
OPS = ["tanh", "matmul", "scale"]


def after(damage):
    """Returns the ops that the engine ran for each entry point, and the bridge's warnings."""
    inherited = {name: v for name, v in os.environ.items() if not name.startswith("FLAGS_")}
    line = [sys.executable, "-c", SCRIPT.format(damage=damage)]
    done = subprocess.run(line, env=inherited, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def test_without_a_private_name_one_entry_point_stays_with_paddle():
    ran, [warning] = after("""
cache = paddle.base.executor._ExecutorCache  # as if a release had renamed a method
cache.build_pir = cache._get_pir_program_and_executor
del cache._get_pir_program_and_executor
cache.__getattr__ = lambda self, name: self.build_pir
""")
    assert warning == (
        "Paddle Bridge: static programs stay with Paddle, because this Paddle lacks "
        "paddle.base.executor:_ExecutorCache._get_pir_program_and_executor"
    )
    assert ran == {"dygraph": OPS}


def test_a_hook_that_raises_breaks_neither_the_import_nor_the_other_hooks():
    ran, [warning] = after("sys.modules['paddle_bridge.frontend.hooks.eager'] = None")
    assert "the eager hook failed (ModuleNotFoundError" in warning
    assert ran == {"Executor.run": OPS}

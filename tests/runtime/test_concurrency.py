import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from paddle_bridge import ir
from paddle_bridge.backends.cpu.backend import CpuBackend
from paddle_bridge.flags import Settings
from paddle_bridge.ir import DType, dims, fused
from support.graphs import assert_close, compile_graph, trace

WEIGHT = np.random.default_rng(0).standard_normal((64, 64), "float32") / 8
GRAPH = trace(
    lambda x, w: ir.tanh(fused.matmul(x, w)).sum(0),
    (DType.float32, (dims.Symbol("n").dim, 64)),
    (DType.float32, WEIGHT.shape),
)


def check(compiled, rows):
    x = np.random.default_rng(rows).standard_normal((rows, 64), "float32")
    [result] = compiled.run([x, WEIGHT])
    assert_close(result, np.tanh(x @ WEIGHT).sum(0, "float64").astype("float32"))
    return result


def test_threads_share_a_plan_at_different_sizes():
    compiled = compile_graph(GRAPH)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda rows: check(compiled, rows), [*range(1, 2000, 50)] * 3))
    assert compiled.executable.statistics().runs == 120


def test_a_forked_child_can_run():
    compiled = compile_graph(GRAPH)
    before = check(compiled, 4000)
    if (child := os.fork()) == 0:
        try:
            os._exit(int(not np.array_equal(check(compiled, 4000), before)))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


def test_the_team_is_as_large_as_asked():
    assert [CpuBackend(Settings(), n).device.team_size() for n in (1, 2)] == [1, 2]

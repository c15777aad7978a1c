import pytest

from paddle_bridge.codegen.llvm.jit import Target
from support.graphs import check_compiled, compile_graph
from support.random_graphs import SEEDS, random_graph


@pytest.mark.parametrize("seed", SEEDS)
def test_one_plan_matches_numpy_at_every_size(seed):
    graph, arrays = random_graph(seed)
    compiled = compile_graph(graph)
    for batch in (7, 1, 83, 7):
        check_compiled(compiled, graph, arrays(batch))


@pytest.mark.parametrize("seed", SEEDS[:20])
def test_code_for_avx2(seed):
    graph, arrays = random_graph(seed)
    check_compiled(compile_graph(graph, target=Target("haswell", "")), graph, arrays(21))

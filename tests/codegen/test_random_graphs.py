import numpy as np
import pytest

from paddle_bridge import ir
from paddle_bridge.codegen.llvm.jit import BASELINES, Target
from support.graphs import check_compiled, compile_graph, trace, type_of
from support.halves import HALVES, check_casts
from support.random_graphs import SEEDS, random_graph, small_graph


@pytest.fixture(params=BASELINES, ids=["SSE", "AVX2", "AVX-512"])
def target(request):
    if request.param > Target.host().lanes:
        pytest.skip("this CPU lacks those instructions")
    return BASELINES[request.param]


@pytest.mark.parametrize("seed", SEEDS)
def test_one_plan_matches_numpy_at_every_size(seed):
    graph, arrays = random_graph(seed)
    compiled = compile_graph(graph)
    for batch in (7, 1, 83, 7):
        check_compiled(compiled, graph, arrays(batch))


@pytest.mark.parametrize("seed", SEEDS[:20])
def test_open_sizes_at_every_vector_width(seed, target):
    graph, arrays = random_graph(seed)
    check_compiled(compile_graph(graph, target=target), graph, arrays(21))


@pytest.mark.parametrize("dtype", ir.DType, ids=str)
def test_small_sizes_of_every_type_at_every_vector_width(dtype, target):
    for seed in SEEDS[: len(SEEDS) // 4]:
        graph, arrays = small_graph(seed, dtype)
        check_compiled(compile_graph(graph, target=target), graph, arrays)


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_half_types_are_cast_exactly_at_every_vector_width(dtype, target):
    check_casts(lambda graph: compile_graph(graph, target=target), dtype)


@pytest.mark.parametrize("dtype", ["int64", "float64"])
def test_padding_that_fills_a_whole_register(dtype, target):
    x = np.arange(1, 13, dtype=dtype).reshape(3, 4)
    graph = trace(lambda x: ir.pad(x, [1, 0], [0, 2]), type_of(x))
    compiled = compile_graph(graph, target=target)
    np.testing.assert_array_equal(compiled.run([x])[0], np.pad(x, [(1, 0), (0, 2)]))
    check_compiled(compiled, graph, [x])


@pytest.mark.parametrize("lanes", BASELINES)
def test_code_is_generated_for_widths_that_this_cpu_may_lack(lanes):
    for dtype in ir.DType:
        graph, _ = small_graph(0, dtype)
        assert compile_graph(graph, target=BASELINES[lanes]).kernels

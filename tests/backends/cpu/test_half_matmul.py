import numpy as np
import pytest

from paddle_bridge import ir
from paddle_bridge.ir import fused
from support.graphs import check_compiled, compile_graph, kernels_of, trace, type_of
from support.halves import HALVES

SHAPES = [
    ((1, 70), (70, 1100)),
    ((5, 300), (300, 1)),
    ((3, 1), (1, 21)),
    ((251, 261), (261, 135)),
    ((2, 3, 7, 19), (2, 1, 19, 33)),
    ((1, 9, 40), (5, 40, 17)),
]


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("is_transposed", [False, True])
@pytest.mark.parametrize(("left", "right"), SHAPES, ids=str)
def test_it_matches_numpy(left, right, is_transposed, dtype):
    def product(a, b):
        wide = ir.widened(b)
        return fused.matmul(a, ir.move_axis(wide, -1, -2) if is_transposed else wide)

    rng = np.random.default_rng(0)
    a, b = rng.standard_normal(left, "float32"), dtype.array(rng.standard_normal(right))
    arrays = a, np.ascontiguousarray(b.swapaxes(-1, -2)) if is_transposed else b
    graph = trace(product, *map(type_of, arrays))
    compiled = compile_graph(graph)
    assert kernels_of(compiled) == ["half_matmul"]
    check_compiled(compiled, graph, arrays)

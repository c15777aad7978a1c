import math
import operator

import numpy as np
import pytest

from paddle_bridge import ir
from paddle_bridge.ir import DType, dims, elementwise, fused
from support.graphs import check_function, check_graph, compile_graph, trace, type_of

RNG = np.random.default_rng(0)
SPECIAL = np.array([0, -0.0, np.inf, -np.inf, np.nan, 1e-30, -1e-30, 88.7, 89, -104, 3e38], "f")


def normal(*shape):
    return RNG.standard_normal(shape, "float32")


@pytest.mark.parametrize(
    ("function", "exact", "x"),
    [
        (ir.exp, np.exp, np.linspace(-87, 88, 100_001)),
        (ir.log, np.log, np.geomspace(1e-44, 1e38, 100_001)),
        (ir.log, np.log, np.linspace(0.5, 2, 100_001)),
        (ir.tanh, np.tanh, np.linspace(-10, 10, 100_001)),
        (ir.erf, np.vectorize(math.erf), np.linspace(-5, 5, 100_001)),
    ],
)
def test_functions_are_accurate_to_a_few_bits(function, exact, x):
    x = np.concatenate([x.astype("float32"), SPECIAL])
    [actual] = compile_graph(trace(function, type_of(x))).run([x])
    with np.errstate(all="ignore"):
        expected = exact(x.astype("float64")).astype("float32")
    np.testing.assert_allclose(actual, expected, rtol=4e-7, atol=1e-38)


@pytest.mark.parametrize("shape", [(2, 70, 131), (3, 3, 2000), (1, 300, 65)])
def test_a_large_transposition_goes_square_by_square(shape):
    other = normal(shape[0], shape[2], shape[1])
    check_function(
        lambda x, y: (x.transpose([0, 2, 1]) + y, x.transpose([2, 1, 0])), normal(*shape), other
    )


@pytest.mark.parametrize("source", list(DType))
def test_casts(source):
    x = RNG.uniform(0, 100, 37).round(1).astype(source.numpy)
    check_function(lambda x: [x.astype(target) for target in DType], x)


@pytest.mark.parametrize("dtype", ["int8", "int32", "int64"])
def test_integer_division_floors_and_never_traps(dtype):
    values = np.array([np.iinfo(dtype).min, -7, -1, 0, 1, 2, 7, np.iinfo(dtype).max], dtype)
    check_function(operator.floordiv, values[:, None], values)


def test_nan_survives_extremes_wherever_it_is():
    x = np.where(np.eye(40), np.nan, normal(40, 40)).astype("float32")
    check_function(lambda x: [x.max(0), x.min(1), ir.maximum(x, 0), elementwise.minimum(0, x)], x)


@pytest.mark.parametrize("axes", [(0,), (1,), (0, 1)])
def test_long_sums_stay_accurate(axes):
    x = np.full((3_000_000, 2) if axes == (0,) else (2, 3_000_000), 0.1, "float32")
    check_function(lambda x: x.sum(axes), x)


def test_a_plan_refuses_inputs_that_it_was_not_made_for():
    n, m = dims.Symbol("n").dim, dims.Symbol("m").dim
    compiled = compile_graph(trace(operator.add, (DType.float32, (n, 2)), (DType.float32, (m, 2))))
    assert compiled.run([normal(3, 2), normal(3, 2)]) is not None
    for other in (normal(4, 2), normal(3, 3), normal(6), normal(3, 2).astype("float64")):
        assert compiled.run([normal(3, 2), other]) is None


def test_empty_tensors():
    rows = (DType.float32, (dims.Symbol("n").dim, 5))
    graph = trace(lambda x: [x + 1, x.sum(0), x.sum(), ir.pad(x, [1, 0], [0, 0], 3)], rows)
    check_graph(graph, [normal(0, 5)])
    check_function(fused.matmul, normal(3, 0), normal(0, 4))


def test_offsets_beyond_32_bits():
    x = np.zeros((3, 2**30 + 5), "uint8")  # untouched pages cost nothing
    x[2, -1] = 9
    last_columns = trace(lambda x: ir.slice_axis(x, 1, 2**30, 5) + 1, type_of(x))
    assert compile_graph(last_columns).run([x])[0][:, -1].tolist() == [1, 1, 10]

import operator
import random

import pytest

from paddle_bridge.ir import dims
from paddle_bridge.ir.dims import Symbol

N, M = Symbol("n"), Symbol("m")
n, m = N.dim, M.dim


def test_equal_expressions_compare_equal():
    assert (n + 1) * (n - 1) == n * n - 1
    assert n * m * 6 // (m * 2) == 3 * n
    assert (n + 2) * (m + 1) // (m + 1) == n + 2
    assert (n - 1) // 2 + 1 == (n + 1) // 2
    assert n - n == 0


def test_an_unknown_size_cannot_decide_a_branch():
    with pytest.raises(TypeError, match="only at run time"):
        bool(n)


def test_reshaping_an_index_there_and_back_cancels():
    shape = (n, 3, m)
    index = dims.indices(shape)
    assert dims.unflatten_index(dims.flatten_index(index, shape), shape) == index
    [flat] = dims.indices([dims.product(shape)])
    assert dims.flatten_index(dims.unflatten_index(flat, shape), shape) == flat


@pytest.mark.parametrize("row", [5, m])
def test_dividing_by_whole_rows_leaves_out_the_position_in_a_row(row):
    i, j = dims.indices([49, row])
    assert (i * row + j) // (7 * row) == i // 7
    assert dims.symbols(j) <= dims.symbols((i * row + j + 1) // (7 * row))


@pytest.mark.parametrize("seed", range(10))
def test_simplification_never_changes_a_value(seed):
    rng = random.Random(seed)
    index = Symbol("i", n)
    for _ in range(200):
        values = {N: rng.randint(1, 9), M: rng.randint(0, 9)}
        values[index] = rng.randrange(values[N])
        pool = [(symbol.dim, value) for symbol, value in values.items()]
        pool += [(k, k) for k in (-3, 1, 2, 6)]
        for _ in range(6):
            (a, x), (b, y) = rng.choices(pool, k=2)
            ops = [(op, op) for op in (operator.add, operator.sub, operator.mul)]
            ops += [(dims.minimum, min), (dims.maximum, max)]
            ops += [(op, op) for op in (operator.floordiv, operator.mod) if y > 0]
            symbolic, plain = rng.choice(ops)
            dim, value = symbolic(a, b), plain(x, y)
            assert dims.substitute(dim, values) == value
            assert value >= 0 or not dims.is_nonnegative(dim)
            pool.append((dim, value))

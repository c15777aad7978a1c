from functools import partial

import paddle
import paddle.nn.functional as F
import pytest

from support import optest
from support.graphs import compile_graph
from support.optest import Case, booleans, normal

X = normal(3, 4, 5, 6)
MODES = ["constant", "reflect", "replicate", "circular"]

CASES = [
    Case("flip", lambda x: x.flip([0, -1]), X),
    Case("roll", lambda x: x.roll([-1, 8], [0, 3]), X),
    Case("roll everything", lambda x: x.roll(7), X),
    Case("roll by a whole turn", lambda x: x.roll(3, 0), X),
    Case("roll nothing", lambda x: x.roll(1, 0), normal(0, 3)),
    Case("pad", lambda x: F.pad(x, [1, 2, 0, 3], value=-1.5), normal(3, 4)),
    *(Case(f"pad3d {mode}", partial(F.pad, pad=[1, 3, 2, 0], mode=mode), X) for mode in MODES),
    Case(
        "pad3d channels last",
        partial(F.pad, pad=[1, 0, 0, 2, 1, 1], mode="reflect", data_format="NDHWC"),
        normal(2, 3, 4, 5, 2),
    ),
    Case("tril", lambda x: x.tril(-1), X),
    Case("triu", lambda x: x.triu(2), normal(4, 5)),
    Case("triu of booleans", paddle.triu, booleans(4, 5)),
    Case(
        "temporal_shift",
        lambda x: [F.temporal_shift(x, 3), F.temporal_shift(x, 1, 0.3, data_format="NHWC")],
        normal(6, 9, 2, 10),
    ),
]
test_op = optest.table(CASES)

MOVES = {
    "transpose": lambda x: x.transpose([1, 2, 0]),
    "roll": lambda x: x.roll([1, -2], [0, 2]),
    "slice": lambda x: F.pad(x, [0, 0, 0, 0, 2, 0])[:, :, :-2],
}


@pytest.mark.parametrize("op", MOVES)
def test_a_gradient_adds_to_the_others_in_the_loop_that_produces_it(op):
    """One loop writes each output, and one more writes the sum of the three gradients."""
    case = Case(op, lambda x: [MOVES[op](x), x.flip(1), -x], normal(6, 7, 20))
    case.check()
    [(graph, _)] = case.graphs()
    kernels = [{origin.op for origin in origins} for _, origins in compile_graph(graph).kernels]
    [adding] = [ops for ops in kernels if "add_n" in ops]
    assert [ops for ops in kernels if f"{op}_grad" in ops] == [adding]
    assert len(kernels) <= 4

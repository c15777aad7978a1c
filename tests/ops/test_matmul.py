import itertools
from functools import partial

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import _C_ops

from paddle_bridge.ops import registry
from support import graphs, optest
from support.optest import Case, integers, normal
from support.programs import bridged
from support.sizes import open_sizes


def product(x, y, transpose_x=False, transpose_y=False):
    """A transpose flag means nothing on a vector."""
    pairs = ((x, transpose_x), (y, transpose_y))
    return np.matmul(*(a.swapaxes(-1, -2) if flag and a.ndim > 1 else a for a, flag in pairs))


def exact(label, x, y, *flags):
    function, reference = (lambda x, y, f=f: f(x, y, *flags) for f in (paddle.matmul, product))
    return Case(f"matmul {label}", function, x, y, reference=reference)


def summed(label, x, y):
    """Paddle declares a wrong shape for this product, so no gradient can be fed to it."""
    function, reference = (
        lambda x, y, f=f: (f(x, y) ** 2).sum() for f in (paddle.matmul, np.matmul)
    )
    return Case(f"matmul {label}", function, x, y, reference=reference)


CASES = [
    Case("matmul", paddle.matmul, normal(5, 7), normal(7, 3), kernel="small_matmul"),
    Case(
        "matmul transposed",
        lambda x, y: paddle.matmul(x, y, True, True),
        normal(7, 5),
        normal(3, 7),
    ),
    *(
        Case(
            f"matmul float64 {flags}",
            partial(paddle.matmul, transpose_x=flags[0], transpose_y=flags[1]),
            normal(3, 9, 9, dtype="float64"),
            normal(3, 9, 9, dtype="float64"),
            kernel="blas.matmul",
        )
        for flags in itertools.product([False, True], repeat=2)
    ),
    *(
        Case(
            f"matmul of integers below 2**{bits}",
            paddle.matmul,
            integers(-(2**bits), 2**bits, 2, 9, 11),
            integers(-(2**bits), 2**bits, 11, 7),
            reference=np.matmul,
            kernel="blas.matmul",
            dynamic=False,
        )
        for bits in (9, 13, 23, 29)
    ),
    Case("matmul of tiny matrices", paddle.matmul, normal(9, 3, 3), normal(9, 3, 3), kernel="loop"),
    Case("matmul batched", paddle.matmul, normal(2, 5, 7), normal(2, 7, 3)),
    Case(
        "matmul float64",
        paddle.matmul,
        normal(5, 7, dtype="float64"),
        normal(7, 3, dtype="float64"),
    ),
    Case(
        "matmul int64",
        paddle.matmul,
        integers(0, 1 << 29, 2, 7),
        integers(0, 1 << 29, 7, 3),
        reference=np.matmul,
    ),
    Case(
        "matmul bias relu",
        lambda *xs: F.relu(F.linear(*xs)),
        normal(9, 7),
        normal(7, 20),
        normal(20),
    ),
    summed("of x alone, broadcast", normal(2, 1, 3, 2), normal(2, 2, 3).without_grad()),
    summed("of y alone, broadcast", normal(2, 1, 3, 2).without_grad(), normal(2, 2, 3)),
    exact("of a vector x alone", normal(4), normal(2, 3, 4).without_grad(), True, True),
    exact("of a vector y alone", normal(4, 3).without_grad(), normal(4), True, True),
    exact("of two vectors, y alone", normal(4).without_grad(), normal(4)),
    exact("with no rows", normal(0, 4), normal(4, 3)),
    exact("with nothing to sum", normal(2, 0), normal(0, 3)),
    Case("bmm", paddle.bmm, normal(2, 5, 7), normal(2, 7, 3), kernel="small_matmul"),
    Case("mv", open_sizes(paddle.mv, channels=7), normal(5, 7), normal(7)),
    Case("dot", paddle.dot, normal(7), normal(7)),
    Case("dot of rows", paddle.dot, normal(3, 7), normal(3, 7)),
    Case(
        "addmm",
        partial(paddle.addmm, beta=0.5, alpha=2.0),
        normal(5, 3),
        normal(5, 7),
        normal(7, 3),
        dynamic=False,
    ),
    Case("addmm of a row", paddle.addmm, normal(3), normal(5, 7), normal(7, 3), dynamic=False),
    Case(
        "baddbmm",
        partial(paddle.baddbmm, beta=-1.0, alpha=0.5),
        normal(2, 5, 3),
        normal(2, 5, 7),
        normal(2, 7, 3),
    ),
    Case(
        "linear_v2",
        lambda x, w, b: _C_ops.linear_v2(x, w, b, False),
        *(normal(4, 2, 7), normal(7, 5), normal(5)),
        dynamic=False,  # Paddle refuses a bias of open size
    ),
    Case(
        "linear_v2 transposed",
        lambda x, w, b: _C_ops.linear_v2(x, w, b, True),
        *(normal(4, 7), normal(5, 7), normal(5)),
    ),
    Case("cross", lambda x, y: [x.cross(y), x.cross(y, -1)], normal(2, 3, 3), normal(2, 3, 3)),
    Case("kron", paddle.kron, normal(2, 3, 4), normal(5, 2)),
]
test_op = optest.table(CASES)

BATCHES = [None, (), (2,), (1,), (3, 1), (1, 2)]  # None: a vector


def operand_shape(batch, rows, columns, transposed):
    return (
        (4,) if batch is None else (*batch, *((columns, rows) if transposed else (rows, columns)))
    )


def exact_gradients(x, y, dout, flags):
    """The product is linear in each operand, so a unit operand gives one entry of the gradient."""

    def gradient(of, times):
        units = np.eye(of.size).reshape(of.size, *of.shape)
        return np.reshape([(times(unit) * dout).sum() for unit in units], of.shape)

    return gradient(x, lambda u: product(u, y, *flags)), gradient(
        y, lambda u: product(x, u, *flags)
    )


@pytest.mark.parametrize("flags", list(itertools.product([False, True], repeat=2)))
def test_every_pair_of_ranks_with_alpha(flags):
    attrs = {"transpose_x": flags[0], "transpose_y": flags[1], "alpha": 0.5}

    def translated(x, y, dout):
        out = registry.lookup("matmul")({"x": x, "y": y}, attrs, ["out"])["out"]
        grads = registry.lookup("matmul_grad")({"x": x, "y": y, "out_grad": dout}, attrs, [])
        return out, grads["x_grad"], grads["y_grad"]

    rng = np.random.default_rng(0)
    for left, right in itertools.product(BATCHES, repeat=2):
        x = rng.standard_normal(operand_shape(left, 3, 4, flags[0]), "float32")
        y = rng.standard_normal(operand_shape(right, 4, 5, flags[1]), "float32")
        out = product(x.astype("float64"), y, *flags)
        arrays = [x, y, np.asarray(rng.standard_normal(out.shape, "float32"))]
        graph = graphs.trace(translated, *map(graphs.type_of, arrays))
        expected = (out, *exact_gradients(*arrays, flags))
        for actual, wanted in zip(graphs.compile_graph(graph).run(arrays), expected, strict=True):
            graphs.assert_close(actual, np.float32(wanted * 0.5), what=f"{x.shape} by {y.shape}")


@pytest.mark.parametrize("wanted", [(0,), (1,), (0, 1)])
def test_an_unwanted_gradient_is_not_computed(wanted):
    inputs = [normal(5, 7), normal(7, 3)]
    case = Case(
        "matmul",
        paddle.matmul,
        *(x if i in wanted else x.without_grad() for i, x in enumerate(inputs)),
    )
    session = case.program().start()
    with bridged() as activity:
        session.run()
    assert activity.kernels.count("small_matmul") == 1 + len(wanted)


@pytest.mark.parametrize(
    ("deny", "kernel"), [((), "small_matmul"), ("small_matmul", "onednn.matmul")]
)
def test_the_report_names_the_kernel_that_ran(deny, kernel):
    case = Case("matmul", paddle.matmul, normal(5, 7), normal(7, 3), grad=False)
    with bridged(deny=deny) as activity:
        [product] = case.program().start().run()
    graphs.assert_close(product, np.matmul(*case.arrays))
    assert activity.kernels == [kernel]

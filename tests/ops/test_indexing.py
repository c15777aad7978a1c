from functools import partial

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

from support import optest
from support.optest import Case, given, integers, normal
from support.programs import Program, bridged

X = normal(6, 5, 4)
REPEATED = given([1, -1, 1, 3], "int64")


def embedding(ids, table, padding_idx=-1):
    """`F.embedding` refuses a table whose first size is open."""
    return paddle._C_ops.embedding(ids, table, padding_idx, False)


CASES = [
    Case("embedding", embedding, integers(0, 9, 4, 7), normal(9, 20)),
    Case(
        "embedding with padding",
        partial(embedding, padding_idx=2),
        integers(0, 4, 20, dtype="int32"),
        normal(4, 3),
    ),
    Case("embedding of nothing", embedding, integers(0, 9, 0), normal(9, 3)),
    Case("one_hot", lambda x: F.one_hot(x, 5), integers(0, 5, 3, 4)),
    Case("gather", paddle.gather, X, REPEATED),
    Case("gather columns", partial(paddle.gather, axis=1), X, integers(0, 5, 7, 1, dtype="int32")),
    Case(
        "gather by a scalar",
        partial(paddle.gather, axis=1),
        X,
        integers(0, 5),
        reference=lambda x, i: x[:, i],
    ),
    Case("gather integers", paddle.gather, integers(2**60, 2**61, 6), REPEATED),
    Case("index_select", partial(paddle.index_select, axis=-1), X, REPEATED),
    Case("index_add", lambda x, i, y: x.index_add(i, 1, y), X, REPEATED, normal(6, 4, 4)),
    Case("scatter", paddle.scatter, X, given([4, -1, 0], "int64"), normal(3, 5, 4)),
    Case("scatter sums", partial(paddle.scatter, overwrite=False), X, REPEATED, normal(4, 5, 4)),
    Case("gather_nd", paddle.gather_nd, X, integers(-5, 5, 3, 7, 2)),
    Case("gather_nd of elements", paddle.gather_nd, X, integers(0, 4, 9, 3)),
    Case("scatter_nd_add", paddle.scatter_nd_add, X, integers(0, 3, 9, 2), normal(9, 4)),
    Case("take_along_axis", partial(paddle.take_along_axis, axis=1), X, integers(0, 5, 6, 7, 4)),
    Case(
        "take_along_axis of a corner",
        partial(paddle.take_along_axis, axis=2, broadcast=False),
        X,
        integers(-4, 4, 2, 1, 6),
        dynamic=False,
    ),
    Case(
        "index_put sums of booleans",
        lambda x, i, y: x.index_put((i,), y, accumulate=True),
        optest.booleans(6, 9),
        REPEATED,
        optest.booleans(4, 9),
    ),
    Case("index_put rows", lambda x, i, y: x.index_put((i,), y), X, REPEATED, normal(4, 5, 4)),
    Case(
        "index_put sums, with broadcasting",
        lambda x, i, j, y: x.index_put((i, j), y, accumulate=True),
        X,
        integers(-6, 6, 3, 1),
        REPEATED,
        normal(4),
    ),
    *(
        Case(
            f"put_along_axis by {reduce}",
            partial(paddle.put_along_axis, axis=1, reduce=reduce, broadcast=False),
            X,
            integers(0, 5, 6, 7, 3),
            normal(6, 7, 3),
            dynamic=False,
        )
        for reduce in ("assign", "add")
    ),
    Case("index_sample", paddle.index_sample, normal(4, 5), integers(0, 5, 4, 7)),
]
test_op = optest.table(CASES)

# Each indexes an axis of size 4 of a square, by a vector of four.
INDEXERS = {
    "embedding": lambda x, i: embedding(i, x),
    "one_hot": lambda x, i: F.one_hot(i, 4),
    "gather": paddle.gather,
    "index_select": paddle.index_select,
    "index_add": lambda x, i: x.index_add(i, 0, x),
    "scatter": lambda x, i: paddle.scatter(x, i, x),
    "gather_nd": lambda x, i: x.gather_nd(i.reshape([2, 2])),
    "scatter_nd_add": lambda x, i: x.scatter_nd_add(i.unsqueeze(1), x),
    "take_along_axis": lambda x, i: x.take_along_axis(i.unsqueeze(1), 1),
    "index_put": lambda x, i: x.index_put((i,), x),
    "put_along_axis": lambda x, i: x.put_along_axis(i.unsqueeze(1), x[:, :1], 1),
    "index_sample": lambda x, i: x.index_sample(i.unsqueeze(1)),
    "nll_loss": F.nll_loss,
}


@pytest.mark.parametrize("op", INDEXERS)
def test_an_index_out_of_range_is_an_error_that_names_the_op(op):
    feed = {"x": np.eye(4, dtype="float32"), "i": np.arange(4)}
    session = Program(INDEXERS[op], feed).start()
    with bridged():
        [before] = session.run()
        for stray in (4, -5, 2**40, -(2**62)):
            with pytest.raises(ValueError, match=rf"{op}: an index must be in .*, but got {stray}"):
                session.run(i=np.int64([0, stray, 2, 3]))
        np.testing.assert_array_equal(session.run()[0], before)

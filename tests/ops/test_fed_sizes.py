import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

from support.graphs import assert_close
from support.programs import Program, bridged

X = np.arange(24, dtype="float32").reshape(4, 6)
# Among the values are those that change what the op means.
USES = {
    "reshape": (lambda x, n: x.reshape([n, -1]), [2, 3, 1, 0, 12]),
    "reshape by a vector": (paddle.reshape, [[2, 12], [-1, 8], [0, 6], [24, 1], [3, 8]]),
    "arange": (lambda x, n: paddle.arange(n) * x.sum().astype("int64"), [5, 0, 1, 9]),
    "arange of floats": (lambda x, n: paddle.arange(n.astype("float32")) * x[1, 1], [5, 2]),
    "slice": (lambda x, n: paddle.slice(x, [1], [1], [n]), [3, 4, -1, 0, 100, 2**31 - 1]),
    "index": (lambda x, n: paddle.slice(x, [0], [n], [n + 1]) + n.astype("float32"), [2, 0, -2]),
    "full": (lambda x, n: paddle.full([n * 2, 6], 3.0) + x[0], [3, 0, 1, 4]),
    "expand": (lambda x, n: x[:1].expand([n, 6]), [3, -1, 5]),
    "interpolate": (lambda x, n: F.interpolate(x[None, None], [n, n], mode="bilinear"), [3, 9]),
}


@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize("use", USES)
def test_a_fed_integer_may_be_a_size(use, dtype):
    function, values = USES[use]
    feeds = [np.array(value, dtype) for value in values]
    session = Program(function, {"x": X, "n": feeds[0]}).start()
    expected = [session.run(n=n)[0] for n in feeds]
    with bridged():
        for n, result in zip(feeds, expected, strict=True):
            assert_close(session.run(n=n)[0], result)


def test_one_plan_serves_every_ordinary_size():
    session = Program(USES["reshape"][0], {"x": X, "n": np.array(2)}).start()
    with bridged() as activity:
        for n in (2, 3, 8):
            assert session.run(n=np.array(n))[0].shape == (n, 24 // n)
        with pytest.raises(ValueError, match="cannot reshape"):
            session.run(n=np.array(5))
    assert [segment["variants"] for segment in activity.segments] == [1]

"""Reads and writes through random views, against NumPy's own."""

import random

import numpy as np
import pytest

from paddle_bridge import ir
from paddle_bridge.frontend.eager.numbers import Numbers
from paddle_bridge.frontend.eager.strides import layout_of
from paddle_bridge.frontend.eager.trace import View
from paddle_bridge.ir.evaluate import evaluate


def random_view(x, seed):
    choose = random.Random(seed)
    for _ in range(choose.randint(1, 4)):
        axis = choose.randrange(x.ndim)
        before = (slice(None),) * axis
        match choose.choice(["permute", "permute", "insert", "slice", "step", "pick", "repeat"]):
            case "permute":
                x = x.transpose(choose.sample(range(x.ndim), x.ndim))
            case "insert":
                x = np.expand_dims(x, axis)
            case "slice":
                x = x[(*before, slice(x.shape[axis] // 3, None))]
            case "step":
                x = x[(*before, slice(None, None, 2))]
            case "pick" if x.ndim > 1:
                x = x[(*before, -1)]
            case "repeat":
                x = np.broadcast_to(x, (3, *x.shape))
    return x


def numbers_of(base, view):
    offset = (view.ctypes.data - base.ctypes.data) // base.itemsize
    strides = [(n > 1) * s // base.itemsize for n, s in zip(view.shape, view.strides, strict=True)]
    return [*base.shape, *view.shape, offset, *strides]


@pytest.mark.parametrize("sizes", [[13], [13, 16, 23]], ids=["fixed", "varying"])
def test_a_view_is_numpys(sizes):
    for seed in range(300):
        bases = [np.arange(n * 20).reshape(4, n, 1, 5) for n in sizes]
        views = [random_view(base, seed) for base in bases]
        numbers, base, view = Numbers(list(map(numbers_of, bases, views))), bases[-1], views[-1]
        with ir.building() as built:
            x = ir.placeholder("x", ir.DType.int64, numbers.shape(0, 4))
            described = View(0, "int64", view.ndim, 4, view.flags.c_contiguous)
            layout = layout_of(described, x.shape, numbers)
            results = [layout.read(x)]
            results += [layout.write(x, -results[0])] if view.flags.writeable else []
        contents, [vector] = numbers.inputs()
        graph = ir.Graph(
            (x, vector), tuple(results), guards=tuple(built.guards), contents={1: contents}
        )
        given = np.array([numbers.latest(at) for at in numbers.pattern().sizes], "int64")
        read, *written = evaluate(graph, [base.copy(), given])
        np.testing.assert_array_equal(read, view, f"seed {seed}")
        for actual in written:
            view *= -1
            np.testing.assert_array_equal(actual, base, f"seed {seed}")

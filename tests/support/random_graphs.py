"""Seeded random graphs: chains of views, arithmetic and reductions that reuse earlier values."""

import math
import os
import random

import numpy as np

from paddle_bridge import ir
from paddle_bridge.ir import DType, dims, fused, windows

from .graphs import trace

SEEDS = range(*map(int, os.environ.get("BRIDGE_TEST_SEEDS", "0:150").split(":")))
BATCH = dims.Symbol("batch")
SIZES = [1, 2, 3, 5, 8, 16, 17, 32, 70]
MAX_ELEMENTS = 400_000


def _arithmetic(rng, x, pool):
    def fits(y):
        return y.rank <= x.rank and all(
            n in (1, m) for n, m in zip(y.shape[::-1], x.shape[::-1], strict=False)
        )

    y = rng.choice([y for y in pool if fits(y)])
    return rng.choice([x + y, x - y * 0.5, x * ir.tanh(y), ir.maximum(x, y), x / (y * y + 1)])


def _function(rng, x, pool):
    return rng.choice([ir.relu(x), ir.tanh(x), ir.erf(x), ir.exp(-x * x), ir.log(x * x + 1), -x])


def _position(rng, x, pool):
    odd = ir.equal(ir.iota(x.shape, rng.randrange(x.rank)) & 1, 1)
    return ir.where(odd, x, 0.25)


def _transpose(rng, x, pool):
    return x.transpose(rng.sample(range(x.rank), x.rank))


def _reshape(rng, x, pool):
    axis = rng.randrange(x.rank)
    size = x.shape[axis]
    if isinstance(size, int) and size % 2 == 0 and x.rank < 5:
        return x.reshape((*x.shape[:axis], 2, size // 2, *x.shape[axis + 1 :]))
    return x.reshape(
        (*x.shape[:axis], dims.product(x.shape[axis : axis + 2]), *x.shape[axis + 2 :])
    )


def _slice(rng, x, pool):
    axis = rng.randrange(x.rank)
    size = x.shape[axis]
    start, count, step = rng.choice(
        [(0, (size + 1) // 2, 2), (size - 1, size, -1), (size - 1, 1, 1)]
    )
    return ir.slice_axis(x, axis, start, count, step)


def _pad(rng, x, pool):
    before, after = ([rng.randrange(3) for _ in x.shape[-2:]] for _ in range(2))
    return ir.pad(x, before, after, rng.choice([0, 1.5]))


def _reduce(rng, x, pool):
    axes = rng.sample(range(x.rank), rng.randint(1, x.rank))
    reduced = rng.choice([x.mean, x.max, x.min])(axes, keepdims=True)
    return rng.choice([reduced, x - reduced, x - reduced, ir.tanh(reduced)])


def _concat(rng, x, pool):
    y = rng.choice([y for y in pool if y.shape == x.shape])
    return ir.concat([x, y * 2, x][: rng.randint(2, 3)], rng.randrange(x.rank))


def _gather(rng, x, pool):
    axis = rng.randrange(x.rank)
    return ir.gather(x, ir.iota(x.shape, rng.randrange(x.rank)) * 3 - 2, axis)


def _softmax(rng, x, pool):
    return fused.softmax(x, axis=rng.randrange(x.rank))


def _matmul(rng, x, pool):
    if x.rank < 2:
        return x
    return fused.matmul(ir.move_axis(x, -1, -2), ir.tanh(x)) / x.shape[-2]


def _window(rng, x, pool):
    size, stride, dilation = rng.randint(1, 3), rng.randint(1, 3), rng.randint(1, 2)
    sliding = ir.Sliding((stride,), (dilation,), (2,), (2,))
    unfolded = windows.unfold(x, (size,), sliding)
    return rng.choice([unfolded.sum(-1), windows.fold(unfolded, x.shape[-1:], sliding)])


MOVES = [
    *[_arithmetic] * 5, *[_function, _reduce, _transpose, _reshape] * 2,
    _position, _slice, _pad, _concat, _gather, _softmax, _matmul, _window,
]  # fmt: skip


def random_graph(seed):
    """A graph, and a function from a batch size to its inputs. Some inputs are updated."""
    rng = random.Random(seed)
    shape = [rng.choice(SIZES) for _ in range(rng.randint(1, 4))]
    while math.prod(shape) > 5000:
        shape.pop()
    shape[rng.randrange(len(shape))] = rng.choice([BATCH.dim, BATCH.dim, 100])
    shapes = [tuple(shape), tuple(shape), tuple(rng.choice([n, 1]) for n in shape)]
    updated = rng.sample(range(2), rng.randint(0, 2))

    def build(*inputs):
        pool = list(inputs)
        for _ in range(rng.randint(3, 16)):
            value = rng.choice(MOVES)(rng, rng.choice(pool[-3:] * 3 + pool), pool)
            pool += [value] if dims.estimate(value.size) <= MAX_ELEMENTS else []
        alike = [value for value in pool if value.shape == shapes[0]]
        return [*(rng.choice(alike) for _ in updated), pool[-1], *rng.sample(pool, 2)]

    def arrays(batch):
        numbers = np.random.default_rng(seed)
        sizes = ([dims.substitute(n, {BATCH: batch}) for n in each] for each in shapes)
        return [numbers.standard_normal(each, "float32") for each in sizes]

    types = [(DType.float32, each) for each in shapes]
    return trace(build, *types, updates={at: i for i, at in enumerate(updated)}), arrays

"""Makes seeded random graphs of views, arithmetic and reductions that reuse earlier values."""

import math
import os
import random
from functools import partial

import numpy as np

from paddle_bridge import ir
from paddle_bridge.ir import DType, dims, fused, windows

from .graphs import trace

SEEDS = range(*map(int, os.environ.get("BRIDGE_TEST_SEEDS", "0:150").split(":")))
BATCH = dims.Symbol("batch")
SIZES = [1, 2, 3, 5, 8, 16, 17, 32, 70]
SMALL_SIZES = range(1, 14)
MAX_ELEMENTS = 400_000


def _arithmetic(rng, x, pool):
    def fits(y):
        return y.rank <= x.rank and all(
            n in (1, m) for n, m in zip(y.shape[::-1], x.shape[::-1], strict=False)
        )

    y = rng.choice([y for y in pool if fits(y)])
    if x.dtype is DType.bool:
        return rng.choice([x ^ y, x & ~y, ir.maximum(x, y)])
    if x.dtype.is_integer:
        return rng.choice([x + y, x - y * 3, x * y, x ^ y, ir.minimum(x, y), x // y])
    return rng.choice([x + y, x - y * 0.5, x * ir.tanh(y), ir.maximum(x, y), x / (y * y + 1)])


def _function(rng, x, pool):
    if not x.dtype.is_float:
        return ~x
    smooth = [ir.tanh(x), ir.erf(x), ir.exp(-x * x), ir.log(x * x + 1), ir.sin(x), ir.cos(x)]
    return rng.choice([ir.relu(x), -x, *smooth])


def _widen(rng, x, pool):
    """Mixes elements of two sizes in one loop."""
    wide = x.astype(DType.float64 if x.dtype.is_float else DType.int64)
    return rng.choice([_pad, _window, _reduce])(rng, wide, pool).astype(x.dtype)


def _position(rng, x, pool):
    odd = ir.equal(ir.iota(x.shape, rng.randrange(x.rank)) & 1, 1)
    return ir.where(odd, x, 1.25)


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
    reduced = rng.choice([x.mean if x.dtype.is_float else partial(_total, x), x.max, x.min])
    reduced = reduced(axes, keepdims=True)
    if not x.dtype.is_float:
        return rng.choice([reduced, x ^ reduced])
    return rng.choice([reduced, x - reduced, x - reduced, ir.tanh(reduced)])


def _total(x, axes, keepdims=False):
    return (x.max if x.dtype is DType.bool else x.sum)(axes, keepdims)


def _concat(rng, x, pool):
    y = rng.choice([y for y in pool if y.shape == x.shape])
    return ir.concat([x, ir.maximum(x, y), x][: rng.randint(2, 3)], rng.randrange(x.rank))


def _gather(rng, x, pool):
    axis = rng.randrange(x.rank)
    return ir.gather(x, ir.iota(x.shape, rng.randrange(x.rank)) * 3 - 2, axis)


def _softmax(rng, x, pool):
    if not x.dtype.is_float:
        return x
    return fused.softmax(ir.widened(x), axis=rng.randrange(x.rank)).astype(x.dtype)


def _cumsum(rng, x, pool):
    if x.dtype is DType.bool:
        return x
    axis, (exclusive, reverse) = rng.randrange(x.rank), rng.choices([False, True], k=2)
    sums = fused.cumsum(ir.widened(x), axis=axis, exclusive=exclusive, reverse=reverse)
    return (sums / x.shape[axis]).astype(x.dtype) if x.dtype.is_float else sums


def _matmul(rng, x, pool):
    if x.rank < 2 or x.dtype in (DType.bool, DType.uint16):
        return x
    if x.dtype.is_integer:
        return fused.matmul(ir.move_axis(x, -1, -2), x)
    product = fused.matmul(ir.widened(ir.move_axis(x, -1, -2)), ir.widened(ir.tanh(x)))
    return (product / x.shape[-2]).astype(x.dtype)


def _window(rng, x, pool):
    size, stride, dilation = rng.randint(1, 5), rng.randint(1, 3), rng.randint(1, 2)
    geometry = ir.WindowGeometry((stride,), (dilation,), (rng.randint(0, 4),), (8,))
    unfolded = windows.unfold(x, (size,), geometry)
    if x.dtype is DType.bool or rng.random() < 0.5:
        return _total(unfolded, -1)
    return windows.fold(unfolded, x.shape[-1:], geometry)


MOVES = [
    *[_arithmetic] * 5, *[_function, _reduce, _transpose, _reshape] * 2,
    _position, _slice, _pad, _concat, _gather, _softmax, _matmul, _window, _widen, _cumsum,
]  # fmt: skip
# What reads and writes under a mask.
MASKED_MOVES = [*[_pad] * 8, *[_window] * 5, *[_slice, _concat, _widen] * 2, *MOVES]


def random_graph(seed):
    """Returns a graph, and a function from a batch size to its inputs. It updates some inputs."""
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


def small_graph(seed, dtype):
    """Returns a graph of small fixed sizes, and its inputs.

    Such sizes become literals, so LLVM folds their masks. Each result overwrites an input, so that
    a test can fence it too.
    """
    rng = random.Random(f"{seed} {dtype}")
    shape = tuple(rng.choices(SMALL_SIZES, k=rng.randint(1, 3)))
    with ir.building():
        pool = [ir.placeholder(name, dtype, shape) for name in "xy"]
        for _ in range(rng.randint(3, 7)):
            value = rng.choice(MASKED_MOVES)(rng, rng.choice(pool[:1] + pool[-2:]), pool)
            pool += [value] if value.size <= 5000 else []
        inputs = (*pool[:2], *(ir.placeholder("result", *value.type) for value in pool[2:]))
    numbers = np.random.default_rng(seed)

    def array(value):
        if dtype.is_half:
            return dtype.array(numbers.standard_normal(value.shape))
        if dtype.is_float:
            return numbers.standard_normal(value.shape, dtype.numpy)
        return numbers.integers(dtype.lowest, dtype.highest, value.shape, dtype.numpy, True)

    return ir.Graph(inputs, (), dict(enumerate(pool[2:], 2))), list(map(array, inputs))

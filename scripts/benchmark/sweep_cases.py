"""Lists the cases for `sweep.py`: single ops in many types and awkward shapes."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import paddle
import paddle.nn.functional as F

FLOATS = ("float32", "float64")
NUMBERS = (*FLOATS, "int32", "int64")
LARGE = (1500, 1000)


class Indices(NamedTuple):
    limit: int
    shape: tuple[int, ...]


class Case(NamedTuple):
    name: str
    function: Callable[..., Any]
    operands: tuple[tuple[int, ...] | Indices, ...]
    dtype: str
    backward: bool

    def arrays(self) -> list[np.ndarray]:
        """Returns random operands. Floats lie in [0.1, 0.9], where every function is defined."""
        rng = np.random.default_rng(0)
        low, high = (0.1, 0.9) if self.dtype in FLOATS else (1, 100)
        return [
            rng.integers(0, x.limit, x.shape)
            if isinstance(x, Indices)
            else rng.uniform(low, high, x).astype(self.dtype)
            for x in self.operands
        ]


CASES: list[Case] = []


def add(
    name: str, function: Callable[..., Any], *operands: Any, types: Any = FLOATS, grad: bool = True
) -> None:
    shapes = " ".join("x".join(map(str, getattr(x, "shape", x))) for x in operands)
    for dtype in types:
        for backward in (False, True) if grad and dtype in FLOATS else (False,):
            label = f"{name} {shapes} {dtype}{' backward' * backward}"
            CASES.append(Case(label, function, operands, dtype, backward))


def named(module: Any, names: str) -> Iterator[tuple[str, Any]]:
    return ((name, getattr(module, name)) for name in names.split())


# Elementwise
for name, op in named(paddle, "exp expm1 log log1p sin cos tan sinh tanh erf sqrt rsqrt round"):
    add(name, op, LARGE)
for name, op in named(paddle, "atan asin acos asinh atanh logit"):
    add(name, op, LARGE)
for name, op in named(paddle, "atan2 copysign fmax dist"):
    add(name, op, LARGE, LARGE)
add("shift", paddle.bitwise_right_shift, LARGE, LARGE, types=["int32", "int64"])
add("log2", paddle.log2, LARGE, types=["float32"])
for name, op in named(F, "relu sigmoid silu gelu softplus mish elu log_sigmoid hardswish"):
    add(name, op, LARGE)
add("pow 0.3", lambda x: x.pow(0.3), LARGE)
add("pow", paddle.pow, LARGE, LARGE)
for name, op in named(paddle, "floor_divide remainder"):
    add(name, op, LARGE, LARGE, types=NUMBERS, grad=False)
for shapes in [(LARGE, LARGE), ((500_000, 3), (3,)), ((500_000, 3), (500_000, 1))]:
    add("multiply", paddle.multiply, *shapes, types=NUMBERS)
add("compare", lambda x, y: paddle.where(x < y, x, y), LARGE, LARGE, types=NUMBERS)
add("cast", lambda x: x.astype("float32") + 1, (4000, 1000), types=["uint8", "int64"])
add("dropout", F.dropout, LARGE)

# Products
for shapes in [
    *(((n, n), (n, n)) for n in (400, 1000)),
    *(((batch, n, n),) * 2 for batch, n in [(50_000, 3), (50_000, 4), (10_000, 8), (500, 40)]),
    ((50_000, 3, 3), (50_000, 3, 1)),
    ((20_000, 1, 64), (20_000, 64, 1)),
    ((5000, 1, 64), (5000, 64, 20)),
    ((20_000, 2, 2), (1, 2, 2)),
    ((1, 2000), (2000, 2000)),
    ((2000, 2000), (2000,)),
    ((300_000, 3), (3, 3)),
    ((4, 300_000), (300_000, 4)),
    ((1500, 1), (1, 1500)),
]:
    add("matmul", paddle.matmul, *shapes)
add("matmul", paddle.matmul, (300, 300), (300, 300), types=["int32", "int64"])
add("matmul transposed", partial(paddle.matmul, transpose_y=True), (600, 500), (600, 500))
add("einsum", partial(paddle.einsum, "bhqd,bhkd->bhqk"), (8, 4, 100, 32), (8, 4, 100, 32))
add("dot", paddle.dot, (3_000_000,), (3_000_000,))

# Convolutions
for image, weight, options in [
    ((4, 32, 40, 40), (32, 32, 3, 3), {"padding": 1}),
    ((4, 64, 40, 40), (64, 64, 1, 1), {}),
    ((4, 3, 128, 128), (16, 3, 7, 7), {"stride": 2}),
    ((4, 32, 56, 56), (32, 1, 3, 3), {"groups": 32}),
    ((2, 16, 40, 40), (16, 1, 15, 15), {"groups": 16}),
    ((4, 3, 128, 128), (3, 1, 11, 11), {"groups": 3}),
    ((4, 32, 40, 40), (32, 4, 3, 3), {"groups": 8}),
    ((1, 1, 500, 500), (1, 1, 3, 3), {}),
    ((2, 16, 50, 50), (16, 16, 3, 3), {"dilation": 6}),
    ((2, 16, 50, 50), (16, 16, 3, 3), {"padding": 4}),
    ((4, 3, 224, 224), (96, 3, 16, 16), {"stride": 16}),
]:
    add(f"conv2d {options}", partial(F.conv2d, **options), image, weight)
add("conv1d", partial(F.conv1d, stride=128), (2, 1, 50_000), (128, 1, 512))
add("conv3d", F.conv3d, (1, 8, 16, 24, 24), (16, 8, 3, 3, 3))
add("conv2d_transpose", partial(F.conv2d_transpose, stride=2), (4, 32, 28, 28), (32, 16, 4, 4))

# Windows
MAPS = (4, 64, 40, 40)
for name, op in named(F, "max_pool2d avg_pool2d"):
    for size, stride, padding in [(2, 2, 0), (3, 2, 1), (5, 1, 2), (13, 1, 6), (20, 20, 0)]:
        pool = partial(op, kernel_size=size, stride=stride, padding=padding)
        add(f"{name} {size}/{stride}", pool, MAPS)
    add(f"{name} 31/1", partial(op, kernel_size=31, stride=1, padding=15), (2, 1, 128, 128))
add("max_pool2d indices", lambda x: F.max_pool2d(x, 7, 1, 3, return_mask=True)[0], MAPS)
add("max_pool3d", partial(F.max_pool3d, kernel_size=3, stride=2), (2, 16, 16, 32, 32))
for name, op in named(F, "adaptive_avg_pool2d adaptive_max_pool2d"):
    for size in (1, 7):
        add(f"{name} {size}", partial(op, output_size=size), (8, 64, 40, 40))
add("lp_pool2d", partial(F.lp_pool2d, norm_type=2, kernel_size=3, stride=2), MAPS)
add("unpool", lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_mask=True), 2), MAPS)
add("unfold", partial(F.unfold, kernel_sizes=5), (2, 16, 50, 50))
add("fold", partial(F.fold, output_sizes=50, kernel_sizes=5), (2, 400, 46 * 46))
for mode in ("nearest", "bilinear", "bicubic"):
    for size in (23, 100):
        add(f"{mode} to {size}", partial(F.interpolate, size=[size] * 2, mode=mode), MAPS)
add("grid_sample", F.grid_sample, MAPS, (4, 40, 40, 2))
add("affine_grid", partial(F.affine_grid, out_shape=[8, 1, 200, 200]), (8, 2, 3))
add("lrn", partial(F.local_response_norm, size=5), MAPS)
for mode in ("constant", "reflect"):
    add(f"pad {mode}", partial(F.pad, pad=[3] * 4, mode=mode), (8, 64, 40, 40))

# Reductions and normalisation
for shape, axis in [(LARGE, None), (LARGE, 0), (LARGE, 1), ((500_000, 3), 0), ((500_000, 3), 1)]:
    add(f"sum {axis}", partial(paddle.sum, axis=axis), shape, types=NUMBERS)
    # Paddle's gradient is quadratic in the length of the axis.
    add(f"max {axis}", partial(paddle.max, axis=axis), shape, grad=axis == 1)
    add(f"argmax {axis}", partial(paddle.argmax, axis=axis), shape, grad=False)
    add(f"cumsum {axis}", partial(paddle.cumsum, axis=axis), shape, types=[*FLOATS, "int64"])
for name, op in [*named(paddle, "prod logsumexp"), ("norm", paddle.linalg.vector_norm)]:
    add(name, partial(op, axis=1), (50_000, 20))
add("cumprod", partial(paddle.cumprod, dim=1), (50_000, 20))
add("cummax", lambda x: paddle.cummax(x, 1)[0], LARGE)
for shape, axis in [(LARGE, 1), (LARGE, 0), ((500_000, 2), 1)]:
    add(f"softmax {axis}", partial(F.softmax, axis=axis), shape)
add("log_softmax", F.log_softmax, LARGE)
add("cross_entropy", F.cross_entropy, LARGE, Indices(1000, (1500,)))
add("nll_loss", F.nll_loss, (4000, 1000), Indices(1000, (4000,)))
add("bce", F.binary_cross_entropy_with_logits, LARGE, LARGE)
for shape in (LARGE, (300_000, 4)):
    add("layer_norm", lambda x: F.layer_norm(x, x.shape[1:]), shape)
add("instance_norm", F.instance_norm, (8, 64, 40, 40))
add("batch_norm", lambda x, *p: F.batch_norm(x, *p, training=True), MAPS, *[(64,)] * 4, grad=False)

# Ranking
for shape in [(300, 1000), (300_000,), (50_000, 5)]:
    add("argsort", paddle.argsort, shape, types=NUMBERS, grad=False)
    add("topk", lambda x: paddle.topk(x, 3)[0], shape)
    add("median", partial(paddle.median, axis=-1), shape, types=["float32"])
add(
    "searchsorted",
    lambda x, y: paddle.searchsorted(x.cumsum(), y * 500),
    (1000,),
    LARGE,
    grad=False,
)
add("sort 0", partial(paddle.sort, axis=0), (1000, 300))

# Moving elements
for shape, order in [(LARGE, [1, 0]), ((500_000, 3), [1, 0]), ((30, 40, 30, 40), [3, 1, 0, 2])]:
    add("transpose", partial(paddle.transpose, perm=order), shape, types=NUMBERS)
add("concat", lambda *xs: paddle.concat(xs, 1), (500_000, 1), (500_000, 2))
add("stack", lambda *xs: paddle.stack(xs, -1), *[(200_000,)] * 8)
add("split", lambda x: paddle.split(x, 100, 1), LARGE, grad=False)
add("slice", lambda x: x[:, 1::2], (3000, 1000))
add("setitem", lambda x, y: paddle.static.setitem(x + 1, 5, y), (3000, 1000), (1000,))
for name, op in [
    ("flip", partial(paddle.flip, axis=1)),
    ("roll", partial(paddle.roll, shifts=7, axis=1)),
    ("tril", paddle.tril),
    ("tile", partial(paddle.tile, repeat_times=[1, 2])),
    ("repeat_interleave", partial(paddle.repeat_interleave, repeats=2, axis=1)),
]:
    add(name, op, LARGE)
add("pixel_shuffle", partial(F.pixel_shuffle, upscale_factor=2), (8, 64, 40, 40))
add("diag", paddle.diag, (2000,))
add("eye", lambda x: paddle.eye(2000, dtype=x.dtype) + x, (1,), grad=False)

# Indexing
add(
    "embedding",
    lambda table, ids: F.embedding(ids, table),
    (30_000, 64),
    Indices(30_000, (20_000,)),
)
add("one_hot", partial(F.one_hot, num_classes=1000), Indices(1000, (4000,)), types=["int64"])
add("gather", paddle.gather, (1_000_000,), Indices(1_000_000, (500_000,)))
add("gather few", paddle.gather, (50_000, 64), Indices(50_000, (10,)))
add("index_select 1", partial(paddle.index_select, axis=1), LARGE, Indices(1000, (500,)))
add("gather_nd", paddle.gather_nd, LARGE, Indices(1000, (300_000, 2)))
add("take_along_axis", partial(paddle.take_along_axis, axis=1), LARGE, Indices(1000, (1500, 200)))
add("index_sample", paddle.index_sample, LARGE, Indices(1000, (1500, 200)))
add("scatter", paddle.scatter, (30_000, 64), Indices(30_000, (5000,)), (5000, 64))
add("scatter_nd_add", paddle.scatter_nd_add, LARGE, Indices(1000, (300_000, 2)), (300_000,))
add("put_along_axis", partial(paddle.put_along_axis, axis=1), LARGE, Indices(1000, LARGE), LARGE)
add(
    "index_add 1",
    lambda x, i, v: paddle.index_add(x, i, 1, v),
    LARGE,
    Indices(1000, (9,)),
    (1500, 9),
)

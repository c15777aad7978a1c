"""Records graphs with their inputs, for backends that are checked without Paddle beside them."""

import importlib.util
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import paddle
import pytest

import paddle_bridge
from paddle_bridge import ir
from paddle_bridge.ir import DType, WindowGeometry, fused, regions, suppression
from paddle_bridge.ir.fused.append import append
from paddle_bridge.ir.fused.attention import attention, attention_grad, training_attention
from paddle_bridge.ir.fused.stored_weights import weight_only_matmul
from paddle_bridge.runtime.segment import Segment

from .graphs import HALF_STEPS, TOLERANCE, trace, type_of
from .optest import Case
from .programs import Program, bridged, recorded_calls

ROOT = Path(__file__).parents[2]
# The rows of `test_eager.py` cannot be built as programs.
OP_TESTS = sorted(path for path in ROOT.glob("tests/ops/test_*.py") if path.stem != "test_eager")


class Recording(NamedTuple):
    label: str
    graph: ir.Graph
    arrays: list
    tolerance: float = TOLERANCE
    kernels: tuple = ()  # that a GPU's plan must have


def load(path):
    spec = importlib.util.spec_from_file_location(f"recorded_{path.stem}", path)
    module = importlib.util.module_from_spec(spec)
    with mock.patch.object(sys, "path", [str(path.parent), *sys.path]):
        spec.loader.exec_module(module)
    return module


def _serves_open_sizes(case):
    """Library kernels refuse empty tensors, so those may need a plan made for their sizes."""
    return case.dynamic and all(array.size for array in case.arrays)


def of_op_tests(path):
    """Records every row, and every fourth again with its first size left open."""
    tables = (x for x in vars(load(path)).values() if isinstance(x, list))
    cases = dict.fromkeys(row for table in tables for row in table if isinstance(row, Case))
    return [
        Recording(case.label + " (open size)" * dynamic, graph, arrays, case.tolerance)
        for i, case in enumerate(cases)
        for dynamic in [False, True][: 1 + (i % 4 == 0 and _serves_open_sizes(case))]
        for graph, arrays in case.graphs(dynamic)
    ]


def of_training_step(workload, shape):
    """Records a model of the benchmark, with its first weights. Nothing is compiled or run."""
    benchmark = ROOT / "scripts/benchmark"
    work = load(benchmark / "workloads.py").WORKLOADS[workload]
    x, y = type(work)(work.model, shape).batch()
    found = []

    def build(x, y):
        model = load(benchmark / "paddle_models.py").MODELS[work.model]()
        loss = paddle.nn.functional.cross_entropy(model(x), y)
        load(benchmark / "measure.py").paddle_optimizer(work, model).minimize(loss)
        return loss

    def only_record(segment, graph):
        graph = graph or segment.source.build(segment.source.inputs)  # as after a warm start

        def record(arrays, draw, op_by_op):
            arrays = segment.with_masks(arrays, draw)
            found.append(Recording(workload, graph, [array.copy() for array in arrays]))
            raise ValueError("recorded")

        segment.draws = bool(graph.draws)
        segment.dispatcher = segment.backend.native.Dispatcher(record)

    session = Program(build, {"x": x, "y": y}).start()
    with (
        mock.patch.object(Segment, "compile", only_record),
        mock.patch.multiple("paddle_bridge.runtime.compiler", PROGRAMS=[]),
        paddle_bridge.enable(strict=True),
        pytest.raises(ValueError, match="recorded"),
    ):
        session.run()
    [recording] = found
    return recording


def _row(label, function, *inputs, updates=None, **details):
    """Records a function of these arrays, or of random ones where a shape is given."""
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal(x, "float32") if isinstance(x, tuple) else x for x in inputs]
    graph = trace(function, *map(type_of, arrays), updates=updates)
    return Recording(label, graph, arrays, **details)


def of_gpu_paths():
    """Records each schedule of threads and each cuDNN graph, which the op tests cannot reach."""
    row, rng = _row, np.random.default_rng(0)
    window = {"window": (3, 3), "geometry": WindowGeometry((2, 2), (1, 1), (1, 1), (1, 1))}
    plain = {"geometry": WindowGeometry((1, 1), (1, 1), (1, 1), (1, 1)), "groups": 1}

    def batch_norm(x, dy, scale, bias, libraries=("cudnn",)):
        y = fused.batch_norm(x, scale, bias, epsilon=1e-5, libraries=libraries)
        saved = y.mean, y.inv_std, scale
        return *y, *fused.batch_norm_grad(x, dy, *saved, frozen=False, libraries=libraries)

    def gradients(x, weight, dy):
        dx = fused.conv_input_grad(dy, weight, image=x.shape[2:], **plain)
        return dx, fused.conv_weight_grad(x, dy, window=weight.shape[2:], **plain)

    def top(x):
        return ir.argsort(x, 5, descending=True), ir.argsort(x, x.shape[-1], descending=False)

    def scatter(base, rows, updates):
        return [ir.scatter_rows(base, rows, updates, accumulate=adds) for adds in (False, True)]

    def attend(query, keys, values, mask=None):
        mask = mask and mask.broadcast_to((*query.shape[:3], keys.shape[3]))
        return attention(query, keys, values, mask, None, scale=0.25)

    def attend_to_some(query, keys, values, terms):
        visible = terms > 1
        shape = (*query.shape[:3], keys.shape[3])
        mask = ir.where(visible, ir.full_like(terms, 0), -1e4).broadcast_to(shape)
        return attention(query, keys, values, mask, visible.broadcast_to(shape), scale=0.25)

    def attend_and_back(query, keys, values, dout, mask):
        operands = query, keys, values, None, mask, None, None
        out = training_attention(*operands, scale=0.25).out
        return out, *attention_grad(*operands, dout, scale=0.25)[:3]

    def many_sums(x):
        wide = x.astype(DType.float64)
        return [ir.maximum(wide, k / 8).sum(1) for k in range(8)]

    def thin_products(*xs):
        return [fused.linear(*xs[i : i + 3], activation="relu") for i in (0, 3, 6)]

    def by_codes(x, few, codes, scales):
        form = {"bits": 4, "group_size": 64, "is_interleaved": True}
        return [weight_only_matmul(rows, codes, scales, **form) for rows in (x, few)]

    heads = (2, 3, 21, 16), (2, 3, 16, 37), (2, 3, 37, 24)
    padding = np.zeros((2, 1, 1, 37), "float32")
    padding[0, ..., 30:] = padding[1] = np.finfo("float32").min  # the second is all padding
    causal = np.triu(np.full((21, 37), -np.inf, "float32"), 1)
    is_seen = np.tri(70, dtype=bool) & (np.arange(70) >= np.reshape([66, 3], (2, 1, 1, 1)))
    left_padded = np.where(is_seen, 0, -1e9).astype("float32")
    images, wide = [(4, 8, 9, 7)] * 2, [(3, 5, 40, 41)] * 2
    ties = rng.choice(np.array([0, 1, 2, np.nan, -np.inf], "float32"), (3, 1500))
    with_nan = rng.standard_normal((2, 8, 9, 9), "float32")
    with_nan[0, 0, 4, 4] = np.nan
    return [
        row("large update", lambda x, y: x * 0.5 + y, (300_001,), (300_001,), updates={0: 0}),
        row("transposition", lambda x: x.transpose([2, 0, 1]) + 1, (70, 61, 63)),
        *(
            row(f"rows of {n}", lambda x: fused.softmax(x, axis=1), (9, n))
            for n in (3, 50, 700, 5000)
        ),
        *(
            row(f"columns of {n}", lambda x: fused.softmax(x, axis=0), (n, 37))
            for n in (7, 40, 5000)
        ),
        row("one long row", lambda x: (x.sum(), x.max(), (x > 4).max()), (100_003,)),
        row("sorting", top, ties),
        row("eight sums of doubles", many_sums, (2, 4100)),
        row("scattering to one row", scatter, (3, 2), np.ones(777, "int64"), (777, 2)),
        row(
            "extending a cache",
            lambda *xs: append(*xs, axis=1, length=5),
            *((2, 9, 40), (2, 3, 40)),
            kernels=("append",),
        ),
        row(
            "products by codes",
            by_codes,
            *((9, 128), (8, 128), rng.integers(-128, 128, (8, 128), "int8"), (2, 16)),
            kernels=("weight_only",),
        ),
        row("scattering", scatter, (300, 1000), rng.integers(-2, 302, 500), (500, 1000)),
        row("batch norm in loops", lambda *xs: batch_norm(*xs, ()), *wide, (5,), (5,)),
        row("batch norm in cuDNN", batch_norm, *images, (8,), (8,)),
        row("part of batch norm in cuDNN", lambda *xs: batch_norm(*xs)[4], *images, (8,), (8,)),
        row("max pooling", lambda x: fused.max_pool(x, **window), with_nan),
        row(
            "average pooling",
            lambda x: fused.avg_pool(x, **window, counted_padding=(1,) * 4),
            with_nan,
        ),
        *(
            row(
                f"convolution with bias and {name or 'nothing'}",
                lambda *xs, name=name: fused.conv(*xs, **plain, activation=name),
                images[0],
                (16, 8, 3, 3),
                (16,),
            )
            for name in ("", "relu", "hardswish")
        ),
        row(
            "convolution with relu alone",
            lambda *xs: ir.relu(fused.conv(*xs, **plain)),
            *(images[0], (16, 8, 3, 3)),
        ),
        row("convolution's gradients", gradients, images[0], (16, 8, 3, 3), (4, 16, 9, 7)),
        row(
            "product with bias and relu",
            lambda *xs: fused.linear(*xs, activation="relu"),
            (5, 7),
            (7, 3),
            (3,),
        ),
        row(
            "products with a side of 1",
            thin_products,
            *((1, 7), (7, 3), (3,), (5, 1), (1, 3), (3,), (5, 7), (7, 1), (1,)),
        ),
        row("attention", attend, *heads),
        row("attention with padding", attend, *heads, padding),
        row("causal attention", attend, *heads, causal),
        row("attention with a term for each query", attend, *heads, (2, 3, 21, 1)),
        row("attention with odd heads", attend, (1, 2, 5, 15), (1, 2, 15, 9), (1, 2, 9, 15)),
        row("attention to one key", attend, (1, 2, 5, 16), (1, 2, 16, 1), (1, 2, 1, 16)),
        row("attention to what is visible", attend_to_some, *heads, (2, 1, 21, 37)),
        row(
            "attention and its gradient",
            attend_and_back,
            *((2, 4, 21, 16), (2, 2, 37, 16), (2, 2, 37, 16), (2, 4, 21, 16), causal[None, None]),
        ),
        row(
            "attention and its gradient, with queries that see only padding",
            attend_and_back,
            *((2, 4, 70, 16), (2, 2, 70, 16), (2, 2, 70, 16), (2, 4, 70, 16), left_padded),
        ),
        row("broadcast product", fused.matmul, (4, 1, 3, 5), (1, 2, 5, 7)),
    ]


def of_detectors():
    """Records the ops of detectors, with boxes that overlap and scores that tie."""
    rng = np.random.default_rng(0)
    rule = {"threshold": 0.6, "decay": 0.95, "in_pixels": True}

    def boxes(*shape):
        corners = rng.uniform(-2, 12, (*shape, 2))
        return np.concatenate(
            [corners, corners + rng.uniform(-1, 30, corners.shape)], -1, dtype="f"
        )

    def scores(*shape):
        return rng.integers(0, 20, shape).astype("float32") / 20

    def align(x, boxes, counts, dy):
        for samples, aligned in (0, True), (2, False), (20, True):
            how = {"bins": (3, 2), "scale": 0.75, "samples": samples, "aligned": aligned}
            yield regions.ROI_ALIGN.node(x, boxes, counts, **how).out
            yield regions.ROI_ALIGN_GRAD.node(x, boxes, counts, dy, **how).out

    def by_class(boxes, scores, sizes=None):
        for offered, kept in (12, 9), (-1, -1):
            limits = {
                "least_score": 0.3,
                "most_offered": offered,
                "most_kept": kept,
                "background": 1,
            }
            node = suppression.MULTICLASS_NMS.node(boxes, scores, sizes, **limits, **rule)
            yield from node.outputs.values()

    def propose(*operands):
        limits = {"least_side": 3.0, "most_offered": 30, "most_kept": 8}
        return suppression.PROPOSALS.node(*operands, **limits, **rule).outputs.values()

    def plain(boxes):
        return suppression.NMS.node(boxes, threshold=0.5).outputs.values()

    sides, variances = np.float32([[30, 25], [2, 2], [20, 40]]), np.full((50, 4), 0.2, "float32")
    rows = {
        "roi_align": (align, (3, 18, 9, 11), boxes(6), np.array([4, 0, 2]), (6, 18, 3, 2)),
        "nms": (plain, boxes(300)),
        "multiclass_nms": (by_class, boxes(2, 40), scores(2, 4, 40)),
        "multiclass_nms in ranges": (by_class, boxes(40, 4), scores(40, 4), np.array([25, 0, 12])),
        "proposals": (propose, (3, 50), (3, 50, 4), sides, boxes(50), variances),
    }
    return [
        _row(label, lambda *xs, f=function: [*f(*xs)], *inputs, kernels=(label.split()[0],))
        for label, (function, *inputs) in rows.items()
    ]


def of_half_types(dtype):
    """Records Paddle's ops and their gradients in a half type, with float32 feeds and fetches."""
    rng, functional = np.random.default_rng(0), paddle.nn.functional

    def row(label, function, shapes, kernels, with_gradients=True):
        def build(*feeds):
            for x in feeds:
                x.stop_gradient = not with_gradients
            out = function(*(x.astype(dtype) for x in feeds)).astype("float32")
            loss = (out * out).sum()
            return out, *(paddle.static.gradients([loss], feeds) if with_gradients else ())

        feed = {f"x{i}": rng.standard_normal(shape, "float32") for i, shape in enumerate(shapes)}
        with recorded_calls() as calls, bridged():
            Program(build, feed).start().run()
        [call] = calls
        return Recording(f"{label} in {dtype}", *call, 4 * HALF_STEPS[dtype], kernels)

    def attend(query, keys, values):
        lowest = paddle.full([12, 12], paddle.finfo(query.dtype).min, query.dtype)
        scores = paddle.matmul(query * 0.25, keys, transpose_y=True) + paddle.triu(lowest, 1)
        return functional.softmax(scores.astype("float32")).astype(dtype) @ values

    def convolve(x, weight):
        return functional.conv2d(x, weight, stride=2, padding=1)

    heads, convolutions = [(2, 2, 12, 16)] * 3, ("conv", "conv_input_grad", "conv_weight_grad")
    return [
        row("product", paddle.matmul, [(2, 5, 24), (24, 7)], ("cublas.matmul",)),
        row(
            "convolution",
            convolve,
            [(2, 3, 9, 7), (6, 3, 3, 3)],
            tuple(f"cudnn.{op}" for op in convolutions),
        ),
        row("attention", attend, heads, ("cudnn.attention",), with_gradients=False),
        row("trained attention", attend, heads, ("cudnn.attention", "cudnn.attention_grad")),
    ]

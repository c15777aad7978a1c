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
from paddle_bridge.ir import WindowGeometry, fused
from paddle_bridge.ir.fused.attention import attention
from paddle_bridge.ir.opaque import OpaqueOp
from paddle_bridge.runtime.segment import Segment

from .graphs import TOLERANCE, trace, type_of
from .optest import Case
from .programs import Program

ROOT = Path(__file__).parents[2]
# The rows of `test_eager.py` cannot be built as programs.
OP_TESTS = sorted(path for path in ROOT.glob("tests/ops/test_*.py") if path.stem != "test_eager")


class Recording(NamedTuple):
    label: str
    graph: ir.Graph
    arrays: list
    tolerance: float = TOLERANCE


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
    """Records every row, and every fourth again with its first size left open.

    Graphs that only a CPU can run are left out.
    """
    tables = (x for x in vars(load(path)).values() if isinstance(x, list))
    cases = dict.fromkeys(row for table in tables for row in table if isinstance(row, Case))
    return [
        Recording(case.label + " (open size)" * dynamic, graph, arrays, case.tolerance)
        for i, case in enumerate(cases)
        for dynamic in [False, True][: 1 + (i % 4 == 0 and _serves_open_sizes(case))]
        for graph, arrays in case.graphs(dynamic)
        if not any(isinstance(node.op, OpaqueOp) for node in graph.nodes)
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


def of_gpu_paths():
    """Records each schedule of threads and each cuDNN graph, which the op tests cannot reach."""
    rng = np.random.default_rng(0)
    window = {"window": (3, 3), "geometry": WindowGeometry((2, 2), (1, 1), (1, 1), (1, 1))}
    plain = {"geometry": WindowGeometry((1, 1), (1, 1), (1, 1), (1, 1)), "groups": 1}

    def row(label, function, *inputs, updates=None):
        arrays = [rng.standard_normal(x, "float32") if isinstance(x, tuple) else x for x in inputs]
        return Recording(label, trace(function, *map(type_of, arrays), updates=updates), arrays)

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

    heads = (2, 3, 21, 16), (2, 3, 16, 37), (2, 3, 37, 24)
    padding = np.zeros((2, 1, 1, 37), "float32")
    padding[0, ..., 30:] = padding[1] = np.finfo("float32").min  # the second is all padding
    causal = np.triu(np.full((21, 37), -np.inf, "float32"), 1)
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
        row("convolution's gradients", gradients, images[0], (16, 8, 3, 3), (4, 16, 9, 7)),
        row(
            "product with bias and relu",
            lambda *xs: fused.linear(*xs, activation="relu"),
            (5, 7),
            (7, 3),
            (3,),
        ),
        row("attention", attend, *heads),
        row("attention with padding", attend, *heads, padding),
        row("causal attention", attend, *heads, causal),
        row("attention with a term for each query", attend, *heads, (2, 3, 21, 1)),
        row("attention with odd heads", attend, (1, 2, 5, 15), (1, 2, 15, 9), (1, 2, 9, 15)),
        row("broadcast product", fused.matmul, (4, 1, 3, 5), (1, 2, 5, 7)),
    ]

"""Each kernel compiles for sm_90, each cuDNN graph gets an engine, and results match."""

import re
from unittest import mock

import numpy as np
import pytest

from paddle_bridge.backends.cuda.backend import GpuBackend, sources_of
from paddle_bridge.backends.cuda.support import SUPPORT
from paddle_bridge.flags import Settings
from paddle_bridge.ir.fused.stored_weights import weight_only_matmul
from paddle_bridge.ir.graph import OPS
from paddle_bridge.ir.opaque import OpaqueOp
from support import halves, recordings
from support.graphs import (
    BFLOAT16_STEP,
    check_compiled,
    check_in_bfloat16,
    constant,
    kernels_of,
    trace,
    type_of,
)
from support.random_graphs import small_graph

CUDNN_OPS = "conv conv_input_grad conv_weight_grad batch_norm batch_norm_grad max_pool avg_pool"
CUDNN_OPS += " attention attention_grad"


def compile_together(gpu, rows, precision):
    """In full batches of kernels, which takes far less time."""
    backend = GpuBackend(Settings(precision=precision), 2)
    skip = [] if gpu.has_cudnn else [f"cudnn.{op}" for op in CUDNN_OPS.split()]
    with mock.patch.object(backend.jit, "load"):
        plans = [backend.compile(row.graph, *skip) for row in rows]
    backend.jit.load((text for each in plans for text in sources_of(each.plan)), threads=2)
    return plans


def uses_cudnn(compiled):
    return any(kernel.startswith("cudnn.") for kernel in kernels_of(compiled))


def replay(gpu, rows, precision, subtests):
    plans = compile_together(gpu, rows, precision)
    for row, compiled in zip(rows, plans, strict=True):
        with subtests.test(f"{row.label}, {precision}"):
            check_compiled(compiled, row.graph, row.arrays, row.tolerance)
            assert not gpu.has_cudnn or set(row.kernels) <= set(kernels_of(compiled))
    return plans


@pytest.mark.parametrize("path", recordings.OP_TESTS, ids=lambda path: path.stem)
def test_op_tests(gpu, path, subtests):
    rows = recordings.of_op_tests(path)
    if not rows:
        pytest.skip("it has no table of ops")
    replay(gpu, rows, "fp32", subtests)
    if path.stem in ("test_convolution", "test_pooling"):  # their layout depends on the precision
        assert any(map(uses_cudnn, replay(gpu, rows, "tf32", subtests))) == gpu.has_cudnn


@pytest.mark.parametrize("precision", ["fp32", "tf32"])
def test_paths_that_only_the_gpu_has(gpu, precision, subtests):
    rows = recordings.of_gpu_paths()
    plans = replay(gpu, rows, precision, subtests)
    for row, compiled in zip(rows, plans, strict=True):
        pools = "pooling" in row.label and precision == "tf32"
        expected = "cuDNN" in row.label or "convolution" in row.label or pools
        assert uses_cudnn(compiled) == (expected and gpu.has_cudnn), row.label


def test_detectors(gpu, subtests):
    replay(gpu, recordings.of_detectors(), "fp32", subtests)


def test_served_codes_are_not_widened(gpu):
    codes = np.random.default_rng(0).integers(-128, 128, (16, 64), "int8")
    form = {"bits": 8, "group_size": -1, "is_interleaved": True}

    def layer(x):
        return weight_only_matmul(x, constant(codes), constant(np.ones(16, "float32")), **form)

    graph = trace(layer, type_of(x := np.ones((1, 64), "float32")))
    compiled = GpuBackend(Settings(), 1).compile(graph)
    assert kernels_of(compiled) == ["weight_only"]
    check_compiled(compiled, graph, [x])


def test_bfloat16(gpu, cudnn):
    rows = [row for row in recordings.of_gpu_paths() if "attention" not in row.label]
    assert check_in_bfloat16(GpuBackend(Settings(precision="bf16"), 2), rows) == 8


def test_attention_runs_in_cudnn_where_that_has_an_engine(gpu, cudnn, subtests):
    rows = (row for row in recordings.of_gpu_paths() if "attention" in row.label)
    rows = [row._replace(tolerance=2 * BFLOAT16_STEP) for row in rows]
    for row, compiled in zip(rows, replay(gpu, rows, "bf16", subtests), strict=True):
        is_fused = not re.search("odd|one key", row.label)
        assert kernels_of(compiled).count("cudnn.attention") == is_fused, row.label
        assert ("cudnn.attention_grad" in kernels_of(compiled)) == ("its gradient" in row.label)


@pytest.mark.parametrize("dtype", halves.HALVES, ids=str)
def test_half_types(gpu, dtype, subtests):
    halves.check_casts(GpuBackend(Settings(), 2).compile, dtype)
    rows = [recordings.Recording(f"seed {seed}", *small_graph(seed, dtype)) for seed in range(8)]
    replay(gpu, rows, "fp32", subtests)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_types_reach_the_libraries_unwidened(gpu, cudnn, dtype, subtests):
    for compiled in replay(gpu, recordings.of_half_types(dtype), "fp32", subtests):
        libraries = "cudnn.", "cublas."
        calls = (xs for kernel, xs, *_ in compiled.plan.steps if kernel.startswith(libraries))
        assert {t for call in calls for name, _, t, *_ in call if name != "log_sum_exp"} == {dtype}


def test_every_op_without_a_decomposition_has_a_kernel():
    assert {op for op in OPS.values() if isinstance(op, OpaqueOp)} <= SUPPORT.keys()

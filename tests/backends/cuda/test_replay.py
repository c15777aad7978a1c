"""Each kernel compiles for sm_90, each cuDNN graph is offered an engine, and results match."""

from unittest import mock

import pytest

from paddle_bridge.backends.cuda.backend import GpuBackend, sources_of
from paddle_bridge.flags import Settings
from support import halves, recordings
from support.graphs import check_compiled, check_in_bfloat16, kernels_of
from support.random_graphs import small_graph

CUDNN_OPS = "conv conv_input_grad conv_weight_grad batch_norm batch_norm_grad max_pool avg_pool"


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
    return plans


@pytest.mark.parametrize("path", recordings.OP_TESTS, ids=lambda path: path.stem)
def test_op_tests(gpu, path, subtests):
    rows = recordings.of_op_tests(path)
    if not rows:
        pytest.skip("it has no table of ops that the GPU runs")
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


def test_bfloat16(gpu, cudnn):
    assert (
        check_in_bfloat16(GpuBackend(Settings(precision="bf16"), 2), recordings.of_gpu_paths())
        == 11
    )


@pytest.mark.parametrize("dtype", halves.HALVES, ids=str)
def test_half_types(gpu, dtype, subtests):
    halves.check_casts(GpuBackend(Settings(), 2).compile, dtype)
    rows = [recordings.Recording(f"seed {seed}", *small_graph(seed, dtype)) for seed in range(8)]
    replay(gpu, rows, "fp32", subtests)


def test_attention_runs_in_cudnn_where_that_has_an_engine(gpu, cudnn):
    rows = [row for row in recordings.of_gpu_paths() if "attention" in row.label]
    for row, compiled in zip(rows, compile_together(gpu, rows, "bf16"), strict=True):
        assert (kernels_of(compiled).count("cudnn.attention") == 1) == ("odd" not in row.label)


def test_cudnn_has_engines_for_resnet50(gpu, cudnn):
    step = recordings.of_training_step("train-resnet50", (64, 3, 224, 224))
    for precision in ("fp32", "tf32", "bf16"):
        [compiled] = compile_together(gpu, [step], precision)
        with gpu.setting("executing", False):
            assert compiled.run(step.arrays) is not None
        engines = compiled.executable.statistics().kernels
        chosen = [engine for kernel, engine in engines if kernel.startswith("cudnn.conv")]
        assert len(chosen) == 3 * 53 - 1 and all(e.startswith("engine ") for e in chosen)

"""The device's copies, recordings and errors, and Paddle programs on top of them."""

import os
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import numpy as np
import paddle
import pytest

import paddle_bridge
from paddle_bridge import ir, native
from paddle_bridge.backends.backend import Variant
from paddle_bridge.backends.cuda.backend import GpuBackend
from paddle_bridge.backends.cuda.support import Format
from paddle_bridge.flags import Settings
from paddle_bridge.ir import DType, dims, fused
from paddle_bridge.runtime import encoding
from support import dygraph, host_gpu, models, serving
from support.graphs import assert_close, check_compiled, trace
from support.programs import Program, bridged

ROWS = dims.Symbol("rows").dim
TABLE = np.arange(4, dtype="float32")


def _step(weights, labels):
    ir.check(labels < 0, labels, "labels must not be negative")
    moved = weights + ir.constant(TABLE.tolist(), DType.float32)
    return moved, moved.sum(1)


STEP = trace(_step, (DType.float32, (ROWS, 4)), (DType.int64, (ROWS,)), updates={0: 0})


def inputs(rows, label=1):
    return [np.zeros((rows, 4), "float32"), np.full(rows, label)]


@pytest.fixture
def backend(gpu):
    return GpuBackend(Settings(), 2)


def test_repeated_sizes_are_replayed_and_see_new_data(backend):
    compiled, before = backend.compile(STEP), backend.device.replays
    arrays = inputs(3)
    for count in range(1, 5):
        [sums] = compiled.run(arrays)
        assert (arrays[0] == count * TABLE).all() and (sums == 6 * count).all()
    assert backend.device.replays - before == 3


def test_results_do_not_depend_on_earlier_sizes(backend):
    compiled = backend.compile(STEP)
    for rows in (3, 0, 3, 400_000, 3, 5):  # the long one may move the arena
        check_compiled(compiled, STEP, inputs(rows))


def test_what_cannot_be_recorded_is_launched_step_by_step(gpu, backend):
    compiled, before = backend.compile(STEP), backend.device.replays
    with gpu.setting("capture_fails", True):
        check_compiled(compiled, STEP, inputs(3))
    assert backend.device.replays == before


@pytest.mark.parametrize("earlier_runs", [0, 1, 3])
def test_a_failed_check_writes_nothing(backend, earlier_runs):
    compiled = backend.compile(STEP)
    for _ in range(earlier_runs):
        compiled.run(inputs(3))
    arrays = inputs(3, label=-7)
    with pytest.raises(ValueError, match="labels must not be negative, but got -7"):
        compiled.run(arrays)
    assert not arrays[0].any()
    check_compiled(compiled, STEP, inputs(3))


def _checked_twice(weights, product, table, x, labels):
    ir.check(labels < 0, labels, "labels must not be negative")
    ir.check(ir.absolute(labels) > 3, labels, "labels must be small")
    return weights + x, fused.matmul(x, x), ir.scatter_rows(table, labels, x, accumulate=True)


@pytest.mark.parametrize("is_kept", [False, True])
def test_the_gpu_decides_on_the_updates_of_a_step_that_is_launched_whole(gpu, backend, is_kept):
    types = *[(DType.float32, (4, 4))] * 4, (DType.int64, (4,))
    compiled = backend.compile(trace(_checked_twice, *types, updates={0: 0, 1: 1, 2: 2}))
    state, x = list(np.zeros((3, 4, 4), "float32")), np.ones((4, 4), "float32")
    failures = {-9: "must not be negative, but got -9", 7: "must be small, but got 7"}

    def counts():
        return np.array([*map(gpu.counter, ("graph_launches", "waits", "bytes_downloaded"))])

    with backend.keeping(state * is_kept):
        for _ in range(3):
            compiled.run([*state, x, np.arange(4)])
        gpu.library.cudaStreamSynchronize(None)
        before = counts()
        compiled.run([*state, x, np.arange(4)])
        assert tuple(counts() - before) == (1, 1, 0 if is_kept else 3 * x.nbytes)
        gpu.library.cudaStreamSynchronize(None)
        assert (counts() - before)[1] == 1 + is_kept  # the caller has not waited for the updates
        for label, message in failures.items():
            with pytest.raises(ValueError, match=message):
                compiled.run([*state, 3 * x, np.full(4, label)])
    assert (np.array(state) == 4).all()


def test_a_scalar_is_uploaded_only_when_it_changes(gpu, backend):
    graph = trace(lambda x, rate: x * rate, (DType.float32, (ROWS,)), (DType.float32, ()))
    compiled, uploads = backend.compile(graph), []
    for rows, rate in (3, 0), (3, 0), (4, 0), (3, 2), (3, 2), (4, 2), (3, -0.0), (3, 0):
        x, before = np.ones(rows, "float32"), gpu.bytes_uploaded
        [product] = compiled.run([x, np.array(rate, "float32")])
        assert product.tobytes() == (x * rate).tobytes()
        uploads.append(gpu.bytes_uploaded - before - x.nbytes)
    assert uploads == [4, 0, 0, 4, 0, 0, 4, 4]


def test_the_host_sees_what_an_iteration_wrote_before_its_check_failed(backend):
    def count(counts):
        ir.check((total := (counts + 1).sum()) > 2, total, "the total must be small")
        return counts + 1

    graph = trace(count, (DType.int64, (3,)), updates={0: 0})
    compiled, counts = backend.compile(replace(graph, updates_await_checks=False)), np.full(3, 4)
    with backend.keeping([counts]), pytest.raises(ValueError, match="but got 15"):
        compiled.run([counts])
    assert (counts == 5).all()


def test_running_out_of_memory_leaves_the_weights(gpu, backend):
    huge = 2**40
    graph = trace(
        lambda w: w + ir.exp(ir.iota((huge,), 0).astype(w.dtype) * w).sum(),
        (DType.float32, (1,)),
        updates={0: 0},
    )
    weight = np.ones(1, "float32")
    with (
        gpu.setting("largest_allocation", 2**20),
        pytest.raises(MemoryError, match="MiB on the GPU"),
    ):
        backend.compile(graph).run([weight])
    assert weight == 1
    check_compiled(backend.compile(STEP), STEP, inputs(3))


def test_constants_and_kept_inputs_are_uploaded_once(gpu, backend):
    compiled, arrays = backend.compile(STEP), inputs(64)
    compiled.run(inputs(2))
    with backend.keeping(arrays[:1]):
        before = gpu.bytes_uploaded
        for _ in range(3):
            compiled.run(arrays)
        assert gpu.bytes_uploaded - before == 3 * arrays[1].nbytes
        assert not arrays[0].any()
    assert (arrays[0] == 3 * TABLE).all()


def test_threads_take_turns_and_timing_works(backend):
    compiled = backend.compile(STEP)
    compiled.executable.time_steps(True)
    with ThreadPoolExecutor(4) as pool:
        sums = list(pool.map(lambda rows: compiled.run(inputs(rows))[0].sum(), range(1, 17)))
    assert sums == [6 * rows for rows in range(1, 17)]
    assert sum(compiled.executable.statistics().seconds) > 0


def test_a_plan_from_disk_brings_its_kernels(backend):
    graph = trace(lambda x: ir.argsort(x * 1.25, 2, descending=True), (DType.float32, (2, 9)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(GpuBackend, "load", lambda self, plan, kernels: Variant(None, kernels, plan))
        unloaded = backend.compile(graph)
    saved = encoding.dumps((unloaded.plan, unloaded.kernels))
    check_compiled(backend.load(*encoding.loads(saved)), graph, [np.eye(2, 9, dtype="float32")])


def test_plans_are_kept_for_each_precision_and_version(cudnn, cache_folder, monkeypatch):
    program = models.classifier(models.small_convnet, models.batch(6, 3, 8, 8))
    expected = program.start().run()

    def compiles(precision):
        session, real = program.start(), GpuBackend.compile
        with (
            mock.patch.object(GpuBackend, "compile", autospec=True, side_effect=real) as spy,
            bridged(device="gpu", precision=precision),
        ):
            assert_close(session.run()[0], expected[0], 1e-4)
        return spy.called

    assert [*map(compiles, ["fp32", "tf32"] * 2)] == [True, True, False, False]
    monkeypatch.setattr(native.load_gpu_executor(), "cudnn_version", 91899)
    assert compiles("fp32")


def test_a_forked_child_is_told_why_it_has_no_gpu(backend):
    compiled = backend.compile(STEP)
    if (child := os.fork()) == 0:
        try:
            compiled.run(inputs(3))
        finally:
            os._exit(0 if "spawn" in str(sys.exc_info()[1]) else 1)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize("precision", ["fp32", "tf32"])
def test_training_matches_paddle_which_sees_current_weights(cudnn, precision):
    program = models.classifier(models.small_convnet, models.batch(6, 3, 8, 8))

    def train(session):
        fetched = [session.run() for _ in range(3)]
        name = min(session.state())
        tensor = session.scope.find_var(name).get_tensor()
        tensor.set(np.array(tensor) * 0.5, paddle.CPUPlace())
        fetched.append(session.run(**models.batch(4, 3, 8, 8)))
        return [*(x for pair in fetched for x in pair), *session.state().values()]

    expected = train(program.start())
    with bridged(device="gpu", precision=precision) as activity:
        actual = train(program.start())
    assert activity.engine_runs == 4
    assert {"cudnn.conv", "cudnn.conv_weight_grad", "cublas.matmul"} <= set(activity.kernels)
    for pair in zip(actual, expected, strict=True):
        assert_close(*pair, 1e-4)


def test_an_empty_batch_gets_a_plan_without_cudnn(cudnn):
    images = np.random.default_rng(0).standard_normal((2, 8, 4, 4), "float32")
    program = Program(lambda x: paddle.nn.functional.max_pool2d(x, 2), {"x": images}, dynamic=True)
    [expected] = program.start().run()
    with bridged(device="gpu", precision="tf32") as activity:
        session = program.start()
        for count in (2, 0):
            assert_close(session.run(x=images[:count])[0], expected[:count])
            assert ("cudnn.max_pool" in activity.kernels) == (count > 0)
    assert activity.engine_runs == 2


@pytest.mark.parametrize("flag", [None, True, False])
def test_batch_norm_is_cudnns_unless_the_op_declines(cudnn, flag):
    def build(x):
        out = paddle.nn.BatchNorm2D(3)(x)
        if flag is not None:
            out.get_defining_op().set_bool_attr("use_cudnn", flag)
        return out

    program = Program(build, {"x": serving.normal(4, 3, 5, 6)})
    with bridged(device="gpu") as activity:
        [actual] = program.start().run()
    assert_close(actual, program.start().run()[0])
    assert ("cudnn.batch_norm" in activity.kernels) == (flag is not False)


def test_a_gpu_that_does_not_exist_is_named(gpu):
    session = Program(lambda x: x + 1, {"x": TABLE}).start()
    for count, message in {
        1: "no GPU 3. Choose one from gpu:0 to gpu:0",
        0: "finds no GPU",
    }.items():
        with (
            gpu.setting("gpus", count),
            paddle_bridge.enable(device="gpu:3"),
            pytest.raises(paddle_bridge.BridgeError, match=message),
        ):
            session.run()


def error_of_opening(preparation=""):
    """In a process of its own, which has the real runtime."""
    script = f"""
import sys, ctypes
{preparation}
import paddle_bridge.backends.cuda.backend as gpu
assert "libcudart" not in open("/proc/self/maps").read()
try:
    gpu.GpuBackend(gpu.Settings(), 1)
except gpu.BridgeError as error:
    print(error)
assert not sys.modules.keys() & ("paddle", "llvmlite")
assert "libdnnl" not in open("/proc/self/maps").read()
"""
    return subprocess.check_output([sys.executable, "-c", script], text=True)


def test_no_build_is_named():
    message = error_of_opening("sys.modules['paddle_bridge._gpu'] = None")
    assert "built without GPU support. Run: BRIDGE_GPU=1" in message


def test_the_advice_needs_no_checkout(monkeypatch):
    origin = {"url": "https://example.org/b.git", "vcs_info": {"vcs": "git", "commit_id": "abc"}}
    monkeypatch.setattr(native, "_origin", lambda: origin)
    *_, requirement = words = shlex.split(native.gpu_install_command())
    assert requirement == "paddle-bridge[gpu] @ git+https://example.org/b.git@abc"
    assert f"BRIDGE_PADDLE={paddle.__version__}" in words


@pytest.mark.skipif(os.access("/proc/driver/nvidia", os.F_OK), reason="there is a driver")
def test_no_driver_is_named(extension):
    assert "no NVIDIA driver is installed" in error_of_opening()
    if host_gpu.STUB_DRIVER.exists():
        stub = f"ctypes.CDLL({str(host_gpu.STUB_DRIVER)!r})"
        assert "no NVIDIA driver is installed" in error_of_opening(stub)


def test_a_predictor_uploads_its_weights_once(gpu, cudnn, tmp_path):
    model, x = models.small_convnet(), models.batch(2, 3, 8, 8)["x"]
    model.eval()
    expected, stem = model(paddle.to_tensor(x)).numpy(), tmp_path / "model"
    paddle.jit.save(model, str(stem), [paddle.static.InputSpec([-1, 3, 8, 8])])
    with bridged(device="gpu") as activity:
        config = paddle.inference.Config(f"{stem}.json", f"{stem}.pdiparams")
        predictor = paddle.inference.create_predictor(config)
        for _ in range(2):
            before = gpu.bytes_uploaded
            predictor.get_input_handle(predictor.get_input_names()[0]).copy_from_cpu(x)
            predictor.run()
            output = predictor.get_output_handle(predictor.get_output_names()[0])
            assert_close(output.copy_to_cpu(), expected)
    assert gpu.bytes_uploaded - before == x.nbytes
    assert "cudnn.conv" in activity.kernels


@pytest.mark.parametrize("length", [11, -1])
def test_a_served_transformer_of_fixed_sizes_has_fused_attention(gpu, cudnn, length, tmp_path):
    layer, x = paddle.nn.TransformerEncoderLayer(32, 2, 32), serving.normal(2, 11, 32)
    mask = np.where(serving.normal(2, 1, 1, 11) > -1, 0, -1e4).astype("float32")
    files = serving.save(serving.Net(layer, layer), tmp_path, [2, length, 32], [2, 1, 1, length])
    expected = layer(*map(paddle.to_tensor, (x, mask))).numpy()
    with bridged(device="gpu", precision="bf16") as activity:
        assert_close(*serving.run(serving.create(files), x, mask), expected, 1e-2)
    assert ("cudnn.attention" in activity.kernels) == (length > 0)


def test_to_static_runs_on_the_gpu_or_says_why_not(gpu):
    x = paddle.ones([4, 8])

    def gradient(static=True):
        paddle.seed(0)
        layer = paddle.nn.Linear(8, 8)
        call = paddle.jit.to_static(layer, full_graph=True) if static else layer
        call(x).tanh().sum().backward()
        return layer.weight.grad.numpy()

    with bridged(device="gpu") as activity:
        actual = gradient()
    assert_close(actual, gradient(static=False))
    assert "cublas.matmul" in activity.kernels
    with paddle_bridge.enable(device="gpu:3"), pytest.raises(Exception, match="no GPU 3"):
        gradient()


def test_a_recorded_step_runs_on_the_gpu(gpu):
    def scenario():
        model, x = dygraph.mlp(), dygraph.tensor(8, 256)
        optimizer = paddle.optimizer.Momentum(0.1, parameters=model.parameters())
        for weight in (1, 2, 3, 4, 5):
            (model(x).square().mean() / (weight + 1)).backward()
            optimizer.step()
            optimizer.clear_grad()
        return model.parameters()

    assert "cublas.matmul" in dygraph.assert_same_as_paddle(scenario, device="gpu").kernels


def test_loops_replace_what_a_library_declines_in_a_recorded_step(gpu):
    def scenario():
        model, x = dygraph.mlp(), dygraph.tensor(8, 256)
        return [model(x).numpy() for _ in range(9)]

    with (
        mock.patch.object(Format, "settings", {}),  # without which no product can be made
        pytest.warns(paddle_bridge.BridgeWarning, match="cublas.matmul is unavailable"),
    ):
        activity = dygraph.assert_same_as_paddle(scenario, device="gpu", strict=False)
    assert "matmul" in activity.ran and "matmul" not in dygraph.refusals(activity)

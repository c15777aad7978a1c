"""Weights that nobody touches become constants, and any later write takes effect at once."""

import gc
import threading
import weakref

import numpy as np
import paddle
import pytest
from paddle.static import InputSpec

from paddle_bridge.frontend.interop import freezing
from paddle_bridge.runtime import limits
from support import dygraph
from support.graphs import assert_close
from support.programs import bridged, static_mode

X = np.random.default_rng(0).standard_normal((2, 3, 32, 32), "float32")


@pytest.fixture(autouse=True)
def small_weights_count(monkeypatch):
    monkeypatch.setattr(freezing, "BYTES_WORTH_COMPILING", 0)


def network():
    model = dygraph.ConvNet()
    model.norm._mean.set_value(np.linspace(-1, 1, 8, dtype="float32"))
    model.eval()
    return model


@paddle.no_grad()
def calls(model, count, x=X):
    return [model(paddle.to_tensor(x)).numpy() for _ in range(count)]


def frozen_segments():
    return [segment for freezer in freezing._freezers.values() for segment in freezer.segments]


def train(model):
    optimizer = paddle.optimizer.SGD(0.5, parameters=model.parameters())
    with paddle.enable_grad():
        model(paddle.to_tensor(X)).square().mean().backward()
    optimizer.step()
    optimizer.clear_grad()


def through_dlpack(model):
    paddle.from_dlpack(paddle.utils.dlpack.to_dlpack(model.stem.weight)).scale_(2)


def on_another_thread(model):
    def write():
        with paddle.no_grad():
            model.stem.weight.scale_(2)

    (thread := threading.Thread(target=write)).start()
    thread.join()


WRITES = {
    "set_value": lambda model: model.stem.weight.set_value(model.stem.weight.numpy() * 2),
    "statistics": lambda model: model.norm._variance.set_value(paddle.full([8], 3.0)),
    "in place": lambda model: model.stem.weight.scale_(2),
    "an element": lambda model: model.stem.weight.__setitem__((0, 0, 1, 1), 5),
    "a view": lambda model: model.stem.weight.detach()[1].zero_(),
    "copy_": lambda model: model.head.bias.copy_(paddle.ones([4]), True),
    "an opaque kernel": lambda model: model.stem.weight.uniform_(),
    "a checkpoint": lambda model: model.set_state_dict(network().state_dict()),
    "the tensor's own set": lambda model: model.head.bias.get_tensor().set(
        np.ones(4, "float32"), paddle.CPUPlace()
    ),
    "dlpack": through_dlpack,
    "thread": on_another_thread,
    "training": train,
}


@pytest.mark.parametrize(
    "prepare", [lambda model: model, paddle.jit.to_static], ids=["eager", "to_static"]
)
def test_each_kind_of_write_takes_effect_on_the_next_call(prepare, monkeypatch):
    monkeypatch.setattr(freezing, "BACKOFF", 1)
    monkeypatch.setattr(freezing, "PATIENCE_IF_TRAINED", 2)
    was_frozen = []

    def scenario():
        model, results = prepare(network()), []
        for write in WRITES.values():
            results += calls(model, 5)
            was_frozen.append(
                any(
                    segment.variants[0].executable.statistics().runs
                    for segment in frozen_segments()
                )
            )
            with paddle.no_grad():
                write(model)
        return results, calls(model, 2)

    with dygraph.ignoring_costs():
        dygraph.assert_same_as_paddle(scenario)
    assert was_frozen[len(WRITES) :] == [True] * len(WRITES)


def test_batch_norm_is_folded_and_inference_is_compiled_once():
    activity = dygraph.assert_same_as_paddle(lambda: calls(network(), 6), threads=1)
    [trace] = activity.traces
    [first] = (kernel for kernel in trace["kernels"] if "conv2d#0" in kernel["ops"])
    assert first["kernel"] == "layer" and "batch_norm#1" in first["ops"]
    assert (trace["variants"], trace["runs"]) == (1, 4)


def test_an_input_that_is_fed_again_is_no_constant():
    with bridged(cache_mb=201), paddle.no_grad():
        model, x = network(), paddle.to_tensor(X)
        for _ in range(6):
            model(x).numpy()
        [freezer] = (each for each in freezing._freezers.values() if each.settings.cache_mb == 201)
        assert len(freezer.weights) == len(model.parameters())


def test_models_of_one_architecture_keep_their_own_weights():
    def scenario():
        models = [network() for _ in range(3)]
        return [calls(model, 1) for _ in range(6) for model in models]

    dygraph.assert_same_as_paddle(scenario, cache_mb=202)


def test_weights_that_keep_changing_are_not_compiled_again_and_again():
    def scenario():
        model, results = network(), []
        for _ in range(12):
            results += calls(model, 5)
            WRITES["set_value"](model)
        return results

    [trace] = dygraph.assert_same_as_paddle(scenario, cache_mb=203).traces
    assert trace["variants"] == 2 and trace["runs"] >= 56


def test_reading_and_saving_leave_weights_frozen(tmp_path):
    with bridged(cache_mb=204) as activity:
        calls(model := network(), 4)
        paddle.save(model.state_dict(), str(tmp_path / "weights"))
        assert model.stem.weight.numpy().any() and float(model.head.weight.abs().sum())
        calls(model, 4)
    assert [trace["variants"] for trace in activity.traces] == [1]


def test_a_deleted_model_frees_its_compiled_code():
    with bridged(cache_mb=205):
        calls(model := network(), 4)
        [segment] = (weakref.ref(s) for s in frozen_segments() if s.settings.cache_mb == 205)
        del model
        gc.collect()
        for _ in range(100):  # Python drops it between two instructions
            pass
        assert segment() is None


def test_a_thread_frees_its_own_model_while_the_main_thread_waits():
    def serve():
        calls(network(), 4)
        gc.collect()
        paddle.ones([1]).numpy()
        left.extend(s for s in frozen_segments() if s.settings.cache_mb == 207)

    left = []
    with bridged(cache_mb=207) as activity:
        (thread := threading.Thread(target=serve)).start()
        thread.join()
    assert "layer" in activity.kernels and not left


def test_small_weights_are_not_worth_a_second_compilation(saved, monkeypatch):
    monkeypatch.undo()
    (model := paddle.jit.load(saved[0])).eval()
    with bridged() as activity:
        calls(model, 50)
    assert activity.segments[0]["variants"] == 1


def test_weights_that_a_model_widens_itself_stay_in_8_bits():
    def scenario():
        codes = paddle.base.framework.EagerParamBase([256, 256], "int8", trainable=False)
        codes.get_tensor().set(np.eye(256, dtype="int8"), paddle.CPUPlace())
        linear = paddle.nn.Linear(256, 256)
        return calls(
            lambda x: linear(x @ (codes.astype("float32") / 2)).tanh(), 5, X.reshape(-1, 256)
        )

    kernels = dygraph.assert_same_as_paddle(scenario).kernels
    assert kernels.count("layer") == 1 and "loop" in kernels


def test_nothing_is_frozen_if_denied_or_if_memory_is_short(monkeypatch):
    def kernels(**options):
        return dygraph.assert_same_as_paddle(lambda: calls(network(), 5), **options).kernels

    assert "layer" not in kernels(deny="frozen_weights")
    monkeypatch.setattr(freezing, "allowed_memory", lambda: 1000)
    assert "layer" not in kernels(cache_mb=206)


def test_the_check_sees_frozen_code():
    activity = dygraph.assert_same_as_paddle(lambda: calls(network(), 5), check=True)
    assert "layer" in activity.kernels


@pytest.fixture
def saved(tmp_path):
    paddle.jit.save(
        model := network(), path := str(tmp_path / "net"), [InputSpec([None, 3, 32, 32])]
    )
    return path, calls(model, 1)[0]


def test_a_loaded_layer_is_frozen_at_every_size(saved):
    path, expected = saved
    (model := paddle.jit.load(path)).eval()
    with bridged() as activity:
        for result in calls(model, 4):
            assert_close(result, expected)
        assert_close(calls(model, 1, np.concatenate([X, X]))[0][2:], expected)
    assert "layer" in activity.kernels and activity.segments[0]["variants"] == 2


def test_a_loaded_program_is_frozen_and_sees_a_write_in_its_scope(saved):
    path, expected = saved
    with static_mode(), paddle.static.scope_guard(scope := paddle.static.Scope()):
        executor = paddle.static.Executor()
        program, [name], fetches = paddle.static.load_inference_model(path, executor)
        [bias] = (p for p in program.global_block().all_parameters() if p.shape == [4])
        with bridged() as activity:
            for _ in range(5):
                assert_close(executor.run(program, {name: X}, fetches)[0], expected)
            assert "layer" in activity.kernels
            scope.find_var(bias.name).get_tensor().set(np.ones(4, "float32"), paddle.CPUPlace())
            assert_close(executor.run(program, {name: X}, fetches)[0], expected + 1)


@pytest.mark.parametrize("file", ["memory.max", "memory/memory.limit_in_bytes"])
def test_a_containers_memory_limit_counts(file, tmp_path):
    (tmp_path / "memory").mkdir()
    (tmp_path / file).write_text("123456\n")
    assert limits.allowed_memory(tmp_path) == 123456

"""FLAGS_bridge_precision=bf16 on the CPU."""

from dataclasses import replace

import numpy as np
import paddle
import pytest
from paddle import inference, nn

from paddle_bridge import BridgeWarning, native
from paddle_bridge.backends.cpu.backend import CpuBackend
from paddle_bridge.flags import Settings
from paddle_bridge.ir import DType, WindowGeometry, fused
from paddle_bridge.ir.evaluate import evaluate
from paddle_bridge.passes.pipeline import optimize
from support import dygraph, recordings, serving
from support.graphs import check_in_bfloat16, trace, type_of
from support.models import batch, classifier, small_convnet
from support.programs import bridged

pytestmark = pytest.mark.filterwarnings("ignore:Paddle Bridge. bf16 is slower")
needs_instructions = pytest.mark.skipif(
    not native.load_executor().has_bfloat16(), reason="this CPU has no bf16 instructions"
)


def assert_near_but_not_equal(actual, expected):
    error = np.abs(np.subtract(actual, expected)).max() / np.abs(expected).max()
    assert 1e-5 < error < 2e-2


@needs_instructions
@pytest.mark.parametrize("family", ["test_matmul", "test_convolution"])
def test_kernels_round_their_operands_and_nothing_else(family):
    [path] = (path for path in recordings.OP_TESTS if path.stem == family)
    backend = CpuBackend(Settings(precision="bf16"), 2)
    assert check_in_bfloat16(backend, recordings.of_op_tests(path)) > 10


@pytest.mark.parametrize(("outputs", "groups"), [(16, 1), (3, 1), (6, 2)])
@pytest.mark.parametrize("stride", [1, 2])
def test_rounded_convolutions_sum_in_fp32_however_few_their_outputs(outputs, groups, stride):
    """NumPy evaluates the rewritten graph, so any CPU will do."""
    geometry = WindowGeometry((stride, stride), (1, 1), (1, 1), (1, 1))
    attrs = {"geometry": geometry, "groups": groups}

    def with_gradients(x, weight, dy):
        return (
            fused.conv(x, weight, **attrs),
            fused.conv_input_grad(dy, weight, image=(8, 8), **attrs),
            fused.conv_weight_grad(x, dy, window=(3, 3), **attrs),
        )

    shapes = (2, 8, 8, 8), (outputs, 8 // groups, 3, 3), (2, outputs, 8 // stride, 8 // stride)
    arrays = [serving.normal(*shape) for shape in shapes]
    graph = trace(with_gradients, *map(type_of, arrays))
    narrowed = optimize(graph, replace(CpuBackend(Settings(), 1).options, bfloat16=True))
    rounded = [DType.float32.array(DType.bfloat16.array(x)) for x in arrays]
    for actual, expected in zip(evaluate(narrowed, arrays), evaluate(graph, rounded), strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-4, strict=True)


@needs_instructions
def test_training_follows_fp32_with_weights_in_fp32():
    program = classifier(small_convnet, batch(16, 3, 8, 8))
    stock, session = program.start(), program.start()
    expected = [stock.run()[0] for _ in range(10)]
    with bridged(precision="bf16"):
        assert_near_but_not_equal([session.run()[0] for _ in range(10)], expected)
    assert {weight.dtype.name for weight in session.state().values()} == {"float32"}


@needs_instructions
def test_a_trace_is_differentiated_in_it():
    model, x = dygraph.mlp(), dygraph.tensor(64, 256)
    _, expected = dygraph.differentiated(model, x)
    with bridged(precision="bf16"):
        *_, (_, gradients) = (dygraph.differentiated(model, x) for _ in range(4))
    assert_near_but_not_equal(gradients[0], expected[0])


@needs_instructions
@pytest.mark.parametrize("method", ["enable_mkldnn_bfloat16", "enable_onednn_bfloat16"])
def test_a_config_asks_for_it_for_its_own_predictor(method, tmp_path):
    net, x = serving.residual_net(), serving.normal(2, 3, 9, 9)
    files = serving.save(net, tmp_path, [-1, 3, -1, -1])
    with bridged():
        [expected] = serving.run(serving.create(files), x)
        getattr(config := serving.configured(*files), method)()
        assert_near_but_not_equal(*serving.run(inference.create_predictor(config), x), expected)
        serving.assert_matches(net, serving.create(files), x)


def test_a_cpu_without_the_instructions_says_so_and_stays_in_fp32(tmp_path):
    script = """
        import warnings
        net = residual_net()
        with warnings.catch_warnings(record=True) as given:
            warnings.simplefilter("always")
            predictor = create(save(net, Path(sys.argv[1]), [-1, 3, -1, -1]))
        assert_matches(net, predictor, normal(2, 3, 9, 9))
        print(*(warning.message for warning in given), paddle_bridge.report()["engine_runs"])
    """
    options = {"FLAGS_bridge_precision": "bf16", "ONEDNN_MAX_CPU_ISA": "AVX2"}
    printed = serving.in_new_process(script, tmp_path, **options)
    assert "no bf16 instructions" in printed and printed.split()[-1] == "1"


@needs_instructions
def test_a_cpu_that_is_slower_in_it_says_so(monkeypatch):
    monkeypatch.setattr(native.load_executor(), "is_bfloat16_slow", lambda: True)
    session = classifier(small_convnet, batch(16, 3, 8, 8)).start()
    with pytest.warns(BridgeWarning, match="slower than fp32"), bridged(precision="bf16"):
        session.run()


def test_checking_stays_in_fp32():
    session = classifier(small_convnet, batch(16, 3, 8, 8)).start()
    with pytest.warns(BridgeWarning, match="not used"), bridged(precision="bf16", check=True):
        session.run()


@pytest.mark.parametrize("level", ["O1", "O2"])
def test_a_script_with_amp_gives_paddles_results(level):
    """In dygraph on a CPU, Paddle turns `decorate`, `auto_cast` and the scaler off."""

    def scenario():
        model, x = dygraph.mlp(), dygraph.tensor(64, 256)
        optimizer = paddle.optimizer.Momentum(0.1, parameters=model.parameters())
        model, optimizer = paddle.amp.decorate(model, optimizer, level, "bfloat16")
        scaler = paddle.amp.GradScaler()
        for _ in range(5):
            with paddle.amp.auto_cast(level=level, dtype="bfloat16"):
                loss = nn.functional.cross_entropy(logits := model(x), dygraph.labels(64))
            assert logits.dtype == paddle.float32 and not scaler.is_enable()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.clear_grad()
        return loss, model.parameters()

    activity = dygraph.assert_same_as_paddle(scenario)
    [step] = activity.traces
    differentiated = ["matmul", "add"] * 2 + ["tanh", "cross_entropy_with_softmax", "mean_all"]
    label_mask = ["full", "not_equal", "cast", "multiply"]
    gradients = [f"{op}_grad" for op in differentiated]
    assert sorted(step["ops"]) == sorted(differentiated + label_mask + gradients + ["momentum"] * 4)
    assert step["runs"] == 3  # Paddle's kernels run the first two steps
    assert dygraph.refusals(activity) == {
        "uniform": "there is no translator for it",  # the first weights
        "full": "its tensors are tiny or empty",
        "momentum": "its tensors are tiny or empty",  # the last bias, before the step is compiled
    }


def test_ops_on_bfloat16_tensors_are_offloaded():
    """The casts are those that `auto_cast` would add on a GPU."""

    def scenario():
        narrow = dygraph.tensor(64, 256).abs().astype("bfloat16")
        return (narrow * narrow).astype("float32").tanh()

    activity = dygraph.assert_same_when_compiled(scenario)
    assert set(activity.ran) == {"abs", "cast", "multiply", "tanh"}
    assert not dygraph.refusals(activity)

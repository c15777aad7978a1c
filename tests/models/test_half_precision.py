"""Models in bfloat16 and float16, at every entry point. The oracle is stock Paddle in float32."""

import numpy as np
import paddle
import pytest
from paddle import nn

from paddle_bridge.frontend.eager.host import suspended
from support import dygraph, serving
from support.graphs import HALF_STEPS, assert_close
from support.llama import WORDS, llama
from support.programs import Program, bridged

IDS = np.random.default_rng(0).integers(0, WORDS, (2, 12))
each_half = pytest.mark.parametrize("half", HALF_STEPS)


def floats(tensor):
    return tensor.astype("float32").numpy()


def assert_near(actual, expected, half, steps=2):
    assert_close(actual, expected, steps * HALF_STEPS[half])


def expected_logits(half):
    return llama("float32", half)(paddle.to_tensor(IDS)).numpy()


@each_half
@paddle.no_grad()
def test_decoding_gives_the_same_whether_it_is_compiled_or_not(half):
    def decode():
        caches, steps = [None, None], []
        for tokens in (IDS[:, :4], *np.split(IDS[:, 4:], 8, 1)):
            logits, caches = model.step(paddle.to_tensor(tokens), caches)
            assert {x.dtype for x in (logits, *caches[0])} == {getattr(paddle, half)}
            steps.append(floats(logits))
        return np.concatenate(steps, 1)

    expected, model = expected_logits(half), llama(half)
    with bridged(strict=False) as activity:
        with suspended():
            at_once = decode()
        recorded = decode()
    assert_near(at_once, expected, half)
    assert_near(recorded, at_once, half, steps=1)
    assert {"embedding", "matmul", "concat", "softmax", "silu"} <= set(activity.ran)


def _loss(model):
    logits = model(paddle.to_tensor(IDS[:, :-1]))
    return nn.functional.cross_entropy(logits, paddle.to_tensor(IDS[:, 1:]))


@pytest.mark.parametrize("entry_point", ["dygraph", "to_static"])
def test_gradients(entry_point):
    def differentiated(model):
        model.clear_gradients(set_to_zero=False)
        _loss(model).backward()
        return [floats(p.grad) for p in model.parameters()]

    expected, model = differentiated(llama("float32", "bfloat16")), llama("bfloat16")
    with bridged(strict=False) as activity:
        if entry_point == "to_static":
            model = paddle.jit.to_static(model, full_graph=True)
        for _ in range(4):
            for pair in zip(differentiated(model), expected, strict=True):
                assert_near(*pair, "bfloat16", steps=4)
    assert {"matmul_grad", "embedding_grad"} <= set(activity.ran)
    assert "half_matmul" in activity.kernels


@each_half
def test_a_predictor_and_the_executor(half, tmp_path):
    expected, path = expected_logits(half), str(tmp_path / "llama")
    with bridged() as activity:
        model = llama(half)
        net = serving.Net(lambda ids: model(ids).astype("float32"), model)
        paddle.jit.save(net, path, [paddle.static.InputSpec([-1, 12], "int64")])
        for _ in range(2):  # the second may come from the disk cache
            [served] = serving.run(serving.create([f"{path}.json", f"{path}.pdiparams"]), IDS)
            assert_near(served, expected, half)
        session = Program(lambda: [], {}).start()
        with session.active():
            program, [name], fetches = paddle.static.load_inference_model(path, session.executor)
            assert_near(*session.executor.run(program, {name: IDS}, fetches), expected, half)
    assert {"Predictor", "Executor.run"} <= set(dygraph.entry_points(activity))


def test_paddle_runs_a_call_that_a_segment_declines(checking_nan_inf):
    def build(x):
        return paddle.matmul(x, x, transpose_y=True).tanh()

    x = np.float32([[0.5, 0.25], [-1, 0]])
    with bridged() as activity:
        session = Program(build, {"x": x.astype("bfloat16")}).start()
        feed = {"x": x.astype("bfloat16").view("uint16")}
        [compiled] = session.run(**feed)
        with checking_nan_inf():
            [declined] = session.run(**feed)
    assert activity.engine_runs == 1
    for bits in (compiled, declined):
        np.testing.assert_array_equal(bits.view("bfloat16"), np.tanh(x @ x.T).astype("bfloat16"))


@pytest.mark.parametrize(
    ("name", "has_master"),
    [*((name, True) for name in ("SGD", "Momentum", "AdamW", "RMSProp")), ("Momentum", False)],
)
def test_an_optimizer_adds_up_small_steps_in_its_master_weights(name, has_master):
    def trained(dtype):
        weight = nn.Linear(8, 8, nn.initializer.Constant(1)).to(dtype=dtype).weight
        optimizer = getattr(paddle.optimizer, name)(rate, parameters=[weight])
        optimizer._multi_precision = has_master  # as `paddle.amp.decorate` does
        for _ in range(8):
            (weight * slopes.astype(dtype)).sum().backward()
            optimizer.step()
            optimizer.clear_grad()
        assert weight.dtype == getattr(paddle, dtype)
        return floats(weight), [*optimizer._master_weights.values()]

    rate, slopes = 1e-3 if has_master else 0.1, dygraph.tensor(8, 8).astype("bfloat16")
    expected, _ = trained("float32")
    with bridged(strict=False) as activity, dygraph.ignoring_costs():
        weight, masters = trained("bfloat16")
    assert_near(weight, expected, "bfloat16")
    if has_master:
        assert_close(masters[0].numpy(), expected, 1e-6)
        np.testing.assert_array_equal(weight, floats(masters[0].astype("bfloat16")))
        assert name.lower() in activity.ran


def test_the_check_finds_nothing_wrong():
    model = llama("bfloat16")
    with bridged(strict=False, check=True), paddle.no_grad():
        for _ in range(4):
            floats(model.norm(model.blocks[0].up.weight.T) @ model.blocks[0].gate.weight)


def test_indexing_a_pending_table_does_not_end_the_trace():
    """PaddleNLP casts its table of rotations to the model's type in each layer, and indexes it."""

    def scenario():
        table = dygraph.tensor(6, 9, 32).abs().astype("bfloat16")
        picked = [table[rows], table[2:, rows], table[1, 3:][rows]]
        return picked, table.astype("float32")[:, 1][mask]

    rows, mask = paddle.to_tensor([[3, 0]]), paddle.to_tensor([True, False] * 3)
    activity = dygraph.assert_same_when_compiled(scenario, strict=False)
    assert any({"abs", "index_elementwise_get"} <= set(trace["ops"]) for trace in activity.traces)

"""When traces end, which are compiled, and what the report says of them."""

import gc
import weakref
from unittest import mock

import numpy as np
import paddle
import pytest
from paddle import nn

import paddle_bridge
from paddle_bridge.diagnostics.summary import summary
from paddle_bridge.frontend.eager import compiler, host
from paddle_bridge.ops.registry import TRANSLATORS
from support.dygraph import (
    ConvNet,
    assert_same_as_paddle,
    assert_same_when_compiled,
    differentiated,
    labels,
    mlp,
    refusals,
    tensor,
)
from support.graphs import assert_close
from support.memory import resident_mb
from support.programs import Activity, bridged, with_broken_compiler


def steps(count=5, between=lambda x: x):
    first, second = mlp()[:2], mlp()
    return [
        differentiated(nn.Sequential(first, Apply(between), second), tensor(8, 256, seed=seed))
        for seed in range(count)
    ]


class Apply(nn.Layer):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def test_python_runs_on_every_call():
    def scenario():
        calls = []
        return steps(between=lambda x: calls.append(1) or x * len(calls) ** 0), len(calls)

    assert len(assert_same_as_paddle(scenario).traces) == 1


def test_an_unsupported_op_splits_a_trace_and_loses_nothing_else():
    activity = assert_same_as_paddle(lambda: steps(between=paddle.i0e), strict=False)
    assert {"i0e", "i0e_grad"} <= set(refusals(activity))
    assert activity.offloaded.count("matmul") == activity.offloaded.count("matmul_grad") == 3
    [source] = (
        s
        for cause, s in activity.counted("flushes", "cause", "source")
        if cause.startswith("i0e_grad")
    )
    assert "dygraph.py:" in source


def test_a_denied_op_does_too():
    activity = assert_same_as_paddle(lambda: steps(8), deny="tanh")
    assert refusals(activity)["tanh"] == "denied by FLAGS_bridge_deny"
    assert "tanh_grad" in activity.offloaded
    assert "tanh" not in activity.offloaded


def test_strict_mode_objects_to_an_unsupported_op_in_a_layer_only():
    with bridged():
        steps()
        for _ in range(3):
            paddle.i0e(tensor(8, 256) * 2).numpy()
        with pytest.raises(paddle_bridge.BridgeError, match="i0e cannot be offloaded"):
            steps(1, paddle.i0e)


def test_a_trace_that_never_recurs_is_never_compiled():
    activity, x = Activity(), tensor(256, 256)
    with paddle_bridge.enable():
        for length in range(12, 40):
            y = x
            for _ in range(length):
                y = y.tanh()
            y.numpy()
    offloaded, total = activity.eager_ops
    assert (activity.traces, offloaded, total) == ([], 0, sum(range(12, 40)))


def test_little_work_stays_with_paddle():
    activity = Activity()
    with paddle_bridge.enable():
        for _ in range(8):
            (tensor(4, 5) * 2).numpy()
    assert refusals(activity) == {"scale": "its trace has too little work"}


def test_the_report_counts_each_call():
    model, x = mlp(), tensor(128, 256)
    with bridged() as activity, paddle.no_grad():
        for _ in range(10):
            model(x).numpy()
    assert activity.eager_ops == (8 * 5, 10 * 5)
    report = paddle_bridge.report()
    [entry] = (program for program in report["programs"] if program["entry_point"] == "dygraph")
    assert min(entry[f"{key}_seconds"] for key in ("engine", "paddle", "compile")) > 0
    assert f"of {report['ops_total']:,} ops offloaded" in summary(report)


@pytest.mark.parametrize(
    "off", [paddle_bridge.disable, lambda: paddle.set_flags({"FLAGS_bridge_eager": 0})]
)
@pytest.mark.parametrize("layer", [ConvNet, lambda: nn.LSTM(8, 16, 2, dropout=0.3)])
def test_switching_off_between_forward_and_backward(layer, off):
    def scenario():
        was_on, model = paddle.get_flags(["FLAGS_use_bridge", "FLAGS_bridge_eager"]), layer()
        x = tensor(4, 3, 8, 8) if layer is ConvNet else tensor(4, 5, 8)
        x.stop_gradient = False
        float(paddle.utils.flatten(model(x))[0].sum())
        loss = paddle.utils.flatten(model(x))[0].square().sum()
        off()
        before = Activity()
        loss.backward()
        found = loss.numpy(), x.grad.numpy()
        assert before.eager_ops == (0, 0)
        paddle.set_flags(was_on)
        return found

    assert_same_when_compiled(scenario)


def test_a_model_that_was_built_and_run_before():
    model, x = ConvNet().eval(), tensor(4, 3, 8, 8)
    tied = model.head.weight.detach()
    expected = differentiated(model, x)
    with bridged():
        for _ in range(4):
            actual = differentiated(model, x)
        tied.set_value(tied.numpy() * 0)
        assert_close(model(x).numpy(), np.tile(model.head.bias.numpy(), (4, 1)))
    assert_close(actual[0], expected[0])


def test_what_paddle_lacks_is_one_warning(monkeypatch):
    monkeypatch.setattr(host, "recorder", None)
    monkeypatch.setattr(host, "_is_unavailable", False)
    monkeypatch.setattr(host, "extension", lambda: mock.Mock(install=lambda *_: "a symbol"))
    activity = Activity()
    with pytest.warns(paddle_bridge.BridgeWarning, match="a symbol") as caught:
        for _ in range(2):
            with paddle_bridge.enable():
                steps()
    assert (len(caught), activity.eager_ops) == (1, (0, 0))


def test_a_fault_in_the_compiler_is_one_warning_and_paddles_result():
    paddle.seed(0)
    expected, activity = steps(7), Activity()
    paddle.seed(0)
    with paddle_bridge.enable(), with_broken_compiler():
        np.testing.assert_equal(steps(7), expected)
    assert refusals(activity)["matmul"] == "its trace could not be compiled"


def test_the_check_agrees_with_a_right_translation():
    activity = assert_same_when_compiled(
        lambda: differentiated(ConvNet(), tensor(4, 3, 8, 8)), check=True
    )
    assert refusals(activity)["conv2d"] == "FLAGS_bridge_check gives Paddle's results"


def test_the_check_names_a_wrong_translation(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    assert TRANSLATORS["tanh"].parameters and not TRANSLATORS["tanh"].sizes  # now they are cached
    monkeypatch.setattr(TRANSLATORS["tanh"], "function", lambda x: x)
    with bridged(check=True), pytest.raises(paddle_bridge.BridgeError, match=r"tanh#\d+ disagrees"):
        steps()


def test_checking_for_nan_sees_every_kernel(checking_nan_inf):
    with bridged():
        steps()
        with checking_nan_inf(), pytest.raises(RuntimeError, match="NAN or INF"):
            steps(1, paddle.log)


@pytest.mark.parametrize("keeps_results", [False, True])
def test_a_loop_that_never_reads_is_cut_where_it_repeats(keeps_results):
    model, kept = mlp(), []
    with bridged() as activity, paddle.no_grad():
        for step in range(400):
            if step == 100:
                before = resident_mb()
            out = model(paddle.to_tensor(np.ones((1024, 256), "float32")))
            kept += [out] * keeps_results
        assert resident_mb() - before < 32
    assert len(activity.traces) == 1


def test_a_loop_is_cut_although_its_trace_began_with_a_discarded_model():
    with bridged() as activity, paddle.no_grad():
        for rounds in (2, 6):
            model = mlp()
            for _ in range(rounds):
                model(tensor(1024, 256))
    assert len(activity.traces) == 1


def test_a_long_loop_without_weights_is_bounded():
    def scenario():
        x = tensor(64)
        for _ in range(1500):
            x = (x * 1.5).sin() + 0.1 * x
        return x

    assert_same_as_paddle(scenario)


def test_discarded_models_are_freed_with_their_code(monkeypatch):
    monkeypatch.setattr(compiler, "MAX_STRUCTURES", 1)
    with bridged() as activity:
        for depth in (3, 4, 5, 3):
            model = nn.Sequential(*(nn.Linear(256, 256) for _ in range(depth)))
            for _ in range(4):
                differentiated(model, tensor(8, 256))
            alive = weakref.ref(model)
            del model
            gc.collect()
            assert alive() is None
    assert all(trace["runs"] for trace in activity.traces)


@pytest.mark.parametrize("workers", [0, 2])
def test_model_fit(workers):
    rows = list(zip(tensor(88, 3, 8, 8).numpy(), labels(88).numpy()[:, None], strict=True))

    class Rows(paddle.io.Dataset):
        def __getitem__(self, index):
            image, label = rows[index]
            return (paddle.to_tensor(image) * 2).erf().numpy(), label

        def __len__(self):
            return len(rows)

    def scenario():
        model = paddle.Model(ConvNet())
        optimizer = paddle.optimizer.Momentum(0.05, parameters=model.parameters())
        model.prepare(optimizer, nn.CrossEntropyLoss(), paddle.metric.Accuracy())
        options = {"batch_size": 16, "verbose": 0, "num_workers": workers}
        model.fit(Rows(), epochs=2, shuffle=False, **options)
        return model.evaluate(Rows(), **options), model.network.state_dict()

    activity = assert_same_as_paddle(scenario)
    assert {"conv2d_grad", "momentum"} <= set(activity.offloaded)
    assert "erf" not in activity.counted("fallbacks", "op")

"""Models with ops that the engine lacks."""

import numpy as np
import paddle
import pytest
from paddle import inference, nn

import paddle_bridge
from support.programs import Activity, bridged, with_broken_compiler
from support.serving import (
    Net,
    assert_matches,
    batch_norm,
    configured,
    create,
    in_new_process,
    normal,
    run,
    save,
)

X = normal(2, 3, 16, 16)


def test_an_unsupported_op_runs_between_segments(tmp_path):
    first, slopes, second = nn.Conv2D(3, 32, 3), nn.PReLU(32), nn.Conv2D(32, 4, 1)
    net = Net(lambda x: second(paddle.i0(slopes(first(x).tanh()))) * 2, first, slopes, second)
    files = save(net, tmp_path, [-1, 3, -1, -1])
    with bridged(strict=False, deny=["prelu", "i0"]) as activity:
        predictor = create(files)
        assert_matches(net, predictor, X)
        assert_matches(net, predictor.clone(), normal(1, 3, 5, 9))
    assert [op for op, _ in activity.fallbacks] == ["prelu", "i0"]
    assert len(activity.segments) == 2


@pytest.mark.parametrize("flag", ["FLAGS_use_onednn=1", "FLAGS_enable_pir_api=0"])
def test_paddles_own_flags_change_nothing(flag, tmp_path):
    first, second = nn.Conv2D(3, 14, 3), nn.Conv2D(14, 4, 1)
    net = Net(lambda x: second(first(x).tanh().transpose([0, 2, 3, 1])).tanh(), first, second)
    files = save(net, tmp_path, [-1, 3, -1, -1])
    np.save(tmp_path / "expected", net(paddle.to_tensor(X)).numpy())
    script = """
        [result] = run(create(sys.argv[1:3]), normal(2, 3, 16, 16))
        np.testing.assert_allclose(result, np.load(sys.argv[3]), atol=1e-5)
        print(paddle_bridge.report()["engine_runs"])
    """
    settings = {"FLAGS_bridge_deny": "transpose", **dict([flag.split("=")])}
    assert in_new_process(script, *files, tmp_path / "expected.npy", **settings).split()[-1] == "2"


def test_tiny_clusters_between_unsupported_ops_stay_with_paddle(tmp_path):
    linear = nn.Linear(4, 4)

    def forward(x):
        x = linear(x).tanh()
        for _ in range(25):
            x = paddle.sin(x).abs()
        return x

    net = Net(forward, linear)
    files = save(net, tmp_path, [2, 4])
    with bridged(strict=False, deny=["sin"]) as activity:
        assert_matches(net, create(files), normal(2, 4))
    assert len(activity.segments) == 1


def handed_back(net, config, **options):
    """The reasons in the report."""
    activity = Activity()
    with paddle_bridge.enable(**options):
        assert_matches(net, inference.create_predictor(config), X)
    assert activity.engine_runs == 0 and not activity.offloaded
    return " ".join(reason for _, reason in activity.fallbacks)


def test_a_model_goes_back_if_paddle_would_lose_onednn(net, files):
    assert "handed back for its conv2d" in handed_back(net, configured(*files), deny=["conv2d"])


def test_a_model_goes_back_if_paddle_would_quantise(tmp_path):
    conv, op = nn.Conv2D(3, 4, 1), "fake_quantize_dequantize_abs_max"
    net = Net(lambda x: conv(getattr(paddle._C_ops, op)(x, 8, 1)[0]), conv)
    assert "quantised" in handed_back(net, configured(*save(net, tmp_path, X.shape)), deny=[op])


def test_a_fault_in_the_compiler_is_a_warning(net, files, monkeypatch):
    monkeypatch.setattr("paddle_bridge.backends.backend.lower", lambda *_: 1 / 0)
    with pytest.warns(paddle_bridge.BridgeWarning, match="Paddle runs it"):
        assert "failed" in handed_back(net, configured(*files))


def test_control_flow(tmp_path):
    linear = nn.Linear(4, 4)

    def forward(x):
        y = linear(x).tanh()
        return paddle.static.nn.cond(x.sum() > 0, lambda: y * 2, lambda: y - linear.bias)

    net = Net(forward, linear)
    files = save(net, tmp_path, [-1, 4])
    with bridged(strict=False):
        predictor = create(files)
        for sign in (1, -1):
            assert_matches(net, predictor, sign * np.abs(normal(3, 4)))


@pytest.mark.parametrize("is_cached", [False, True])
def test_after_a_late_fault_paddles_ops_serve_the_sizes_that_have_no_plan(
    is_cached, tmp_path, cache_folder
):
    conv, norm = nn.Conv2D(3, 8, 3), batch_norm(8)
    net = Net(lambda x, other: norm(conv(x + other)).tanh(), conv, norm)
    files = save(net, tmp_path, *[[-1, 3, 16, 16]] * 2)
    with bridged(strict=False) as activity:
        predictor = [create(files) for _ in range(1 + is_cached)][-1]
        with with_broken_compiler():
            for served in (predictor, predictor.clone()):
                assert_matches(net, served, X, X[:1])
                assert_matches(net, served, X, X)
    assert activity.engine_runs == 2


def test_check_nan_inf_sees_every_op(tmp_path, checking_nan_inf):
    linear = nn.Linear(4, 4)
    net = Net(lambda x: linear(nn.functional.relu(x.log())), linear)
    with bridged():
        predictor, x = create(save(net, tmp_path, [-1, 4])), -np.ones((2, 4), "float32")
        assert_matches(net, predictor, x)
        with checking_nan_inf(), pytest.raises(Exception, match="NAN or INF"):
            run(predictor, x)


def test_parameters_are_as_they_were_stored_and_not_as_they_were_declared(tmp_path):
    """Paddle's own quantiser stores scales of shape [1, n] that it declares as [n]."""

    def scaled(folder, shape):
        with paddle.utils.unique_name.guard():
            net = Net(lambda x: (x * net.gain).tanh())
            net.gain = net.create_parameter(shape, default_initializer=nn.initializer.Normal())
            return net, save(net, tmp_path / folder, [-1, 4])

    (_, (program, _)), (net, (_, parameters)) = scaled("declared", [4]), scaled("stored", [1, 4])
    with bridged():
        assert_matches(net, create([program, parameters]), normal(3, 4))

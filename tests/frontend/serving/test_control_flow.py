"""The bodies of a served model's `if` and `while`."""

import contextlib
from unittest import mock

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.static.nn import cond, while_loop

import paddle_bridge
from support.programs import Activity, bridged
from support.serving import (
    Net,
    assert_matches,
    batch_norm,
    create,
    in_new_process,
    normal,
    run,
    save,
)


def decoder():
    """A loop around a branch, with layers before, in and after both."""
    first, cell, up, down, last = layers = [nn.Linear(80, 80) for _ in range(5)]

    def step(i, state):
        state = cell(state).tanh()
        state = cond(i % 2 == 0, lambda: up(state).tanh() * 2, lambda: down(state).tanh() - 1)
        return i + 1, nn.functional.relu(cell(state)) + state

    def forward(x):
        start = paddle.zeros([], "int64"), first(x).tanh()
        _, state = while_loop(lambda i, _: i < paddle.shape(x)[0], step, start)
        return last(state).tanh()

    return Net(forward, *layers)


@pytest.fixture(scope="module")
def looping(tmp_path_factory):
    net = decoder()
    return net, save(net, tmp_path_factory.mktemp("decoder"), [-1, 80])


@pytest.mark.parametrize("deny", [[], ["remainder"]])
def test_bodies_run_in_the_engine_with_constant_weights(looping, cache_folder, deny):
    net, files = looping
    with bridged(strict=not deny, deny=deny) as activity:
        predictor = create(files)
        with mock.patch("paddle_bridge.frontend.serving.served_model._compile", None):
            from_disk = create(files)
        for each, rows in [(predictor, 3), (predictor, 1), (predictor.clone(), 6), (from_disk, 4)]:
            assert_matches(net, each, normal(rows, 80))
    assert not {"matmul", "tanh"} & {op for op, _ in activity.fallbacks}
    assert activity.kernels.count("layer") == 2 * 6


def test_checking_reaches_into_bodies(looping):
    net, files = looping
    with bridged(strict=False, check=True) as activity:
        assert_matches(net, create(files), normal(3, 80))
    assert activity.kernels.count("layer") == 6


def test_batch_norm_is_folded_in_a_branch(tmp_path):
    conv, norm = nn.Conv2D(3, 16, 3), batch_norm(16)

    def forward(x):
        return cond(x.sum() > 0, lambda: norm(conv(x)), lambda: x.tile([1, 16, 1, 1])[:, :16])

    net = Net(forward, conv, norm)
    files = save(net, tmp_path, [-1, 3, -1, -1])
    with bridged(strict=False) as activity:
        predictor = create(files)
        for sign in (1, -1):
            assert_matches(net, predictor, sign * np.abs(normal(2, 3, 9, 9)))
    kernels = (kernel for segment in activity.segments for kernel in segment["kernels"])
    assert any("batch_norm" in str(k["ops"]) for k in kernels if k["kernel"] == "layer")


def test_a_weight_that_a_body_overwrites_is_not_frozen(tmp_path):
    """Against NumPy, as Paddle's own Predictor folds the update away."""
    linear = nn.Linear(80, 80)

    def step(i, x):
        return i + 1, (x @ paddle._C_ops.scale_(linear.weight, 0.9, 0.0, True)).tanh()

    def forward(x):
        return linear(while_loop(lambda i, _: i < 2, step, [paddle.zeros([], "int64"), x])[1])

    files, weight = save(Net(forward, linear), tmp_path, [-1, 80]), linear.weight.numpy()
    with bridged(strict=False):
        predictor = create(files)
        for _ in range(3):
            x = state = normal(3, 80)
            for _ in range(2):
                state = np.tanh(state @ (weight := weight * 0.9))
            np.testing.assert_allclose(*run(predictor, x), state @ weight, atol=1e-5)


def test_a_weight_may_be_a_branchs_result(tmp_path):
    linear = nn.Linear(80, 80, bias_attr=nn.initializer.Normal())

    def forward(x):
        return linear(x + cond(x.sum() > 0, lambda: linear.bias, lambda: linear(x).mean(0)))

    net = Net(forward, linear)
    with bridged(strict=False):
        predictor = create(save(net, tmp_path, [-1, 80]))
        for sign in (1, -1, 1):
            assert_matches(net, predictor, sign * np.abs(normal(3, 80)))


def test_a_heavy_fallback_in_a_body_hands_the_model_back(tmp_path):
    linear, conv = nn.Linear(9, 9), nn.Conv2D(3, 3, 1)

    def forward(x):
        y = linear(x).tanh()
        return cond(x.sum() > 0, lambda: conv(y), lambda: y * 2)

    net = Net(forward, linear, conv)
    files = save(net, tmp_path, [-1, 3, 9, 9])
    activity = Activity()
    with paddle_bridge.enable(deny=["conv2d"]):
        assert_matches(net, create(files), np.abs(normal(2, 3, 9, 9)))
    assert activity.engine_runs == 0
    assert all("for its conv2d" in why or "inside" in why for _, why in activity.fallbacks)


def test_a_value_that_is_used_outside_its_loop_hands_the_model_back(tmp_path):
    """Paddle exports such a program without complaint. Rewriting it would abort the process."""
    linear = nn.Linear(80, 80)

    def forward(x):
        leaked = []

        def step(i, y):
            leaked.append(linear(y))
            return i + 1, leaked[0].tanh()

        _, y = while_loop(lambda i, _: i < 2, step, [paddle.zeros([], "int64"), x])
        return y + leaked[0]

    files, activity = save(Net(forward, linear), tmp_path, [-1, 80]), Activity()
    with paddle_bridge.enable(), contextlib.suppress(ValueError, RuntimeError):  # Paddle's refusal
        create(files)
    assert "used outside its block" in dict(activity.fallbacks)["create_predictor"]


def test_a_loop_in_the_old_format(tmp_path):
    script = """
        from paddle import static
        from paddle.nn.functional import relu
        from paddle.static.nn import cond

        paddle.enable_static()
        paddle.logical_not = lambda x: x.astype("int32") < 1  # Paddle's own no longer works here
        x, steps = static.data("x", [-1, 80]), paddle.full([1], 4, "int64")
        cell, last = nn.Linear(80, 80), nn.Linear(80, 5)

        def step(i, state, history):
            state = relu(cell(state)) + x
            state = cond(paddle.mean(state) > 0.2, lambda: relu(cell(state)), lambda: state * 2)
            return i + 1, state, paddle.tensor.array_write(relu(last(state)), i, history)

        start = [paddle.zeros([1], "int64"), relu(cell(x)), paddle.tensor.create_array("float32")]
        _, state, history = static.nn.while_loop(lambda i, *_: i < steps, step, start)
        outputs = [last(state), paddle.tensor.array_read(history, steps - 2)]
        executor = static.Executor()
        executor.run(static.default_startup_program())
        static.save_inference_model(sys.argv[1], [x], outputs, executor)
    """
    stem = tmp_path / "old"
    in_new_process(script, stem, FLAGS_use_bridge="0", FLAGS_enable_pir_api="0")
    files = stem.with_suffix(".pdmodel"), stem.with_suffix(".pdiparams")
    stock = create(files, onednn=False)
    with bridged() as activity:
        predictor = create(files)
        for x in (normal(3, 80), -normal(3, 80), normal(7, 80)):
            for got, wanted in zip(run(predictor, x), run(stock, x), strict=True):
                np.testing.assert_allclose(got, wanted, atol=1e-5)
    assert activity.kernels.count("layer") == 5

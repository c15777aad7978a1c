"""Loss scaling, and `paddle.amp` in static programs, where it takes effect even on a CPU."""

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.static.amp.amp_nn import check_finite_and_unscale, update_loss_scaling

import paddle_bridge
from support.graphs import assert_close
from support.programs import Program, bridged

RNG = np.random.default_rng(0)
BATCH = {"x": RNG.standard_normal((32, 16), "float32"), "y": RNG.integers(0, 4, (32, 1))}


def training(optimizer, level, dtype):
    def build(x, y):
        model = nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 4))
        plain = getattr(paddle.optimizer, optimizer)(0.01, parameters=model.parameters())
        model, mixed = paddle.amp.decorate(model, plain, level, dtype)
        scaler = paddle.amp.GradScaler(init_loss_scaling=2.0**20, incr_every_n_steps=2)
        with paddle.amp.auto_cast(level=level, dtype=dtype):
            loss = nn.functional.cross_entropy(model(x), y)
        scaler.minimize(mixed, scaler.scale(loss))
        return loss.astype("float32")

    with paddle.utils.unique_name.guard():
        return Program(build, BATCH)


def history(program):
    session = program.start()
    losses = np.float32([session.run()[0] for _ in range(10)])
    return losses, [value for name, value in session.state().items() if "scaling" in name]


@pytest.mark.covers("memcpy")
def test_an_overflow_skips_adams_step():
    with bridged():
        losses, _ = history(training("Adam", "O1", "float16"))
    assert losses[0] == losses[1] > losses[-1]


@pytest.mark.parametrize(
    "setup",
    [("AdamW", "O2", "float16"), ("SGD", "O1", "float16"), ("Momentum", "O2", "bfloat16")],
    ids=" ".join,
)
def test_a_whole_step_is_offloaded_with_its_meaning(setup):
    """Stock Paddle lacks kernels for it, so the oracle is Paddle with the supplied ones."""
    with paddle_bridge.enable():
        program = training(*setup)
    with paddle_bridge.enable(deny=",".join(op.name() for op in program.main.global_block().ops)):
        expected, expected_scale = history(program)
    with bridged():
        losses, scale = history(program)
    assert_close(losses, expected, 2e-3)
    assert scale == expected_scale and losses[-1] < losses[0]


@pytest.mark.covers("check_finite_and_unscale_", "update_loss_scaling_")
@pytest.mark.parametrize("stops", [False, True])
@pytest.mark.parametrize("start", [1.5, 3e38])
def test_loss_scaling_is_paddles(start, stops):
    def state(name, value, dtype):
        first = nn.initializer.Constant(value)
        return paddle.pir.core.create_persistable_value(dtype, [1], name=name, initializer=first)

    def build(*gradients):
        scale, counts = state("scale", start, "float32"), [state(name, 0, "int32") for name in "gh"]
        copies = [gradient * 2 for gradient in gradients]
        copies, found = check_finite_and_unscale(copies, scale)
        unscaled = [each.clone() for each in copies]
        update_loss_scaling(copies, found, scale, *counts, 2, 2, 2.0, 0.25, stops)
        return [*unscaled, *copies, found, scale, *counts]

    def steps(session):
        values = [1, 2, 3, np.inf, np.nan, 1, -np.inf, 2, 3, np.inf, np.inf]
        return [x for n in values for x in session.run(b=np.float32([1e30, n]))]

    program = Program(build, {name: np.float32([1e30, -2e30]) for name in "abc"})
    expected = steps(program.start())
    with bridged():
        for pair in zip(steps(program.start()), expected, strict=True):
            assert_close(*pair)

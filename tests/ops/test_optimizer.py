import numpy as np
import paddle
import pytest
from paddle import nn, optimizer, regularizer

from support.graphs import assert_close, check_graph
from support.programs import Program, bridged, recorded_calls

OPTIMIZERS = {
    "sgd": lambda: optimizer.SGD(0.1),
    "sgd with L1 decay": lambda: optimizer.SGD(0.1, weight_decay=regularizer.L1Decay(0.1)),
    "sgd with a schedule": lambda: optimizer.SGD(optimizer.lr.StepDecay(0.1, 2)),
    "momentum": lambda: optimizer.Momentum(0.1),
    "momentum nesterov with decay": lambda: optimizer.Momentum(0.1, 0.8, None, True, 0.1),
    "adam": lambda: optimizer.Adam(0.1),
    "adam amsgrad with decay": lambda: optimizer.Adam(0.1, weight_decay=0.1, amsgrad=True),
    "adamw": lambda: optimizer.AdamW(optimizer.lr.CosineAnnealingDecay(0.1, 5), weight_decay=0.1),
    "rmsprop": lambda: optimizer.RMSProp(0.01),
    "rmsprop centered with momentum": lambda: optimizer.RMSProp(0.01, momentum=0.9, centered=True),
    "adagrad": lambda: optimizer.Adagrad(0.1, initial_accumulator_value=0.1),
    "adadelta": lambda: optimizer.Adadelta(0.5),
    "adamax": lambda: optimizer.Adamax(0.1),
    "lamb": lambda: optimizer.Lamb(0.1),
    "lamb without decay": lambda: optimizer.Lamb(0.1, 0.0),
    "clip_by_norm": lambda: optimizer.SGD(0.1, grad_clip=nn.ClipGradByNorm(1)),
    "squared_l2_norm for the global norm": lambda: optimizer.SGD(
        0.1, grad_clip=nn.ClipGradByGlobalNorm(2)
    ),
}


def regression(make_optimizer):
    def build(x):
        error = paddle.nn.Linear(20, 3)(x) - 1
        loss = (error * error).mean()
        make_optimizer().minimize(loss)
        return loss

    return Program(build, {"x": np.random.default_rng(0).standard_normal((8, 20), "float32")})


def train(program):
    session = program.start()
    if schedule := getattr(program.main, "lr_scheduler", None):
        schedule.step(0)
    for _ in range(5):
        session.run()
        if schedule:
            schedule.step()
    return session.state()


@pytest.mark.parametrize(
    "label", [pytest.param(x, marks=pytest.mark.covers(x.split()[0])) for x in OPTIMIZERS]
)
def test_state_follows_stock_paddle(label):
    program = regression(OPTIMIZERS[label])
    expected = train(program)
    with bridged():
        actual = train(program)
    assert len(expected) >= 3
    for name, value in expected.items():
        assert_close(actual[name], value, what=name)
    with recorded_calls() as calls, bridged():
        train(program)
    check_graph(*calls[-1])

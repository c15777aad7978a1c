"""Runs the named scripts in turn, each in a forked process, as Paddle logs much only once.

A script's output goes to NAME.out and NAME.err, and the engine's count of runs to NAME.runs.
"""

import os
import sys
from pathlib import Path

import numpy as np
import paddle
from paddle import inference, nn

X = np.ones((600, 64), "float32")


def network(activation=nn.ReLU):
    return nn.Sequential(nn.Linear(64, 64), activation())


def train(net):
    optimizer = paddle.optimizer.SGD(0.1, net.parameters())
    for _ in range(4):
        net(paddle.to_tensor(X)).mean().backward()
        optimizer.step()


def dygraph():
    train(network())


def to_static():
    train(paddle.jit.to_static(network(), full_graph=True))


def to_static_with_a_fallback():
    train(paddle.jit.to_static(network(nn.Tanh), full_graph=True))


def sot():
    train(paddle.jit.to_static(network()))


def executor():
    """Needs an engine op that has state, and then one of another type."""
    paddle.enable_static()
    loss = network()(paddle.static.data("x", [-1, 64])).mean()
    paddle.optimizer.SGD(0.1).minimize(loss)
    run = paddle.static.Executor().run
    run(paddle.static.default_startup_program())
    run(feed={"x": X}, fetch_list=[loss])
    run(feed={"x": X})


def no_operands():
    paddle.enable_static()
    paddle.static.Executor().run(fetch_list=[nn.functional.relu(paddle.uniform([9]))])


def old_ir():
    with paddle.pir_utils.OldIrGuard():
        executor()


def save():
    paddle.jit.save(network(), "model", [paddle.static.InputSpec([-1, 64], name="x")])


def jit_load():
    save()
    net = paddle.jit.load("model")
    train(net)
    net.eval()
    with paddle.no_grad():
        net(paddle.to_tensor(X))


def predictor():
    """Ends with a call that the engine declines, and a warning that must not be lost."""
    save()
    served = inference.create_predictor(inference.Config("model.json", "model.pdiparams"))
    for rows in (X, X[:0]):
        served.get_input_handle("x").copy_from_cpu(rows)
        served.run()
    with paddle.static.program_guard(paddle.static.Program()), paddle.pir_utils.IrGuard():
        paddle.zeros([1])


def predictor_after_training():
    to_static()
    predictor()


for name in sys.argv[1:]:
    if not (child := os.fork()):
        for stream, suffix in ((1, "out"), (2, "err")):
            os.dup2(os.open(f"{name}.{suffix}", os.O_WRONLY | os.O_CREAT), stream)
        globals()[name]()
        bridge = sys.modules.get("paddle_bridge")
        Path(f"{name}.runs").write_text(str(bridge.report()["engine_runs"] if bridge else 0))
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0, Path(f"{name}.err").read_text()

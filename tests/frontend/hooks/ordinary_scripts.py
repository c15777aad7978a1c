"""Runs the named scripts in turn, each in a forked process, as Paddle logs much only once.

A script's output goes to NAME.out and NAME.err, and the engine's count of runs to NAME.runs.
"""

import importlib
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
    """Trains one function that the engine runs whole, and one with a fallback."""
    for activation in (nn.ReLU, nn.Tanh):
        train(paddle.jit.to_static(network(activation), full_graph=True))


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


def old_ir():
    with paddle.pir_utils.OldIrGuard():
        executor()


def predictor():
    """Ends with a call that the engine declines, and a warning that must not be lost."""
    paddle.jit.save(network(), "model", [paddle.static.InputSpec([-1, 64], name="x")])
    train(paddle.jit.load("model"))
    served = inference.create_predictor(inference.Config("model.json", "model.pdiparams"))
    for rows in (X, X[:0]):
        served.get_input_handle("x").copy_from_cpu(rows)
        served.run()
    paddle.enable_static()
    paddle.mean(paddle.ones([1]), out=paddle.ones([]))


class Mean(nn.Linear):
    def forward(self, x):
        return super().forward(x).mean()


def explain():
    """Traces a layer that the script itself only calls."""
    (layer := Mean(64, 64))(x := paddle.to_tensor(X))
    if bridge:
        bridge.explain(layer, x, show=False)


if bridge := sys.modules.get("paddle_bridge"):  # or each child would import the compiler
    for module in ("frontend.programs.offload", "backends.cpu.backend", "codegen.llvm.compiler"):
        importlib.import_module(f"paddle_bridge.{module}")

for name in sys.argv[1:]:
    if not (child := os.fork()):
        for stream, suffix in ((1, "out"), (2, "err")):
            os.dup2(os.open(f"{name}.{suffix}", os.O_WRONLY | os.O_CREAT), stream)
        globals()[name]()
        print("done", flush=True)
        print("done", file=sys.stderr)
        Path(f"{name}.runs").write_text(str(bridge.report()["engine_runs"] if bridge else 0))
        sys.exit()
    assert os.waitpid(child, 0)[1] == 0, Path(f"{name}.err").read_text()

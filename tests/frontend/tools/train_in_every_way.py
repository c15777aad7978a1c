"""Trains in each of Paddle's ways with no seed, and writes down the losses that it knows."""

import json
import os
import random
import sys
import weakref
from pathlib import Path

SWITCH = "FLAGS_use_bridge"
side = os.environ[SWITCH]
os.environ[SWITCH] = "1" if side == "0" else "0"

import numpy as np  # noqa: E402
import paddle  # noqa: E402
from paddle import nn  # noqa: E402
from paddle.distributed.fleet.utils import recompute  # noqa: E402

assert os.environ[SWITCH] == side and ("paddle_bridge" in sys.modules) == (side == "1")
paddle.set_flags({SWITCH: True, "FLAGS_bridge_cache_mb": 64})

import paddle_bridge  # noqa: E402

known = []


def network():
    return nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Dropout(0.1), nn.Linear(8, 1))


def batch():
    shift = random.random() + random.Random().random() + hash("text") % 7 / 7 + np.random.rand()
    return (np.random.default_rng().random((4, 8)) + shift).astype("float32")


def without_an_optimizer():
    """Takes 2 steps."""
    weight = paddle.rand([8])
    weight.stop_gradient = False
    paddle.grad(loss := (weight * weight).sum(), weight)
    known.append(loss.detach())
    (terms := weight * weight).backward()
    known.append(terms.detach().mean())


class Holding(paddle.autograd.PyLayer):
    @staticmethod
    def forward(context, x, held):
        context.held = held
        return x * 1

    @staticmethod
    def backward(context, gradient):
        return gradient


def accumulating():
    """Takes 6 steps of two losses each, and reads none."""
    model, scaler = network(), paddle.amp.GradScaler()
    optimizer = paddle.optimizer.AdamW(parameters=model.parameters())
    for _ in range(6):
        for _ in range(2):
            x, held = paddle.to_tensor(batch(), stop_gradient=False), set()
            loss = Holding.apply(recompute(model, x), held).square().mean()
            scaler.scale(loss).backward(retain_graph=True)
            known.append(loss.detach())
            reference = weakref.ref(held)
            del loss, held
            assert reference() is None, "the graph is kept alive"
        scaler.step(optimizer)
        optimizer.clear_grad()
    flushes = (f for p in paddle_bridge.report()["programs"] for f in p["flushes"])
    assert "a result is read" not in {flush["cause"] for flush in flushes}


def translated():
    """Takes 1 step, all inside `to_static`."""
    model = nn.Linear(8, 1)
    optimizer = paddle.optimizer.SGD(parameters=model.parameters())

    @paddle.jit.to_static
    def step(x):
        loss = model(x).mean()
        loss.backward()
        optimizer.step()
        return loss

    known.append(step(paddle.to_tensor(batch())))


def static():
    """Takes 3 steps, of which the first does not fetch its loss."""
    paddle.enable_static()
    y = nn.Linear(8, 1)(paddle.static.data("x", [4, 8]))
    paddle.optimizer.SGD(0.0).minimize(loss := y.mean())
    executor, feed = paddle.static.Executor(), {"x": batch()}
    executor.run(paddle.static.default_startup_program())
    assert executor.run(feed=feed) == []
    [outputs] = executor.run(None, feed, [y])
    known.extend([outputs.mean(), outputs.mean(), *executor.run(feed=feed, fetch_list=loss)])
    paddle.disable_static()


def scaled():
    """Takes 2 steps, whose loss is not the one that is differentiated."""
    paddle.enable_static()
    with paddle.static.program_guard(paddle.static.Program(), paddle.static.Program()):
        model = nn.Linear(8, 1)
        optimizer = paddle.optimizer.SGD(parameters=model.parameters())
        model, optimizer = paddle.amp.decorate(model, optimizer, "O1")
        scaler = paddle.amp.GradScaler(init_loss_scaling=1024)
        # Stock Paddle has no float16 kernels for these.
        with paddle.amp.auto_cast(custom_black_list={"matmul", "matmul_v2", "linear_v2"}):
            loss = model(paddle.static.data("x", [4, 8])).mean()
        scaler.minimize(optimizer, scaler.scale(loss))
        executor = paddle.static.Executor()
        executor.run(paddle.static.default_startup_program())
        for _ in range(2):
            known.extend(executor.run(feed={"x": batch()}, fetch_list=[loss]))
    paddle.disable_static()


class Noise(paddle.io.Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        return batch()[0], np.float32([random.random()])


def for_ever():
    model = paddle.Model(network())
    model.prepare(paddle.optimizer.SGD(parameters=model.parameters()), nn.MSELoss())
    model.fit(Noise(), batch_size=4, epochs=10**9, num_workers=2, verbose=0)


if __name__ == "__main__":
    paddle_bridge.enable()
    for way in (without_an_optimizer, accumulating, translated, static, scaled):
        way()
    Path(f"known{side}.json").write_text(json.dumps([float(loss) for loss in known]))
    for_ever()

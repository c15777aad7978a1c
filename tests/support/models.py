"""Builds small training programs."""

import numpy as np
import paddle
from paddle import nn

from .programs import Program


def batch(*shape, classes=10, seed=0):
    rng = np.random.default_rng(seed)
    return {"x": rng.standard_normal(shape, "float32"), "y": rng.integers(0, classes, shape[0])}


def classifier(make_model, feed, make_optimizer=lambda: paddle.optimizer.Momentum(0.01)):
    """Fetches the loss and the accuracy. The batch size is left open."""

    def build(x, y):
        logits = make_model()(x)
        loss = nn.functional.cross_entropy(logits, y)
        accuracy = paddle.static.accuracy(logits, y.unsqueeze(1))
        make_optimizer().minimize(loss)
        return loss, accuracy

    return Program(build, feed, dynamic=True)


def small_convnet():
    """Returns a net for `batch(n, 3, 8, 8)` that has both weights and running statistics."""
    return nn.Sequential(
        nn.Conv2D(3, 8, 3, bias_attr=False), nn.BatchNorm2D(8), nn.ReLU(), nn.MaxPool2D(2),
        nn.Flatten(), nn.Linear(72, 10),
    )  # fmt: skip

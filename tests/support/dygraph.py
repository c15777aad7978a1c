"""Runs one dygraph scenario with the bridge off and on, and compares all that it returns."""

import numpy as np
import paddle
from paddle import nn

from .programs import bridged


def tensor(*shape, seed=0, stop_gradient=True):
    values = np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)
    return paddle.to_tensor(values, stop_gradient=stop_gradient)


def labels(count, seed=0):
    return paddle.to_tensor(np.random.default_rng(seed).integers(0, 4, count))


def mlp():
    """Just large enough to be worth capturing, whole and layer by layer."""
    return nn.Sequential(nn.Linear(256, 256), nn.Tanh(), nn.Linear(256, 4))


class ConvNet(nn.Layer):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2D(3, 8, 3, padding=1, bias_attr=False)
        self.norm = nn.BatchNorm2D(8)
        self.conv = nn.Conv2D(8, 8, 3, padding=1)
        self.pool = nn.AdaptiveAvgPool2D(1)
        self.head = nn.Linear(8, 4)

    def forward(self, x):
        x = nn.functional.relu(self.norm(self.stem(x)))
        return self.head(self.pool(x + paddle.tanh(self.conv(x))).flatten(1))


def gradients(model):
    """Takes them, too, so that the next pass starts from none."""
    found = [None if p.grad is None else p.grad.numpy() for p in model.parameters()]
    for parameter in model.parameters():
        parameter.clear_gradient(False)
    return found


def differentiated(model, *args, **kwargs):
    out = model(*args, **kwargs)
    (out * out).mean().backward()
    return out.numpy(), gradients(model)


def _outcome(scenario):
    paddle.seed(0)
    with paddle.utils.unique_name.guard():
        leaves = paddle.utils.flatten(scenario())
    return [leaf.numpy() if isinstance(leaf, paddle.Tensor) else leaf for leaf in leaves]


def assert_same_as_paddle(scenario, **options):
    """Returns what the bridge did, and fails if that was nothing."""
    expected = _outcome(scenario)
    with bridged(**options) as activity:
        actual = _outcome(scenario)
    for position, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        if isinstance(theirs, np.ndarray | float):
            tolerance = 1e-4 * np.abs(theirs).max(initial=1e-2)
            np.testing.assert_allclose(ours, theirs, 1e-4, tolerance, err_msg=f"item {position}")
        else:
            assert type(ours) is type(theirs) and ours == theirs, f"item {position}"
    return activity


def entry_points(activity):
    """Of the programs that were compiled."""
    return [program["entry_point"] for program in activity.programs if program["segments"]]


def reasons(activity):
    return "\n".join(f"{op}: {reason}" for op, reason in activity.fallbacks)

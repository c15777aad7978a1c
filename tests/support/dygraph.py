"""Runs one dygraph scenario with the bridge off and on, and compares all that it returns."""

import contextlib
import re

import numpy as np
import paddle
from paddle import nn

from paddle_bridge.frontend.eager import host

from .programs import bridged


def tensor(*shape, seed=0, stop_gradient=True):
    values = np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)
    return paddle.to_tensor(values, stop_gradient=stop_gradient)


def labels(count, seed=0):
    return paddle.to_tensor(np.random.default_rng(seed).integers(0, 4, count))


def mlp():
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
    """Returns the gradients and clears them, so that the next pass starts from none."""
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


def assert_same_as_paddle(scenario, rounds=1, **options):
    """Returns what the bridge did, and fails if that was nothing."""
    expected = _outcome(scenario)
    with bridged(**options) as activity:
        outcomes = [_outcome(scenario) for _ in range(rounds)]
    for round_, actual in enumerate(outcomes):
        for position, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
            _assert_same(ours, theirs, f"round {round_}, item {position}")
    return activity


def _assert_same(ours, theirs, label):
    if isinstance(theirs, np.ndarray | float):
        ours, theirs = np.asarray(ours), np.asarray(theirs)
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), label
        if theirs.dtype.kind != "f":
            return np.testing.assert_array_equal(ours, theirs, label)
        tolerance = 1e-4 * np.abs(theirs[np.isfinite(theirs)]).max(initial=1e-2)
        np.testing.assert_allclose(ours, theirs, 1e-4, tolerance, err_msg=label)
    else:
        assert type(ours) is type(theirs) and ours == theirs, label


@contextlib.contextmanager
def ignoring_costs():
    """Makes the bridge record and compile even the smallest work."""
    host.extension().ignore_costs(True)
    try:
        yield
    finally:
        host.extension().ignore_costs(False)


def assert_same_when_compiled(scenario, **options):
    """A scenario runs at once, is replayed, is compiled, and then runs from the cache."""
    with ignoring_costs():
        return assert_same_as_paddle(scenario, rounds=4, **options)


def refusals(activity):
    """Returns the eager calls that stayed with Paddle for any reason but their being new."""
    left = activity.counted("fallbacks", "op", "reason")
    return {op: why for op, why in left if not re.search("first call|new value|not recurred", why)}


def entry_points(activity):
    """Returns the entry points of the programs that were compiled."""
    return [program["entry_point"] for program in activity.programs if program["segments"]]


def reasons(activity):
    return "\n".join(f"{op}: {reason}" for op, reason in activity.fallbacks)

"""Defines interpolation along one axis. Past either end, the element at that end repeats."""

from paddle_bridge.ir import elementwise, primitives, sources, views
from paddle_bridge.ir.dims import Dim
from paddle_bridge.ir.dtypes import DType
from paddle_bridge.ir.fused_op import fused_op
from paddle_bridge.ir.graph import Value

CUBIC_SHARPNESS = -0.75


@fused_op
def resample(x: Value, at: Value, *, axis: int, method: str) -> Value:
    """Samples `x` at the vector of coordinates `at`. `method` is "floor", "linear" or "cubic"."""
    terms = []
    for position, weight in _taps(at, x.shape[axis], method):
        term = primitives.gather(x, views.along(position, axis, x.rank), axis)
        terms.append(term * views.along(weight.astype(x.dtype), axis, x.rank))
    return sum(terms[1:], terms[0])


@fused_op
def resample_grad(dy: Value, at: Value, *, axis: int, method: str, length: Dim) -> Value:
    """Returns the gradient of the input of `resample`, whose size along `axis` was `length`."""
    taps = zip(*_taps(at, length, method), strict=True)
    positions, weights = (primitives.concat([views.unsqueeze(x, 0) for x in xs], 0) for xs in taps)
    spread = (*weights.shape, *(1 for _ in dy.shape[axis + 1 :]))
    shares = views.unsqueeze(dy, axis) * weights.astype(dy.dtype).reshape(spread)
    zeros = sources.full(views.replaced(dy.shape, axis, length), 0, dy.dtype)
    return primitives.scatter_along(zeros, positions, shares, axis, accumulate=True)


def _taps(at: Value, length: Dim, method: str) -> list[tuple[Value, Value]]:
    """Returns the positions that each coordinate reads, and their weights."""
    below = elementwise.floor(at)
    t = at - below
    if method == "floor":
        weights = {0: sources.full_like(t, 1)}
    elif method == "linear":
        weights = {0: 1 - t, 1: t}
    else:
        weights = {-1: _far(t + 1), 0: _near(t), 1: _near(1 - t), 2: _far(2 - t)}
    return [
        (elementwise.clip(below.astype(DType.int64) + offset, 0, length - 1), weight)
        for offset, weight in weights.items()
    ]


def _near(distance: Value) -> Value:
    """Evaluates Keys' cubic convolution kernel for distances up to 1."""
    return ((CUBIC_SHARPNESS + 2) * distance - (CUBIC_SHARPNESS + 3)) * distance * distance + 1


def _far(distance: Value) -> Value:
    """Evaluates Keys' cubic convolution kernel for distances from 1 to 2."""
    return (((distance - 5) * distance + 8) * distance - 4) * CUBIC_SHARPNESS

"""Checks a backend's casts between float32 and the half types, bit for bit."""

import numpy as np

from paddle_bridge.ir import DType

from .graphs import trace, type_of

HALVES = DType.bfloat16, DType.float16


def _every_number(dtype):
    return np.arange(1 << 16, dtype="uint16").view(dtype.numpy)


def hard_to_round(dtype):
    """Returns, in float32, each number of the type, the ties between them and their neighbours."""
    wide = DType.float32.array(_every_number(dtype))
    with np.errstate(all="ignore"):
        ties = (wide[:-1].astype("d") / 2 + wide[1:].astype("d") / 2).astype("f")
        near = [np.nextafter(ties, np.float32(side)) for side in (-np.inf, np.inf)]
    extremes = np.float32([65519.996, 65520, 1e10, 3.39e38, 3.4e38, 1e-40])
    nans = np.uint32([0x7F800001, 0xFFFFFFFF]).view("f")  # rounding their bits would lose them
    return np.concatenate([wide, ties, *near, extremes, nans])


def check_casts(compile_graph, dtype):
    for x, target in ((_every_number(dtype), DType.float32), (hard_to_round(dtype), dtype)):
        [actual] = compile_graph(trace(lambda x, to=target: x.astype(to), type_of(x))).run([x])
        actual, expected = (DType.float32.array(each) for each in (actual, target.array(x)))
        np.testing.assert_array_equal(actual, expected)
        assert (np.signbit(actual) == np.signbit(expected))[~np.isnan(expected)].all()

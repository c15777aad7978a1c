"""A result depends on its own window alone, in every kernel, and Winograd's above all."""

import numpy as np
import pytest

from paddle_bridge.ir import WindowGeometry, fused
from paddle_bridge.ir.evaluate import evaluate
from paddle_bridge.ir.fused.inference import conv_layer
from support.graphs import compile_graph, constant, kernels_of, trace, type_of

SAME = WindowGeometry((1, 1), (1, 1), (1, 1), (1, 1))
IMAGE = 2, 37, 30, 31
OUTLIERS = [1e4, 1e9, 3e37, np.inf, -np.inf, np.nan]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, "float32")


def served(x, weight, groups):
    return trace(
        lambda x: conv_layer(x, constant(weight), None, None, geometry=SAME, groups=groups),
        type_of(x),
    ), [x]


def trained(x, weight, groups):
    graph = trace(
        lambda x, w: fused.conv(x, w, geometry=SAME, groups=groups), type_of(x), type_of(weight)
    )
    return graph, [x, weight]


def transposed(x, weight, groups):
    weight = weight if groups > 1 else np.ascontiguousarray(weight.swapaxes(0, 1))
    attrs = {"image": x.shape[2:], "geometry": SAME, "groups": groups}
    graph = trace(lambda x, w: fused.conv_input_grad(x, w, **attrs), type_of(x), type_of(weight))
    return graph, [x, weight]


def weight_gradient(x, dy, groups=1):
    attrs = {"window": (3, 3), "geometry": SAME, "groups": groups}
    graph = trace(lambda x, dy: fused.conv_weight_grad(x, dy, **attrs), type_of(x), type_of(dy))
    return graph, [x, dy]


def check(graph, arrays, kernel=None):
    """Zeros and infinities are exact, and each other result is close by its own measure."""
    compiled = compile_graph(graph)
    assert not kernel or kernel in kernels_of(compiled)
    [actual], [expected] = compiled.run(arrays), evaluate(graph, arrays)
    special = (expected == 0) | ~np.isfinite(expected)
    np.testing.assert_array_equal(actual[special], expected[special])
    with np.errstate(all="ignore"):
        typical = np.median(np.abs(expected[~special]))
        in_window = np.abs(expected).max(1, keepdims=True, where=~special, initial=typical)
        assert (np.abs(actual - expected) <= 3e-4 * in_window)[~special].all()


forms = pytest.mark.parametrize("form", [served, trained, transposed])


@forms
@pytest.mark.parametrize("outlier", OUTLIERS)
@pytest.mark.parametrize(("channels", "groups"), [(37, 1), (3, 1), (20, 20)])
def test_one_wild_pixel_stays_in_its_windows(form, channels, groups, outlier):
    x, weight = (
        normal(2, channels, 30, 31),
        normal(40 if groups == 1 else 20, channels // groups, 3, 3),
    )
    x[0, 1, 13, 13] = x[1, 2, 0, 30] = x[1, 0, 16, 7] = outlier
    check(*form(x, weight / 4, groups), "winograd" if channels == 37 else None)


@forms
def test_a_hole_of_zeros_stays_one(form):
    x = normal(*IMAGE)
    x[:, :, 5:22, 7:25] = 0
    check(*form(x, normal(40, 37, 3, 3), 1), "winograd")


@forms
def test_zeros_in_the_weights_keep_their_pixels_out(form):
    """As in a causal convolution."""
    x, weight = np.zeros(IMAGE, "float32"), normal(40, 37, 3, 3)
    x[:, :, 14:, 13:] = normal(2, 37, 16, 18)
    weight[:, :, 2] = weight[:, :, 1, 1:] = weight[::3, 1:] = 0
    check(*form(x, weight, 1), "winograd")


@pytest.mark.parametrize("form", [served, trained])
def test_counting_with_ones_is_exact(form):
    mask = (normal(*IMAGE) > -2).astype("float32")
    graph, arrays = form(mask, np.ones((40, 37, 3, 3), "float32"), 1)
    np.testing.assert_array_equal(compile_graph(graph).run(arrays)[0], evaluate(graph, arrays)[0])


@pytest.mark.parametrize("outlier", [1e5, 1e9, 3e37])
def test_a_wild_pixel_that_the_loss_ignores_does_not_reach_the_weights(outlier):
    x, dy = normal(*IMAGE), normal(2, 40, 30, 31, seed=1)
    x[0, :, 13, 13], dy[0, :, 12:15, 12:15] = outlier, 0
    check(*weight_gradient(x, dy), "winograd_weight_grad")


def test_a_weights_gradient_is_zero_where_nothing_meets():
    x, dy = normal(*IMAGE), normal(2, 40, 30, 31, seed=1)
    x[:, ::2, :, 14:], dy[:, ::3, :, :14] = 0, 0
    check(*weight_gradient(x, dy), "winograd_weight_grad")

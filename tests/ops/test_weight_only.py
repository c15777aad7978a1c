"""`paddle.nn.quant`'s weight-only functions, against float64 NumPy and Paddle's own quantiser."""

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.nn.quant import weight_dequantize, weight_only_linear, weight_quantize

import paddle_bridge
from paddle_bridge.ir import DType
from support.dygraph import ignoring_costs
from support.graphs import assert_close
from support.programs import bridged
from support.serving import create, normal, run, save

SCHEMES = [("int8", -1), ("int8", 64), ("int4", -1), ("int4", 128)]
ROUNDS = 4  # a call runs at once, is replayed, is compiled, and then runs from the cache


def on_a_grid(terms, dtype, group_size):
    """Returns a matrix that quantising leaves as it is, even in a half type."""
    rng, limit = np.random.default_rng(terms), 127 if dtype == "int8" else 7
    span = group_size if group_size > 0 else terms
    codes = rng.integers(-limit, limit + 1, (terms, 96))
    codes[::span] = limit
    steps = 2.0 ** rng.integers(-9, -4, codes[::span].shape)
    return (codes * steps.repeat(span, axis=0)[:terms]).astype("float32")


class Quantised(nn.Layer):
    def __init__(self, weight, dtype, group_size, arch=None, stored="float32"):
        super().__init__()
        source = paddle.to_tensor(weight).astype(stored)
        codes, scales = weight_quantize(source, f"weight_only_{dtype}", arch, group_size)
        self.register_buffer("codes", codes)
        self.register_buffer("scales", scales)
        self.register_buffer("bias", paddle.to_tensor(weight[0]).astype(stored))
        self.scheme = dtype, arch, group_size

    def forward(self, x):
        y = weight_only_linear(
            x.astype(self.bias.dtype), self.codes, self.bias, self.scales, *self.scheme
        )
        return y.astype("float32")


def expected(x, weight):
    return (x.astype("float64") @ weight + weight[0]).astype("float32")


@pytest.mark.covers("weight_only_linear")
@pytest.mark.parametrize(("dtype", "group_size"), SCHEMES)
@pytest.mark.parametrize(("arch", "terms"), [(None, 192), (None, 80), (70, 128)])
def test_dygraph(dtype, group_size, arch, terms):
    weight, x = on_a_grid(terms, dtype, group_size), normal(2, 3, terms)
    with bridged(), ignoring_costs():
        layer = Quantised(weight, dtype, group_size, arch)
        for _ in range(ROUNDS):
            assert_close(layer(paddle.to_tensor(x)).numpy(), expected(x, weight))
        layer.scales.set_value(layer.scales * 2)
        layer.bias.set_value(layer.bias * 2)
        assert_close(layer(paddle.to_tensor(x)).numpy(), expected(x, weight * 2))


@pytest.mark.covers("weight_only_linear")
@pytest.mark.parametrize(("dtype", "group_size"), SCHEMES[1:3])
@pytest.mark.parametrize("stored", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("entry_point", ["dygraph", "to_static", "Predictor"])
def test_each_type_in_each_entry_point(dtype, group_size, stored, entry_point, tmp_path):
    weight, x = on_a_grid(128, dtype, group_size), np.rint(normal(2, 3, 128))
    with bridged() as activity, ignoring_costs():
        layer = Quantised(weight, dtype, group_size, stored=stored)
        if entry_point == "dygraph":
            *earlier, actual = (layer(paddle.to_tensor(x)).numpy() for _ in range(ROUNDS))
            np.testing.assert_array_equal(earlier[0], actual)
        elif entry_point == "to_static":
            actual = paddle.jit.to_static(layer, full_graph=True)(paddle.to_tensor(x)).numpy()
        else:
            [actual] = run(predictor := create(save(layer, tmp_path, [-1, -1, 128])), x)
            assert "layer" in activity.kernels
            assert run(predictor, x[:0])[0].shape == (0, 3, 96)
    rounded = DType(stored).array(expected(x, weight))  # the sums themselves are exact
    np.testing.assert_array_equal(actual, DType.float32.array(rounded))


@pytest.mark.covers("weight_dequantize")
@pytest.mark.parametrize(("dtype", "group_size"), SCHEMES)
def test_dequantize(dtype, group_size):
    weight = on_a_grid(128, dtype, group_size)
    with bridged(), ignoring_costs():
        layer = Quantised(weight, dtype, group_size)
        for _ in range(ROUNDS):
            operands = layer.codes, layer.scales, f"weight_only_{dtype}"
            actual = weight_dequantize(*operands, group_size=group_size)
            np.testing.assert_array_equal(actual.numpy(), weight)


@pytest.mark.parametrize(("dtype", "group_size"), SCHEMES)
@pytest.mark.parametrize("arch", [70, 80])
def test_the_layouts_are_those_of_paddles_quantiser(dtype, group_size, arch):
    weight = on_a_grid(256, dtype, group_size)
    with paddle_bridge.enable():
        ours, stock = (
            Quantised(weight, dtype, group_size, arch, t) for t in ("float32", "float16")
        )
    np.testing.assert_array_equal(ours.codes.numpy(), stock.codes.numpy(), strict=True)
    np.testing.assert_array_equal(ours.scales.numpy(), stock.scales.numpy())


@pytest.mark.parametrize(
    ("group_size", "shape"), [(-1, [32]), (-1, [2, 96]), (64, [96]), (64, [1, 96]), (64, [2, 32])]
)
def test_scales_that_do_not_fit(group_size, shape):
    x = paddle.to_tensor(normal(3, 128))
    with bridged(), ignoring_costs():
        layer = Quantised(on_a_grid(128, "int8", group_size), "int8", group_size)
        for _ in range(ROUNDS):
            layer(x).numpy()
        layer.scales = paddle.ones(shape)
        for _ in range(ROUNDS):
            with pytest.raises(ValueError, match="scale"):
                layer(x)


def test_a_size_that_the_layout_lacks():
    with pytest.raises(ValueError, match="multiple of 64"), bridged():
        Quantised(on_a_grid(80, "int8", -1), "int8", -1, 80, "float16")

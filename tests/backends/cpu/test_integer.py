"""The `integer` kernel against its decomposition. Its sums must be exact."""

import os
import random
import subprocess
import sys

import numpy as np
import pytest

from paddle_bridge import ir
from paddle_bridge.ir import WindowGeometry
from paddle_bridge.ir.fused.epilogue import ACTIVATIONS
from paddle_bridge.ir.fused.quantization import quantized_layer
from support.graphs import TOLERANCE, check_compiled, compile_graph, constant, kernels_of, trace

SAME = WindowGeometry((1, 1), (1, 1), (1, 1), (1, 1))
NUMBERS = np.random.default_rng(0)


def halves(*shape):
    """With a scale of 127, half of these are ties and some are beyond the range."""
    return NUMBERS.integers(-280, 280, shape).astype("float32") / 2


def whole(*shape):
    return NUMBERS.integers(-128, 128, shape, "int8")


def check(x, weight, geometry, ties_to_even=True, **epilogue):
    """Checks a layer, exactly unless it has an epilogue, and returns which implementation ran."""
    outputs = weight.shape[0 if geometry else 1]
    factors, bias = NUMBERS.uniform(1e-5, 1e-4, (2, outputs)).astype("float32")
    sides = geometry.positions(x.shape[2:], weight.shape[2:]) if geometry else ()
    arrays = x, NUMBERS.standard_normal((len(x), outputs, *sides), "float32")
    attrs = {"scale": 127.0, "highest": 127, "ties_to_even": ties_to_even, "geometry": geometry}

    def layer(x, residual):
        ones = ir.full([outputs], 1, x.dtype)
        rest = (constant(factors), constant(bias), residual) if epilogue else (ones, None, None)
        return quantized_layer(x, constant(weight), *rest, **attrs, **epilogue)

    graph = trace(layer, *((ir.DType.float32, array.shape) for array in arrays))
    compiled = compile_graph(graph)
    check_compiled(compiled, graph, arrays, TOLERANCE if epilogue else 0)
    position = kernels_of(compiled).index("integer")
    return compiled.executable.statistics().kernels[position][1].removesuffix(", VNNI")


@pytest.mark.parametrize("seed", range(16))
def test_any_geometry(seed):
    rng = random.Random(seed)

    def pair(low, high):
        return rng.randint(low, high), rng.randint(low, high)

    inputs, outputs = rng.choice([1, 3, 8, 21]), rng.choice([2, 16, 23, 70, 150])
    geometry = WindowGeometry(pair(1, 3), pair(1, 2), pair(0, 3), pair(0, 3))
    x, weight = halves(rng.randint(1, 3), inputs, *pair(7, 13)), whole(outputs, inputs, *pair(1, 4))
    epilogue = {"activation": rng.choice(list(ACTIVATIONS)), "gain": 1.5, "shift": -0.25}
    stored = weight.astype(rng.choice(["int8", "float32"]))
    check(x, stored, geometry, ties_to_even=seed % 2 == 0, **(epilogue if seed % 3 == 0 else {}))


@pytest.mark.parametrize("rows", [1, 2, 5, 83])
def test_products(rows):
    ran = check(halves(rows, 131), whole(131, 75), None, ties_to_even=False)
    assert ran == "bytes" or rows > 2


@pytest.mark.parametrize(
    ("image", "outputs", "padding", "patch"),
    [
        ((2, 99, 15, 23), 93, SAME, "F(4x4, 3x3)"),  # wide enough to pay with VNNI too
        ((1, 64, 18, 16), 64, SAME._replace(pad_before=(0, 2), pad_after=(0, 0)), "F(4x4, 3x3)"),
        ((9, 81, 2, 2), 140, SAME, "F(2x2, 3x3)"),
    ],
)
def test_winograd(image, outputs, padding, patch):
    x, weight = halves(*image), whole(outputs, image[1], 3, 3)
    assert check(x, weight, padding) in (patch, "bytes")  # VNNI may make the direct sum faster
    check(x, weight, padding, activation="relu")


@pytest.mark.parametrize("inputs", [224, 232])
def test_the_largest_values_neither_saturate_nor_overflow(inputs):
    """The large patch is exact for sums below 2^25, which 228 channels can reach."""
    x = np.full((2, inputs, 8, 8), -128, "float32")
    x[1, :, ::2] = 96
    weight = np.full((64, inputs, 3, 3), -128, "int8")
    weight[::2, :, 1] = 96
    ran = check(x, weight, SAME)
    assert ran == "bytes" or (ran == "F(4x4, 3x3)") == (inputs < 228)
    for rows in (1, 9):
        check(np.full((rows, 256), 127, "float32"), np.full((256, 20), -128, "int8"), None)


@pytest.mark.parametrize("odd_one", [0.5, 128, np.nan])
def test_weights_that_are_not_bytes_are_multiplied_as_floats(odd_one):
    weight = whole(20, 16, 3, 3).astype("float32")
    weight[-1, -1, -1, -1] = odd_one
    assert check(halves(1, 16, 8, 8), weight, SAME) == "floats"


@pytest.mark.parametrize("strides", [(1, 1), (2, 3)])
def test_a_nan_reaches_the_results_of_its_windows(strides):
    x = halves(2, 32, 12, 12)
    x[1, 31, 4, 11], x[0, 0, 0, 0], x[0, 1, 5, 5] = np.nan, np.nan, np.inf
    check(x, whole(35, 32, 3, 3), SAME._replace(strides=strides))


@pytest.mark.parametrize("instructions", ["AVX2", "SSE41"])
def test_older_processors(instructions):
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "not older_processors"]
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": instructions}
    done = subprocess.run(command, env=environment, capture_output=True)
    assert done.returncode == 0, done.stdout.decode()

"""These tests check which work shares a loop nest, and that the results stay right."""

import numpy as np
import pytest

from paddle_bridge import ir
from paddle_bridge.codegen.fusion import MAX_MEMBERS
from paddle_bridge.ir import fused
from support.graphs import arena_bytes, check_function, kernels_of

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, "float32")


def test_softmax_is_one_loop():
    assert kernels_of(check_function(lambda x: fused.softmax(x * 2, axis=1), normal(9, 50))) == [
        "loop"
    ]


def test_views_cost_a_library_kernel_no_copy():
    def product(x, y):
        return fused.matmul(x.transpose([1, 0]), ir.slice_axis(y, 1, 2, 4))

    assert kernels_of(check_function(product, normal(9, 5), normal(9, 8))) == ["onednn.matmul"]


def test_bias_and_relu_are_an_epilogue_unless_the_middle_is_wanted():
    def layer(x, w, b):
        return ir.relu(product := fused.matmul(x, w) + b), product

    arrays = normal(9, 5), normal(5, 8), normal(8)
    assert kernels_of(check_function(lambda *xs: layer(*xs)[0], *arrays)) == ["onednn.matmul"]
    assert kernels_of(check_function(layer, *arrays)) == ["onednn.matmul", "loop"]


def test_a_chain_of_elementwise_ops_stores_nothing():
    compiled = check_function(lambda x, y: ir.tanh(ir.exp(x) * y + 1), normal(9, 50), normal(50))
    assert (kernels_of(compiled), arena_bytes(compiled)) == (["loop"], 0)


def test_a_gradient_and_its_column_sums_share_a_loop():
    def gradients(y, dy):
        dx = dy * (1 - y * y)
        return dx, dx.sum(0)

    assert kernels_of(check_function(gradients, normal(9, 50), normal(9, 50))) == ["loop"]


@pytest.mark.parametrize(("axis", "loops"), [(1, 1), (0, 2)])
def test_reductions_share_a_loop_only_over_the_same_axes(axis, loops):
    compiled = check_function(lambda x: (x.sum(1), x.max(axis)), normal(30, 30))
    assert kernels_of(compiled) == ["loop"] * loops


@pytest.mark.parametrize(("order", "loops"), [([0, 1], 1), ([1, 0], 2)])
def test_a_reader_joins_its_producer_only_if_it_reads_what_was_just_computed(order, loops):
    def both(x):
        y = ir.exp(x)
        return y, y + y.transpose(order)

    assert kernels_of(check_function(both, normal(30, 30))) == ["loop"] * loops


def test_no_loop_spans_a_kernel_that_reads_one_part_and_feeds_the_other():
    def around(x, w):
        y = ir.exp(x)
        return y + fused.matmul(y, w)

    compiled = check_function(around, normal(9, 8), normal(8, 8))
    assert kernels_of(compiled) == ["loop", "onednn.matmul", "loop"]


@pytest.mark.parametrize(("length", "loops"), [(MAX_MEMBERS, 1), (MAX_MEMBERS + 1, 2)])
def test_a_loop_has_a_limited_number_of_results(length, loops):
    def chain(x):
        return [x := ir.tanh(x) for _ in range(length)]

    assert kernels_of(check_function(chain, normal(40))) == ["loop"] * loops

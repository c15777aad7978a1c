"""These tests check how the executor packs buffers into its arena (csrc/core/placement.cc)."""

import itertools

import numpy as np
import pytest

from paddle_bridge import ir
from paddle_bridge.ir import DType, dims, fused
from support.graphs import arena_bytes, check_compiled, check_function, compile_graph, trace

ALIGNMENT = 256
RNG = np.random.default_rng(0)


def normal(*shape):
    """Products of float64 take no scratch memory, which would count as arena too."""
    return RNG.standard_normal(shape)


def products(x, *weights):
    """No product can write over its operand, so each but the last needs a buffer."""
    for weight in weights:
        x = fused.matmul(x, weight)
    return x


def arena_of_chain(rows, *widths):
    weights = [normal(*shape) for shape in itertools.pairwise([8, *widths, 8])]
    return arena_bytes(check_function(products, normal(rows, 8), *weights))


def test_inputs_and_outputs_are_not_in_the_arena():
    assert arena_of_chain(64) == 0


@pytest.mark.parametrize(
    ("widths", "peak"),
    [
        ([16], 16),
        ([16, 32], 16 + 32),  # a step's operand and its result are live together
        ([16, 16, 16, 16, 16], 16 + 16),
        ([8, 16, 64], 16 + 64),  # in their own order, the first would leave too small a gap
        ([64, 8, 16, 32], 64 + 8),  # the last two fit where the first was
    ],
)
def test_buffers_share_memory_unless_they_are_live_together(widths, peak):
    assert arena_of_chain(64, *widths) == 64 * peak * 8


def test_each_buffer_is_aligned():
    assert arena_of_chain(3, 9, 9) == 2 * ALIGNMENT


def test_a_buffer_is_kept_until_its_last_reader():
    def with_shortcut(x, w):
        first = fused.matmul(x, w)
        return fused.matmul(products(first, w, w, w), first)

    x = normal(16, 16)
    assert arena_bytes(check_function(with_shortcut, x, normal(16, 16))) == 3 * x.nbytes


def test_each_new_size_is_placed_anew():
    shapes = (dims.Symbol("n").dim, 16), (16, 16), (16, 16)
    graph = trace(products, *((DType.float64, shape) for shape in shapes))
    compiled = compile_graph(graph)
    for rows in (8, 400, 20):
        x = normal(rows, 16)
        check_compiled(compiled, graph, [x, normal(16, 16), normal(16, 16)])
        assert arena_bytes(compiled) == x.nbytes


def test_the_arena_holds_only_what_is_live():
    def chain(x, w):
        for _ in range(20):
            x = ir.tanh(fused.matmul(x, w))
        return x

    x = normal(4096, 32)
    assert arena_bytes(check_function(chain, x, normal(32, 32) / 8)) < 3 * x.nbytes

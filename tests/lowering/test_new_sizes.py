"""These tests check what the executor makes again for new sizes (csrc/core/instance_cache.cc)."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from paddle_bridge import ir, native
from paddle_bridge.ir import DType, dims, fused
from support.graphs import assert_close, compile_graph, constant, trace

RNG = np.random.default_rng(0)
WEIGHTS = RNG.standard_normal((6, 80, 80), np.float32) / 8
TOKEN = RNG.standard_normal((1, 80), np.float32)
CACHE = RNG.standard_normal((400, 80), np.float32)


def step(token, cache):
    """Only the last kernels depend on the cache's length."""
    for weight in WEIGHTS:
        token = ir.tanh(fused.matmul(token, constant(weight)))
    scores = (cache * token).sum(1, keepdims=True)
    return ir.tanh(cache * (scores - scores.max())).mean(0)


def check(compiled, length):
    token, cache = TOKEN, CACHE[:length]
    [actual] = compiled.run([token, cache])
    for weight in WEIGHTS:
        token = np.tanh(token @ weight)
    scores = (cache * token).sum(1, keepdims=True)
    assert_close(actual, np.tanh(cache * (scores - scores.max())).mean(0), 1e-4)


@pytest.fixture
def compiled():
    native.load_executor().set_cache_bytes(1 << 40)  # other tests' plans share the budget
    shapes = (1, 80), (dims.Symbol("n").dim, 80)
    return compile_graph(trace(step, *((DType.float32, shape) for shape in shapes)))


def made(compiled):
    return compiled.executable.statistics().kernels_made


def test_a_new_length_makes_only_its_own_kernels_and_keeps_no_memory(compiled):
    for length in range(2, 20):
        check(compiled, length)
    before, cached = made(compiled), native.load_executor().cached_bytes()
    for length in range(20, 400):
        check(compiled, length)
    sized = len(compiled.kernels) - 2 * len(WEIGHTS) + 1  # the last tanh may join the next loop
    assert made(compiled) - before <= 380 * sized
    assert native.load_executor().cached_bytes() <= cached


def test_a_few_lengths_that_take_turns_make_nothing(compiled):
    for length in [*range(2, 30), 50, 300, 7]:
        check(compiled, length)
    before = made(compiled)
    for length in [50, 300, 7] * 3:
        check(compiled, length)
    assert made(compiled) == before


@pytest.mark.parametrize("budget", [0, 256 << 20])
def test_concurrent_runs_of_many_lengths(compiled, budget):
    native.load_executor().set_cache_bytes(budget)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda length: check(compiled, length), RNG.integers(2, 400, 300)))

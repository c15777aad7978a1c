"""Products by constant weights in each format, and the one packed copy that they share."""

import os
import random
import subprocess
import sys

import numpy as np
import pytest

from paddle_bridge import ir
from paddle_bridge.backends.cpu.backend import CpuBackend
from paddle_bridge.flags import Settings
from paddle_bridge.ir import DType, fused
from paddle_bridge.ir.fused.epilogue import ACTIVATIONS
from paddle_bridge.ir.weights import Weight
from paddle_bridge.ops.indexing import take
from paddle_bridge.ops.weight_only import weight_only_linear
from support.graphs import (
    arena_bytes,
    assert_close,
    check_compiled,
    constant,
    fenced,
    kernels_of,
    trace,
    type_of,
)
from support.memory import resident_mb
from support.random_graphs import BATCH

ROWS = (*range(1, 9), 13, 25, 131)
HALVES = DType.bfloat16, DType.float16


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, "float32")


def compiled_for(function, *widths, precision="fp32"):
    graph = trace(function, *((DType.float32, (BATCH.dim, n)) for n in widths))
    return graph, CpuBackend(Settings(precision=precision), 2).compile(graph)


def product_by(weight, precision="fp32"):
    def product(x):
        return fused.matmul(x, ir.widened(weight))

    return compiled_for(product, weight.shape[0], precision=precision)[1]


def formats_of(compiled):
    return [how for kernel, how in compiled.executable.statistics().kernels if kernel == "layer"]


def constant_bytes(compiled):
    return sum(value.size * value.dtype.itemsize for value in compiled.plan.constants)


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("dtype", [DType.float32, *HALVES])
def test_each_format_with_any_number_of_rows(dtype, seed):
    rng = random.Random(seed)
    terms, columns = [(3, 5), (64, 16), (67, 100), (130, 215), (9, 1), (1600, 40)][seed]
    weight = fenced(dtype.array(normal(*((columns, terms) if seed % 2 else (terms, columns)))))

    def layer(x, residual):
        matrix = ir.widened(constant(weight)).transpose((1, 0) if seed % 2 else (0, 1))
        return ACTIVATIONS[rng.choice(list(ACTIVATIONS))](
            fused.matmul(x, matrix) + constant(normal(columns)) + residual
        )

    graph, compiled = compiled_for(layer, terms, columns)
    for rows in reversed(ROWS):
        check_compiled(compiled, graph, [normal(rows, terms), normal(rows, columns)])
    assert formats_of(compiled) == [dtype.name]
    assert any(
        getattr(c.node.attrs["values"], "array", None) is weight for c in compiled.plan.constants
    )


@pytest.mark.parametrize("dtype", HALVES)
def test_every_half_widens_exactly(dtype):
    every = np.arange(1 << 16, dtype="uint16").view(dtype.numpy).reshape(1, -1)
    [actual] = product_by(constant(every)).run([np.ones((1, 1), "float32")])
    np.testing.assert_array_equal(actual, DType.float32.array(every))


@pytest.mark.parametrize("dtype", [DType.float32, *HALVES])
@pytest.mark.parametrize(("terms", "columns"), [(64, 16), (200, 117)])
def test_int8_rounds_each_group_of_a_column_by_itself(dtype, terms, columns):
    """The steps are powers of two, so that no tie depends on how a quotient is rounded."""
    steps = 2 ** np.rint(normal(terms // 64 + 1, columns)).repeat(64, axis=0)[:terms]
    multiples = np.clip(40 * normal(terms, columns), -127, 127)
    multiples[3::64] = -127
    weight = dtype.array(multiples * steps)
    compiled = product_by(constant(fenced(weight)), "int8")
    rounded = np.rint(DType.float32.array(weight) / steps) * steps
    for rows in ROWS:
        x = normal(rows, terms)
        assert_close(compiled.run([fenced(x)])[0], x @ rounded)
    assert formats_of(compiled) == ["int8"]


def test_int8_keeps_zeros():
    compiled = product_by(constant(np.zeros((64, 16), "float32")), "int8")
    assert not compiled.run([normal(2, 64)])[0].any() and formats_of(compiled) == ["int8"]


@pytest.mark.parametrize("flaw", [np.inf, np.nan, "trained"])
def test_int8_leaves_some_weights_exact(flaw):
    weight, x = normal(128, 40), normal(3, 128)
    weight[100, 39] = 0 if flaw == "trained" else flaw
    scaled = Weight("w", weight, is_trained=flaw == "trained").as_value() * 2
    compiled = product_by(scaled, "int8")
    assert_close(compiled.run([x])[0], x @ (weight * 2))
    assert formats_of(compiled) == ["float32"]


@pytest.mark.parametrize(("bits", "group_size"), [(8, -1), (8, 64), (4, -1), (4, 128)])
@pytest.mark.parametrize(("arch", "terms"), [(80, 192), (70, 80)])
def test_weight_only_codes(bits, group_size, arch, terms):
    codes = np.random.default_rng(0).integers(-128, 128, (48 * bits // 8, terms), "int8")
    scales = normal(-(-terms // group_size), 48) if group_size > 0 else normal(48)
    attrs = {"weight_dtype": f"int{bits}", "arch": arch, "group_size": group_size}

    def layer(x):
        return weight_only_linear(x, constant(fenced(codes)), None, constant(scales), **attrs)

    graph, compiled = compiled_for(layer, terms)
    for rows in ROWS:
        check_compiled(compiled, graph, [normal(rows, terms)])
    assert formats_of(compiled) == [f"int{bits}"]

    types = (DType.float32, (BATCH.dim, terms)), type_of(codes), type_of(scales)
    graph = trace(lambda x, w, s: weight_only_linear(x, w, None, s, **attrs), *types)
    compiled = CpuBackend(Settings(), 2).compile(graph)
    for rows in (1, 2, 3, 7, 700):
        check_compiled(compiled, graph, [normal(rows, terms), codes, scales])
    assert (kernels_of(compiled) == ["weight_only"]) == (arch == 80)


@pytest.mark.parametrize("instructions", ["AVX2", "SSE41"])
def test_older_processors(instructions):
    chosen = "each_format or every_half or each_group or weight_only"
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", chosen]
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": instructions}
    done = subprocess.run(command, env=environment, capture_output=True)
    assert done.returncode == 0, done.stdout.decode()


@pytest.mark.parametrize("dtype", HALVES)
def test_a_table_of_halves_is_never_widened(dtype):
    table = dtype.array(normal(2000, 64))

    def tied(ids):
        wide = ir.widened(constant(table))
        return fused.matmul(take(wide, ids, 0), wide.transpose((1, 0)))

    graph = trace(tied, (DType.int64, (3,)))
    compiled = CpuBackend(Settings(), 2).compile(graph)
    check_compiled(compiled, graph, [np.array([5, 1999, 0])])
    assert [c.node.attrs["values"].array is table for c in compiled.plan.constants] == [True]
    assert arena_bytes(compiled) < table.nbytes / 4


def test_joined_halves_stay_halves():
    parts = [DType.bfloat16.array(normal(64, n)) for n in (16, 24)]
    compiled = product_by(ir.concat([ir.widened(constant(part)) for part in parts], 1))
    x = normal(2, 64)
    assert_close(compiled.run([x])[0], x @ DType.float32.array(np.hstack(parts)))
    assert constant_bytes(compiled) == sum(part.nbytes for part in parts)


@pytest.mark.skipif("LD_PRELOAD" in os.environ, reason="the sanitizer holds on to freed memory")
@pytest.mark.parametrize(
    ("precision", "change"),
    [("fp32", lambda w: w.transpose((1, 0))), ("fp32", lambda w: w * 2), ("int8", lambda w: w)],
)
def test_plans_share_one_packed_copy(precision, change):
    weight, plans = normal(2048, 2048), []  # 16 MB
    for rows in (1, 1, 30, 2, 7, 3):
        plans.append(product_by(change(constant(weight[:])), precision))
        plans[-1].run([normal(rows, 2048)])
        if len(plans) == 2:
            before = resident_mb()
    assert resident_mb() - before < 8

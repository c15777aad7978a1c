"""Times products by constant weights, for each format of the weights and each number of rows.

    python constant_products.py [--rows N ...] [--formats NAME ...]

The matrices are those of SmolLM2-135M's layers, enough of them to overflow any cache. With few
rows, compare GB/s with the memory's bandwidth. With many, compare GFLOP/s with the FMA peak.
"""

import argparse
import time

import numpy as np
from processes import THREADS, Figures, show

from paddle_bridge import ir
from paddle_bridge.backends.backend import Variant
from paddle_bridge.backends.cpu.backend import CpuBackend
from paddle_bridge.flags import Settings
from paddle_bridge.ir.weights import Weight

LAYER = [(576, 576), (576, 192), (576, 192), (576, 576), (576, 1536), (576, 1536), (1536, 576)]
LAYERS, RUNS = 30, 9
BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "int8": 1 + 4 / 64}
ELEMENTS = LAYERS * sum(terms * columns for terms, columns in LAYER)


def compiled(name: str) -> Variant:
    dtype = ir.DType("float32" if name == "int8" else name)
    layer = [dtype.array(np.random.default_rng(0).standard_normal(shape)) for shape in LAYER]
    weights = [Weight("w", matrix.copy()).as_value() for matrix in layer * LAYERS]
    with ir.building():
        rows = ir.dims.Symbol("rows").dim
        inputs = {n: ir.placeholder("x", ir.DType.float32, (rows, n)) for n in (576, 1536)}
        products = [ir.fused.matmul(inputs[w.shape[0]], ir.widened(w)) for w in weights]
        corners = ir.concat([ir.slice_axis(y, 1, 0, 1) for y in products], 1)
    backend = CpuBackend(Settings(precision="int8" if name == "int8" else "fp32"), THREADS)
    return backend.compile(ir.Graph(tuple(inputs.values()), (corners,)))


def measure(variant: Variant, name: str, rows: int) -> Figures:
    inputs, times = [np.ones((rows, n), "float32") for n in (576, 1536)], []
    for _ in range(RUNS if rows < 32 else 3):
        start = time.perf_counter()
        variant.run(inputs)
        times.append(time.perf_counter() - start)
    best = min(times)
    rates = {"GB/s": ELEMENTS * BYTES[name], "GFLOP/s": 2 * ELEMENTS * rows}
    return {"ms": 1e3 * best, "first ms": 1e3 * times[0]} | {
        unit: amount / best / 1e9 for unit, amount in rates.items()
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 2, 4, 6, 12, 130])
    parser.add_argument("--formats", nargs="+", choices=BYTES, default=list(BYTES))
    args = parser.parse_args()
    for name in args.formats:
        variant = compiled(name)
        show({name: {f"{rows} rows": measure(variant, name, rows) for rows in args.rows}})


if __name__ == "__main__":
    main()

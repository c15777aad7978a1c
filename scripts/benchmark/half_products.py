"""Times products by a matrix that is not constant, in float32 and in the two half types."""

import functools

import numpy as np
from processes import THREADS, show
from turns import typical_ms

from paddle_bridge import ir
from paddle_bridge.backends.cpu.backend import CpuBackend
from paddle_bridge.flags import Settings
from paddle_bridge.ir import DType, fused

SIZES = [(1, 576, 49152), (16, 576, 1536), (512, 1536, 576)]


def milliseconds(rows: int, terms: int, columns: int, dtype: DType) -> float:
    with ir.building():
        x = ir.placeholder("x", DType.float32, (rows, terms))
        weight = ir.placeholder("weight", dtype, (terms, columns))
        graph = ir.Graph((x, weight), (fused.matmul(x, ir.widened(weight)),))
    compiled = CpuBackend(Settings(), THREADS).compile(graph)
    arrays = [np.ones(value.shape, value.dtype.numpy) for value in graph.inputs]
    return typical_ms(functools.partial(compiled.run, arrays), turns=3)


if __name__ == "__main__":
    types = DType.float32, DType.bfloat16, DType.float16
    for sizes in SIZES:
        show({str(sizes): {dtype.name: {"ms": milliseconds(*sizes, dtype)} for dtype in types}})

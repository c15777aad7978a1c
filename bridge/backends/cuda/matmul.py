"""Requests cuBLASLt's kernels for matrix products."""

import itertools

from paddle_bridge.codegen.memory import Strided
from paddle_bridge.ir import DType, Node, fused
from paddle_bridge.lowering.library import Operand, Request, row_major

from .support import Format, is_aligned, supports


def _is_stack_of_matrices(place: Strided) -> bool:
    """Says whether the matrices are aligned, evenly spaced, and have dense rows or columns."""
    axes = list(zip(place.shape, place.strides, strict=True))
    batch = [(size, stride) for size, stride in axes[:-2] if size != 1]
    evenly = all(outer == size * inner for (_, outer), (size, inner) in itertools.pairwise(batch))
    has_lines = any(stride == 1 or size == 1 for size, stride in axes[-2:])
    return evenly and has_lines and place.is_nested() and is_aligned(place)


def _is_dense(place: Strided) -> bool:
    return place.is_dense() and is_aligned(place)


@supports(fused.matmul, fused.linear)
def matmul(node: Node, layout: Format) -> Request | None:
    a, b, *bias = node.operands
    activation = node.attrs.get("activation", "")
    if node.out.dtype is DType.float32 and activation in ("", "relu") and not any(node.inputs[3:]):
        kernel = "cublas.matmul"
    elif a.dtype is DType.float64 and node.op is fused.matmul:
        kernel = "cublas.matmul64"
    else:
        return None
    inputs = {
        "a": Operand(a, accepts=_is_stack_of_matrices),
        "b": Operand(b, accepts=_is_stack_of_matrices),
        "bias": Operand(bias[0], accepts=_is_dense) if bias else None,
    }
    settings: dict[str, int | str] = {"activation": activation, "tf32": int(layout.tf32)}
    return Request(kernel, inputs, {"out": Operand(node.out, row_major, _is_dense)}, {}, settings)

"""Translates ops that only old programs have, under the names that Paddle gives them in PIR."""

from __future__ import annotations

from paddle_bridge import ir
from paddle_bridge.ir import Dim, Value, dims, fused

from .indexing import embedding, embedding_grad
from .ranking import topk
from .registry import Outputs, Translator, translates


def _as_matrix(x: Value, split_at: int) -> Value:
    return x.reshape((dims.product(x.shape[:split_at]), dims.product(x.shape[split_at:])))


@translates("matmul_with_flatten")
def mul(x: Value, y: Value, *, x_num_col_dims: int, y_num_col_dims: int) -> Value:
    product = fused.matmul(_as_matrix(x, x_num_col_dims), _as_matrix(y, y_num_col_dims))
    return product.reshape((*x.shape[:x_num_col_dims], *y.shape[y_num_col_dims:]))


@translates("matmul_with_flatten_grad")
def mul_grad(
    x: Value, y: Value, out_grad: Value, *, x_num_col_dims: int, y_num_col_dims: int
) -> Outputs:
    left, right = _as_matrix(x, x_num_col_dims), _as_matrix(y, y_num_col_dims)
    grads = fused.matmul_grad(left, right, out_grad, transpose_x=False, transpose_y=False)
    return {"x_grad": grads.dx.reshape(x.shape), "y_grad": grads.dy.reshape(y.shape)}


def _without_last_axis(ids: Value) -> Value:
    ir.expect(ids.shape[-1:] == (1,), f"the last size of {ids.type} must be 1")
    return ids.reshape(ids.shape[:-1])


@translates("lookup_table")
def lookup_table(w: Value, ids: Value, *, padding_idx: int) -> Value:
    return embedding(_without_last_axis(ids), w, padding_idx=padding_idx)


@translates("lookup_table_grad")
def lookup_table_grad(w: Value, ids: Value, out_grad: Value, *, padding_idx: int) -> Value:
    return embedding_grad(_without_last_axis(ids), w, out_grad, padding_idx=padding_idx)


@translates("topk_v1")
def top_k(x: Value, *, k: Dim) -> Outputs:
    return topk(x, k=k, axis=-1, largest=True)


def _aligned(x: Value, y: Value, axis: int) -> dict[str, Value]:
    rank = max(x.rank, y.rank)

    def padded(operand: Value) -> Value:
        missing = 0 if operand.rank == rank else rank - axis - operand.rank
        ir.expect(axis >= 0 and missing >= 0, f"cannot align {x.type} and {y.type} at axis {axis}")
        return operand.reshape((*operand.shape, *(1,) * missing))

    return {"x": padded(x), "y": padded(y)}


def aligned_by_axis(plain: Translator, is_gradient: bool) -> Translator:
    """Adapts a translator to the broadcasting of the old `elementwise_*` ops.

    They align the operand of lower rank at `axis`, not at the last axis.
    """

    def forward(x: Value, y: Value, *, axis: int) -> Outputs:
        return plain(_aligned(x, y, axis), {}, ["out"])

    def backward(x: Value, y: Value, out: Value | None, out_grad: Value, *, axis: int) -> Outputs:
        operands = {**_aligned(x, y, axis), "out": out, "out_grad": out_grad}
        grads = plain(operands, {"axis": -1}, [])
        shapes = {"x_grad": x.shape, "y_grad": y.shape}
        return {n: g.reshape(shapes[n]) for n, g in grads.items() if isinstance(g, Value)}

    return Translator(backward if is_gradient else forward, mistyped=(), private=())

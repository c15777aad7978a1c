"""Requests cuDNN's fused attention and its gradient, and what `attention.cuh` adds to that."""

from paddle_bridge.codegen.cuda.scalars import literal
from paddle_bridge.ir import Dim, DType, Node, Value, dims
from paddle_bridge.ir.fused.absorbed import absorbed_grad, largest_product
from paddle_bridge.ir.fused.tensor_cores import flash_attention, flash_attention_grad
from paddle_bridge.lowering.library import Operand, Request, heads_side_by_side, row_major

from .launch import handwritten
from .support import Format, dense_and_aligned, supports

_AMPERE, _HOPPER = 8, 9
_KEYS_IN_TILE, _FIRST_VERSION_THAT_MASKS_HALF_A_TILE = 128, 92600
_ROWS_OF_A_BLOCK = 64  # `kTile` in `attention.cuh`
_ROW_MAJOR = {"bias", "log_sum_exp", "is_absorbed", "is_wanted", "largest"}


def _operand(name: str, value: Value) -> Operand:
    order = row_major if name in _ROW_MAJOR else heads_side_by_side
    return dense_and_aligned(value, order)


def _has_sound_gradient(queries: Dim, keys: Dim, layout: Format) -> bool:
    """Says whether a deterministic engine is known, which gives no NaN for very negative scores.

    That happens where a tile's padding is not masked, and its weights overflow.
    """
    is_masked = layout.cudnn_version >= _FIRST_VERSION_THAT_MASKS_HALF_A_TILE
    has_half_a_tile = keys % _KEYS_IN_TILE == _KEYS_IN_TILE // 2
    return (
        layout.architecture // 10 == _HOPPER and queries != 1 and (is_masked or not has_half_a_tile)
    )


@supports(flash_attention, flash_attention_grad)
def fused_attention(node: Node, layout: Format) -> Request | None:
    """Takes only fixed sizes, as cuDNN compiles for each new one, at 0.4 s a time."""
    query, keys, values = node.operands[:3]
    generation, is_gradient = layout.architecture // 10, node.op is flash_attention_grad
    features = range(8, 257 if generation == _HOPPER else 129, 8)
    if generation < _AMPERE or not all(isinstance(x.size, int) for x in node.operands):
        return None
    if query.shape[3] not in features or values.shape[3] not in features or keys.shape[2] == 1:
        return None
    if is_gradient and not _has_sound_gradient(query.shape[2], keys.shape[2], layout):
        return None
    named = zip(flash_attention_grad.input_names, node.inputs, strict=False)
    return Request(
        "cudnn.attention_grad" if is_gradient else "cudnn.attention",
        {name: value and _operand(name, value) for name, value in named},
        {name: _operand(name, value) for name, value in node.outputs.items()},
        settings={**layout.settings, "scale": node.attrs["scale"]},
    )


@supports(largest_product)
def largest(node: Node, layout: Format) -> Request:
    given = dict(zip(largest_product.input_names, node.operands, strict=True))
    batch, heads, queries, width = given["query"].shape
    _, key_heads, length, _ = given["keys"].shape
    inputs = {name: _operand(name, x) for name, x in given.items()}
    sizes = {"heads": heads, "key_heads": key_heads, "queries": queries, "length": length}
    return handwritten(
        Request("largest_product", inputs, {"largest": _operand("largest", node.out)}),
        "attention",
        f"largest_product<from_{given['query'].dtype}, {width}>"
        f"({', '.join([*inputs, 'largest', *sizes])})",
        sizes,
        [batch * heads * dims.ceil_div(queries, _ROWS_OF_A_BLOCK)],
    )


@supports(absorbed_grad)
def absorbed(node: Node, layout: Format) -> Request:
    """Takes the operands as cuDNN's gradient does, so they share their memory."""
    given = dict(zip(absorbed_grad.input_names, node.operands, strict=True))
    batch, heads, queries, width = given["query"].shape
    values, bias = given["values"], given["bias"]
    keys, inputs = values.shape[2], {name: _operand(name, x) for name, x in given.items()}
    sizes = {
        "heads": heads,
        "queries": queries,
        "keys": keys,
        "bias_per_batch": dims.product(bias.shape[1:]) * (bias.shape[0] != 1),
        "bias_per_head": queries * keys * (bias.shape[1] != 1),
    }
    return handwritten(
        Request("absorbed_grad", inputs, {"dkeys": _operand("dkeys", node.out)}),
        "attention",
        f"absorbed_grad<from_{values.dtype}, {width}, {values.shape[3]}>"
        f"({', '.join([*inputs, 'dkeys', *sizes])}, {literal(node.attrs['scale'], DType.float32)})",
        sizes,
        [batch * heads * dims.ceil_div(keys, _ROWS_OF_A_BLOCK)],
    )

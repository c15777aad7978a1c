"""The CPU's own kernels for inference (csrc/cpu/tile.h). A new size costs them nothing."""

from collections.abc import Mapping

from ..codegen.memory import Strided
from ..ir import Node, Shape, Sliding, Value, dims
from ..ir.fused.layers import attention, conv_layer, linear_layer
from ..ir.weights import is_constant
from .library import Library, Operand, Request, channels_last, dense, heads_side_by_side, row_major
from .onednn.support import is_float32

TILES = Library()

MAX_WINDOW = 64  # one bit for each entry
MANY_CHANNELS = 8  # fewer may lie apart
MANY_TERMS = 64  # with fewer, code that oneDNN generates for fixed sizes is faster
_POINTWISE = Sliding((1, 1), (1, 1), (0, 0), (0, 0))


def _anywhere(value: Value) -> Operand:
    return Operand(value, accepts=lambda _: True)


def _is_contiguous(place: Strided, axis: int) -> bool:
    return place.strides[axis] == 1 or place.shape[axis] == 1


def pixels(value: Value) -> Operand:
    """Images whose channels are contiguous, or a matrix whose rows are."""
    return Operand(value, channels_last, lambda place: _is_contiguous(place, 1))


def with_epilogue(
    kernel: str, node: Node, x: Operand, weight: Operand, geometry: Mapping[str, Shape], **more: int
) -> Request:
    """For a kernel that ends in csrc/cpu/epilogue.h."""
    bias, residual = (*node.inputs[2:], None, None)[:2]
    inputs = {
        "x": x,
        "weight": weight,
        "bias": bias and dense(bias),
        "residual": residual and dense(residual, channels_last),
    }
    settings = {name: n for name in ("gain", "shift") if (n := node.attrs.get(name)) is not None}
    settings["activation"] = node.attrs.get("activation", "")
    outputs = {"out": dense(node.out, channels_last)}
    return Request(kernel, inputs, outputs, geometry, {**settings, **more})


@TILES.supports(conv_layer, linear_layer)
def layer(node: Node) -> Request | None:
    x, weight, *_ = node.operands
    window, channels = weight.shape[2:] or (1, 1), x.shape[1]
    if (
        not (is_float32(node) and is_constant(weight) and len(window) == 2)
        or dims.estimate(dims.product(window)) > MAX_WINDOW
        or node.attrs.get("groups", 1) > 1
    ):
        return None
    few_channels = isinstance(channels, int) and channels < MANY_CHANNELS
    short_sums = dims.estimate(channels * dims.product(window)) < MANY_TERMS
    if isinstance(x.size, int) and short_sums and not few_channels:
        return None
    geometry = {**node.attrs.get("sliding", _POINTWISE)._asdict(), "window": window}
    source = _anywhere(x) if few_channels else pixels(x)
    return with_epilogue("layer", node, source, Operand(weight), geometry)


@TILES.supports(attention)
def fused_attention(node: Node) -> Request | None:
    query, keys, values, mask = node.inputs
    assert query and keys and values
    if not is_float32(node):
        return None

    def by_rows(place: Strided) -> bool:
        return _is_contiguous(place, -1)

    inputs = {
        "query": Operand(query, row_major, by_rows),
        "keys": _anywhere(keys),
        "values": _anywhere(values),
        "mask": mask and _anywhere(mask),
    }
    out = Operand(node.out, heads_side_by_side, by_rows)
    return Request("attention", inputs, {"out": out}, settings=node.attrs)

"""The CPU's own kernels for inference (csrc/cpu/tile.h). A new size costs them nothing."""

from collections.abc import Sequence

from ..codegen.memory import Strided
from ..ir import Node, Sliding, Value, dims
from ..ir.fused.layers import attention, conv_layer, linear_layer
from ..ir.weights import is_constant
from .library import Library, Operand, Request, channels_last, dense, row_major
from .onednn.support import is_float32

TILES = Library()

PANEL = 16
MAX_WINDOW = 64  # one bit for each entry
_ACTIVATIONS = ("", "relu", "hardswish", "swish")
_POINTWISE = Sliding((1, 1), (1, 1), (0, 0), (0, 0))


def _anywhere(value: Value) -> Operand:
    return Operand(value, accepts=lambda _: True)


def _is_contiguous(place: Strided, axis: int) -> bool:
    return place.strides[axis] == 1 or place.shape[axis] == 1


def _suits_winograd(weight: Value, sliding: Sliding) -> bool:
    """With few channels the transforms cost more than they save, and with many the weights do."""
    outputs, inputs, *window = map(dims.estimate, weight.shape)
    dense_3x3 = window == [3, 3] and sliding.strides == sliding.dilations == (1, 1)
    return dense_3x3 and inputs % PANEL == 0 and inputs >= 32 and 16 <= outputs <= 256**2 // inputs


@TILES.supports(conv_layer, linear_layer)
def layer(node: Node) -> Request | None:
    """A layer of fixed sizes is left to oneDNN, which prepares once, unless Winograd suits it."""
    x, weight, bias, residual = node.inputs
    assert x and weight
    window, groups = weight.shape[2:] or (1, 1), node.attrs.get("groups", 1)
    channels = dims.estimate(node.out.shape[1])
    sliding = node.attrs.get("sliding", _POINTWISE)
    kernel = "winograd" if groups == 1 and _suits_winograd(weight, sliding) else "layer"
    if (
        (isinstance(x.size, int) and kernel == "layer")
        or not (is_float32(node) and is_constant(weight) and len(window) == 2)
        or dims.estimate(dims.product(window)) > MAX_WINDOW
        or node.attrs["activation"] not in _ACTIVATIONS
        or not (groups == 1 or (groups == channels == x.shape[1] and channels % PANEL == 0))
    ):
        return None
    inputs = {
        "x": Operand(x, channels_last, lambda place: _is_contiguous(place, 1)),
        "weight": Operand(weight),
        "bias": bias and dense(bias),
        "residual": residual and dense(residual, channels_last),
    }
    geometry = {**sliding._asdict(), "window": window, "groups": (groups,)}
    settings = {name: node.attrs[name] for name in ("activation", "gain", "shift")}
    return Request(kernel, inputs, {"out": dense(node.out, channels_last)}, geometry, settings)


def _heads_side_by_side(rank: int) -> Sequence[int]:
    """As the next layer reads them."""
    return 0, 2, 1, 3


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
    out = Operand(node.out, _heads_side_by_side, by_rows)
    return Request("attention", inputs, {"out": out}, settings=node.attrs)

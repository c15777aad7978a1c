"""Requests cuDNN's attention, which has engines for bfloat16 but not float32."""

from paddle_bridge import native
from paddle_bridge.codegen.memory import Strided
from paddle_bridge.ir import DType, Node
from paddle_bridge.ir.fused.attention import attention
from paddle_bridge.lowering.library import Operand, Request, heads_side_by_side, row_major

from .support import Format, dense_and_aligned, is_aligned, supports

_FEATURES = range(8, 257, 8)
_FIRST_VERSION_WITH_MASKS = 92100


def _is_repeated_rows(place: Strided) -> bool:
    stored = tuple(
        n if stride != 0 else 1 for n, stride in zip(place.shape, place.strides, strict=True)
    )
    is_whole_rows = stored[-1] == place.shape[-1]
    return is_whole_rows and place._replace(shape=stored).is_dense() and is_aligned(place)


@supports(attention)
def fused_attention(node: Node, layout: Format) -> Request | None:
    """Takes only fixed sizes, as cuDNN compiles for each new one, at 0.4 s a layer."""
    query, keys, values, mask, visible = node.inputs
    assert query and keys and values
    if (
        visible
        or node.attrs["gain"] != 1
        or node.attrs["roundings"]
        or keys.shape[1] != query.shape[1]
    ):
        return None
    if query.dtype is not DType.bfloat16 or not all(isinstance(x.size, int) for x in node.operands):
        return None
    if query.shape[-1] not in _FEATURES or values.shape[-1] not in _FEATURES:
        return None
    if mask and native.load_gpu_executor().cudnn_version < _FIRST_VERSION_WITH_MASKS:
        return None
    inputs = {
        "query": dense_and_aligned(query, heads_side_by_side),
        "keys": dense_and_aligned(keys, lambda _: (0, 3, 1, 2)),  # the same, transposed
        "values": dense_and_aligned(values, heads_side_by_side),
        "mask": mask and Operand(mask, row_major, _is_repeated_rows),
    }
    settings = {**layout.settings, "scale": node.attrs["scale"]}
    outputs = {"out": dense_and_aligned(node.out, heads_side_by_side)}
    return Request("cudnn.attention", inputs, outputs, {}, settings)

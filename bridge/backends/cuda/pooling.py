"""Requests cuDNN's pooling of channels-last images. Loops do other pooling, and the gradients."""

from paddle_bridge.ir import Node, fused
from paddle_bridge.lowering.library import Request

from .support import Format, is_image_of_float32, supports


@supports(fused.max_pool, fused.avg_pool)
def pooling(node: Node, layout: Format) -> Request | None:
    [x] = node.operands
    window, geometry = node.attrs["window"], node.attrs["geometry"]
    padding = (*geometry.pad_before, *geometry.pad_after)
    if not (layout.channels_last and is_image_of_float32(node) and x.rank == len(window) + 2 == 4):
        return None
    if (
        not all(isinstance(size, int) for size in (*window, *padding))
        or max(geometry.dilations) > 1
    ):
        return None
    if (
        geometry.pad_before != geometry.pad_after
        or node.attrs.get("counted_padding", padding) != padding
    ):
        return None
    if any(not 0 <= pad < size for pad, size in zip(geometry.pad_before, window, strict=True)):
        return None
    return Request(
        f"cudnn.{node.op.name}",
        {"x": layout.operand(x)},
        {"out": layout.operand(node.out)},
        {**geometry._asdict(), "window": window},
        layout.settings,
    )

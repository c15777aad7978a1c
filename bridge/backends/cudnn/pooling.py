"""Pooling of channels-last images. Loops do the rest, and the gradients."""

from ...ir import Node, fused
from ..library import Request
from .support import Format, is_image_of_float32, supports


@supports(fused.max_pool, fused.avg_pool)
def pooling(node: Node, layout: Format) -> Request | None:
    [x] = node.operands
    window, sliding = node.attrs["window"], node.attrs["sliding"]
    padding = (*sliding.pad_before, *sliding.pad_after)
    if not (layout.channels_last and is_image_of_float32(node) and x.rank == len(window) + 2 == 4):
        return None
    if not all(isinstance(size, int) for size in (*window, *padding)) or max(sliding.dilations) > 1:
        return None
    if (
        sliding.pad_before != sliding.pad_after
        or node.attrs.get("counted_padding", padding) != padding
    ):
        return None
    if any(not 0 <= pad < size for pad, size in zip(sliding.pad_before, window, strict=True)):
        return None
    return Request(
        f"cudnn.{node.op.name}",
        {"x": layout.operand(x)},
        {"out": layout.operand(node.out)},
        {**sliding._asdict(), "window": window},
        layout.settings,
    )

"""Requests oneDNN's kernels for convolution and its gradients."""

from paddle_bridge.ir import Node, Shape, Value, dims, fused
from paddle_bridge.ir.fused_op import FusedOp
from paddle_bridge.lowering.library import Operand, Request, channels_last

from .support import ONEDNN, gives_float32


def _image(value: Value) -> Operand:
    return Operand(value, channels_last)


def _has_window_wholly_in_padding(node: Node) -> bool:
    """Says whether a window covers only padding. oneDNN accepts that, but some kernels crash."""
    window = (node.out if node.op is fused.conv_weight_grad else node.operands[1]).shape[2:]
    return bool(node.attrs["geometry"].has_window_in_padding(window))


def _samples_few_channels(node: Node) -> bool:
    """Says whether this is a strided pointwise weight gradient of under 8 input channels.

    oneDNN gives wrong results for those, or hangs.
    """
    if node.op is not fused.conv_weight_grad or max(node.attrs["geometry"].strides) == 1:
        return False
    _, channels, *window = node.out.shape
    return dims.product(window) == 1 and not dims.is_nonnegative(channels - 8)


def _cuts_large_patches(node: Node) -> bool:
    """Says whether this is the input gradient of non-overlapping windows over a few channels.

    That is one plain matrix product, whereas oneDNN would work on a few channels at a time.
    """
    if node.op is not fused.conv_input_grad or node.attrs["groups"] != 1:
        return False
    _, channels, *window = node.operands[1].shape
    is_narrow = dims.is_nonnegative(4 - channels) and node.operands[1].dtype is node.out.dtype
    return is_narrow and tuple(window) == tuple(node.attrs["geometry"].strides) != (1,) * len(
        window
    )


@ONEDNN.supports(fused.conv, fused.conv_input_grad, fused.conv_weight_grad)
def convolution(node: Node) -> Request | None:
    if not gives_float32(node) or node.out.rank > 5:
        return None
    if (
        _has_window_wholly_in_padding(node)
        or _samples_few_channels(node)
        or _cuts_large_patches(node)
    ):
        return None
    assert isinstance(node.op, FusedOp)
    inputs = {
        name: value and (_image(value) if name in ("x", "dy") else Operand(value))
        for name, value in zip(node.op.input_names, node.inputs, strict=True)
    }
    out = Operand(node.out) if node.op is fused.conv_weight_grad else _image(node.out)
    sizes: dict[str, Shape] = {
        **node.attrs["geometry"]._asdict(),
        "groups": (node.attrs["groups"],),
    }
    settings = {"activation": node.attrs.get("activation", "")}
    return Request(f"onednn.{node.op.name}", inputs, {"out": out}, sizes, settings)

"""Defines the operand layouts and the epilogue that the CPU's own kernels share."""

from collections.abc import Mapping

from paddle_bridge.codegen.memory import Strided
from paddle_bridge.ir import Node, Shape, Value
from paddle_bridge.lowering.library import Operand, Request, channels_last, dense


def anywhere(value: Value) -> Operand:
    """Returns an operand that accepts any strides."""
    return Operand(value, accepts=lambda _: True)


def is_contiguous(place: Strided, axis: int) -> bool:
    return place.strides[axis] == 1 or place.shape[axis] == 1


def pixels(value: Value) -> Operand:
    """Returns an operand for images with contiguous channels, or a matrix with contiguous rows."""
    return Operand(value, channels_last, lambda place: is_contiguous(place, 1))


def with_epilogue(
    kernel: str, node: Node, x: Operand, weight: Operand, sizes: Mapping[str, Shape], **more: int
) -> Request:
    """Builds the request for a kernel that ends with the epilogue of `csrc/cpu/epilogue.h`."""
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
    return Request(kernel, inputs, outputs, sizes, {**settings, **more})

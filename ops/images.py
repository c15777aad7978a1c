"""Defines the data formats and padding rules that the ops on images share."""

from paddle_bridge import ir
from paddle_bridge.ir import Dim, Shape, Value, WindowGeometry, dims

from .registry import Ints


def is_channels_last(data_format: str) -> bool:
    return len(data_format) > 2 and data_format.endswith("C")


def channels_first(x: Value, data_format: str) -> Value:
    """Returns a view of `x` in the IR's order of axes, which does not fix its order in memory."""
    return ir.move_axis(x, -1, 1) if is_channels_last(data_format) else x


def in_format(x: Value, data_format: str) -> Value:
    """Returns a channels-first `x` with its axes in the order of `data_format`."""
    return ir.move_axis(x, 1, -1) if is_channels_last(data_format) else x


def geometry(
    image: Shape, window: Shape, strides: Ints, paddings: Ints, algorithm: str, dilations: Ints = ()
) -> WindowGeometry:
    """Returns the window geometry that Paddle's padding attributes describe."""
    rank = len(image)
    dilations = dilations or (1,) * rank
    if algorithm == "VALID":
        return WindowGeometry(strides, dilations, (0,) * rank, (0,) * rank)
    if algorithm == "SAME":  # for which Paddle ignores the dilation
        totals: list[Dim] = [
            dims.maximum((dims.ceil_div(n, stride) - 1) * stride + k - n, 0)
            for n, k, stride in zip(image, window, strides, strict=True)
        ]
        before = tuple(total // 2 for total in totals)
        return WindowGeometry(
            strides, (1,) * rank, before, tuple(total - total // 2 for total in totals)
        )
    if len(paddings) == rank:
        return WindowGeometry(strides, dilations, paddings, paddings)
    return WindowGeometry(strides, dilations, paddings[::2], paddings[1::2])


def fitted(
    geometry: WindowGeometry, image: Shape, window: Shape, ceil_mode: bool = False
) -> WindowGeometry:
    """Adds the padding that Paddle implies after the image, where it counts one more window.

    That happens in ceil mode. Because Paddle's division truncates towards zero, it also happens
    when the first window overhangs the image by less than a stride.
    """
    padding = []
    for n, k, stride, dilation, before, after in zip(image, window, *geometry, strict=True):
        room = n + before + after - (k - 1) * dilation - 1
        rounded = room + (stride - 1) * ceil_mode
        if isinstance(room, int) and isinstance(rounded, int) and room < 0 < rounded + stride:
            padding.append(after - room)
        else:
            padding.append(after + rounded // stride * stride - room if ceil_mode else after)
    return geometry._replace(pad_after=tuple(padding))

"""Max and average pooling."""

from typing import NamedTuple

from paddle_bridge import ir
from paddle_bridge.ir import Shape, Sliding, Value, dims, fused

from . import images
from .registry import Ints, require, translates


class _Geometry(NamedTuple):
    window: Shape
    sliding: Sliding
    counted_padding: Shape


def _geometry(
    image: Shape,
    kernel_size: Ints,
    strides: Ints,
    paddings: Ints,
    padding_algorithm: str,
    ceil_mode: bool,
    exclusive: bool,
    global_pooling: bool,
    adaptive: bool,
) -> _Geometry:
    ones, zeros = (1,) * len(image), (0,) * len(image)
    if global_pooling or (adaptive and kernel_size == ones):
        return _Geometry(image, Sliding(ones, ones, zeros, zeros), zeros * 2)
    if adaptive:
        sizes = [n for n in image if isinstance(n, int)]
        steps = tuple(n // count for n, count in zip(sizes, kernel_size, strict=False))
        even = tuple(step * count for step, count in zip(steps, kernel_size, strict=False)) == image
        require(even, "adaptive windows of unequal sizes are not supported")
        return _Geometry(steps, Sliding(steps, ones, zeros, zeros), zeros * 2)
    sliding = images.sliding(image, kernel_size, strides, paddings, padding_algorithm)
    counted = zeros * 2 if exclusive else sliding.pad_before * 2
    if ceil_mode:
        sides = zip(image, kernel_size, strides, sliding.pad_before, sliding.pad_after, strict=True)
        after = tuple(
            dims.ceil_div(n + low + high - k, stride) * stride + k - n - low
            for n, k, stride, low, high in sides
        )
        sliding = sliding._replace(pad_after=after)
    for k, low, high in zip(kernel_size, sliding.pad_before, sliding.pad_after, strict=True):
        for padding in (low, high):
            ir.assume_nonnegative(k - 1 - padding, "a window lies wholly in the padding")
    return _Geometry(kernel_size, sliding, counted)


@translates("pool2d", "pool3d")
def pool(
    x: Value,
    *,
    kernel_size: Ints,
    strides: Ints,
    paddings: Ints,
    padding_algorithm: str,
    ceil_mode: bool,
    exclusive: bool,
    global_pooling: bool,
    adaptive: bool,
    pooling_type: str,
    data_format: str,
) -> Value:
    x = images.channels_first(x, data_format)
    window, sliding, counted = _geometry(
        x.shape[2:], kernel_size, strides, paddings, padding_algorithm,
        ceil_mode, exclusive, global_pooling, adaptive,
    )  # fmt: skip
    if pooling_type == "max":
        out = fused.max_pool(x, window=window, sliding=sliding)
    else:
        out = fused.avg_pool(x, window=window, sliding=sliding, counted_padding=counted)
    return images.in_format(out, data_format)


@translates("pool2d_grad", "pool3d_grad")
def pool_grad(
    x: Value,
    out: Value,
    out_grad: Value,
    *,
    kernel_size: Ints,
    strides: Ints,
    paddings: Ints,
    padding_algorithm: str,
    ceil_mode: bool,
    exclusive: bool,
    global_pooling: bool,
    adaptive: bool,
    pooling_type: str,
    data_format: str,
) -> Value:
    x, out, dy = (images.channels_first(value, data_format) for value in (x, out, out_grad))
    window, sliding, counted = _geometry(
        x.shape[2:], kernel_size, strides, paddings, padding_algorithm,
        ceil_mode, exclusive, global_pooling, adaptive,
    )  # fmt: skip
    dy = ir.with_shape(dy, (*x.shape[:2], *sliding.positions(x.shape[2:], window)))
    if pooling_type == "max":
        dx = fused.max_pool_grad(x, out, dy, window=window, sliding=sliding)
    elif window == x.shape[2:] and dy.shape[2:] == (1,) * len(window) and not any(paddings):
        dx = (dy / dims.product(window)).broadcast_to(x.shape)
    else:
        dx = fused.avg_pool_grad(
            dy, image=x.shape[2:], window=window, sliding=sliding, counted_padding=counted
        )
    return images.in_format(dx, data_format)

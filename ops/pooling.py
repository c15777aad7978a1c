"""Translates max, average and power pooling, and unpooling."""

import math
from typing import NamedTuple

import numpy as np

from paddle_bridge import ir
from paddle_bridge.errors import Declined
from paddle_bridge.ir import DType, Shape, Value, WindowGeometry, dims, fused

from . import images
from .arithmetic import power
from .indexing import checked, put
from .registry import Ints, Outputs, corrects_paddle, translates

_EMPTY_MAXIMUM = float(np.finfo(np.float32).min)  # Paddle's maximum of nothing, in any type


class _Window(NamedTuple):
    window: Shape
    geometry: WindowGeometry
    counted_padding: Shape

    def floored(self, maxima: Value) -> Value:
        """Gives a finite maximum to any window that lies wholly in the padding, as Paddle does."""
        sides = zip(
            self.window * 2, self.geometry.pad_before + self.geometry.pad_after, strict=True
        )
        if all(dims.is_nonnegative(k - 1 - padding) for k, padding in sides):
            return maxima
        return ir.maximum(maxima, _EMPTY_MAXIMUM)


def _window_of(
    image: Shape,
    kernel_size: Shape,
    strides: Ints,
    paddings: Ints,
    padding_algorithm: str,
    ceil_mode: bool,
    exclusive: bool,
    global_pooling: bool,
    adaptive: bool,
) -> _Window | None:
    """Returns the pooling window, or None for adaptive windows that do not tile the image."""
    ones, zeros = (1,) * len(image), (0,) * len(image)
    ir.expect(global_pooling or len(kernel_size) == len(image), "the window has the wrong rank")
    for size in image:  # each of Paddle's kernels has its own result for an empty image
        ir.assume_nonnegative(size - 1, f"the image {list(image)} is empty")
    if global_pooling or (adaptive and kernel_size == ones):
        return _Window(image, WindowGeometry(ones, ones, zeros, zeros), zeros * 2)
    if adaptive:
        for size in kernel_size:
            ir.assume_nonnegative(size - 1, f"cannot pool {list(image)} to {list(kernel_size)}")
        tiles = [(n // count, n % count) for n, count in zip(image, kernel_size, strict=True)]
        steps = tuple(step for step, rest in tiles if isinstance(step, int) and rest == 0)
        even = len(steps) == len(image)
        return (
            _Window(steps, WindowGeometry(steps, ones, zeros, zeros), zeros * 2) if even else None
        )
    geometry = images.geometry(image, kernel_size, strides, paddings, padding_algorithm)
    counted = zeros * 2 if exclusive else geometry.pad_before * 2
    return _Window(kernel_size, images.fitted(geometry, image, kernel_size, ceil_mode), counted)


@translates("pool2d", "pool3d")
def pool(
    x: Value,
    *,
    kernel_size: Shape,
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
    pool = _window_of(
        x.shape[2:], kernel_size, strides, paddings, padding_algorithm,
        ceil_mode, exclusive, global_pooling, adaptive,
    )  # fmt: skip
    match pooling_type, pool:
        case "max", _Window(window, geometry) as pool:
            out = pool.floored(fused.max_pool(x, window=window, geometry=geometry))
        case "max", _:
            corrects_paddle(True, "adaptive maxima")
            out = fused.adaptive_max_pool(x, counts=kernel_size).out
        case _, _Window(window, geometry, counted):
            out = fused.avg_pool(x, window=window, geometry=geometry, counted_padding=counted)
        case _:
            out = fused.adaptive_avg_pool(x, counts=kernel_size)
    return images.in_format(out, data_format)


@translates("pool2d_grad", "pool3d_grad")
def pool_grad(
    x: Value,
    out: Value,
    out_grad: Value,
    *,
    kernel_size: Shape,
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
    image = x.shape[2:]
    pool = _window_of(
        image, kernel_size, strides, paddings, padding_algorithm,
        ceil_mode, exclusive, global_pooling, adaptive,
    )  # fmt: skip
    out, dy = (_as_pooled(value, x, pool, kernel_size) for value in (out, dy))
    match pooling_type, pool:
        case "max", _Window(window, geometry):
            dx = fused.max_pool_grad(x, out, dy, window=window, geometry=geometry)
        case "max", _:
            corrects_paddle(True, "adaptive maxima")
            index = fused.adaptive_max_pool(x, counts=kernel_size).pixel
            dx = fused.adaptive_max_pool_grad(index, dy, image=image)
        case _, _Window(window, geometry, counted):
            dx = fused.avg_pool_grad(
                dy, image=image, window=window, geometry=geometry, counted_padding=counted
            )
        case _:
            dx = fused.adaptive_avg_pool_grad(dy, image=image)
    return images.in_format(dx, data_format)


def _as_pooled(value: Value, x: Value, pool: _Window | None, counts: Shape) -> Value:
    """Returns `value`, and requires it to have the shape that pooling `x` gives."""
    sides = pool.geometry.positions(x.shape[2:], pool.window) if pool else counts
    return ir.with_shape(value, (*x.shape[:2], *sides))


@translates("max_pool2d_with_index", "max_pool3d_with_index")
def max_pool_with_index(
    x: Value,
    *,
    kernel_size: Ints,
    strides: Ints,
    paddings: Ints,
    global_pooling: bool,
    adaptive: bool,
    ceil_mode: bool = False,
) -> Outputs:
    pool = _window_of(
        x.shape[2:], kernel_size, strides, paddings, "", ceil_mode, True, global_pooling, adaptive
    )
    if pool is None:
        out, index = fused.adaptive_max_pool(x, counts=kernel_size)
        return {"out": out, "mask": index}
    out, index = fused.max_pool_with_index(x, window=pool.window, geometry=pool.geometry)
    return {"out": pool.floored(out), "mask": index}


@translates("max_pool2d_with_index_grad", "max_pool3d_with_index_grad")
def max_pool_with_index_grad(
    x: Value,
    mask: Value,
    out_grad: Value,
    *,
    kernel_size: Ints,
    strides: Ints,
    paddings: Ints,
    global_pooling: bool,
    adaptive: bool,
    ceil_mode: bool = False,
) -> Value:
    image = x.shape[2:]
    pool = _window_of(
        image, kernel_size, strides, paddings, "", ceil_mode, True, global_pooling, adaptive
    )
    index, dy = (_as_pooled(value, x, pool, kernel_size) for value in (mask, out_grad))
    if pool is None:
        return fused.adaptive_max_pool_grad(index, dy, image=image)
    return fused.max_pool_with_index_grad(
        index, dy, image=image, window=pool.window, geometry=pool.geometry
    )


def _checked_lp_window(x: Value, norm_type: float, pool: _Window | None) -> _Window:
    """Returns the window, or declines a power pooling that the engine must leave to Paddle."""
    ir.expect(norm_type != 0, "the norm's order must not be 0")
    is_finite = norm_type != math.inf
    corrects_paddle(is_finite and x.dtype is DType.float64, "float64, which it rounds to float32,")
    if pool is None:
        raise Declined("its windows are adaptive")
    return pool


@translates("lp_pool2d")
def lp_pool(
    x: Value,
    *,
    kernel_size: Shape,
    strides: Ints,
    paddings: Ints,
    padding_algorithm: str,
    ceil_mode: bool,
    global_pooling: bool,
    adaptive: bool,
    data_format: str,
    norm_type: float,
) -> Value:
    """Takes the root of each window's sum of powers. As in Paddle, elements keep their signs."""
    x = images.channels_first(x, data_format)
    pool = _checked_lp_window(x, norm_type, _window_of(
        x.shape[2:], kernel_size, strides, paddings, padding_algorithm,
        ceil_mode, True, global_pooling, adaptive,
    ))  # fmt: skip
    if norm_type == math.inf:
        out = pool.floored(fused.max_pool(x, window=pool.window, geometry=pool.geometry))
    else:
        powers = ir.windows.unfold(power(x, y=norm_type), pool.window, pool.geometry)
        out = power(powers.sum((-2, -1)), y=1 / norm_type)
    return images.in_format(out, data_format)


@translates("lp_pool2d_grad")
def lp_pool_grad(
    x: Value,
    out: Value,
    out_grad: Value,
    *,
    kernel_size: Shape,
    strides: Ints,
    paddings: Ints,
    padding_algorithm: str,
    ceil_mode: bool,
    global_pooling: bool,
    adaptive: bool,
    data_format: str,
    norm_type: float,
) -> Value:
    x, out, dy = (images.channels_first(value, data_format) for value in (x, out, out_grad))
    window, geometry, _ = pool = _checked_lp_window(x, norm_type, _window_of(
        x.shape[2:], kernel_size, strides, paddings, padding_algorithm,
        ceil_mode, True, global_pooling, adaptive,
    ))  # fmt: skip
    out, dy = (_as_pooled(value, x, pool, kernel_size) for value in (out, dy))
    if norm_type == math.inf:
        dx = fused.max_pool_grad(x, out, dy, window=window, geometry=geometry)
    else:
        out, dy = (value.reshape((*value.shape, 1, 1)) for value in (out, dy))
        slopes = power(ir.windows.unfold(x, window, geometry) / out, y=norm_type - 1)
        dx = ir.windows.fold(dy * slopes, x.shape[2:], geometry)
    return images.in_format(dx, data_format)


def _pixel_numbers(x: Value, indices: Value, image: Shape) -> Value:
    """Returns, for each plane of `x`, the checked positions of its elements in a flat `image`."""
    planes = (dims.product(x.shape[:2]), dims.product(x.shape[2:]))
    pixels = ir.with_shape(indices, x.shape, "the indices").reshape(planes)
    return checked(pixels, dims.product(image), from_end=False)


@translates("unpool", "unpool3d")
def unpool(x: Value, indices: Value, *, output_size: Shape) -> Value:
    """Writes each element to its pixel in an image of zeros. Of several for one, the last wins."""
    ir.expect(len(output_size) == x.rank - 2, f"cannot unpool {x.type} to {list(output_size)}")
    for size in output_size:
        ir.assume_nonnegative(size - 1, f"cannot unpool to {list(output_size)}")
    pixels, area = _pixel_numbers(x, indices, output_size), dims.product(output_size)
    zeros = ir.full([pixels.shape[0] * area], 0, x.dtype)
    out = put(zeros, ir.iota(pixels.shape, 0) * area + pixels, x, 0, accumulate=False)
    return out.reshape((*x.shape[:2], *output_size))


@translates("unpool_grad", "unpool3d_grad")
def unpool_grad(
    x: Value, indices: Value, out: Value, out_grad: Value, output_size: Value | list[Value] | None
) -> Value:
    image = out_grad.shape[2:]
    pixels = _pixel_numbers(x, indices, image)
    planes = out_grad.reshape((pixels.shape[0], dims.product(image)))
    return ir.gather(planes, pixels, 1).reshape(x.shape)

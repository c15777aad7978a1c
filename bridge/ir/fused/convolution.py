"""Convolves `[batch, channel, *image]` with `[out channel, channel / groups, *window]`.

The decompositions unfold the image into a matrix for each group. Where libraries refuse only the
padding, they pad the image beforehand instead. As in `matmul`, a half type counts as float32.
"""

import operator

from paddle_bridge.ir import dims, views
from paddle_bridge.ir.dims import Shape
from paddle_bridge.ir.elementwise import widened
from paddle_bridge.ir.fused_op import fused_op
from paddle_bridge.ir.graph import Value, expect
from paddle_bridge.ir.windows import WindowGeometry, fold, unfold

from .epilogue import epilogue
from .linear import matmul

MAX_TINY_GROUP = 4  # output channels


@fused_op
def conv(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    geometry: WindowGeometry,
    groups: int,
    activation: str = "",
) -> Value:
    if bias or activation:  # a backend may have the convolution, though not this epilogue
        return epilogue(conv(x, weight, geometry=geometry, groups=groups), bias, 1, activation)
    expect(x.rank == weight.rank > 2, f"cannot convolve {x.type} with {weight.type}")
    x = views.with_shape(x, views.replaced(x.shape, 1, weight.shape[1] * groups), "the input")
    if geometry.has_window_in_padding(weight.shape[2:]):
        x = views.pad(x, geometry.pad_before, geometry.pad_after)
        return conv(x, weight, geometry=_unpadded(geometry), groups=groups)
    positions = geometry.positions(x.shape[2:], weight.shape[2:])
    if _has_tiny_groups(weight.shape, groups):
        products = _spread_windows(x, weight.shape[2:], geometry, groups) * _spread(weight, groups)
        sums = products.sum([3, *range(-len(positions), 0)])
        return sums.reshape((x.shape[0], weight.shape[0], *positions))
    product = matmul(_filters(weight, groups), _patches(x, weight.shape[2:], geometry, groups))
    return views.move_axis(product.reshape((weight.shape[0], x.shape[0], *positions)), 0, 1)


@fused_op
def conv_input_grad(
    dy: Value, weight: Value, *, image: Shape, geometry: WindowGeometry, groups: int
) -> Value:
    """Returns the input's gradient. This is also the forward pass of a transposed convolution."""
    batch, channels, window = dy.shape[0], weight.shape[1] * groups, weight.shape[2:]
    positions = geometry.positions(image, window)
    dy = views.with_shape(dy, (batch, weight.shape[0], *positions), "the output's gradient")
    if geometry.has_window_in_padding(window):
        *_, before, after = geometry
        padded = tuple(map(dims.total, zip(image, before, after, strict=True)))
        dx = conv_input_grad(dy, weight, image=padded, geometry=_unpadded(geometry), groups=groups)
        return views.pad(dx, [-n for n in before], [-n for n in after])
    if _has_tiny_groups(weight.shape, groups) and max(geometry.strides) == 1:
        dx = conv(
            dy, _mirrored(weight, groups), geometry=_reversed(geometry, window), groups=groups
        )
        return views.with_shape(dx, (batch, channels, *image))
    if _has_tiny_groups(weight.shape, groups):
        products = _spread_results(dy, groups) * _spread(weight, groups)
        return fold(products.sum(2), image, geometry).reshape((batch, channels, *image))
    patches = matmul(views.swap_last_axes(_filters(weight, groups)), _by_channel(dy, groups))
    patches = patches.reshape((channels, *window, batch, *positions))
    windows = patches.transpose(views.inverse_permutation(_patch_order(len(window))))
    return fold(windows, image, geometry)


@fused_op
def conv_weight_grad(
    x: Value, dy: Value, *, window: Shape, geometry: WindowGeometry, groups: int
) -> Value:
    positions = geometry.positions(x.shape[2:], window)
    dy = views.with_shape(dy, (x.shape[0], dy.shape[1], *positions), "the output's gradient")
    if geometry.has_window_in_padding(window):
        x = views.pad(x, geometry.pad_before, geometry.pad_after)
        return conv_weight_grad(x, dy, window=window, geometry=_unpadded(geometry), groups=groups)
    shape = (dy.shape[1], x.shape[1] // groups, *window)
    if _has_tiny_groups(shape, groups) and shape[1] == 1:
        products = _spread_windows(x, window, geometry, groups) * _spread_results(dy, groups)
        return products.sum([0, *range(4, 4 + len(window))]).reshape(shape)
    patches = views.swap_last_axes(_patches(x, window, geometry, groups))
    product = matmul(_by_channel(dy, groups), patches)
    return product.reshape(shape)


def _unpadded(geometry: WindowGeometry) -> WindowGeometry:
    none = (0,) * len(geometry.strides)
    return geometry._replace(pad_before=none, pad_after=none)


def _mirrored(weight: Value, groups: int) -> Value:
    """Returns the weights with their windows flipped, and their inputs and outputs exchanged."""
    outputs, inputs, *window = weight.shape
    weight = views.move_axis(weight.reshape((groups, outputs // groups, inputs, *window)), 1, 2)
    for axis, size in enumerate(window, 3):
        weight = views.slice_axis(weight, axis, size - 1, size, -1)
    return weight.reshape((groups * inputs, outputs // groups, *window))


def _reversed(geometry: WindowGeometry, window: Shape) -> WindowGeometry:
    """Returns the geometry, of stride 1, that leads from the results back to the image."""
    reaches = [(k - 1) * dilation for k, dilation in zip(window, geometry.dilations, strict=True)]
    before, after = (tuple(map(operator.sub, reaches, side)) for side in geometry[2:])
    return geometry._replace(pad_before=before, pad_after=after)


def _has_tiny_groups(weight: Shape, groups: int) -> bool:
    """Says whether the matrices would be too thin to repay unfolding the image into memory.

    The sums are then written out over `[batch, group, output, input, *positions, *window]`.
    """
    return dims.is_nonnegative(MAX_TINY_GROUP - weight[0] // groups)


def _spread(weight: Value, groups: int) -> Value:
    outputs, inputs, *window = weight.shape
    shape = (1, groups, outputs // groups, inputs, *(1 for _ in window), *window)
    return widened(weight).reshape(shape)


def _spread_windows(x: Value, window: Shape, geometry: WindowGeometry, groups: int) -> Value:
    grouped = x.reshape((x.shape[0], groups, 1, x.shape[1] // groups, *x.shape[2:]))
    return unfold(widened(grouped), window, geometry)


def _spread_results(dy: Value, groups: int) -> Value:
    batch, outputs, *positions = dy.shape
    shape = (batch, groups, outputs // groups, 1, *positions, *(1 for _ in positions))
    return widened(dy).reshape(shape)


def _filters(weight: Value, groups: int) -> Value:
    """Reshapes `weight` to `[group, channel of the group, everything else]`."""
    return weight.reshape((groups, weight.shape[0] // groups, dims.product(weight.shape[1:])))


def _by_channel(images: Value, groups: int) -> Value:
    return _filters(views.move_axis(images, 1, 0), groups)


def _patch_order(rank: int) -> list[int]:
    """Returns the permutation that puts unfolded windows into im2col order.

    It takes `[batch, channel, *positions, *window]` to `[channel, *window, batch, *positions]`.
    """
    return [1, *range(2 + rank, 2 + 2 * rank), 0, *range(2, 2 + rank)]


def _patches(x: Value, window: Shape, geometry: WindowGeometry, groups: int) -> Value:
    """Returns the im2col matrices, as `[group, channel and window entry, image and position]`."""
    patches = unfold(x, window, geometry).transpose(_patch_order(len(window)))
    columns = dims.product(patches.shape[1 + len(window) :])
    return patches.reshape((groups, x.shape[1] // groups * dims.product(window), columns))

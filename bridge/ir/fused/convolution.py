"""Convolution of `[batch, channel, *image]` by `[out channel, channel / groups, *window]`.

The decompositions unfold the image into a matrix for each group.
"""

from .. import dims, views
from ..dims import Shape
from ..fused_op import fused_op
from ..graph import Value
from ..trace import expect
from ..windows import Sliding, fold, unfold
from .epilogue import epilogue
from .linear import matmul


@fused_op
def conv(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    sliding: Sliding,
    groups: int,
    activation: str = "",
) -> Value:
    if bias or activation:  # a backend may have the convolution, though not this epilogue
        return epilogue(conv(x, weight, sliding=sliding, groups=groups), bias, 1, activation)
    expect(x.rank == weight.rank > 2, f"cannot convolve {x.type} with {weight.type}")
    x = views.with_shape(x, views.replaced(x.shape, 1, weight.shape[1] * groups), "the input")
    positions = sliding.positions(x.shape[2:], weight.shape[2:])
    product = matmul(_filters(weight, groups), _patches(x, weight.shape[2:], sliding, groups))
    return views.move_axis(product.reshape((weight.shape[0], x.shape[0], *positions)), 0, 1)


@fused_op
def conv_input_grad(
    dy: Value, weight: Value, *, image: Shape, sliding: Sliding, groups: int
) -> Value:
    """Also the forward pass of a transposed convolution."""
    batch, channels, window = dy.shape[0], weight.shape[1] * groups, weight.shape[2:]
    positions = sliding.positions(image, window)
    dy = views.with_shape(dy, (batch, weight.shape[0], *positions), "the output's gradient")
    patches = matmul(views.swap_last_axes(_filters(weight, groups)), _by_channel(dy, groups))
    patches = patches.reshape((channels, *window, batch, *positions))
    windows = patches.transpose(views.inverse_permutation(_patch_order(len(window))))
    return fold(windows, image, sliding)


@fused_op
def conv_weight_grad(x: Value, dy: Value, *, window: Shape, sliding: Sliding, groups: int) -> Value:
    positions = sliding.positions(x.shape[2:], window)
    dy = views.with_shape(dy, (x.shape[0], dy.shape[1], *positions), "the output's gradient")
    patches = views.swap_last_axes(_patches(x, window, sliding, groups))
    product = matmul(_by_channel(dy, groups), patches)
    return product.reshape((dy.shape[1], x.shape[1] // groups, *window))


def _filters(weight: Value, groups: int) -> Value:
    """`[group, channel of the group, everything else]`."""
    return weight.reshape((groups, weight.shape[0] // groups, dims.product(weight.shape[1:])))


def _by_channel(images: Value, groups: int) -> Value:
    return _filters(views.move_axis(images, 1, 0), groups)


def _patch_order(rank: int) -> list[int]:
    """From `[batch, channel, *positions, *window]` to `[channel, *window, batch, *positions]`."""
    return [1, *range(2 + rank, 2 + 2 * rank), 0, *range(2, 2 + rank)]


def _patches(x: Value, window: Shape, sliding: Sliding, groups: int) -> Value:
    """`[group, channel and window entry, image and position]`."""
    patches = unfold(x, window, sliding).transpose(_patch_order(len(window)))
    columns = dims.product(patches.shape[1 + len(window) :])
    return patches.reshape((groups, x.shape[1] // groups * dims.product(window), columns))

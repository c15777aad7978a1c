"""Translates ops between images and columns of patches."""

from paddle_bridge import ir
from paddle_bridge.ir import Value, WindowGeometry, dims, windows

from .registry import Ints, translates


def _geometry(strides: Ints, paddings: Ints, dilations: Ints) -> WindowGeometry:
    """Returns the window geometry.

    Unlike a convolution's, `paddings` is top, left, bottom, right.
    """
    ir.expect(len(paddings) == 4, f"{list(paddings)} cannot pad four sides")
    return WindowGeometry(strides, dilations, paddings[:2], paddings[2:])


@translates("unfold")
def unfold(
    x: Value, *, kernel_sizes: Ints, strides: Ints, paddings: Ints, dilations: Ints
) -> Value:
    patches = windows.unfold(x, kernel_sizes, _geometry(strides, paddings, dilations))
    batch, channels, rows, columns, height, width = patches.shape
    shape = (batch, channels * height * width, rows * columns)
    return patches.transpose((0, 1, 4, 5, 2, 3)).reshape(shape)


@translates("fold")
def fold(
    x: Value,
    *,
    output_sizes: ir.Shape,
    kernel_sizes: Ints,
    strides: Ints,
    paddings: Ints,
    dilations: Ints,
) -> Value:
    geometry = _geometry(strides, paddings, dilations)
    channels = x.shape[1] // dims.product(kernel_sizes)
    positions = geometry.positions(output_sizes, kernel_sizes)
    patches = x.reshape((x.shape[0], channels, *kernel_sizes, *positions))
    return windows.fold(patches.transpose((0, 1, 4, 5, 2, 3)), output_sizes, geometry)


@translates("unfold_grad")
def unfold_grad(
    x: Value, out_grad: Value, *, kernel_sizes: Ints, strides: Ints, paddings: Ints, dilations: Ints
) -> Value:
    return fold(
        out_grad,
        output_sizes=x.shape[2:],
        kernel_sizes=kernel_sizes,
        strides=strides,
        paddings=paddings,
        dilations=dilations,
    )


@translates("fold_grad")
def fold_grad(
    x: Value, out_grad: Value, *, kernel_sizes: Ints, strides: Ints, paddings: Ints, dilations: Ints
) -> Value:
    return unfold(
        out_grad, kernel_sizes=kernel_sizes, strides=strides, paddings=paddings, dilations=dilations
    )

"""Translates deformable convolution.

It samples a column of pixels for each window, then multiplies the filter by those columns.
"""

import functools
import operator

from paddle_bridge import ir
from paddle_bridge.ir import Value, WindowGeometry, dims

from .matmul import matmul, matmul_grad
from .registry import Ints, Outputs, translates
from .sampling import Points


class _Windows:
    """Samples the deformed windows, and holds them and the filter as matrices.

    Each group of channels that shares offsets is sampled as an image of its own.
    """

    def __init__(
        self,
        x: Value,
        offset: Value,
        filter: Value,
        mask: Value | None,
        geometry: WindowGeometry,
        deformable_groups: int,
        groups: int,
    ) -> None:
        (batch, channels, *image), window = x.shape, filter.shape[2:]
        positions = geometry.positions(tuple(image), window)
        self.out_shape = (batch, filter.shape[0], *positions)
        self.taps = taps = (batch * deformable_groups, *window, 1, *positions)
        per_tap = (batch, deformable_groups * dims.product(window), *positions)
        flat = (taps[0], 1, dims.product(taps[1:]))

        offset = ir.with_shape(offset, ir.replaced(per_tap, 1, 2 * per_tap[1]), "the offset")
        offset = offset.reshape(ir.replaced(taps, 3, 2))
        coordinates = []
        for axis, (stride, dilation, before, _) in enumerate(zip(*geometry, strict=True)):
            pixel = ir.iota(taps, 4 + axis) * stride + ir.iota(taps, 1 + axis) * dilation - before
            moved = pixel.astype(x.dtype) + ir.slice_axis(offset, 3, axis, 1)
            coordinates.append(moved.reshape(flat))
        self.points = Points(
            x.reshape((taps[0], channels // deformable_groups, *image)), coordinates
        )
        self.mask = ir.with_shape(mask, per_tap, "the mask").reshape(flat) if mask else 1
        self.sampled = self.points.values()

        depth = dims.product(filter.shape[1:])
        self.weights = filter.reshape((groups, filter.shape[0] // groups, depth))
        self.columns = (self.sampled * self.mask).reshape(
            (batch, groups, depth, dims.product(positions))
        )


@translates("deformable_conv")
def deformable_conv(
    x: Value,
    offset: Value,
    filter: Value,
    mask: Value | None,
    *,
    strides: Ints,
    paddings: Ints,
    dilations: Ints,
    deformable_groups: int,
    groups: int,
) -> Value:
    geometry = WindowGeometry(strides, dilations, paddings, paddings)
    windows = _Windows(x, offset, filter, mask, geometry, deformable_groups, groups)
    return matmul(windows.weights, windows.columns).reshape(windows.out_shape)


@translates("deformable_conv_grad")
def deformable_conv_grad(
    x: Value,
    offset: Value,
    filter: Value,
    mask: Value | None,
    out_grad: Value,
    *,
    strides: Ints,
    paddings: Ints,
    dilations: Ints,
    deformable_groups: int,
    groups: int,
) -> Outputs:
    geometry = WindowGeometry(strides, dilations, paddings, paddings)
    windows = _Windows(x, offset, filter, mask, geometry, deformable_groups, groups)
    points, weights, columns = windows.points, windows.weights, windows.columns
    grads = matmul_grad(
        weights, columns, out_grad.reshape(ir.replaced(columns.shape, 2, weights.shape[1]))
    )
    columns_grad = grads["y_grad"].reshape(windows.sampled.shape)
    sampled_grad = columns_grad * windows.mask
    # A sample that lies exactly on the padding, at -1, gives its offset no gradient.
    near = functools.reduce(operator.and_, (at > -1 for at in points.coordinates))
    moves = [ir.where(near, points.coordinate_grad(sampled_grad, axis), 0) for axis in (0, 1)]
    return {
        "x_grad": points.image_grad(sampled_grad).reshape(x.shape),
        "offset_grad": ir.concat([m.reshape(windows.taps) for m in moves], 3).reshape(offset.shape),
        "filter_grad": grads["x_grad"].reshape(filter.shape),
        "mask_grad": mask and (columns_grad * windows.sampled).sum(1).reshape(mask.shape),
    }

"""Translates image resizing, one axis at a time.

Coordinates are computed in float32 as Paddle's are, since rounding decides which pixel is nearest.
"""

from fractions import Fraction
from typing import NamedTuple

import numpy as np

from paddle_bridge import ir
from paddle_bridge.ir import Dim, DType, Shape, Value, dims, fused

from . import images
from .registry import corrects_paddle, require, translates

_METHODS = {
    "nearest": "floor",
    "linear": "linear",
    "bilinear": "linear",
    "trilinear": "linear",
    "bicubic": "cubic",
}
_LONGEST_SIDE = 1 << 16  # a guard bounds inexactly scaled sizes; longer ones are recompiled

Scales = tuple[float, ...]


class _Resizing(NamedTuple):
    """Describes resizing an image from shape `old` to `new`. A scale of 0 means none was given."""

    old: Shape
    new: Shape
    scales: Scales
    method: str
    align_corners: bool
    align_mode: int

    @property
    def sides(self) -> list[int]:
        """Returns the spatial axes that may change, in the order in which they are resized.

        Along the last axis pixels are read one by one, so it is resized while the image is small.
        """
        if self.old == self.new:
            return []
        sides = enumerate(zip(self.old, self.new, self.scales, strict=True))
        changing = [side for side, (old, new, scale) in sides if old != new or scale not in (0, 1)]
        shrinks = dims.estimate(dims.product(self.new) - dims.product(self.old)) < 0
        return changing if shrinks else changing[::-1]

    def repeats(self, side: int) -> int | None:
        """Returns how often each pixel repeats along this axis, or None if it is not a repeat."""
        old, new = self.old[side], self.new[side]
        times = new // old if old != 0 else 0
        if self.method != "floor" or self.align_corners or not isinstance(times, int):
            return None
        whole = times > 0 and old * times == new and self.scales[side] in (0, times)
        # A step that was rounded down could fall just short of a pixel.
        return times if whole and DType.float32.round(1 / times) >= 1 / times else None

    def coordinates(self, side: int, dtype: DType) -> Value:
        """Returns each new pixel's coordinate in the old image, whose type is `dtype`."""
        position = ir.iota([self.new[side]], 0).astype(DType.float32)
        step = self._step(side)
        if self.method == "cubic":  # the only one whose weights Paddle gives the image's type
            centre = step.astype(dtype) * (position.astype(dtype) + 0.5) - 0.5
            return (step * position).astype(dtype) if self.align_corners else centre
        if self.method == "floor":
            return (step * position).astype(DType.float64) + (0.5 if self.align_corners else 0)
        if self.align_corners or self.align_mode != 0:
            return step * position
        return ir.maximum(step * (position + 0.5) - 0.5, 0)

    def _step(self, side: int) -> Value:
        old, new = (ir.full((), shape[side], DType.float32) for shape in (self.old, self.new))
        if self.align_corners:
            step = (old - 1) / ir.maximum(new - 1, 1)
        elif self.scales[side]:
            # Paddle copies an image whose size does not change, whatever the scales.
            changes = (dims.maximum(a - b, b - a) for a, b in zip(self.old, self.new, strict=True))
            changed = ir.full((), dims.total(changes), DType.int64) > 0
            step = ir.where(changed, ir.full_like(old, 1 / self.scales[side]), 1)
        else:
            step = old / new
        return ir.where(new > 1, step, 0) if len(self.old) == 2 else step


def _scaled(size: Dim, scale: float) -> Dim:
    """Returns `int(size * scale)`, rounded as that floating-point product is."""
    if isinstance(size, int):
        return int(size * scale)
    numerator, denominator = Fraction(scale).limit_denominator(1000).as_integer_ratio()
    if numerator != denominator * Fraction(scale):
        sizes = np.arange(_LONGEST_SIDE)
        differ = sizes[(sizes * scale).astype(int) != sizes * numerator // denominator]
        ir.assume_nonnegative(int(differ.min(initial=_LONGEST_SIDE)) - 1 - size, "")
    return size * numerator // denominator


def _scales(rank: int, scale: Scales, scale_tensor: Value | None, overruled: object) -> Scales:
    if overruled:
        return (0,) * rank
    if scale_tensor:
        known = ir.known_elements(scale_tensor)
        require(known, "the scale is known only at run time")
        scale = tuple(known or ()) * (rank if scale_tensor.size == 1 else 1)
    return scale[:rank] if len(scale) >= rank and min(scale[:rank]) > 0 else (0,) * rank


@translates(*(f"{name}_interp" for name in _METHODS))
def interpolate(
    x: Value,
    scale_tensor: Value | None,
    *,
    data_format: str,
    interp_method: str,
    align_corners: bool,
    align_mode: int,
    out_size: Shape = (),
    size_tensor: Shape = (),
    out_d: Dim = 0,
    out_h: Dim = 0,
    out_w: Dim = 0,
    scale: Scales = (),
) -> Value:
    require(x.dtype.is_float or interp_method == "nearest", f"the image is {x.dtype}")
    x = images.channels_first(x, data_format)
    old = x.shape[2:]
    scales = _scales(len(old), scale, scale_tensor, overruled=size_tensor)
    new = size_tensor or out_size
    if not new:
        new = (
            tuple(map(_scaled, old, scales)) if all(scales) else (out_d, out_h, out_w)[-len(old) :]
        )
    ir.expect(len(new) == len(old), f"cannot resize {list(old)} to {list(new)}")
    for size in (*old, *new):
        ir.assume_nonnegative(size - 1, f"cannot resize {list(old)} to {list(new)}")
    resizing = _Resizing(old, new, scales, _METHODS[interp_method], align_corners, align_mode)
    for side in resizing.sides:
        axis = side + 2
        if times := resizing.repeats(side):
            i = dims.indices(shape := ir.replaced(x.shape, axis, new[side]))
            x = ir.reindex(x, shape, ir.replaced(i, axis, i[axis] // times))
        else:
            at = resizing.coordinates(side, x.dtype)
            x = fused.resample(x, at, axis=axis, method=resizing.method)
    return images.in_format(x, data_format)


@translates(*(f"{name}_interp_grad" for name in _METHODS))
def interpolate_grad(
    x: Value,
    out_size: Value | None,
    size_tensor: list[Value] | None,
    scale_tensor: Value | None,
    output_grad: Value,
    *,
    data_format: str,
    interp_method: str,
    align_corners: bool,
    align_mode: int,
    scale: Scales = (),
) -> Value:
    x, dy = (images.channels_first(value, data_format) for value in (x, output_grad))
    old, new = x.shape[2:], dy.shape[2:]
    corrects_paddle(new == (1,), "one pixel")
    scales = _scales(len(old), scale, scale_tensor, overruled=size_tensor)
    resizing = _Resizing(old, new, scales, _METHODS[interp_method], align_corners, align_mode)
    for side in reversed(resizing.sides):
        axis = side + 2
        if times := resizing.repeats(side):
            dy = dy.reshape((*dy.shape[:axis], old[side], times, *dy.shape[axis + 1 :])).sum(
                axis + 1
            )
        else:
            at = resizing.coordinates(side, dy.dtype)
            dy = fused.resample_grad(dy, at, axis=axis, method=resizing.method, length=old[side])
    return images.in_format(dy, data_format)

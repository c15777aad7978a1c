"""Sliding windows over the spatial axes of images, and their adjoint. Both are views."""

from __future__ import annotations

from typing import NamedTuple

from . import dims, views
from .dims import Dim, Shape
from .graph import Value
from .trace import assume_nonnegative, expect


class Sliding(NamedTuple):
    """How a window moves over the trailing axes of an image: one entry for each."""

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pad_before: Shape
    pad_after: Shape

    def positions(self, image: Shape, window: Shape) -> Shape:
        """How many times the window fits along each axis."""
        expect(len(image) == len(window) == len(self.strides), "the window has the wrong rank")
        expect(min(*self.strides, *self.dilations) > 0, "strides and dilations must be positive")
        counts = []
        for n, k, stride, dilation, before, after in zip(image, window, *self, strict=True):
            room = n + before + after - (k - 1) * dilation - 1
            assume_nonnegative(room, f"a window of {list(window)} does not fit in {list(image)}")
            counts.append(room // stride + 1)
        return tuple(counts)

    def smallest_image(self, positions: Shape, window: Shape) -> Shape:
        """The inverse of `positions`, which up to `stride - 1` more pixels do not change."""
        expect(len(positions) == len(window) == len(self.strides), "the window has the wrong rank")
        sides = zip(positions, window, *self, strict=True)
        return tuple(
            (count - 1) * stride + (k - 1) * dilation + 1 - before - after
            for count, k, stride, dilation, before, after in sides
        )


def unfold(x: Value, window: Shape, sliding: Sliding, fill: float = 0) -> Value:
    """`[..., *image]` as `[..., *positions, *window]`, with `fill` in the padding."""
    rank = len(window)
    batch, image = x.shape[:-rank], x.shape[-rank:]
    shape = (*batch, *sliding.positions(image, window), *window)
    i = dims.indices(shape)
    pixel: list[Dim] = []
    inside: list[Dim] = []
    for axis, (stride, dilation, before, after) in enumerate(zip(*sliding, strict=True)):
        pixel.append(i[len(batch) + axis] * stride + i[x.rank + axis] * dilation - before)
        inside += [pixel[-1]] if before != 0 else []
        inside += [image[axis] - 1 - pixel[-1]] if after != 0 else []
    return views.reindex(x, shape, (*i[: len(batch)], *pixel), inside, fill)


def fold(windows: Value, image: Shape, sliding: Sliding) -> Value:
    """The adjoint of `unfold`: each pixel sums the window entries that lie on it."""
    rank = len(image)
    batch = windows.shape[: -2 * rank]
    positions, window = windows.shape[-2 * rank : -rank], windows.shape[-rank:]
    # Without dilation, a pixel meets only every stride-th entry of the window.
    overlaps = [
        k if dilation > 1 else dims.ceil_div(k, stride)
        for k, stride, dilation in zip(window, sliding.strides, sliding.dilations, strict=True)
    ]
    shape = (*batch, *image, *overlaps)
    i = dims.indices(shape)
    position: list[Dim] = []
    entry: list[Dim] = []
    valid: list[Dim] = []
    for axis, (stride, dilation, before, _) in enumerate(zip(*sliding, strict=True)):
        pixel, overlap = i[len(batch) + axis] + before, i[len(batch) + rank + axis]
        if dilation > 1:
            start = pixel - overlap * dilation
            position.append(start // stride)
            entry.append(overlap)
            valid.append(-(start % stride))
        else:
            position.append(pixel // stride - overlap)
            entry.append(pixel % stride + overlap * stride)
            valid += [] if window[axis] % stride == 0 else [window[axis] - 1 - entry[-1]]
        valid += [position[-1], positions[axis] - 1 - position[-1]]
    landed = views.reindex(windows, shape, (*i[: len(batch)], *position, *entry), valid)
    return landed.sum(range(-rank, 0))

"""Defines sliding windows over the spatial axes of images, and their adjoint, by means of views."""

from __future__ import annotations

import math
from typing import NamedTuple

from . import dims, views
from .builder import assume_nonnegative
from .dims import Dim, Shape
from .graph import Value, expect


class WindowGeometry(NamedTuple):
    """Describes how a window moves over an image's trailing axes, with one entry for each axis."""

    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pad_before: Shape
    pad_after: Shape

    def positions(self, image: Shape, window: Shape) -> Shape:
        """Returns how many times the window fits along each axis."""
        expect(len(image) == len(window) == len(self.strides), "the window has the wrong rank")
        expect(min(*self.strides, *self.dilations) > 0, "strides and dilations must be positive")
        counts = []
        for n, k, stride, dilation, before, after in zip(image, window, *self, strict=True):
            room = n + before + after - (k - 1) * dilation - 1
            assume_nonnegative(room, f"a window of {list(window)} does not fit in {list(image)}")
            counts.append(room // stride + 1)
        return tuple(counts)

    def has_window_in_padding(self, window: Shape) -> bool:
        """Says whether the padding on some side is certain to hold a whole window."""
        return any(
            dims.is_nonnegative(padding - (size - 1) * dilation - 1)
            for side in (self.pad_before, self.pad_after)
            for padding, size, dilation in zip(side, window, self.dilations, strict=True)
        )

    def smallest_image(self, positions: Shape, window: Shape) -> Shape:
        """Returns the smallest image in which the window has this many `positions`.

        An image with up to `stride - 1` more pixels has just as many.
        """
        expect(len(positions) == len(window) == len(self.strides), "the window has the wrong rank")
        sides = zip(positions, window, *self, strict=True)
        return tuple(
            (count - 1) * stride + (k - 1) * dilation + 1 - before - after
            for count, k, stride, dilation, before, after in sides
        )


def unfold(x: Value, window: Shape, geometry: WindowGeometry, fill: float = 0) -> Value:
    """Views `[..., *image]` as `[..., *positions, *window]`, with `fill` in the padding."""
    rank = len(window)
    batch, image = x.shape[:-rank], x.shape[-rank:]
    shape = (*batch, *geometry.positions(image, window), *window)
    i = dims.indices(shape)
    pixel: list[Dim] = []
    inside: list[Dim] = []
    for axis, (stride, dilation, before, after) in enumerate(zip(*geometry, strict=True)):
        pixel.append(i[len(batch) + axis] * stride + i[x.rank + axis] * dilation - before)
        inside += [pixel[-1]] if before != 0 else []
        inside += [image[axis] - 1 - pixel[-1]] if after != 0 else []
    return views.reindex(x, shape, (*i[: len(batch)], *pixel), inside, fill)


def fold(windows: Value, image: Shape, geometry: WindowGeometry) -> Value:
    """Sums the window entries that lie on each pixel, which is the adjoint of `unfold`."""
    rank = len(image)
    batch = windows.shape[: -2 * rank]
    positions, window = windows.shape[-2 * rank : -rank], windows.shape[-rank:]
    # Without dilation, a pixel meets only every stride-th entry of the window.
    overlaps = [
        k if dilation > 1 else 1 if count == 1 else dims.ceil_div(k, stride)
        for count, k, stride, dilation, *_ in zip(positions, window, *geometry, strict=True)
    ]
    shape = (*batch, *image, *overlaps)
    i = dims.indices(shape)
    position: list[Dim] = []
    entry: list[Dim] = []
    valid: list[Dim] = []
    for axis, (stride, dilation, before, _) in enumerate(zip(*geometry, strict=True)):
        pixel, overlap = i[len(batch) + axis] + before, i[len(batch) + rank + axis]
        if dilation > 1:
            start = pixel - overlap * dilation
            position.append(start // stride)
            entry.append(overlap)
            valid.append(-(start % stride))
        elif positions[axis] == 1:
            position.append(0)
            entry.append(pixel)
            valid.append(window[axis] - 1 - pixel)
        else:
            position.append(pixel // stride - overlap)
            entry.append(pixel % stride + overlap * stride)
            valid += [] if window[axis] % stride == 0 else [window[axis] - 1 - entry[-1]]
        valid += [position[-1], positions[axis] - 1 - position[-1]]
    landed = views.reindex(windows, shape, (*i[: len(batch)], *position, *entry), valid)
    return landed.sum(range(-rank, 0))


def unfold_adaptive(x: Value, counts: Shape, fill: float = 0) -> Value:
    """Views `[..., *image]` as `[..., *counts, *window]`, padding smaller windows with `fill`.

    Pixel `p` is in window `w` exactly if pixel `w` would be in window `p` with the sizes swapped,
    so this also finds the windows that each pixel lies in.
    """
    rank = len(counts)
    batch, image = x.shape[:-rank], x.shape[-rank:]
    shape = (*batch, *counts, *map(_widest_span, image, counts))
    i = dims.indices(shape)
    spans = list(map(adaptive_span, i[len(batch) : x.rank], image, counts))
    pixel = [start + entry for (start, _), entry in zip(spans, i[x.rank :], strict=True)]
    inside = [end - 1 - p for (_, end), p in zip(spans, pixel, strict=True)]
    return views.reindex(x, shape, (*i[: len(batch)], *pixel), inside, fill)


def adaptive_span(position: Dim, size: Dim, count: Dim) -> tuple[Dim, Dim]:
    """Returns the start and end of the pixels that one of `count` equal parts of `size` touches."""
    return position * size // count, dims.ceil_div((position + 1) * size, count)


def _widest_span(size: Dim, count: Dim) -> Dim:
    if isinstance(size, int) and isinstance(count, int):
        return dims.ceil_div(size + count - math.gcd(size, count), count)
    return size if count == 1 else dims.ceil_div(size + count - 1, count)

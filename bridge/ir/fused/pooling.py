"""Pooling over the trailing axes of `[batch, channel, *image]`."""

from collections.abc import Callable
from typing import NamedTuple

from .. import dims, elementwise, sources, views
from ..dims import Shape
from ..dtypes import DType
from ..fused_op import fused_op
from ..graph import Value
from ..windows import Sliding, adaptive_span, fold, unfold, unfold_adaptive


@fused_op
def max_pool(x: Value, *, window: Shape, sliding: Sliding) -> Value:
    return unfold(x, window, sliding, x.dtype.lowest).max(_last(window))


@fused_op
def max_pool_grad(x: Value, out: Value, dy: Value, *, window: Shape, sliding: Sliding) -> Value:
    return to_winners(winners_of(x, out, window, sliding), dy, x.shape[2:], window, sliding)


def winners_of(x: Value, maxima: Value, window: Shape, sliding: Sliding) -> Value:
    """The number of each window's first entry that equals its maximum."""
    windows = unfold(x, window, sliding, float("nan"))  # padding equals nothing
    count = dims.product(window)
    narrow = DType.uint8 if isinstance(count, int) and count < 256 else DType.int32
    is_maximum = elementwise.equal(windows, _per_window(maxima, window))
    entries = elementwise.where(is_maximum, _entry_numbers(maxima.shape, window), count)
    return entries.min(_last(window), keepdims=True).astype(narrow)


def to_winners(winners: Value, dy: Value, image: Shape, window: Shape, sliding: Sliding) -> Value:
    """An image in which each window's winner has that window's gradient."""
    won = elementwise.equal(_entry_numbers(dy.shape, window).astype(winners.dtype), winners)
    return fold(elementwise.where(won, _per_window(dy, window), 0), image, sliding)


@fused_op
def avg_pool(x: Value, *, window: Shape, sliding: Sliding, counted_padding: Shape) -> Value:
    """`counted_padding` is how far before, then after, each axis the divisor counts padding."""
    sums = unfold(x, window, sliding).sum(_last(window))
    return sums / _counts(x.shape[2:], window, sliding, counted_padding).astype(x.dtype)


@fused_op
def avg_pool_grad(
    dy: Value, *, image: Shape, window: Shape, sliding: Sliding, counted_padding: Shape
) -> Value:
    share = dy / _counts(image, window, sliding, counted_padding).astype(dy.dtype)
    return fold(_per_window(share, window).broadcast_to((*share.shape, *window)), image, sliding)


class Maxima(NamedTuple):
    out: Value
    pixel: Value  # the index of each first maximum in its flattened image; -1 for an empty window


@fused_op
def max_pool_with_index(x: Value, *, window: Shape, sliding: Sliding) -> Maxima:
    return _maxima(x, lambda image, fill: unfold(image, window, sliding, fill))


@fused_op
def max_pool_with_index_grad(
    index: Value, dy: Value, *, image: Shape, window: Shape, sliding: Sliding
) -> Value:
    pixels = unfold(_pixel_numbers(image), window, sliding, -1)
    won = elementwise.equal(pixels, _per_window(index, window))
    return fold(elementwise.where(won, _per_window(dy, window), 0), image, sliding)


@fused_op
def adaptive_max_pool(x: Value, *, counts: Shape) -> Maxima:
    return _maxima(x, lambda image, fill: unfold_adaptive(image, counts, fill))


@fused_op
def adaptive_max_pool_grad(index: Value, dy: Value, *, image: Shape) -> Value:
    pixels = _per_window(_pixel_numbers(image), image)
    won = elementwise.equal(pixels, unfold_adaptive(index, image, -1))
    return elementwise.where(won, unfold_adaptive(dy, image), 0).sum(_last(image))


@fused_op
def adaptive_avg_pool(x: Value, *, counts: Shape) -> Value:
    sums = unfold_adaptive(x, counts).sum(_last(counts))
    return sums / _adaptive_areas(x.shape[2:], counts).astype(x.dtype)


@fused_op
def adaptive_avg_pool_grad(dy: Value, *, image: Shape) -> Value:
    share = dy / _adaptive_areas(image, dy.shape[2:]).astype(dy.dtype)
    return unfold_adaptive(share, image).sum(_last(image))


def _maxima(x: Value, windows_of: Callable[[Value, float], Value]) -> Maxima:
    image, nowhere = x.shape[2:], DType.int32.highest
    windows = windows_of(x, x.dtype.lowest)
    out = windows.max(_last(image))
    is_nan = elementwise.not_equal(windows, windows)
    is_maximum = elementwise.equal(windows, _per_window(out, image)) | is_nan
    pixels = windows_of(_pixel_numbers(image), nowhere)
    first = elementwise.where(is_maximum, pixels, nowhere).min(_last(image))
    return Maxima(out, elementwise.where(first < nowhere, first, -1))


def _entry_numbers(pooled: Shape, window: Shape) -> Value:
    shape = (*pooled, *window)
    number = dims.flatten_index(dims.indices(shape)[len(pooled) :], window)
    return sources.INDEX(expression=number, shape=shape).astype(DType.int32)


def _pixel_numbers(image: Shape) -> Value:
    number = dims.flatten_index(dims.indices(image), image)
    return sources.INDEX(expression=number, shape=image).astype(DType.int32)


def _adaptive_areas(image: Shape, counts: Shape) -> Value:
    spans = map(adaptive_span, dims.indices(counts), image, counts)
    return sources.INDEX(expression=dims.product(end - start for start, end in spans), shape=counts)


def _last(window: Shape) -> range:
    return range(-len(window), 0)


def _per_window(x: Value, window: Shape) -> Value:
    return views.reshape(x, (*x.shape, *(1 for _ in window)))


def _counts(image: Shape, window: Shape, sliding: Sliding, counted_padding: Shape) -> Value:
    positions = sliding.positions(image, window)
    extents = []
    for axis, i in enumerate(dims.indices(positions)):
        start = i * sliding.strides[axis] - sliding.pad_before[axis]
        end = start + window[axis]
        before, after = counted_padding[axis], counted_padding[len(image) + axis]
        start = start if before == sliding.pad_before[axis] else dims.maximum(start, -before)
        end = end if after == sliding.pad_after[axis] else dims.minimum(end, image[axis] + after)
        extents.append(end - start)
    return sources.INDEX(expression=dims.product(extents), shape=positions)

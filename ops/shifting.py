"""Translates shifts, padding and triangles.

The gradients are views, so the loop that adds a value's gradients reads them where they are.
"""

import functools
import operator

from paddle_bridge import ir
from paddle_bridge.errors import Declined
from paddle_bridge.ir import Dim, DType, Shape, Value, dims

from . import images
from .registry import Ints, require, translates
from .slicing import Span, place, take


@translates("flip")
def flip(x: Value, *, axis: Ints) -> Value:
    return take(x, {a: Span(x.shape[a] - 1, x.shape[a], -1) for a in x.axes(axis)})


def _rotate(x: Value, axis: int, shift: Dim) -> Value:
    """Rolls one axis by selecting between two shifted views.

    Each of those can be read a vector at a time, unlike a single view that wraps around.
    """
    size = x.shape[axis]
    if size == 0 or (shift := shift % size) == 0:
        return x

    def moved(source: Dim, target: Dim, length: Dim) -> Value:
        return place(take(x, {axis: Span(source, length)}), {axis: Span(target, length)}, x.shape)

    wrapped = ir.iota(x.shape, axis) < shift
    return ir.where(wrapped, moved(size - shift, 0, shift), moved(0, shift, size - shift))


@translates("roll")
def roll(x: Value, *, shifts: Shape, axis: Ints) -> Value:
    ir.expect(len(shifts) == max(1, len(axis)), "each axis needs one shift")
    if not axis:
        return _rotate(x.reshape([x.size]), 0, shifts[0]).reshape(x.shape)
    for a, shift in zip(axis, shifts, strict=True):
        x = _rotate(x, x.axis(a), shift)
    return x


@translates("roll_grad")
def roll_grad(x: Value, out_grad: Value, *, shifts: Shape, axis: Ints) -> Value:
    return roll(out_grad, shifts=tuple(-shift for shift in shifts), axis=axis)


@translates("pad")
def pad(x: Value, *, paddings: Shape, pad_value: float) -> Value:
    ir.expect(len(paddings) == 2 * x.rank, f"{list(paddings)} cannot pad {x.type}")
    return ir.pad(x, paddings[::2], paddings[1::2], pad_value)


@translates("pad_grad")
def pad_grad(
    x: Value | None, out_grad: Value, pad_value: Value | None, *, paddings: Shape
) -> Value:
    return pad(out_grad, paddings=tuple(-amount for amount in paddings), pad_value=0)


def _image_margins(paddings: Shape, data_format: str) -> dict[int, tuple[Dim, Dim]]:
    """Returns the padding before and after each padded axis. Paddle lists the width's first."""
    ir.expect(len(paddings) == 6, f"{list(paddings)} cannot pad three axes")
    width = 4 if data_format == "NCDHW" else 3
    margins = {width - i: (paddings[2 * i], paddings[2 * i + 1]) for i in range(3)}
    return {axis: amounts for axis, amounts in margins.items() if amounts != (0, 0)}


def _for_every_axis(margins: dict[int, tuple[Dim, Dim]]) -> Shape:
    return tuple(amount for axis in range(5) for amount in margins.get(axis, (0, 0)))


def _margin_sources(mode: str, size: Dim, before: Dim, after: Dim) -> tuple[Span, Span]:
    """Returns the spans that the two margins copy. A step of 0 repeats one element."""
    for amount in (before, after):
        ir.assume_nonnegative(amount, f"{mode} padding cannot be negative")
        spare = {"reflect": size - 1 - amount, "circular": size - amount}.get(mode, size - 1)
        ir.assume_nonnegative(spare, f"a size of {size} is too small for {mode} padding")
    match mode:
        case "reflect":
            return Span(before, before, -1), Span(size - 2, after, -1)
        case "circular":
            return Span(size - before, before), Span(0, after)
        case "replicate":
            return Span(0, before, 0), Span(size - 1, after, 0)
    raise Declined(f"{mode} padding is not supported")


@translates("pad3d")
def pad3d(x: Value, *, paddings: Shape, mode: str, pad_value: float, data_format: str) -> Value:
    margins = _image_margins(paddings, data_format)
    if mode == "constant":
        return pad(x, paddings=_for_every_axis(margins), pad_value=pad_value)
    fixed = isinstance(dims.total(x.shape[axis] for axis in margins), int)
    require(fixed or mode != "circular", "circular padding may wrap around more than once")
    for axis, amounts in margins.items():
        low, high = (take(x, {axis: s}) for s in _margin_sources(mode, x.shape[axis], *amounts))
        x = ir.concat([low, x, high], axis)
    return x


@translates("pad3d_grad")
def pad3d_grad(x: Value, out_grad: Value, *, paddings: Shape, mode: str, data_format: str) -> Value:
    margins = _image_margins(paddings, data_format)
    if mode == "constant":
        return pad_grad(x, out_grad, None, paddings=_for_every_axis(margins))
    for axis, (before, after) in margins.items():
        size = x.shape[axis]
        terms = [take(out_grad, {axis: Span(before, size)})]
        sources = _margin_sources(mode, size, before, after)
        for start, source in zip((0, before + size), sources, strict=True):
            margin = take(out_grad, {axis: Span(start, source.length)})
            if source.step == 0:
                margin, source = margin.sum(axis, keepdims=True), Span(source.start, 1)
            terms.append(place(margin, {axis: source}, terms[0].shape))
        out_grad = functools.reduce(operator.add, terms)
    return out_grad


def _shift_frames(x: Value, frames: int, ratio: float, data_format: str, direction: int) -> Value:
    """Moves a share of the channels one frame in `direction`, and as many the opposite way."""
    x = images.channels_first(x, data_format)
    channels = x.shape[1]
    if not isinstance(channels, int):
        raise Declined("the number of channels is known only at run time")
    ir.expect(frames > 0, "a clip needs frames")
    clips = x.reshape((x.shape[0] // frames, frames, *x.shape[1:]))
    share, channel = DType.float32.round(channels * ratio), ir.iota(clips.shape, 2)
    moved = ir.where(
        channel < int(share), *(ir.shifted(clips, 1, n) for n in (direction, -direction))
    )
    out = ir.where(channel < int(2 * share), moved, clips)
    return images.in_format(out.reshape(x.shape), data_format)


@translates("temporal_shift")
def temporal_shift(x: Value, *, seg_num: int, shift_ratio: float, data_format: str) -> Value:
    return _shift_frames(x, seg_num, shift_ratio, data_format, direction=1)


@translates("temporal_shift_grad")
def temporal_shift_grad(
    out_grad: Value, *, seg_num: int, shift_ratio: float, data_format: str
) -> Value:
    return _shift_frames(out_grad, seg_num, shift_ratio, data_format, direction=-1)


def _above_diagonal(x: Value) -> Value:
    """Returns how far each element lies above the main diagonal."""
    ir.expect(x.rank >= 2, f"{x.type} has no diagonal")
    return ir.iota(x.shape, -1) - ir.iota(x.shape, -2)


@translates("tril")
def tril(x: Value, *, diagonal: int) -> Value:
    return ir.where(_above_diagonal(x) <= diagonal, x, 0)


@translates("tril_grad")
def tril_grad(out_grad: Value, *, diagonal: int) -> Value:
    return tril(out_grad, diagonal=diagonal)


@translates("triu")
def triu(x: Value, *, diagonal: int) -> Value:
    return ir.where(_above_diagonal(x) >= diagonal, x, 0)


@translates("triu_grad")
def triu_grad(out_grad: Value, *, diagonal: int) -> Value:
    return triu(out_grad, diagonal=diagonal)

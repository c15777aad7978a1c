"""Translates slices. Each is a view, and so is its gradient."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

from paddle_bridge import ir
from paddle_bridge.ir import Dim, DType, Shape, Value, dims

from .registry import Ints, Outputs, require, translates

FAR = 1 << 30  # Paddle writes an open end as a bound at least this large


class Span(NamedTuple):
    """A span is a strided range of positions along one axis, all of which are in bounds."""

    start: Dim
    length: Dim
    step: int = 1


def take(x: Value, spans: Mapping[int, Span]) -> Value:
    """Slices `x` by a span for each of the given axes."""
    for axis, span in spans.items():
        x = ir.slice_axis(x, axis, *span)
    return x


def place(part: Value, spans: Mapping[int, Span], shape: Shape) -> Value:
    """Puts `part` at `spans` amid zeros, which is the adjoint of `take`.

    As a view, it costs no pass of its own.
    """
    part = ir.with_shape(part, _part_shape(spans, shape))
    index, inside = list(dims.indices(shape)), []
    for axis, (start, length, step) in spans.items():
        distance = index[axis] - start if step > 0 else start - index[axis]
        index[axis] = distance // abs(step)
        inside += [distance, length - 1 - index[axis], -(distance % abs(step))]
    return ir.reindex(part, shape, index, inside)


def scattered(x: Value, starts: Mapping[int, Value], part: Value) -> Value:
    """Writes `part` into `x`, from these positions on along their axes and whole along the rest.

    Where `x` may be overwritten, that costs no more than the part's size.
    """
    outer = max(starts) + 1
    rows = ir.full((), 0, DType.int64)
    for axis, size in enumerate(x.shape[:outer]):
        rows = rows * size + ir.iota(part.shape[:outer], axis) + starts.get(axis, 0)
    table, updates = (
        v.reshape((dims.product(v.shape[:outer]), dims.product(x.shape[outer:]))) for v in (x, part)
    )
    return ir.scatter_rows(table, rows.reshape([rows.size]), updates, accumulate=False).reshape(
        x.shape
    )


def _part_shape(spans: Mapping[int, Span], shape: Shape) -> Shape:
    return tuple(spans[axis].length if axis in spans else n for axis, n in enumerate(shape))


def _from_front(bound: Dim, size: Dim) -> Dim:
    """Counts a bound from the front.

    The sign of a symbolic one is a guess, which a guard checks.
    """
    negative = dims.estimate(bound) < 0
    ir.assume_nonnegative(-1 - bound if negative else bound, "")
    return bound + size if negative else bound


def _position(index: Dim, size: Dim) -> Dim:
    """Counts one element's index from the front.

    The sign of a difference like `n - 1 - i` is not guessed, as a wrong guess would need a plan for
    each `i`.
    """
    terms = dims.terms(index)
    if any(n < 0 for atoms, n in terms.items() if atoms) and any(n > 0 for n in terms.values()):
        return index + size * dims.minimum(dims.maximum(-index, 0), 1)
    return _from_front(index, size)


def _clamped(bound: Dim, size: Dim, low: int, narrow: bool) -> Dim:
    """Clamps a slice bound to between `low` and `size + low`, as Python does.

    Where the outcome is all but certain it is assumed, which keeps the result's size simple:
    `x[:1]` must have size 1 rather than `min(1, n)`, or it would not broadcast.
    """
    high = size + low
    if isinstance(size, dims.Poly) and isinstance(bound, int):
        if abs(bound) >= FAR:
            ir.assume_nonnegative(min(abs(bound), 1 << 62) - 1 - size, "")
            return high if bound > 0 else low
        if narrow or abs(bound) <= 2:
            position = _from_front(bound, size)
            ir.assume_nonnegative(position - low if bound < 0 else high - position, "")
            return position
    position = _from_front(bound, size)
    if dims.estimate(bound) < 0:
        return dims.maximum(position, low)
    return dims.minimum(position, high)


def _span(size: Dim, start: Dim, end: Dim, step: int) -> Span:
    ir.expect(step != 0, "a step must not be 0")
    if isinstance(start, dims.Poly) and end - start == step == 1:
        ir.assume_nonnegative(dims.maximum(start, -2 - start), "")  # as x[-1:0] is empty
        return _single(size, start)
    first, stop = (_clamped(b, size, -(step < 0), end - start in (1, -1)) for b in (start, end))
    distance = stop - first if step > 0 else first - stop
    return Span(first, dims.ceil_div(dims.maximum(distance, 0), abs(step)), step)


def _single(size: Dim, index: Dim) -> Span:
    position = _position(index, size)
    for margin in (position, size - 1 - position):
        ir.assume_nonnegative(margin, f"the index {index} is out of range for a size of {size}")
    return Span(position, 1)


class _Selection:
    """A selection is `x[...]`. The `dropped` axes are indexed by a number rather than a range."""

    def __init__(
        self, x: Value, axes: Ints, starts: Shape, ends: Shape, steps: Ints = (), dropped: Ints = ()
    ) -> None:
        steps, dropped = steps or (1,) * len(axes), x.axes(dropped)
        ir.expect(len(axes) == len(starts) == len(ends) == len(steps), "each axis needs its bounds")
        self.whole = x.shape
        self.spans = {
            a: _single(x.shape[a], start) if a in dropped else _span(x.shape[a], start, end, step)
            for a, start, end, step in zip(map(x.axis, axes), starts, ends, steps, strict=True)
        }
        self.part = _part_shape(self.spans, x.shape)
        self.shape = tuple(n for axis, n in enumerate(self.part) if axis not in dropped)

    def read(self, x: Value) -> Value:
        return take(x, self.spans).reshape(self.shape)

    def amid_zeros(self, part: Value) -> Value:
        return place(ir.with_shape(part, self.shape).reshape(self.part), self.spans, self.whole)

    def write(self, x: Value, values: Value) -> Value:
        spread = values.reshape(self.aligned(values)).broadcast_to(self.shape)
        if self._is_moving_window():
            starts = {a: ir.full((), span.start, DType.int64) for a, span in self.spans.items()}
            return scattered(x, starts, spread.reshape(self.part))
        selected = self.amid_zeros(ir.full(self.shape, True, DType.bool))
        return ir.where(selected, self.amid_zeros(spread), x)

    def _is_moving_window(self) -> bool:
        """Says whether a few elements are selected at a position that changes, as in a KV cache."""
        spans = self.spans.values()
        is_window = all(isinstance(span.length, int) and span.step == 1 for span in spans)
        return is_window and any(isinstance(span.start, dims.Poly) for span in spans)

    def aligned(self, values: Value) -> Shape:
        """Returns the shape of values to write, less any extra leading axes of size 1."""
        return values.shape[max(0, values.rank - len(self.shape)) :]


@translates("slice")
def slice_(input: Value, *, axes: Ints, starts: Shape, ends: Shape, decrease_axis: Ints) -> Value:
    return _Selection(input, axes, starts, ends, dropped=decrease_axis).read(input)


@translates("slice_grad")
def slice_grad(
    input: Value, out_grad: Value, *, axes: Ints, starts: Shape, ends: Shape, decrease_axis: Ints
) -> Value:
    return _Selection(input, axes, starts, ends, dropped=decrease_axis).amid_zeros(out_grad)


@translates("strided_slice")
def strided_slice(x: Value, *, axes: Ints, starts: Shape, ends: Shape, strides: Ints) -> Value:
    return _Selection(x, axes, starts, ends, strides).read(x)


@translates("strided_slice_grad")
def strided_slice_grad(
    x: Value, out_grad: Value, *, axes: Ints, starts: Shape, ends: Shape, strides: Ints
) -> Value:
    return _Selection(x, axes, starts, ends, strides).amid_zeros(out_grad)


@translates("set_value_with_tensor")
def set_value_with_tensor(
    x: Value,
    values: Value,
    *,
    starts: Shape,
    ends: Shape,
    steps: Ints,
    axes: Ints,
    decrease_axes: Ints,
    none_axes: Ints,
) -> Value:
    require(not none_axes or values.size == 1, "None in an index is not supported")
    if len(axes) == 1 and isinstance(starts[0], dims.Poly) and steps == (1,):
        axis, count = x.axis(axes[0]), ends[0] - starts[0]
        if decrease_axes and values.rank == x.rank - 1:
            return _written_at(x, axis, starts[0], ir.unsqueeze(values, axis))
        fits = not decrease_axes and values.rank == x.rank and values.shape[axis] == count
        if fits and dims.estimate(starts[0]) >= 0:
            ir.assume_nonnegative(starts[0], "")  # or the range could be empty, as x[-1:0] is
            return _written_at(x, axis, starts[0], values)
    return _Selection(x, axes, starts, ends, steps, decrease_axes).write(x, values)


def _written_at(cache: Value, axis: int, start: Dim, rows: Value) -> Value:
    """Writes rows from a position that is known only at run time, as decoding does to its cache.

    Paddle drops rows that lie past the end without a word, and the model then forgets them.
    """
    size, count = cache.shape[axis], rows.shape[axis]
    given = ir.full((), start, DType.int64)
    first = ir.where(given < 0, given + size, given)
    length = size if isinstance(size, int) else "the tensor's length"
    outside = ((first < 0) | (first + count > size)) & (ir.full((), count, DType.int64) > 0)
    ir.check(outside, given, f"the position of a write must let it end by {length}")
    return scattered(cache, {axis: first}, rows.broadcast_to(ir.replaced(cache.shape, axis, count)))


@translates("set_value_with_tensor_grad")
def set_value_with_tensor_grad(
    values: Value | None,
    out_grad: Value,
    *,
    starts: Shape,
    ends: Shape,
    steps: Ints,
    axes: Ints,
    decrease_axes: Ints,
    none_axes: Ints,
) -> Outputs:
    require(not (none_axes and values) or values.size == 1, "None in an index is not supported")
    selection = _Selection(out_grad, axes, starts, ends, steps, decrease_axes)
    written = values and ir.sum_to(selection.read(out_grad), selection.aligned(values))
    return {
        "x_grad": selection.write(out_grad, ir.full((), 0, out_grad.dtype)),
        "values_grad": written and values and written.reshape(values.shape),
    }


@translates("set_value")
def set_value(
    x: Value,
    *,
    starts: Shape,
    ends: Shape,
    steps: Ints,
    axes: Ints,
    decrease_axes: Ints,
    none_axes: Ints,
    shape: Ints,
    values: tuple[float, ...],
) -> Value:
    require(not none_axes or len(values) == 1, "None in an index is not supported")
    selection = _Selection(x, axes, starts, ends, steps, decrease_axes)
    return selection.write(x, ir.constant(values, x.dtype, shape))

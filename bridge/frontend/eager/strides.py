"""Turns Paddle's strided views of memory into the IR's views of values, and back."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from paddle_bridge import ir
from paddle_bridge.ir import Dim, DType, Shape, Value, dims

from .numbers import Numbers
from .trace import View


class Layout(NamedTuple):
    """A layout locates a view's elements among those of its base, which are in row-major order."""

    shape: Shape
    strides: Shape
    offset: Dim
    order: Sequence[int]  # the axes that move through memory, from the slowest
    is_whole: bool  # it has each element of the base, and only repeats along the other axes

    def read(self, base: Value) -> Value:
        if not self.is_whole:
            steps = zip(dims.indices(self.shape), self.strides, strict=True)
            position = self.offset + dims.total(i * stride for i, stride in steps)
            return ir.reindex(base.reshape([base.size]), self.shape, [position])
        moving = sorted(self.order)
        if moving != list(self.order):
            in_memory = base.reshape(self.shape[axis] for axis in self.order)
            base = in_memory.transpose(map(self.order.index, moving))
        sizes = (n if axis in moving else 1 for axis, n in enumerate(self.shape))
        return base.reshape(sizes).broadcast_to(self.shape)

    def write(self, base: Value, part: Value) -> Value:
        """Returns the base with `part` in this place. Raises InvalidGraph if the view overlaps."""
        still = [axis for axis in range(part.rank) if axis not in self.order]
        ir.expect(all(self.shape[axis] == 1 for axis in still), "it writes an element twice")
        if self.is_whole:
            in_order = list(self.order) == sorted(self.order)
            return (part if in_order else part.transpose([*still, *self.order])).reshape(base.shape)
        rest = dims.flatten_index(dims.indices(base.shape), base.shape) - self.offset
        index: list[Dim] = [0] * part.rank
        inside = [rest]
        for depth, axis in enumerate(self.order):
            inner = (self.strides[a] * (self.shape[a] - 1) for a in self.order[depth + 1 :])
            ir.assume_nonnegative(self.strides[axis] - 1 - dims.total(inner), "its rows overlap")
            index[axis] = rest // self.strides[axis]
            rest -= index[axis] * self.strides[axis]
            inside.append(self.shape[axis] - 1 - index[axis])
        selected, placed = (
            ir.reindex(value, base.shape, index, [*inside, -rest])
            for value in (ir.full(self.shape, True, DType.bool), part)
        )
        return ir.where(selected, placed, base)


def layout_of(view: View, base: Shape, numbers: Numbers) -> Layout:
    """Returns a view's layout, in terms of its base's sizes where the sightings allow."""
    shape = _shape_of(view, base, numbers)
    offset, first_stride = numbers.size(view.start + view.rank), view.start + view.rank + 1
    order = [axis for axis in range(view.rank) if shape[axis] != 1]
    if not view.is_contiguous:
        order = [axis for axis in order if numbers.latest(first_stride + axis)]
        order.sort(key=lambda axis: -numbers.latest(first_stride + axis))

    strides: list[Dim] = [0] * view.rank
    dense: Dim = 1
    is_dense = offset == 0
    for axis in reversed(order):
        guesses = [dense, *(dims.product(base[i:]) for i in range(len(base)))]
        strides[axis] = dense if view.is_contiguous else numbers.size(first_stride + axis, guesses)
        is_dense &= strides[axis] == dense
        dense = strides[axis] * shape[axis]
    is_whole = is_dense and numbers.have_been_equal(dense, dims.product(base))
    return Layout(shape, tuple(strides), offset, order, is_whole)


def _shape_of(view: View, base: Shape, numbers: Numbers) -> Shape:
    positions = range(view.start, view.start + view.rank)

    def guesses() -> Iterator[Dim]:
        known = [numbers.size(position) for position in positions if numbers.is_known(position)]
        yield dims.product(base) // dims.product(known)
        for size in base:
            yield from (size // n for n in known if isinstance(n, int))
            yield from (size - 1, size // 2)

    return tuple(numbers.size(position, guesses()) for position in positions)

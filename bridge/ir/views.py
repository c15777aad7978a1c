"""Defines views, which only rearrange elements and become strides or index arithmetic in a plan."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from . import dims, sources
from .builder import assume_equal, assume_nonnegative
from .dims import Dim, Shape
from .graph import Node, Op, Primitive, Type, Value, expect
from .memo import memoised


class View(Primitive):
    """A view is a primitive whose every element is one element of the operand, or a fill value."""


@View
def RESHAPE(x: Type, *, shape: Shape) -> Type:
    problem = f"cannot reshape {list(x.shape)} to {list(shape)}"
    assume_equal(dims.product(x.shape), dims.product(shape), problem)
    for size in shape:
        assume_nonnegative(size, problem)
    return Type(x.dtype, shape)


@View
@memoised
def TRANSPOSE(x: Type, *, permutation: tuple[int, ...]) -> Type:
    valid = sorted(permutation) == list(range(len(x.shape)))
    expect(valid, f"{list(permutation)} does not permute the axes of {x}")
    return Type(x.dtype, tuple(x.shape[axis] for axis in permutation))


@View
@memoised
def BROADCAST(x: Type, *, shape: Shape) -> Type:
    fits = len(shape) == len(x.shape) and all(
        old in (1, new) for old, new in zip(x.shape, shape, strict=True)
    )
    expect(fits, f"cannot broadcast {list(x.shape)} to {list(shape)}")
    return Type(x.dtype, shape)


@View
def REINDEX(x: Type, *, shape: Shape, index: Shape, where: Shape, fill: float | bool) -> Type:
    """Reads `x` through an index map with a validity condition.

    `out[i] = x[index] if min(where) >= 0 else fill`, where `index` and `where` are expressions of
    `i = dims.indices(shape)`.
    """
    expect(len(index) == len(x.shape), f"{len(index)} indices do not address {x}")
    for size in shape:
        assume_nonnegative(size, f"{list(x.shape)} is too small: the result would be {list(shape)}")
    return Type(x.dtype, shape)


class Source(NamedTuple):
    """A source is the operand `position` that a view reads, valid if no `where` is negative."""

    position: Shape
    where: Shape = ()


def source_of(view: Node, index: Shape) -> Source:
    """Returns where in its operand a view reads the element at `index`."""
    return _source(view.op, view.operands[0].shape, view.out.shape, index, **view.attrs)


@memoised
def _source(op: Op, old: Shape, new: Shape, at_index: Shape, /, **attrs: Any) -> Source:
    if op is TRANSPOSE:
        return Source(tuple(at_index[attrs["permutation"].index(a)] for a in range(len(old))))
    if op is BROADCAST:
        return Source(tuple(0 if n == 1 else i for i, n in zip(at_index, old, strict=True)))
    if op is RESHAPE:
        if [n for n in old if n != 1] == [n for n in new if n != 1]:
            moving = (i for i, n in zip(at_index, new, strict=True) if n != 1)
            return Source(tuple(0 if n == 1 else next(moving) for n in old))
        return Source(dims.unflatten_index(dims.flatten_index(at_index, new), old))
    return Source(at(attrs["index"], new, at_index), at(attrs["where"], new, at_index))


def at(expressions: Iterable[Dim], shape: Shape, index: Shape) -> Shape:
    """Evaluates expressions of `dims.indices(shape)` at one `index`."""
    own = map(dims.as_symbol, dims.indices(shape))
    values = {symbol: i for symbol, i in zip(own, index, strict=True) if symbol}
    return tuple(dims.substitute(expression, values) for expression in expressions)


def _uniform(x: Value, type_: Type) -> Value | None:
    value = sources.uniform_value(x)
    return None if value is None else sources.full(type_.shape, value, x.dtype)


def _view(op: View, x: Value, **attrs: object) -> Value:
    result = op(x, **attrs)
    return _uniform(x, result.type) or result


def reshape(x: Value, shape: Iterable[Dim]) -> Value:
    """Reshapes `x`. One size may be -1, and is then inferred."""
    sizes = tuple(shape)
    if -1 in sizes:
        rest = -dims.product(sizes)
        expect(sizes.count(-1) == 1 and rest != 0, f"cannot infer the -1 in {list(sizes)}")
        sizes = tuple(x.size // rest if n == -1 else n for n in sizes)
    if x.node.op is RESHAPE and x.node.operands[0].size == x.size:
        x = x.node.operands[0]
    return x if sizes == x.shape else _view(RESHAPE, x, shape=sizes)


def transpose(x: Value, permutation: Iterable[int]) -> Value:
    order = tuple(map(x.axis, permutation))
    if x.node.op is TRANSPOSE and len(order) == x.rank:
        x, order = x.node.operands[0], tuple(x.node.attrs["permutation"][a] for a in order)
    return x if order == tuple(range(x.rank)) else _view(TRANSPOSE, x, permutation=order)


def inverse_permutation(permutation: Sequence[int]) -> list[int]:
    return sorted(range(len(permutation)), key=lambda axis: permutation[axis] % len(permutation))


def move_axis(x: Value, source: int, destination: int) -> Value:
    order = [axis for axis in range(x.rank) if axis != x.axis(source)]
    order.insert(x.axis(destination), x.axis(source))
    return transpose(x, order)


def swap_last_axes(x: Value) -> Value:
    return move_axis(x, -1, -2)


def unsqueeze(x: Value, axis: int) -> Value:
    expect(-x.rank - 1 <= axis <= x.rank, f"cannot insert axis {axis} into {x.type}")
    axis %= x.rank + 1
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def along(vector: Value, axis: int, rank: int) -> Value:
    """Reshapes a vector to broadcast along one axis of a tensor of rank `rank`."""
    return reshape(vector, (vector.size if a == axis % rank else 1 for a in range(rank)))


def replaced(shape: Shape, axis: int, size: Dim) -> Shape:
    """Returns `shape` with `size` at `axis`."""
    axis %= len(shape)
    return (*shape[:axis], size, *shape[axis + 1 :])


def broadcast_shapes(*shapes: Shape) -> Shape:
    """Returns the shape that all of `shapes` broadcast to.

    A symbolic size is assumed not to be a broadcast 1. If it is, a guard fails and the graph is
    built again.
    """
    if shapes.count(shapes[0]) == len(shapes):
        return shapes[0]
    problem = f"cannot broadcast {' with '.join(str(list(shape)) for shape in shapes)}"
    result: list[Dim] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis, size in enumerate(shape, len(result) - len(shape)):
            if size != 1 and result[axis] != 1:
                assume_equal(size, result[axis], problem)
            if result[axis] == 1 or (size != 1 and isinstance(size, int)):
                result[axis] = size
    return tuple(result)


def with_shape(x: Value, shape: Iterable[Dim], what: str = "an operand") -> Value:
    """Returns `x` with `shape`, which must equal its own but may be written in other symbols."""
    sizes = tuple(shape)
    if sizes == x.shape:
        return x
    problem = f"{what} has shape {list(x.shape)}, but {list(sizes)} is needed"
    expect(len(sizes) == x.rank, problem)
    for old, new in zip(x.shape, sizes, strict=True):
        assume_equal(old, new, problem)
    return reindex(x, sizes, dims.indices(sizes))


def broadcast_to(x: Value, shape: Iterable[Dim]) -> Value:
    sizes = tuple(shape)
    if sizes == x.shape:
        return x
    expect(len(sizes) >= x.rank, f"cannot broadcast {list(x.shape)} to {list(sizes)}")
    x = reshape(x, (1,) * (len(sizes) - x.rank) + x.shape)
    x = with_shape(x, (1 if old == 1 else new for old, new in zip(x.shape, sizes, strict=True)))
    return x if sizes == x.shape else _view(BROADCAST, x, shape=sizes)


def reindex(
    x: Value, shape: Shape, index: Iterable[Dim], where: Iterable[Dim] = (), fill: float = 0
) -> Value:
    """Builds a `REINDEX` view. The caller ensures that `index` is in `x` wherever `where` holds."""
    position = tuple(index)
    conditions = tuple(dict.fromkeys(c for c in where if not dims.is_nonnegative(c)))
    if not conditions and shape == x.shape and position == dims.indices(shape):
        return x
    result = REINDEX(x, shape=shape, index=position, where=conditions, fill=x.dtype.round(fill))
    if x.size == 0:
        return sources.full_like(result, fill)
    return result if conditions else _uniform(x, result.type) or result


def slice_axis(x: Value, axis: int, start: Dim, count: Dim, step: int = 1) -> Value:
    """Returns `count` elements along `axis` from `start` on, all of which must be in bounds."""
    shape = replaced(x.shape, x.axis(axis), count)
    i = dims.indices(shape)
    return reindex(x, shape, replaced(i, axis, start + i[axis] * step))


def pad(x: Value, before: Sequence[Dim], after: Sequence[Dim], fill: float = 0) -> Value:
    """Pads the trailing axes, as many as there are amounts. A negative amount crops."""
    untouched = (0,) * (x.rank - len(before))
    lows, highs = (*untouched, *before), (*untouched, *after)
    shape = tuple(n + low + high for n, low, high in zip(x.shape, lows, highs, strict=True))
    index = [i - low for i, low in zip(dims.indices(shape), lows, strict=True)]
    inside = [edge for i, n in zip(index, x.shape, strict=True) for edge in (i, n - 1 - i)]
    return reindex(x, shape, index, inside, fill)


def shifted(x: Value, axis: int, distance: int, fill: float = 0) -> Value:
    """Moves the elements `distance` places along `axis`, and puts `fill` where they leave."""
    i = dims.indices(x.shape)
    source = i[axis] - distance
    inside = source if distance > 0 else x.shape[axis] - 1 - source
    return reindex(x, x.shape, replaced(i, axis, source), [inside], fill)

"""Describes one stored value as a loop nest: its axes, their order and a reduction's chunks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from paddle_bridge.ir import Dim, DType, Origin, Shape, dims
from paddle_bridge.ir.dims import Symbol

from . import expr
from .expr import Expr
from .memory import Buffer, Strided

SHORT_ROW = 8  # too few elements to fill a vector
LONG_COLUMN = 64
LONG_ROW = 1 << 15
ROW_CHUNK = 1 << 13
EXACT_ENOUGH_TERMS = 1 << 8  # for one float32 accumulator


class Chunks(NamedTuple):
    """Splits a reduction into chunks of `length` terms, one for each value of `axis`."""

    axis: Symbol
    length: Dim


@dataclass(frozen=True)
class Assignment:
    """An assignment sets `buffer[address] = value` at every position of `axes`.

    With `combine`, it is a reduction of `value` over the `reduced` axes.
    """

    buffer: Buffer
    address: Dim
    value: Expr
    axes: tuple[Symbol, ...]  # outermost first
    origins: frozenset[Origin]
    combine: str | None = None
    reduced: frozenset[Symbol] = frozenset()
    chunks: Chunks | None = None

    @cached_property
    def loads(self) -> list[Expr]:
        return expr.loads([self.value])

    def renamed(self, names: Mapping[Symbol, Symbol]) -> Assignment:
        values = {old: new.dim for old, new in names.items() if old != new}
        if not values:
            return self
        return replace(
            self,
            address=dims.substitute(self.address, values),
            value=expr.substituting(values)(self.value),
            axes=tuple(names[axis] for axis in self.axes),
            reduced=frozenset(names[axis] for axis in self.reduced),
        )


def extent(axes: Iterable[Symbol]) -> Dim:
    """Returns the trip count of a loop nest over these axes."""
    return dims.product(axis.extent for axis in axes if axis.extent is not None)


def loop_axes(index: Shape, order: Iterable[int]) -> tuple[Symbol, ...]:
    return tuple(axis for position in order if (axis := dims.as_symbol(index[position])))


def reading_order(value: Expr, index: Shape) -> list[int]:
    """Returns the axes, outermost first, in the memory order of `value`'s largest operand."""
    axes = loop_axes(index, range(len(index)))

    def importance(load: Expr) -> tuple[int, bool]:
        moving = dims.symbols(load.address).intersection(axes)
        return dims.estimate(extent(moving)), load.payload.home == "arena"

    order = list(range(len(index)))
    if main := max(expr.loads([value]), key=importance, default=None):
        strides = {p: _stride(main.address, dims.as_symbol(index[p])) for p in order}
        moving = [position for position in order if strides[position]]
        by_stride = iter(sorted(moving, key=lambda position: -strides[position]))
        order = [next(by_stride) if strides[position] else position for position in order]
    return order


def _stride(address: Dim, axis: Symbol | None) -> float:
    """Returns the mean stride over many steps, which also suits an address that is not linear."""
    steps = 60

    def at(position: int) -> int:
        def value_of(symbol: Symbol) -> int:
            return dims.TYPICAL_SIZE if symbol.extent is None else position * (symbol == axis)

        return int(dims.fold(address, value_of))

    return abs(at(steps) - at(0)) / steps if axis in dims.symbols(address) else 0


def runs_along_reduction(axes: Sequence[Symbol], reduced: frozenset[Symbol]) -> bool:
    """Says whether a vector should hold terms of one result, not one term of many results."""
    kept = [axis for axis in axes if axis not in reduced]
    if not kept:
        return True
    row = dims.estimate(extent(axes[axes.index(kept[-1]) + 1 :]))
    return row >= min(SHORT_ROW, dims.estimate(extent(kept[-1:])))


def reduction_stages(whole: Assignment) -> list[Assignment]:
    """Returns the reduction itself or, if it is long, partial reductions and their combination.

    Chunks give threads work and bound the rounding error. They depend only on the sizes, so the
    result does not depend on the number of threads.
    """
    kept = [axis for axis in whole.axes if axis not in whole.reduced]
    terms, results = extent(whole.reduced), extent(kept)
    along = runs_along_reduction(whole.axes, whole.reduced)
    length = _chunk_length(terms, results, along)
    if length is None:
        exact = isinstance(terms, int) and terms <= EXACT_ENOUGH_TERMS * (16 if along else 1)
        return [whole if exact else _in_double_precision(whole)]

    chunk = Symbol("chunk", dims.ceil_div(terms, length))
    axes = (chunk, *kept)
    shape = tuple(extent([axis]) for axis in axes)
    partial = Strided.dense(Buffer(whole.value.dtype, dims.product(shape)), shape)
    address = partial.address(tuple(axis.dim for axis in axes))
    parts = replace(whole, buffer=partial.buffer, address=address, chunks=Chunks(chunk, length))
    term = expr.load(partial.buffer, address)
    finish = replace(whole, value=term, axes=axes, reduced=frozenset([chunk]))
    return [parts, _in_double_precision(finish)]


def _chunk_length(terms: Dim, results: Dim, along: bool) -> Dim | None:
    if along:
        few_long_rows = dims.estimate(results) < 4 and dims.estimate(terms) > LONG_ROW
        return ROW_CHUNK if few_long_rows else None
    if (isinstance(terms, int) and terms <= LONG_COLUMN) or dims.estimate(results) > 1 << 16:
        return None
    return dims.minimum(dims.maximum(terms // 256 * 8, 16), EXACT_ENOUGH_TERMS)


def _in_double_precision(reduction: Assignment) -> Assignment:
    if reduction.combine != "add" or reduction.value.dtype is not DType.float32:
        return reduction
    return replace(reduction, value=expr.cast(reduction.value, DType.float64))

"""Generalises a trace: the numbers in which its sightings differ become parameters.

A trace's numbers are its sizes, offsets and scalars, and a sighting is one recording of it.
Numbers that were equal in every sighting share one parameter, and a size that has always followed
from others is expressed by them. The recorder and the executor check both on every run.
"""

from __future__ import annotations

import struct
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from paddle_bridge import ir
from paddle_bridge.ir import Dim, DType, Shape, Value, dims
from paddle_bridge.ir.dims import Symbol

Column = tuple[int, ...]  # one number, in each sighting


class Pattern(NamedTuple):
    """A pattern says which traces a graph accepts, and where its parameters are.

    It mirrors `Variant::Pattern` in `csrc/eager/cache.h`.
    """

    sources: list[int]
    sizes: list[int]
    scalars: list[tuple[int, bool]]
    constants: list[int]


class Numbers:
    """Turns the numbers of a trace's sightings into constants, symbolic sizes and scalar inputs."""

    def __init__(self, samples: Sequence[Sequence[int]]) -> None:
        self._columns: list[Column] = list(zip(*samples, strict=True))
        self._sources = [-1 if min(c) == max(c) else i for i, c in enumerate(self._columns)]
        self._sizes: dict[Column, tuple[int, Dim]] = {}  # each with its first position
        self._capacities: dict[Column, tuple[int, Dim]] = {}
        self._scalars: dict[tuple[Column, bool], tuple[int, Value]] = {}
        self._symbols: dict[Symbol, Column] = {}
        self._sightings = range(len(samples))

    @property
    def parameter_count(self) -> int:
        return len(self._sizes) + len(self._scalars)

    def latest(self, position: int) -> int:
        return self._columns[position][-1]

    def is_known(self, position: int) -> bool:
        """Says whether the number is constant, or already has a symbolic size."""
        return self._sources[position] < 0 or self._columns[position] in self._sizes

    def size(self, position: int, guesses: Iterable[Dim] = ()) -> Dim:
        """Returns a number as a size: a constant, a guess that always held, or else a symbol."""
        column = self._columns[position]
        if self._sources[position] < 0:
            return column[0]
        if column not in self._sizes:
            right = (guess for guess in guesses if self._evaluate(guess) == column)
            found = next(right, None)
            self._sizes[column] = position, self._new_symbol(column) if found is None else found
        self._sources[position], size = self._sizes[column]
        return size

    def capacity(self, position: int) -> Dim:
        """Returns a number as a size of its own, even if it has not changed yet, as it will."""
        column = self._columns[position]
        if column not in self._capacities:
            self._capacities[column] = position, self._new_symbol(column)
        self._sources[position], size = self._capacities[column]
        return size

    def shape(self, start: int, rank: int) -> Shape:
        return tuple(map(self.size, range(start, start + rank)))

    def scalar(self, position: int, is_real: bool) -> float | Value:
        column = self._columns[position]
        if self._sources[position] < 0:
            return struct.unpack("d", struct.pack("q", column[0]))[0] if is_real else column[0]
        if (column, is_real) not in self._scalars:
            dtype = DType.float64 if is_real else DType.int64
            self._scalars[column, is_real] = position, ir.placeholder("number", dtype, ())
        self._sources[position], value = self._scalars[column, is_real]
        return value

    def have_been_equal(self, a: Dim, b: Dim) -> bool:
        return a == b or not any(self._evaluate(a - b))

    def inputs(self) -> tuple[Shape, list[Value]]:
        """Returns what the vector of sizes holds, and that vector followed by the scalars."""
        contents = tuple(size if c[0] >= 0 else -size for c, (_, size) in self._all_sizes())
        vector = ir.placeholder("sizes", DType.int64, [len(contents)])
        return contents, [vector, *(value for _, value in self._scalars.values())]

    def pattern(self) -> Pattern:
        return Pattern(
            self._sources,
            [position for _, (position, _) in self._all_sizes()],
            [(position, is_real) for (_, is_real), (position, _) in self._scalars.items()],
            [c[0] if at < 0 else 0 for c, at in zip(self._columns, self._sources, strict=True)],
        )

    def _all_sizes(self) -> list[tuple[Column, tuple[int, Dim]]]:
        return [*self._sizes.items(), *self._capacities.items()]

    def _new_symbol(self, column: Column) -> Dim:
        """Returns a fresh symbol for the column, negated if the column is negative.

        A symbol is never negative, and a size has one sign in all traces of a structure.
        """
        symbol = Symbol(f"s{len(self._symbols)}")
        self._symbols[symbol] = tuple(map(abs, column))
        return symbol.dim if column[0] >= 0 else -symbol.dim

    def _evaluate(self, size: Dim) -> Column:
        def in_sighting(index: int) -> int:
            return int(dims.fold(size, lambda symbol: self._symbols[symbol][index]))

        return tuple(map(in_sighting, self._sightings))

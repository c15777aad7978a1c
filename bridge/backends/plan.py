"""Writes a schedule as the executor's plan (csrc/core/plan.h)."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import Any

from ..codegen.memory import Buffer, Strided
from ..ir import Dim, Graph, Value, dims
from ..ir.dims import Atom
from ..ir.dims import Call as DimCall
from .library import Call
from .lowering import Lowered
from .schedule import Schedule


class _DimProgram:
    """Straight-line code that computes every size from the inputs."""

    def __init__(self, graph: Graph) -> None:
        self.instructions: dict[tuple[str, int, int], int] = {}
        self._ids: dict[Dim | Atom, int] = {}
        elements = [
            (dim, self._emit("input_element", position, k))
            for position, stated in graph.contents.items()
            for k, dim in enumerate(stated)
        ]
        sizes = [
            (dim, self._emit("input_dim", position, axis))
            for position, value in enumerate(graph.inputs)
            for axis, dim in enumerate(value.shape)
            if dims.as_symbol(dim)
        ]
        for dim, found in (*sizes, *elements):
            if symbol := dims.as_symbol(dim):
                self._ids.setdefault(symbol, found)
        self.nonnegative = [found for dim, found in elements if dims.as_symbol(dim)]
        for dim, found in elements:
            excess = self._emit("add", found, self.id(-dim))
            self.nonnegative += [excess, self._emit("mul", excess, self.id(-1))]

    def id(self, dim: Dim) -> int:
        if dim not in self._ids:
            if isinstance(dim, int):
                self._ids[dim] = self._emit("constant", dim, 0)
            else:
                products = (
                    self._fold("mul", [self.id(factor), *map(self._atom, monomial)])
                    for monomial, factor in dim.terms.items()
                )
                self._ids[dim] = self._fold("add", products)
        return self._ids[dim]

    def ids(self, sizes: Iterable[Dim]) -> list[int]:
        return list(map(self.id, sizes))

    def _atom(self, atom: Atom) -> int:
        if isinstance(atom, DimCall):
            return self._emit(atom.function, *self.ids(atom.args))
        return self._ids[atom]

    def _fold(self, op: str, operands: Iterable[int]) -> int:
        return functools.reduce(lambda a, b: self._emit(op, a, b), operands)

    def _emit(self, op: str, *operands: int) -> int:
        a, b = operands
        return self.instructions.setdefault((op, a, b), len(self.instructions))


def native_plan(
    native: ModuleType, graph: Graph, lowered: Lowered, schedule: Schedule, calls: Sequence[Call]
) -> Any:
    """`calls` are the schedule's steps, with each loop kernel compiled."""
    program = _DimProgram(graph)
    lives: dict[Buffer, list[int]] = {}
    for time, call in enumerate(calls):
        for buffer in (*call.reads, *call.writes):
            lives.setdefault(schedule.aliases.get(buffer, buffer), [time, time])[1] = time
    numbers = {buffer: number for number, buffer in enumerate(lives)}

    def dtype(of: Value | Buffer) -> Any:
        return getattr(native.DType, of.dtype.name)

    def operand(name: str, place: Strided) -> Any:
        number = numbers[schedule.aliases.get(place.buffer, place.buffer)]
        layout = program.id(place.offset), program.ids(place.shape), program.ids(place.strides)
        return native.Operand(name, number, dtype(place.buffer), *layout)

    plan = native.Plan()
    plan.inputs = [native.TensorType(dtype(v), program.ids(v.shape)) for v in graph.inputs]
    plan.outputs = [native.TensorType(dtype(v), program.ids(v.shape)) for v in graph.outputs]
    plan.updated = list(graph.updates)
    plan.constants = lowered.constants
    plan.nonnegative = program.nonnegative + program.ids(lowered.guards)
    plan.buffers = [
        native.Buffer(
            getattr(native.Home, b.home), b.position, program.id(b.size * b.dtype.itemsize), *life
        )
        for b, life in lives.items()
    ]
    plan.steps = [
        native.Step(
            call.kernel,
            [operand(*item) for item in (*call.inputs.items(), *call.outputs.items())],
            {name: program.ids(sizes) for name, sizes in call.dims.items()},
            dict(call.settings),
        )
        for call in calls
    ]
    plan.dims = [
        native.DimInstruction(getattr(native.DimOp, op), a, b) for op, a, b in program.instructions
    ]
    return plan

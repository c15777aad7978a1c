"""Writes a schedule as the executor's plan (csrc/core/plan.h)."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from paddle_bridge.codegen.memory import Buffer, Strided
from paddle_bridge.ir import Dim, Draw, Graph, Origin, Value, dims
from paddle_bridge.ir.dims import Atom
from paddle_bridge.ir.dims import Call as DimCall

from .library import Call
from .schedule import Schedule
from .steps import Lowered

Kernels: TypeAlias = Sequence[tuple[str, Sequence[Origin]]]  # each step's, with the ops it serves


class _DimProgram:
    """Builds straight-line code that computes every size from the inputs."""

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
            for position, value in enumerate(graph.inputs[: len(graph.inputs) - len(graph.draws)])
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


class Plan(NamedTuple):
    """A plan is plain data that can be kept on disk.

    Each entry holds the constructor arguments of its C++ counterpart.
    """

    dims: Sequence[tuple[str, int, int]]
    nonnegative: Sequence[int]
    inputs: Sequence[tuple[str, Sequence[int]]]
    draws: Sequence[Draw]
    outputs: Sequence[tuple[str, Sequence[int]]]
    updated: Sequence[int]
    constants: Sequence[Value]
    buffers: Sequence[tuple[Any, ...]]
    steps: Sequence[tuple[Any, ...]]

    def to_native(self, native: ModuleType) -> Any:
        def operand(name: str, buffer: int, dtype: str, *layout: Any) -> Any:
            return native.Operand(name, buffer, getattr(native.DType, dtype), *layout)

        plan = native.Plan()
        plan.dims = [
            native.DimInstruction(getattr(native.DimOp, op), a, b) for op, a, b in self.dims
        ]
        plan.nonnegative, plan.updated = self.nonnegative, self.updated
        plan.inputs, plan.outputs = (
            [native.TensorType(getattr(native.DType, dtype), shape) for dtype, shape in types]
            for types in (self.inputs, self.outputs)
        )
        plan.draws = [native.Draw(*draw) for draw in self.draws]
        plan.buffers = [native.Buffer(getattr(native.Home, h), *rest) for h, *rest in self.buffers]
        plan.steps = [
            native.Step(kernel, [operand(*x) for x in operands], *rest)
            for kernel, operands, *rest in self.steps
        ]
        for value in self.constants:
            plan.add_constant(np.ascontiguousarray(value.node.attrs["values"], value.dtype.numpy))
        return plan


def make_plan(graph: Graph, lowered: Lowered, schedule: Schedule, calls: Sequence[Call]) -> Plan:
    """Builds the plan. `calls` are the schedule's steps, with each loop kernel compiled."""
    program = _DimProgram(graph)
    lives: dict[Buffer, list[int]] = {}
    for time, call in enumerate(calls):
        for buffer in (*call.reads, *call.writes):
            lives.setdefault(schedule.aliases.get(buffer, buffer), [time, time])[1] = time
    numbers = {buffer: number for number, buffer in enumerate(lives)}

    def operand(name: str, place: Strided) -> tuple[Any, ...]:
        number = numbers[schedule.aliases.get(place.buffer, place.buffer)]
        layout = program.id(place.offset), program.ids(place.shape), program.ids(place.strides)
        return name, number, place.buffer.dtype.name, *layout

    return Plan(
        nonnegative=program.nonnegative + program.ids(lowered.guards),
        inputs=[(value.dtype.name, program.ids(value.shape)) for value in graph.inputs],
        draws=graph.draws,
        outputs=[(value.dtype.name, program.ids(value.shape)) for value in graph.outputs],
        updated=list(graph.updates),
        constants=lowered.constants,
        buffers=[
            (b.home, b.position, program.id(b.size * b.dtype.itemsize), *life)
            for b, life in lives.items()
        ],
        steps=[
            (
                call.kernel,
                [operand(*item) for item in (*call.inputs.items(), *call.outputs.items())],
                {name: program.ids(sizes) for name, sizes in call.dims.items()},
                dict(call.settings),
            )
            for call in calls
        ],
        dims=list(program.instructions),  # last, as the rest adds to them
    )


def listing(schedule: Schedule, kernels: Kernels) -> str:
    """Returns the steps as text, each with the buffers that it writes and reads."""
    in_arena: dict[Buffer, int] = {}

    def name(buffer: Buffer) -> str:
        buffer = schedule.aliases.get(buffer, buffer)
        is_temporary = buffer.home == "arena"
        number = in_arena.setdefault(buffer, len(in_arena)) if is_temporary else buffer.position
        return f"{buffer.home}{number}"

    lines = []
    for step, (kernel, origins) in zip(schedule.steps, kernels, strict=True):
        reads, writes = (", ".join(sorted(map(name, each))) for each in (step.reads, step.writes))
        comments = "".join(f"  # {origin}" for origin in origins)
        lines.append(f"{writes or '_'} = {kernel}({reads}){comments}")
    return "\n".join(lines)

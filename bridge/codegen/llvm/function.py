"""Builds one LLVM function from loops and expressions.

Each expression is placed in the outermost loop where its operands exist, and is a vector exactly
if it depends on the vector axis.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

from paddle_bridge.codegen import expr, halves
from paddle_bridge.codegen.expr import Expr
from paddle_bridge.codegen.kernel import Store
from paddle_bridge.codegen.memory import Buffer
from paddle_bridge.ir import Dim, DType, dims
from paddle_bridge.ir.dims import Atom, Call, Symbol
from paddle_bridge.ir.primitives import identity_of

from .instructions import Instructions, Kind, Typed, literal
from .math import FLOAT32_FUNCTIONS

I64 = Kind(DType.int64)
SYMBOL_NAME = "KERNEL"
# Larger sizes are passed at run time, so that kernels that differ only in them share their code.
MAX_LITERAL = 8
FIRST_TASK, END_TASK = Symbol("first_task", 0), Symbol("end_task", 0)


class Placed(NamedTuple):
    """A placed value is an LLVM value and the depth of the loop that computes it."""

    typed: Typed
    depth: int


@dataclass
class Scope:
    lines: list[str] = field(default_factory=list)
    placed: dict[Expr, Typed] = field(default_factory=dict)


class Lanes(NamedTuple):
    axis: Symbol
    width: int
    mask: Typed | None  # in the last, partial vector


class Accumulator(NamedTuple):
    reduction: Expr
    kind: Kind
    slot: str


def _axis(symbol: Symbol) -> Expr:
    """Returns the axis's induction variable. In a vector loop, it is that of the first lane."""
    return Expr("axis", DType.int64, payload=symbol)


class Function:
    """Builds a function `void (ptr buffers, ptr parameters, i64 first_task, i64 end_task)`."""

    def __init__(self, register_bytes: int) -> None:
        self.buffers: list[Buffer] = []
        self.parameters: list[Dim] = []
        self._code = Instructions(register_bytes)
        self._entry: list[str] = []
        self._scopes = [Scope()]
        self._lanes: Lanes | None = None
        for bound in (FIRST_TASK, END_TASK):
            self._scopes[0].placed[_axis(bound)] = Typed(I64, f"%{bound.name}")

    def text(self) -> str:
        signature = "ptr %buffers, ptr %parameters, i64 %first_task, i64 %end_task"
        head = f"define void @{SYMBOL_NAME}({signature}) nounwind {{"
        body = [*self._entry, *self._scopes[0].lines, "ret void"]
        return "\n".join([*self._code.declarations, head, *body, "}"])

    # Loops

    @contextmanager
    def loop(self, axis: Symbol, start: Dim, stop: Dim, step: int | None = 1) -> Iterator[None]:
        """Emits a loop. With no `step` it runs at most once, so LLVM does not unroll it."""
        first, end = self._scalar(start), self._scalar(stop)
        code, counter = self._at(), self._slot(I64)
        test, body, done = (code.fresh(label) for label in ("test", "body", "done"))
        self._scopes.append(scope := Scope())
        code = self._at()
        code.lines += [f"store {first}, ptr {counter}", f"br label %{test}", f"{test}:"]
        position = scope.placed[_axis(axis)] = code.emit(I64, f"load i64, ptr {counter}")
        more = code.apply("less", position, end)
        code.lines += [f"br {more}, label %{body}, label %{done}", f"{body}:"]
        yield
        if step:
            following = self._at().emit(I64, f"add nsw {position}, {step}")
            scope.lines.append(f"store {following}, ptr {counter}")
        scope.lines += [f"br label %{test if step else done}", f"{done}:"]
        self._scopes.pop()
        self._scopes[-1].lines += scope.lines

    def vector_loop(
        self, axis: Symbol, start: Dim, stop: Dim, lanes: int, body: Callable[[], None]
    ) -> None:
        """Emits a loop of whole vectors and a masked tail. `start` is a multiple of `lanes`."""
        whole = stop // lanes * lanes
        divisible = axis.extent is not None and axis.extent % lanes == 0
        if divisible or whole != start:
            with self.loop(axis, start, stop if divisible else whole, lanes):
                self._lanes = Lanes(axis, lanes, None)
                body()
        if not divisible:
            with self.loop(axis, whole, stop, step=None):
                self._lanes = Lanes(axis, lanes, None)
                inside = expr.apply("less", expr.index(axis.dim), expr.index(stop))
                self._lanes = Lanes(axis, lanes, self.value(inside).typed)
                body()
        self._lanes = None

    def bind(self, axis: Symbol, position: Dim) -> None:
        """Gives an axis a value in the current loop."""
        self._scopes[-1].placed[_axis(axis)] = self._scalar(position)

    # Statements

    def start_reductions(self, reductions: Sequence[Expr], lanes: int) -> list[Accumulator]:
        accumulators = []
        for reduction in reductions:
            kind = Kind(reduction.dtype, lanes)
            accumulators.append(Accumulator(reduction, kind, slot := self._slot(kind)))
            start = literal(identity_of(reduction.payload, reduction.dtype), kind)
            self._at().lines.append(f"store {start}, ptr {slot}")
        return accumulators

    def accumulate(self, accumulators: Sequence[Accumulator]) -> None:
        for reduction, kind, slot in accumulators:
            term = self._widened(self.value(reduction.args[0]), kind.lanes)
            code = self._at()
            old = code.emit(kind, f"load {kind}, ptr {slot}")
            new = code.apply(reduction.payload, old, term)
            if self._lanes and self._lanes.mask:
                new = code.apply("select", self._lanes.mask, new, old)
            code.lines.append(f"store {new}, ptr {slot}")

    def finish_reductions(self, accumulators: Sequence[Accumulator]) -> None:
        """Reads the accumulators, and combines their lanes if this is outside the vector loop."""
        for reduction, kind, slot in accumulators:
            result = self._at().emit(kind, f"load {kind}, ptr {slot}")
            if kind.lanes and not self._lanes:
                result = self._code.across_lanes(reduction.payload, result)
            self._scopes[-1].placed[reduction] = result

    def store(self, stores: Sequence[Store]) -> None:
        """Computes every value before it writes any, so that they may overwrite their operands."""
        lanes = self._lanes.width if self._lanes else 0
        values = [self._widened(self.value(store.value), lanes) for store in stores]
        for (buffer, address, _), value in zip(stores, values, strict=True):
            in_order = not lanes or self._is_contiguous(address)
            position = self.value(self._index(address, per_lane=not in_order)).typed
            code, mask = self._at(), self._lanes and self._lanes.mask
            value = code.convert(value, _in_memory(buffer.dtype))
            align = buffer.dtype.itemsize
            if in_order and not mask:
                code.lines.append(
                    f"store {value}, {self._pointer(buffer, position)}, align {align}"
                )
                continue
            mask = mask or literal(True, Kind(DType.bool, lanes))
            for part, pointer in self._registers(buffer, position, lanes):
                data, wanted = code.shuffle(value, part), code.shuffle(mask, part)
                name = _masked("store" if in_order else "scatter", data.kind, position)
                code.lines.append(code.call(None, name, data, pointer, f"i32 {align}", wanted))

    # Expressions

    def value(self, value: Expr) -> Placed:
        for depth in reversed(range(len(self._scopes))):
            if typed := self._scopes[depth].placed.get(value):
                return Placed(typed, depth)
        placed = self._place(value)
        self._scopes[placed.depth].placed[value] = placed.typed
        return placed

    def _place(self, value: Expr) -> Placed:
        match value.op:
            case "constant":
                return Placed(literal(value.payload, Kind(value.dtype)), 0)
            case "index":
                return self.value(self._index(value.payload, per_lane=True))
            case "parameter":
                self.parameters.append(value.payload)
                pointer = self._argument("parameters", "i64", len(self.parameters) - 1)
                return Placed(self._at(0).emit(I64, f"load i64, ptr {pointer}"), 0)
            case "lane":
                assert self._lanes
                numbers = ", ".join(f"i64 {lane}" for lane in range(self._lanes.width))
                kind = Kind(DType.int64, self._lanes.width)
                return Placed(Typed(kind, f"<{numbers}>"), self._depth(self._lanes.axis))
            case "load":
                return self._load(value)
            case "cast" if not self._code.converts(value.args[0].dtype, value.dtype):
                return self.value(halves.converted(value.args[0], value.dtype))
            case name if name in FLOAT32_FUNCTIONS and value.dtype is DType.float32:
                return self.value(FLOAT32_FUNCTIONS[name](*value.args))
        assert value.args, f"{value.op} {value.payload} is used outside its loop"
        operands, depth = self._together([self.value(arg) for arg in value.args])
        code = self._at(depth)
        if value.op == "cast":
            return Placed(code.convert(operands[0], value.dtype), depth)
        if value.op == "bitcast":
            kind = Kind(value.dtype, operands[0].kind.lanes)
            return Placed(code.emit(kind, f"bitcast {operands[0]} to {kind}"), depth)
        return Placed(code.apply(value.op, *operands), depth)

    def _load(self, load: Expr) -> Placed:
        buffer, offset, valid = load.payload, self.value(load.args[1]), self.value(load.args[2])
        contiguous = self._is_contiguous(load.address) and not offset.typed.kind.lanes
        address = self._index(load.address, per_lane=not contiguous)
        if load.args[1] is not expr.ZERO:
            address = expr.apply("add", address, load.args[1])
        if load.args[2] is not expr.TRUE and not valid.typed.kind.lanes:
            address = expr.select(load.args[2], address, expr.ZERO)  # any buffer has that address
        position = self.value(address)
        depth = max(position.depth, valid.depth)
        kind, align = Kind(_in_memory(buffer.dtype)), buffer.dtype.itemsize
        if contiguous or position.typed.kind.lanes or valid.typed.kind.lanes:
            assert self._lanes
            depth = max(depth, self._depth(self._lanes.axis))
            kind = Kind(kind.dtype, self._lanes.width)
        at = position.typed if contiguous else self._widened(position, kind.lanes)
        code, mask = self._at(depth), self._lanes and self._lanes.mask
        if not kind.lanes or (contiguous and not mask and load.args[2] is expr.TRUE):
            loaded = code.emit(kind, f"load {kind}, {self._pointer(buffer, at)}, align {align}")
        else:
            wanted = code.splat(valid.typed, kind.lanes)
            wanted = code.apply("bit_and", wanted, mask) if mask else wanted
            pieces = []
            for part, pointer in self._registers(buffer, at, kind.lanes):
                piece = Kind(kind.dtype, len(part))
                name = _masked("load" if contiguous else "gather", piece, at)
                arguments = pointer, f"i32 {align}", code.shuffle(wanted, part), literal(0, piece)
                pieces.append(code.emit(piece, code.call(piece, name, *arguments)))
            loaded = code.join(*pieces)
        return Placed(code.convert(loaded, buffer.dtype), depth)

    def _registers(self, buffer: Buffer, at: Typed, lanes: int) -> Iterator[tuple[range, str]]:
        """Cuts a masked access of consecutive elements into registers: their lanes and addresses.

        Where LLVM's x86 backend does the cutting, it turns an all-false piece into a plain load.
        """
        width = lanes if at.kind.lanes else self._code.register_bytes // buffer.dtype.itemsize
        for first in range(0, lanes, width):
            start = self._code.apply("add", at, literal(first, I64)) if first else at
            yield range(first, min(first + width, lanes)), self._pointer(buffer, start)

    def _index(self, dim: Dim, per_lane: bool) -> Expr:
        """Returns `dim` as an expression, summed from the outermost loop's terms inwards."""
        factors: defaultdict[tuple[Atom, ...], dims.Terms] = defaultdict(dict)
        for monomial, factor in dims.terms(dim).items():
            moving = tuple(atom for atom in monomial if self._depths(atom))
            factors[moving][tuple(atom for atom in monomial if atom not in moving)] = factor
        result = None
        for moving in sorted(factors, key=lambda atoms: max(self._depths(*atoms), default=0)):
            term = _size(dims.from_terms(factors[moving]))
            for atom in moving:
                term = expr.apply("multiply", self._atom(atom, per_lane), term)
            result = term if result is None else expr.apply("add", result, term)
        return result or expr.ZERO

    def _atom(self, atom: Atom, per_lane: bool) -> Expr:
        if isinstance(atom, Call):
            a, b = (self._index(arg, per_lane) for arg in atom.args)
            if atom.function != "floordiv":
                return expr.apply(f"{atom.function}imum", a, b)
            if not isinstance(divisor := atom.args[1], int) or divisor < 0:
                return expr.apply("floor_divide", a, b)
            if divisor.bit_count() == 1:
                return expr.apply("shift_right", a, divisor.bit_length() - 1)
            return expr.apply("floor_divide", a, divisor)
        assert isinstance(atom, Symbol)
        if per_lane and self._lanes and atom == self._lanes.axis:
            return expr.apply("add", _axis(atom), Expr("lane", DType.int64))
        return _axis(atom)

    # Helpers

    def _at(self, depth: int = -1) -> Instructions:
        self._code.lines = self._scopes[depth].lines
        return self._code

    def _depth(self, axis: Symbol) -> int:
        return self.value(_axis(axis)).depth

    def _depths(self, *atoms: Atom) -> list[int]:
        return [self._depth(s) for atom in atoms for s in atom.symbols if s.extent is not None]

    def _scalar(self, dim: Dim) -> Typed:
        return self.value(self._index(dim, per_lane=False)).typed

    def _is_contiguous(self, address: Dim) -> bool:
        return self._lanes is not None and dims.coefficient(address, self._lanes.axis) == 1

    def _widened(self, value: Placed, lanes: int) -> Typed:
        return self._at(value.depth).splat(value.typed, lanes)

    def _together(self, values: Sequence[Placed]) -> tuple[list[Typed], int]:
        lanes = max(value.typed.kind.lanes for value in values)
        return [self._widened(v, lanes) for v in values], max(value.depth for value in values)

    def _slot(self, kind: Kind) -> str:
        self._entry.append(f"{(slot := self._code.fresh())} = alloca {kind}")
        return slot

    def _argument(self, array: str, element: str, position: int) -> str:
        pointer = f"%{array}.{position}"
        self._entry.append(f"{pointer} = getelementptr {element}, ptr %{array}, i64 {position}")
        return pointer

    def _pointer(self, buffer: Buffer, position: Typed) -> str:
        if buffer not in self.buffers:
            argument = self._argument("buffers", "ptr", len(self.buffers))
            self._entry.append(f"%base{len(self.buffers)} = load ptr, ptr {argument}")
            self.buffers.append(buffer)
        base, name = f"%base{self.buffers.index(buffer)}", self._code.fresh()
        element = Kind(_in_memory(buffer.dtype))
        self._code.lines.append(f"{name} = getelementptr {element}, ptr {base}, {position}")
        return f"<{position.kind.lanes} x ptr> {name}" if position.kind.lanes else f"ptr {name}"


def _size(dim: Dim) -> Expr:
    if isinstance(dim, int) and abs(dim) <= MAX_LITERAL:
        return expr.constant(dim, DType.int64)
    return Expr("parameter", DType.int64, payload=dim)


def _in_memory(dtype: DType) -> DType:
    return DType.uint8 if dtype is DType.bool else dtype


def _masked(access: str, kind: Kind, position: Typed) -> str:
    pointers = f"v{kind.lanes}p0" if position.kind.lanes else "p0"
    return f"llvm.masked.{access}.{kind.suffix}.{pointers}"

"""Builds the text of one CUDA kernel from statements and expressions."""

from __future__ import annotations

import itertools
import math
from collections import ChainMap, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from paddle_bridge.codegen import expr, halves
from paddle_bridge.codegen.assignment import extent
from paddle_bridge.codegen.expr import Expr
from paddle_bridge.codegen.memory import Buffer
from paddle_bridge.ir import Dim, dims
from paddle_bridge.ir.dims import Atom, Call, Symbol

from . import scalars

SYMBOL_NAME = "KERNEL"
NAME_PREFIX = "paddle_bridge_"  # of the name that takes its place, by which tools can select ours
NARROW_INDEX_LIMIT = 1 << 30  # with room to step past the end


def kernel_text(threads: int, parameters: Sequence[str], body: Sequence[str]) -> str:
    """Returns a kernel that takes the verdict first, and does nothing after a failed check."""
    head = f'extern "C" __global__ void __launch_bounds__({threads}) {SYMBOL_NAME}'
    arguments = ", ".join(["Verdict* verdict", *parameters])
    lines = ["if (verdict && verdict->failed_step) return;", *body]
    return "\n".join([f"{head}({arguments}) {{", *(f"  {x}" for x in lines), "}"])


class Function:
    """Builds a CUDA kernel that takes `buffers`, which may overlap, and then `parameters`.

    Known sizes are literals, and indices have 32 bits where they fit: a GPU divides slowly.
    """

    def __init__(self) -> None:
        self.buffers: list[Buffer] = []
        self.parameters: list[Dim] = []
        self._lines: list[str] = []
        self._names: ChainMap[Expr | Symbol, str] = ChainMap()
        self._numbers = itertools.count()
        self._largest_index = 0.0

    def text(self, threads: int) -> str:
        arguments = [f"{buffer.dtype}* b{i}" for i, buffer in enumerate(self.buffers)]
        arguments += [f"int64 p{i}" for i in range(len(self.parameters))]
        index = "int32" if self._largest_index < NARROW_INDEX_LIMIT else "int64"
        return kernel_text(threads, arguments, [f"using Index = {index};", *self._lines])

    def line(self, text: str) -> None:
        self._lines.append("  " * (len(self._names.maps) - 1) + text)

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.line(f"{head} {{")
        self._names = self._names.new_child()
        yield
        self._names = self._names.parents
        self.line("}")

    def declare(self, type_: object, initial: str, prefix: str = "v") -> str:
        name = f"{prefix}{next(self._numbers)}"
        self.line(f"{type_} {name} = {initial};")
        return name

    def name(self, value: Expr, variable: str) -> None:
        self._names[value] = variable

    def bind(self, axes: Sequence[Symbol], flat: str) -> None:
        """Declares the indices of `axes` from `flat`, a flat index into their loop nest."""
        for k, axis in enumerate(axes):
            inner = extent(axes[k + 1 :])
            position = flat if inner == 1 else f"{flat} / {self.index(inner)}"
            position += f" % {self.index(extent([axis]))}" if k else ""
            self._names[axis] = self.declare("const Index", position, "i")

    def value(self, value: Expr) -> str:
        if value not in self._names:
            for each in expr.bottom_up(value, self._names):
                self._names[each] = self._declared(each)
        return self._names[value]

    def _declared(self, value: Expr) -> str:
        if value.op == "constant":
            return scalars.literal(value.payload, value.dtype)
        if value.op == "cast" and (value.dtype.is_half or value.args[0].dtype.is_half):
            return self.value(halves.converted(value.args[0], value.dtype))
        return self.declare(f"const {value.dtype}", self._compute(value))

    def element(self, buffer: Buffer, address: Dim, offset: Expr = expr.ZERO) -> str:
        if buffer not in self.buffers:
            self.buffers.append(buffer)
        moved = "" if offset is expr.ZERO else f" + {self.value(offset)}"
        return f"b{self.buffers.index(buffer)}[{self.index(address)}{moved}]"

    def _compute(self, value: Expr) -> str:
        if value.op == "index":
            return self.index(value.payload)
        if value.op == "load":
            _, offset, valid = value.args
            element = self.element(value.payload, value.address, offset)
            return element if valid is expr.TRUE else f"{self.value(valid)} ? {element} : 0"
        assert value.op != "reduce", "a reduction is used before its sweep has ended"
        operands, dtype = list(map(self.value, value.args)), value.args[0].dtype
        if value.op == "cast":
            return scalars.cast(operands[0], dtype, value.dtype)
        return scalars.apply(value.op, dtype, *operands)

    def index(self, dim: Dim) -> str:
        """Returns `dim` as C++ of type `Index`. Sizes that are not known become parameters."""
        self._largest_index = max(self._largest_index, _bound(dim))
        factors: defaultdict[tuple[Atom, ...], dims.Terms] = defaultdict(dict)
        for monomial, factor in sorted(dims.terms(dim).items()):
            moving = tuple(a for a in monomial if any(s.extent is not None for s in a.symbols))
            factors[moving][tuple(atom for atom in monomial if atom not in moving)] = factor
        terms = []
        for moving, sizes in factors.items():
            size = dims.from_terms(sizes)
            scale = [] if moving and size == 1 else [self._size(size)]
            terms.append(" * ".join([*map(self._atom, moving), *scale]))
        text = " + ".join(terms) or "0"
        return text if text.isalnum() else f"({text})"

    def _size(self, size: Dim) -> str:
        if isinstance(size, int):
            return str(size)
        if size not in self.parameters:
            self.parameters.append(size)
        return f"p{self.parameters.index(size)}"

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, Symbol):
            return self._names[atom]
        assert isinstance(atom, Call)
        (dividend, divisor), (a, b) = atom.args, map(self.index, atom.args)
        if atom.function != "floordiv":
            return f"{atom.function}imum<Index>({a}, {b})"
        if isinstance(divisor, int) and divisor > 0 and dims.is_nonnegative(dividend):
            return f"({a} / {b})"
        return f"floor_divide<Index>({a}, {b})"


def _bound(dim: Dim) -> float:
    """Returns a bound on the magnitude of `dim`, and of each partial sum and product in it."""

    def of_atom(atom: Atom) -> float:
        if isinstance(atom, Symbol):
            return math.inf if atom.extent is None else max(1, _bound(atom.extent))
        assert isinstance(atom, Call)
        a, b = atom.args
        if atom.function == "floordiv" and isinstance(b, int):
            return _bound(a) / abs(b) + 1
        return max(1, _bound(a), _bound(b))

    return sum(abs(n) * math.prod(map(of_atom, atoms)) for atoms, n in dims.terms(dim).items())

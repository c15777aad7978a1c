"""Emits the LLVM instructions for each elementwise operation, on scalars or vectors alike."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import NamedTuple

from paddle_bridge.codegen import halves
from paddle_bridge.ir import DType
from paddle_bridge.ir.memo import memoised

_SCALARS = {DType.bool: "i1", DType.float32: "float", DType.float64: "double"}

# The columns are for floats, for signed integers, and for unsigned integers and booleans.
_BINARY = {
    "add": ("fadd", "add", "add"),
    "subtract": ("fsub", "sub", "sub"),
    "multiply": ("fmul", "mul", "mul"),
    "divide": ("fdiv", "sdiv", "udiv"),
    "fmod": ("frem", "", ""),
    "bit_and": ("", "and", "and"),
    "bit_or": ("", "or", "or"),
    "bit_xor": ("", "xor", "xor"),
    "shift_left": ("", "shl", "shl"),
    "shift_right": ("", "ashr", "lshr"),
    "equal": ("fcmp oeq", "icmp eq", "icmp eq"),
    "not_equal": ("fcmp une", "icmp ne", "icmp ne"),
    "less": ("fcmp olt", "icmp slt", "icmp ult"),
    "less_equal": ("fcmp ole", "icmp sle", "icmp ule"),
}
_COMPARISONS = {"equal", "not_equal", "less", "less_equal"}
_INTRINSICS = {
    "absolute": "fabs",
    "round_even": "roundeven",
    "power": "pow",
    "fma": "fmuladd",
    **{name: name for name in ("sqrt", "floor", "copysign")},
}
# The C library has these for a whole register, under a letter for each instruction set.
_VECTOR_FUNCTIONS, _INSTRUCTION_SETS = {"sin", "cos", "exp", "log"}, {16: "b", 32: "d", 64: "e"}
_SCALAR_FUNCTIONS = {"tanh", "erf", "atan"}


class Kind(NamedTuple):
    """A kind is an LLVM type: a vector of `lanes` elements, or a scalar if that is 0.

    A half type is an integer to LLVM, which then never calls a library to convert it.
    """

    dtype: DType
    lanes: int = 0

    @property
    def scalar(self) -> str:
        return _SCALARS.get(self.dtype) or f"i{8 * self.dtype.itemsize}"

    @memoised
    def __str__(self) -> str:
        return f"<{self.lanes} x {self.scalar}>" if self.lanes else self.scalar

    @property
    def suffix(self) -> str:
        """Returns the type as the names of intrinsics spell it."""
        element = {"float": "f32", "double": "f64"}.get(self.scalar, self.scalar)
        return f"v{self.lanes}{element}" if self.lanes else element


class Typed(NamedTuple):
    kind: Kind
    name: str

    def __str__(self) -> str:
        return f"{self.kind} {self.name}"


def literal(value: float, kind: Kind) -> Typed:
    if kind.dtype.is_half:
        text = str(halves.bits_of(value, kind.dtype))
    elif kind.dtype.is_float:
        text = "0x" + struct.pack(">d", value).hex()
    else:
        text = str(bool(value)).lower() if kind.dtype is DType.bool else str(int(value))
    return Typed(kind, f"splat ({kind.scalar} {text})" if kind.lanes else text)


class Instructions:
    """Appends instructions to `lines`, which the owner points at the right block."""

    def __init__(self, register_bytes: int) -> None:
        self.register_bytes = register_bytes
        self.lines: list[str] = []
        self.declarations: dict[str, None] = {}
        self._count = 0

    def fresh(self, prefix: str = "%v") -> str:
        self._count += 1
        return f"{prefix}{self._count}"

    def emit(self, kind: Kind, instruction: str) -> Typed:
        result = Typed(kind, self.fresh())
        self.lines.append(f"{result.name} = {instruction}")
        return result

    def call(self, kind: Kind | None, function: str, *arguments: object) -> str:
        """Declares `function` and returns a call. Each argument must print as `type name`."""
        types = (
            str(a.kind) if isinstance(a, Typed) else str(a).rsplit(" ", 1)[0] for a in arguments
        )
        self.declarations[f"declare {kind or 'void'} @{function}({', '.join(types)})"] = None
        return f"call {kind or 'void'} @{function}({', '.join(map(str, arguments))})"

    def splat(self, x: Typed, lanes: int) -> Typed:
        if x.kind.lanes == lanes:
            return x
        kind = Kind(x.kind.dtype, lanes)
        first = self.emit(kind, f"insertelement {kind} poison, {x}, i32 0")
        zeros = f"<{lanes} x i32> zeroinitializer"
        return self.emit(kind, f"shufflevector {first}, {kind} poison, {zeros}")

    def shuffle(self, x: Typed, lanes: Sequence[int], after: Typed | None = None) -> Typed:
        """Picks some lanes of `x`, which is followed by those of `after`."""
        if list(lanes) == list(range(x.kind.lanes)):
            return x
        picked = f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        kind = Kind(x.kind.dtype, len(lanes))
        return self.emit(kind, f"shufflevector {x}, {after or f'{x.kind} poison'}, {picked}")

    def join(self, *pieces: Typed) -> Typed:
        """Concatenates vectors, whose number is a power of two."""
        while len(pieces) > 1:
            pairs = zip(pieces[::2], pieces[1::2], strict=True)
            pieces = tuple(self.shuffle(a, range(2 * a.kind.lanes), b) for a, b in pairs)
        return pieces[0]

    def across_lanes(self, combine: str, x: Typed) -> Typed:
        while (half := x.kind.lanes // 2) >= 1:
            low, high = self.shuffle(x, range(half)), self.shuffle(x, range(half, 2 * half))
            x = self.apply(combine, low, high)
        return self.emit(Kind(x.kind.dtype), f"extractelement {x}, i32 0")

    def apply(self, op: str, x: Typed, *others: Typed) -> Typed:
        """Emits an elementwise op.

        Nothing is contracted or reordered, so a value recomputed elsewhere has the same bits.
        """
        kind, dtype = x.kind, x.kind.dtype
        if op in _BINARY:
            instruction = _BINARY[op][0 if dtype.is_float else 1 if dtype.is_signed else 2]
            result = Kind(DType.bool, kind.lanes) if op in _COMPARISONS else kind
            return self.emit(result, f"{instruction} {x}, {others[0].name}")
        if op in _INTRINSICS and dtype.is_float:
            function = f"llvm.{_INTRINSICS[op]}.{kind.suffix}"
            return self.emit(kind, self.call(kind, function, x, *others))
        match op, others:
            case "select", (yes, no):
                return self.emit(yes.kind, f"select {x}, {yes}, {no}")
            case "negate", _ if dtype.is_float:
                return self.emit(kind, f"fneg {x}")
            case "negate", _:
                return self.apply("subtract", literal(0, kind), x)
            case "absolute", _:
                return self.apply("maximum", x, self.apply("negate", x)) if dtype.is_signed else x
            case "invert", _:
                return self.apply("bit_xor", x, literal(-1, kind))
            case "maximum" | "minimum", (y,):
                return self._extreme(op, x, y)
            case "floor_divide", (y,):
                return self._floor_divide(x, y)
        return self._from_libmvec(op, x) if op in _VECTOR_FUNCTIONS else self._from_libm(op, x)

    def _extreme(self, op: str, x: Typed, y: Typed) -> Typed:
        x_wins = self.apply("less", *((y, x) if op == "maximum" else (x, y)))
        best = self.apply("select", x_wins, x, y)  # y, if either is NaN
        if not x.kind.dtype.is_float:
            return best
        return self.apply("select", self.apply("not_equal", x, x), x, best)

    def _floor_divide(self, x: Typed, y: Typed) -> Typed:
        """Emits floor division, avoiding the CPU's traps on `x / 0` and on `INT_MIN / -1`."""
        zero, one = literal(0, x.kind), literal(1, x.kind)
        by_zero = self.apply("equal", y, zero)
        if not x.kind.dtype.is_signed:
            quotient = self.apply("divide", x, self.apply("select", by_zero, one, y))
            return self.apply("select", by_zero, zero, quotient)
        trivial = self.apply("bit_or", by_zero, self.apply("equal", y, literal(-1, x.kind)))
        divisor = self.apply("select", trivial, one, y)
        quotient = self.apply("divide", x, divisor)
        inexact = self.apply("not_equal", self.apply("multiply", quotient, divisor), x)
        negative = self.apply("less", self.apply("bit_xor", x, divisor), zero)
        rounded_up = self.convert(self.apply("bit_and", inexact, negative), x.kind.dtype)
        floored = self.apply("subtract", quotient, rounded_up)
        return self.apply("select", trivial, self.apply("multiply", x, y), floored)

    def _from_libmvec(self, function: str, x: Typed) -> Typed:
        """Calls libmvec. Even a scalar goes through a whole register, to get the same bits."""
        dtype, lanes = x.kind
        register = Kind(dtype, self.register_bytes // dtype.itemsize)
        suffix = "f" if dtype is DType.float32 else ""
        name = f"_ZGV{_INSTRUCTION_SETS[self.register_bytes]}N{register.lanes}v_{function}{suffix}"
        x, pieces = self.splat(x, lanes or register.lanes), []
        for first in range(0, x.kind.lanes, register.lanes):
            piece = self.shuffle(x, [(first + i) % x.kind.lanes for i in range(register.lanes)])
            pieces.append(self.emit(register, self.call(register, name, piece)))
        if not lanes:
            return self.emit(Kind(dtype), f"extractelement {pieces[0]}, i32 0")
        return self.shuffle(self.join(*pieces), range(lanes))

    def _from_libm(self, function: str, x: Typed) -> Typed:
        assert function in _SCALAR_FUNCTIONS and x.kind.dtype is DType.float64, f"{function} of {x}"
        scalar = Kind(x.kind.dtype)
        if not x.kind.lanes:
            return self.emit(scalar, self.call(scalar, function, x))
        for lane in range(x.kind.lanes):
            result = self._from_libm(function, self.emit(scalar, f"extractelement {x}, i32 {lane}"))
            x = self.emit(x.kind, f"insertelement {x}, {result}, i32 {lane}")
        return x

    def converts(self, old: DType, new: DType) -> bool:
        """Says whether `convert` can do this cast. Targets with AVX2 have F16C too."""
        if {old, new} == {DType.float16, DType.float32}:
            return self.register_bytes >= 32
        return not (old.is_half or new.is_half)

    def _convert_with_f16c(self, x: Typed, kind: Kind) -> Typed:
        half = f"<{kind.lanes} x half>" if kind.lanes else "half"
        if kind.dtype.is_half:
            rounded = self.emit(kind, f"fptrunc {self._fenced(x)} to {half}")
            return self.emit(kind, f"bitcast {half} {rounded.name} to {kind}")
        same = self.emit(x.kind, f"bitcast {x} to {half}")
        return self._fenced(self.emit(kind, f"fpext {half} {same.name} to {kind}"))

    def _fenced(self, x: Typed) -> Typed:
        """Keeps LLVM from moving arithmetic into `half`, for which x86 has no instructions."""
        return self.emit(x.kind, self.call(x.kind, f"llvm.arithmetic.fence.{x.kind.suffix}", x))

    def convert(self, x: Typed, dtype: DType) -> Typed:
        old, kind = x.kind.dtype, Kind(dtype, x.kind.lanes)
        if dtype is DType.bool:
            return self.apply("not_equal", x, literal(0, x.kind))
        if kind.scalar == x.kind.scalar:
            return Typed(kind, x.name)
        if old.is_half or dtype.is_half:
            return self._convert_with_f16c(x, kind)
        if old.is_float and not dtype.is_float:
            # Out of range, the result is whatever the processor gives, as it is in C.
            wide = Kind(
                DType.int32 if dtype.itemsize < 4 or dtype is DType.int32 else DType.int64,
                kind.lanes,
            )
            truncated = self.emit(wide, f"fptosi {x} to {wide}")
            return self.convert(self.emit(wide, f"freeze {truncated}"), dtype)
        if old.is_float:
            instruction = "fpext" if dtype.itemsize > old.itemsize else "fptrunc"
        elif dtype.is_float:
            instruction = "sitofp" if old.is_signed else "uitofp"
        elif old is not DType.bool and dtype.itemsize < old.itemsize:
            instruction = "trunc"
        else:
            instruction = "sext" if old.is_signed else "zext"
        return self.emit(kind, f"{instruction} {x} to {kind}")

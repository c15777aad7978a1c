"""Values, nodes and graphs. All are immutable: a pass builds a new graph."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias, final

from .. import ir  # for the ops behind Value's methods, which are defined in terms of Value
from . import dims, trace
from .dims import Dim, Shape
from .dtypes import DType
from .trace import Draw, Origin

Attrs: TypeAlias = Mapping[str, Any]
Axes: TypeAlias = int | Iterable[int] | None


def exactly(attribute: Any) -> Hashable:
    """Returns a key for an attribute. Floats become text: -0.0 equals 0.0, and NaN nothing."""
    if type(attribute) is tuple:
        return tuple(map(exactly, attribute))
    return repr(attribute) if isinstance(attribute, float) else attribute


class Type(NamedTuple):
    dtype: DType
    shape: Shape

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


OPS: dict[str, Op] = {}


class Op:
    """A kind of node. `infer` maps operand types and attributes to the types of named outputs."""

    def __init__(self, name: str, infer: Callable[..., Mapping[str, Type]]) -> None:
        assert name not in OPS, f"{name} is defined twice"
        self.name, self.infer = name, infer
        OPS[name] = self

    def __repr__(self) -> str:
        return self.name

    def node(self, *inputs: Value | None, **attrs: Any) -> Node:
        types = self.infer(*(value and value.type for value in inputs), **attrs)
        return Node(self, inputs, attrs, types, trace.current_origins())


class Primitive(Op):
    """An op with one output that every backend knows. Decorates its type rule."""

    def __init__(self, rule: Callable[..., Type], name: str | None = None) -> None:
        def infer(*types: Type | None, **attrs: Any) -> dict[str, Type]:
            return {"out": rule(*types, **attrs)}

        super().__init__(name or rule.__name__.lower(), infer)

    def __call__(self, *inputs: Value | None, **attrs: Any) -> Value:
        return self.node(*inputs, **attrs).out


class Node:
    __slots__ = ("attrs", "inputs", "op", "origins", "outputs", "serial")
    _serials = itertools.count()

    def __init__(
        self,
        op: Op,
        inputs: Sequence[Value | None],
        attrs: Attrs,
        types: Mapping[str, Type],
        origins: tuple[Origin, ...],
    ) -> None:
        self.op, self.inputs, self.attrs, self.origins = op, tuple(inputs), attrs, origins
        self.outputs = {name: Value(self, name, type_) for name, type_ in types.items()}
        self.serial = next(self._serials)  # operands are older, so this orders a graph

    @property
    def out(self) -> Value:
        return self.outputs["out"]

    @property
    def operands(self) -> list[Value]:
        """The inputs that are present."""
        return [value for value in self.inputs if value is not None]

    def with_inputs(self, inputs: Sequence[Value | None]) -> Node:
        types = {name: value.type for name, value in self.outputs.items()}
        return Node(self.op, inputs, self.attrs, types, self.origins or trace.current_origins())


@final
class Value:
    """One named output of a node, with NumPy's operators. `==` is identity: use `ir.equal`."""

    __slots__ = ("dtype", "name", "node", "shape", "type")

    def __init__(self, node: Node, name: str, type_: Type) -> None:
        self.node, self.name, self.type = node, name, type_
        self.dtype, self.shape = type_

    def __repr__(self) -> str:
        return f"<{self.node.op}.{self.name}: {self.type}>"

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return dims.product(self.shape)

    def axis(self, axis: int) -> int:
        """A possibly negative axis, counted from the front."""
        trace.expect(-self.rank <= axis < self.rank, f"{self.type} has no axis {axis}")
        return axis % self.rank

    def axes(self, axes: Axes) -> tuple[int, ...]:
        """Likewise for several, in order. None means all."""
        if axes is None:
            return tuple(range(self.rank))
        return tuple(sorted({self.axis(a) for a in ([axes] if isinstance(axes, int) else axes)}))

    def reshape(self, shape: Iterable[Dim]) -> Value:
        return ir.views.reshape(self, shape)

    def transpose(self, permutation: Iterable[int]) -> Value:
        return ir.views.transpose(self, permutation)

    def broadcast_to(self, shape: Iterable[Dim]) -> Value:
        return ir.views.broadcast_to(self, shape)

    def astype(self, dtype: DType) -> Value:
        return ir.elementwise.cast(self, dtype)

    def sum(self, axis: Axes = None, keepdims: bool = False) -> Value:
        return ir.primitives.reduce(self, "add", axis, keepdims)

    def max(self, axis: Axes = None, keepdims: bool = False) -> Value:
        return ir.primitives.reduce(self, "maximum", axis, keepdims)

    def min(self, axis: Axes = None, keepdims: bool = False) -> Value:
        return ir.primitives.reduce(self, "minimum", axis, keepdims)

    def mean(self, axis: Axes = None, keepdims: bool = False) -> Value:
        return self.sum(axis, keepdims) / dims.product(self.shape[a] for a in self.axes(axis))

    def __neg__(self) -> Value:
        return ir.elementwise.negate(self)

    def __invert__(self) -> Value:
        return ir.elementwise.invert(self)

    def __add__(self, other: Operand) -> Value:
        return ir.elementwise.add(self, other)

    def __sub__(self, other: Operand) -> Value:
        return ir.elementwise.subtract(self, other)

    def __rsub__(self, other: Operand) -> Value:
        return ir.elementwise.subtract(other, self)

    def __mul__(self, other: Operand) -> Value:
        return ir.elementwise.multiply(self, other)

    def __truediv__(self, other: Operand) -> Value:
        return ir.elementwise.divide(self, other)

    def __rtruediv__(self, other: Operand) -> Value:
        return ir.elementwise.divide(other, self)

    def __floordiv__(self, other: Operand) -> Value:
        return ir.elementwise.floor_divide(self, other)

    def __and__(self, other: Operand) -> Value:
        return ir.elementwise.bit_and(self, other)

    def __or__(self, other: Operand) -> Value:
        return ir.elementwise.bit_or(self, other)

    def __xor__(self, other: Operand) -> Value:
        return ir.elementwise.bit_xor(self, other)

    def __lt__(self, other: Operand) -> Value:
        return ir.elementwise.less(self, other)

    def __le__(self, other: Operand) -> Value:
        return ir.elementwise.less_equal(self, other)

    def __gt__(self, other: Operand) -> Value:
        return ir.elementwise.less(other, self)

    def __ge__(self, other: Operand) -> Value:
        return ir.elementwise.less_equal(other, self)

    __radd__, __rmul__ = __add__, __mul__


Operand: TypeAlias = Value | Dim | float


@dataclass(frozen=True, eq=False)
class Graph:
    """A pure function, but for `updates`, which overwrite inputs once all `checks` have passed.

    A symbol takes its value from the first place where it stands alone, among the inputs' shapes
    and `contents`. Everywhere else there, it states what the executor must find.
    """

    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    updates: Mapping[int, Value] = field(default_factory=dict)  # by the input's position
    checks: tuple[Value, ...] = ()
    guards: tuple[Dim, ...] = ()  # the graph is valid only where none is negative
    contents: Mapping[int, Shape] = field(default_factory=dict)  # of inputs that hold sizes
    draws: tuple[Draw, ...] = ()  # how the caller is to make the last inputs

    @property
    def results(self) -> tuple[Value, ...]:
        return (*self.outputs, *self.updates.values(), *self.checks)

    @cached_property
    def nodes(self) -> list[Node]:
        """The inputs and all that a result depends on, in the order they were made."""
        found = {value.node for value in (*self.inputs, *self.results)}
        pending = list(found)
        while pending:
            for value in pending.pop().inputs:
                if value is not None and value.node not in found:
                    found.add(value.node)
                    pending.append(value.node)
        return sorted(found, key=lambda node: node.serial)

    @cached_property
    def uses(self) -> Counter[Value]:
        """How often each value is read. An output that nobody reads is never computed."""
        operands = (value for node in self.nodes for value in node.inputs if value is not None)
        return Counter(itertools.chain(operands, self.results))

    def __str__(self) -> str:
        names: dict[Value | None, str] = {None: "_"}
        lines = []
        for node in self.nodes:
            for value in node.outputs.values():
                names[value] = f"%{len(names) - 1}"
            results = ", ".join(f"{names[v]}: {v.type}" for v in node.outputs.values())
            attrs = (f"{key}={value!r}" for key, value in node.attrs.items())
            arguments = ", ".join([*(names[v] for v in node.inputs), *attrs])
            origins = "".join(f"  # {origin}" for origin in node.origins)
            lines.append(f"{results} = {node.op}({arguments}){origins}")
        lines += [f"{names[self.inputs[i]]} <- {names[v]}" for i, v in self.updates.items()]
        return "\n".join([*lines, f"return {', '.join(names[v] for v in self.outputs)}"])

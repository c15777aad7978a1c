"""Defines values, nodes and graphs. All are immutable: a pass builds a new graph."""

from __future__ import annotations

import itertools
import operator
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, TypeAlias, final

from . import dims
from .dims import Dim, Shape
from .dtypes import DType
from .origins import Origin, current_origins

Attrs: TypeAlias = Mapping[str, Any]
Axes: TypeAlias = int | Iterable[int] | None
_EXACT_TYPES = frozenset([int, dims.Poly])


class InvalidGraph(ValueError):
    """Signals that the operands' shapes or types do not fit the op."""


def expect(condition: object, problem: str) -> None:
    if not condition:
        raise InvalidGraph(problem)


def exactly(attribute: Any) -> Hashable:
    """Returns a key that compares attributes exactly.

    Floats become text, because `==` takes -0.0 to equal 0.0, and NaN to differ from itself.
    """
    if type(attribute) is tuple and not _EXACT_TYPES.issuperset(map(type, attribute)):
        return tuple(map(exactly, attribute))
    return repr(attribute) if isinstance(attribute, float) else attribute


class Type(NamedTuple):
    dtype: DType
    shape: Shape

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


OPS: dict[str, Op] = {}


class Op:
    """An op is a kind of node. `infer` maps operand types and attributes to named output types."""

    def __init__(self, name: str, infer: Callable[..., Mapping[str, Type]]) -> None:
        assert name not in OPS, f"{name} is defined twice"
        self.name, self.infer = name, infer
        self.declarations: list[Callable[..., object]] = [infer]  # they annotate the attributes
        OPS[name] = self

    def __repr__(self) -> str:
        return self.name

    def node(self, *inputs: Value | None, **attrs: Any) -> Node:
        types = self.infer(*[value and value.type for value in inputs], **attrs)
        return Node(self, inputs, attrs, types, current_origins())


class Primitive(Op):
    """A primitive is an op with one output that every backend knows. It decorates its type rule."""

    def __init__(self, rule: Callable[..., Type], name: str | None = None) -> None:
        def infer(*types: Type | None, **attrs: Any) -> dict[str, Type]:
            return {"out": rule(*types, **attrs)}

        super().__init__(name or rule.__name__.lower(), infer)
        self.declarations = [rule]

    def __call__(self, *inputs: Value | None, **attrs: Any) -> Value:
        return self.node(*inputs, **attrs).out


next_serial = itertools.count().__next__


class Node:
    """A node applies an op to input values. An optional input that is absent is None."""

    __slots__ = ("attrs", "inputs", "op", "origins", "outputs", "serial")

    def __init__(
        self,
        op: Op,
        inputs: Sequence[Value | None],
        attrs: Attrs,
        types: Mapping[str, Type],
        origins: tuple[Origin, ...],
    ) -> None:
        self.op, self.inputs, self.attrs, self.origins = op, tuple(inputs), attrs, origins
        self.outputs: dict[str, Value] = {}
        for name, type_ in types.items():
            self.outputs[name] = Value(self, name, type_)
        self.serial = next_serial()  # operands are older, so this orders a graph

    @property
    def out(self) -> Value:
        return self.outputs["out"]

    @property
    def operands(self) -> list[Value]:
        """Returns the inputs that are not None."""
        return list(filter(None, self.inputs))

    def with_inputs(self, inputs: Sequence[Value | None]) -> Node:
        copy = Node(self.op, inputs, self.attrs, {}, self.origins or current_origins())
        for name, value in self.outputs.items():
            copy.outputs[name] = Value(copy, name, value.type)
        return copy


@final
class Value:
    """A value is one named output of a node.

    It has NumPy's operators, but `==` tests identity, so use `ir.equal` to compare elements.
    """

    __slots__ = ("dtype", "name", "node", "shape", "type")

    # Ops are defined in terms of values, so `operators.py` gives these their bodies.
    reshape: ClassVar[Callable[[Value, Iterable[Dim]], Value]]
    transpose: ClassVar[Callable[[Value, Iterable[int]], Value]]
    broadcast_to: ClassVar[Callable[[Value, Iterable[Dim]], Value]]
    astype: ClassVar[Callable[[Value, DType], Value]]
    reduce: ClassVar[Callable[[Value, str, Axes, bool], Value]]
    __neg__: ClassVar[Callable[[Value], Value]]
    __invert__: ClassVar[Callable[[Value], Value]]
    __add__: ClassVar[BinaryOperator]
    __radd__: ClassVar[BinaryOperator]
    __sub__: ClassVar[BinaryOperator]
    __rsub__: ClassVar[BinaryOperator]
    __mul__: ClassVar[BinaryOperator]
    __rmul__: ClassVar[BinaryOperator]
    __truediv__: ClassVar[BinaryOperator]
    __rtruediv__: ClassVar[BinaryOperator]
    __floordiv__: ClassVar[BinaryOperator]
    __and__: ClassVar[BinaryOperator]
    __or__: ClassVar[BinaryOperator]
    __xor__: ClassVar[BinaryOperator]
    __lt__: ClassVar[BinaryOperator]
    __le__: ClassVar[BinaryOperator]
    __gt__: ClassVar[BinaryOperator]
    __ge__: ClassVar[BinaryOperator]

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
        """Checks a possibly negative axis, and returns it counted from the front."""
        expect(-self.rank <= axis < self.rank, f"{self.type} has no axis {axis}")
        return axis % self.rank

    def axes(self, axes: Axes) -> tuple[int, ...]:
        """Returns the distinct axes counted from the front, sorted. None means all axes."""
        if axes is None:
            return tuple(range(self.rank))
        return tuple(sorted({self.axis(a) for a in ([axes] if isinstance(axes, int) else axes)}))

    def sum(self, axis: Axes = None, keepdims: bool = False) -> Value:
        return self.reduce("add", axis, keepdims)

    def max(self, axis: Axes = None, keepdims: bool = False) -> Value:
        return self.reduce("maximum", axis, keepdims)

    def min(self, axis: Axes = None, keepdims: bool = False) -> Value:
        return self.reduce("minimum", axis, keepdims)

    def mean(self, axis: Axes = None, keepdims: bool = False) -> Value:
        return self.sum(axis, keepdims) / dims.product(self.shape[a] for a in self.axes(axis))


Operand: TypeAlias = Value | Dim | float
BinaryOperator: TypeAlias = Callable[[Value, Operand], Value]


class Draw(NamedTuple):
    """A draw is a random mask, whose elements are false with this probability."""

    probability: float
    seed: int = 0  # 0 continues the global generator's sequence


@dataclass(frozen=True, eq=False)
class Graph:
    """A graph is a pure function, plus `updates` that overwrite inputs once all `checks` pass.

    A symbol is bound by the first entry of the inputs' shapes and `contents` that is just that
    symbol. Every other entry is a condition on the inputs, which the executor checks.
    """

    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    updates: Mapping[int, Value] = field(default_factory=dict)  # by the input's position
    checks: tuple[Value, ...] = ()
    guards: tuple[Dim, ...] = ()  # the graph is valid only where none is negative
    contents: Mapping[int, Shape] = field(default_factory=dict)  # sizes held in input tensors
    draws: tuple[Draw, ...] = ()  # the random masks that the caller passes as the last inputs
    updates_await_checks: bool = True  # if not, a run that fails may have made some of its updates

    @property
    def results(self) -> tuple[Value, ...]:
        return (*self.outputs, *self.updates.values(), *self.checks)

    @cached_property
    def nodes(self) -> list[Node]:
        """Returns the inputs' nodes and all that a result depends on, in order of creation."""
        found = {value.node for value in (*self.inputs, *self.results)}
        pending = list(found)
        while pending:
            for value in pending.pop().inputs:
                if value is not None and value.node not in found:
                    found.add(value.node)
                    pending.append(value.node)
        return sorted(found, key=operator.attrgetter("serial"))

    @cached_property
    def uses(self) -> Counter[Value]:
        """Counts how often each value is read. An output that nobody reads is never computed."""
        inputs = itertools.chain(*(node.inputs for node in self.nodes), self.results)
        return Counter(filter(None, inputs))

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

"""Hand-written kernels: how a backend says which ops it has one for, and how to call it."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from paddle_bridge.codegen.memory import Buffer, Strided
from paddle_bridge.ir import Graph, Node, Origin, Shape, Value
from paddle_bridge.ir.fused_op import FusedOp
from paddle_bridge.ir.graph import Op

Order: TypeAlias = Callable[[int], Sequence[int]]  # from a rank, its axes from the outermost


def row_major(rank: int) -> Sequence[int]:
    return range(rank)


def channels_last(rank: int) -> Sequence[int]:
    return (0, *range(2, rank), 1)


def heads_side_by_side(rank: int) -> Sequence[int]:
    """Of attention, as the layers before and after it have them."""
    return 0, 2, 1, 3


@dataclass(frozen=True)
class Operand:
    """A kernel's input or output, and the layout that it wants."""

    value: Value
    order: Order | None = None  # None: whatever the producer finds natural, or else row-major
    accepts: Callable[[Strided], bool] = Strided.is_nested


def dense(value: Value, order: Order = row_major) -> Operand:
    return Operand(value, order, lambda place: place.is_dense(order(value.rank)))


@dataclass(frozen=True)
class Request:
    """A C++ kernel, by its registered name, for one node. Unused outputs are left out for it."""

    kernel: str
    inputs: Mapping[str, Operand | None]
    outputs: Mapping[str, Operand]
    dims: Mapping[str, Shape] = field(default_factory=dict)
    settings: Mapping[str, int | float | str] = field(default_factory=dict)
    accepts_empty: bool = False
    in_place: tuple[str, str] | None = None  # an output that may be the very memory of an input
    delegate: str | None = None  # a kernel that may take the step over, once its sizes are known

    @property
    def operands(self) -> list[Operand]:
        return [x for x in (*self.inputs.values(), *self.outputs.values()) if x]


Support: TypeAlias = Callable[[Node], Request | None]


class Library:
    """Of its `parts`, the first that has a kernel for a node serves it."""

    def __init__(self, *parts: Library) -> None:
        self._parts = parts
        self._support: dict[Op, Support] = {}
        self._denied: Container[object] = ()

    def without(self, kernels: Container[object]) -> Library:
        """A kernel stays if its op has no decomposition."""
        rest = Library(*(part.without(kernels) for part in self._parts))
        rest._support, rest._denied = self._support, kernels
        return rest

    def supports(self, *ops: Op) -> Callable[[Support], Support]:
        """Decorates a function that asks for a kernel, or answers None to have `op` decomposed."""

        def register(support: Support) -> Support:
            self._support.update(dict.fromkeys(ops, support))
            return support

        return register

    def request(self, node: Node) -> Request | None:
        if node.op not in self._support:
            return next(filter(None, (part.request(node) for part in self._parts)), None)
        request = self._support[node.op](node)
        if request is None or (request.kernel in self._denied and isinstance(node.op, FusedOp)):
            return None
        if request.delegate in self._denied:
            request = replace(request, settings={**request.settings, "may_delegate": 0})
        is_empty = any(x.value.size == 0 for x in request.operands)
        return None if is_empty and not request.accepts_empty else request

    def requests(self, graph: Graph) -> dict[Node, Request]:
        return {node: request for node in graph.nodes if (request := self.request(node))}


@dataclass(frozen=True, eq=False)
class Call:
    """A step that runs a C++ kernel."""

    kernel: str
    inputs: Mapping[str, Strided]
    outputs: Mapping[str, Strided]
    dims: Mapping[str, Shape]
    settings: Mapping[str, int | float | str]
    origins: frozenset[Origin]
    in_place: tuple[str, str] | None = None

    @property
    def reads(self) -> list[Buffer]:
        return [place.buffer for place in self.inputs.values()]

    @property
    def writes(self) -> list[Buffer]:
        return [place.buffer for place in self.outputs.values()]

    def may_overwrite(self, new: Buffer, old: Buffer) -> bool:
        if not self.in_place or self.in_place[1] not in self.inputs or self.reads.count(old) != 1:
            return False
        out, x = self.outputs[self.in_place[0]], self.inputs[self.in_place[1]]
        is_whole = x.offset == out.offset == 0 and new.size == old.size
        return (out.buffer, x.buffer) == (new, old) and is_whole

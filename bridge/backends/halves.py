"""Cuts a graph that holds a function and its gradients into a forward and a backward graph.

The cut follows the plan of the whole. What that plan would store is handed over in the plan's own
layout, and what it would compute inside loops is computed again. The halves thus cost what it does.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from .. import ir
from ..codegen.memory import Strided
from ..ir import DType, Graph, Node, Value, dims, primitives, sources, views
from . import recomputation
from .backend import RECOMPUTATION, Backend
from .lowering import lower


class Halves(NamedTuple):
    forward: Graph  # gives the results, then what is saved
    backward: Graph  # takes the seeds, then the borrowed inputs, then what was saved
    borrowed: Sequence[int]  # positions among the forward graph's inputs


def split(
    joint: Graph,
    results: int,
    seeds: int,
    lasting: Collection[int],
    backend: Backend,
    skip: Collection[str] = (),
) -> Halves:
    """`joint`'s first outputs are results and its last inputs their gradients, the seeds.

    Backward reads the `lasting` inputs where they are. It gets a copy of any other that it needs.
    """
    joint = backend.optimize(joint, skip)
    arguments = joint.inputs[: len(joint.inputs) - seeds]
    forward = replace(joint, inputs=arguments, outputs=joint.outputs[:results])
    library = backend.library_for_lowering(skip)
    repeated = set() if RECOMPUTATION in skip else recomputation.choose(joint, library).values
    places = {v: at for v, at in lower(joint, library).places.items() if v not in repeated}
    with ir.tracing():
        cut = _Cut(joint, forward, places, {arguments[i] for i in lasting})
        gradients = cut.rebuild(joint.outputs[results:])
    borrowed = [i for i, value in enumerate(arguments) if value in cut.borrowed]
    inputs = (*joint.inputs[len(arguments) :], *(arguments[i] for i in borrowed), *cut.saved)
    return Halves(
        replace(forward, outputs=(*forward.outputs, *cut.saved.values())),
        Graph(inputs, gradients, guards=joint.guards),
        borrowed,
    )


class _Cut:
    def __init__(
        self, joint: Graph, forward: Graph, places: Mapping[Value, Strided], lasting: set[Value]
    ) -> None:
        # Whatever precedes the last result is forward's too, though only a gradient may read it.
        end = max((result.node.serial for result in forward.outputs), default=0)
        later = (node for node in joint.nodes if node.serial > end or not node.operands)
        reached = set(forward.nodes)
        self._backward = [node for node in later if node not in reached]
        self._places, self._lasting = places, lasting
        self._then: dict[Value, Value] = {}
        self._now: dict[Value, Value] = {}
        self.borrowed: set[Value] = set()
        self.saved: dict[Value, Value] = {}  # from an input of backward to an output of forward
        sizes = (dims.symbols(size) for value in forward.inputs for size in value.shape)
        for symbol in sorted(frozenset().union(*sizes)):
            self._hand_over(ir.full((0, symbol.dim), 0, DType.uint8))  # only its shape matters

    def rebuild(self, gradients: Sequence[Value]) -> tuple[Value, ...]:
        for node in self._backward:
            new = node if node.op is sources.INPUT else _rebuilt(node, self._as_it_is_now)
            self._now.update(zip(node.outputs.values(), new.outputs.values(), strict=True))
        return tuple(map(self._as_it_is_now, gradients))

    def _as_it_is_now(self, value: Value) -> Value:
        """Like Paddle's, a gradient op sees a weight as it is when backward runs."""
        if value in self._now:
            return self._now[value]
        if value in self._lasting:
            self.borrowed.add(value)
            return value
        if isinstance(value.node.op, views.View):
            return self._now.setdefault(value, _rebuilt(value.node, self._as_it_is_now).out)
        return self._as_it_was(value)

    def _as_it_was(self, value: Value) -> Value:
        if value not in self._then:
            op = value.node.op
            free = isinstance(op, views.View) or op in (sources.FULL, sources.CONSTANT)
            if free or (value not in self._places and op is not primitives.GATHER):
                self._then[value] = _rebuilt(value.node, self._as_it_was).out
            else:
                self._then[value] = self._save(value)
        return self._then[value]

    def _save(self, value: Value) -> Value:
        order = self._places[value].order if value in self._places else range(value.rank)
        laid_out = value.transpose(order)
        received = self._hand_over(laid_out.reshape([value.size]))
        return received.reshape(laid_out.shape).transpose(ir.inverse_permutation(order))

    def _hand_over(self, value: Value) -> Value:
        received = ir.placeholder(f"saved{len(self.saved)}", *value.type)
        self.saved[received] = value
        return received


def _rebuilt(node: Node, operand: Callable[[Value], Value]) -> Node:
    return node.with_inputs([value and operand(value) for value in node.inputs])

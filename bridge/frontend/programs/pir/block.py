"""Rewrites a block of a PIR program, with an engine op in place of each cluster."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from typing import Any

import paddle

from paddle_bridge.frontend.interop import engine_op
from paddle_bridge.frontend.interop.internals import c_ops, pir
from paddle_bridge.partition.aliasing import Aliases
from paddle_bridge.partition.records import NO_INPUT, Block, Cluster, OpRecord, Role, Variable
from paddle_bridge.runtime.segment import Segment
from paddle_bridge.runtime.source import InputSpec, RunInPaddle

from .program import editing
from .reader import PirReader
from .reference import PaddleOps
from .subprogram import PirSubprogram


class PirBlock(PirReader):
    """Implements `Body` for PIR. The bodies of its control flow can be rewritten in their turn."""

    def _bodies_of(self, op: Any) -> Sequence[Callable[[], Block]]:
        return [functools.partial(self._read_body, body) for body in op.blocks()]

    def _read_body(self, body: Any) -> PirBlock:
        return type(self)(self._program, body, self)

    def copy(self) -> Callable[[], Block]:
        """Returns a function that reads the program as it is now, whatever is done to this one."""
        kind, program = type(self), self._program.clone()
        return lambda: kind(program.clone())

    def arguments(self) -> list[Variable]:
        return list(map(self.slot, self._block.args()))

    def inherit(self, constant: OpRecord, variable: Variable) -> None:
        self._ops[replace(constant, position=-1, outputs={"out": variable})] = []

    def fallback(self, cluster: Cluster) -> RunInPaddle:
        last = {variable.storage: variable for op in cluster.ops for variable in op.writes}
        wanted = [last[variable.storage] for variable in cluster.outputs + cluster.state]
        return PirSubprogram(self, cluster, wanted).fallback

    def reference(self, cluster: Cluster) -> PaddleOps:
        return PaddleOps(self, cluster)

    def rewrite(
        self, order: Sequence[OpRecord | Cluster], segments: Mapping[Cluster, Segment]
    ) -> None:
        combines = {op.id() for op in self._combines}
        has_loop = any(isinstance(item, OpRecord) and item.name == "while" for item in order)
        written = Aliases(self).overwritten_memory() if has_loop else frozenset()
        with editing(self._program):
            for item in order:
                if isinstance(item, Cluster):
                    pir.set_insertion_point_to_block_end(self._block)
                    self._append_engine_op(item, segments[item])
                    continue
                for value in self._ops[item][0].operands_source():
                    producer = value.get_defining_op() if value.initialized() else None
                    if producer and producer.id() in combines:
                        combines.remove(producer.id())
                        self._block.move_op_to_block_end(producer)
                for op in self._ops[item]:
                    self._block.move_op_to_block_end(op)
            self._protect_start_values(order, written)
        if (last := self._original_order[-1]).name() == "cf.yield":
            self._block.move_op_to_block_end(last)
        self._remove_replaced(
            [op for c in segments for record in c.ops for op in self._ops[record]]
        )

    def _protect_start_values(
        self, order: Sequence[OpRecord | Cluster], written: Container[Variable]
    ) -> None:
        """Gives a loop its own tensor for each start value that is read after it.

        A `while` frees any operand that has one reader left, assuming that it is that reader. The
        tensor is a copy, which Paddle is free to recycle, unless a write has to show in both.
        """
        read_later: set[Variable] = set()
        for item in reversed(order):
            if isinstance(item, Cluster):
                read_later.update(variable.storage for variable in item.inputs + item.state)
                continue
            for op in self._ops[item] if item.name == "while" else ():
                pir.set_insertion_point(op)
                for operand in op.operands()[1:]:
                    start = self.variable(operand.source())
                    is_at_risk = start and start.storage in read_later and not start.persistent
                    if start and is_at_risk and operand.source().is_dense_tensor_type():
                        make = c_ops.share_data if start.storage in written else c_ops.assign
                        operand.set_source(make(operand.source()))
            read_later.update(variable.storage for variable in item.reads)

    def _append_engine_op(self, cluster: Cluster, segment: Segment) -> None:
        if NO_INPUT in cluster.inputs:
            self._values[NO_INPUT] = paddle.zeros([0], "float32")
        inputs, state = ([self._values[v] for v in vs] for vs in (cluster.inputs, cluster.state))
        specs = [v.spec for v in cluster.outputs if isinstance(v.spec, InputSpec)]
        name = engine_op.op_type(len(specs), bool(state))
        operands = [inputs, state] if state else [inputs]
        results = c_ops.run_custom_op(name, *operands, *engine_op.attributes(segment, specs))
        for op in reversed(self._block.ops):
            if op.name().removesuffix("_").endswith(name):
                op.callstack = []  # errors would show the stack of this rewrite
                break
        new = {v.storage: r for v, r in zip(cluster.outputs + cluster.state, results, strict=True)}
        for storage, result in new.items():
            # Paddle would otherwise recycle the memory of a parameter once this result is dead.
            result.persistable = storage.persistent
        # A loop has no result for an operand that it overwrites.
        made = (v for record in cluster.ops for v in record.writes if v not in record.reads)
        for variable in (v for v in made if v.storage in new):
            old, self._values[variable] = self._values[variable], new[variable.storage]
            self._values[variable].stop_gradient = old.stop_gradient
            old.replace_all_uses_with(self._values[variable])
            self._slots[self._values[variable].hash()] = variable

    def _remove_replaced(self, replaced: list[Any]) -> None:
        doomed = {op.id() for op in replaced}
        helpers = {op.id() for op in self._combines}
        helpers |= {
            ops[0].id() for record, ops in self._ops.items() if record.role is Role.CONSTANT
        }
        for op in self._original_order[::-1]:
            if op.id() in doomed or (op.id() in helpers and op.result(0).use_empty()):
                self._block.remove_op(op)

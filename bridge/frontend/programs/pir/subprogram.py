"""Copies some ops of a PIR block into a program of their own, and runs that with Paddle."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

import paddle

from paddle_bridge.frontend.interop.internals import (
    core,
    fetch_list,
    pir,
    pir_executor,
    pir_guard,
    pir_ops,
)
from paddle_bridge.frontend.interop.process_state import (
    AS_PIR,
    BUILDING,
    IN_ORDER,
    PLAIN_LAYOUTS,
    holding_flags,
)
from paddle_bridge.frontend.programs.subprogram import Subprogram, loaded, store
from paddle_bridge.ir.evaluate import Array
from paddle_bridge.ir.weights import Weight
from paddle_bridge.partition.records import Cluster, Variable

from . import dequantize
from .notices import spend_interpreter_notices
from .program import editing
from .reader import PirReader


class PirSubprogram(Subprogram):
    """Implements `Subprogram` for PIR.

    Most are never run, so all work but copying the ops waits for the first call.
    """

    def __init__(self, block: PirReader, cluster: Cluster, wanted: Sequence[Variable]) -> None:
        """Copies the ops. `run` returns each `wanted` variable as it is right after its write."""
        super().__init__(len(cluster.inputs), len(cluster.outputs))
        copy = _Copy(block, cluster)
        ops = copy.program.global_block().ops
        places = {op.id(): i for i, op in enumerate(ops, -len(ops))}  # counted from the end
        self._program = copy.program
        self._feeds = copy.feeds
        self._fetches = [
            (places[op.id()], result) for op, result in map(copy.makers.__getitem__, wanted)
        ]
        self._executor: Any = None

    def run(self, arrays: Sequence[Array]) -> list[Array]:
        feed = {
            name: arrays[source] if isinstance(source, int) else source.array
            for name, source in self._feeds.items()
        }
        with holding_flags(AS_PIR | PLAIN_LAYOUTS | IN_ORDER):
            if self._executor is None:
                self._prepare()
            with self._lock:
                store(self._scope, feed)
                tensors = fetch_list.move_to_list(self._executor.run(list(feed), False))
                return list(map(loaded, tensors[: len(self._fetches)]))

    def _prepare(self) -> None:
        with BUILDING:
            if self._executor is not None:
                return
            spend_interpreter_notices()
            program = self._program.clone()
            ops = program.global_block().ops
            with editing(program):
                for column, (op, result) in enumerate(self._fetches):
                    pir.set_insertion_point_after(ops[op])
                    fetch = pir_ops.fetch(ops[op].result(result), f"out{column}", column)
                    fetch.persistable = True
            place = core.Place()
            place.set_place(paddle.CPUPlace())
            self._scope, self._lock = core.Scope(), threading.Lock()  # for one call at a time
            for name in self._feeds:
                self._scope.var(name).get_tensor()
            plan = pir_executor.Plan([pir_executor.Job("default")], {"default": program})
            self._executor = pir_executor.StandaloneExecutor(place, plan, self._scope)


class _Copy:
    """Builds a new program of a cluster's ops, and the constants and lists that they read."""

    def __init__(self, block: PirReader, cluster: Cluster) -> None:
        self.program = pir.Program()
        self.feeds: dict[str, int | Weight] = {}  # by name: an input's position, or a weight
        self.makers: dict[Variable, tuple[Any, int]] = {}  # the op, and which of its results
        self._block, self._mapping = block, pir.IrMapping()
        self._positions = {v.storage: i for i, v in enumerate(cluster.inputs + cluster.state)}
        self._latest: dict[Variable, Any] = {}  # the newest value of each storage
        with pir_guard.program_guard(self.program):
            for record in cluster.ops:
                for op in block.ops_of(record):
                    self._clone(op)

    def _clone(self, op: Any) -> None:
        for value in op.operands_source():
            if value.initialized() and op.name() != "builtin.split":
                self._provide(value)
        if op.name() == dequantize.OP:
            with editing(self.program):
                results = dequantize.build_stand_in(op, self._mapping)
        else:
            results = op.clone(self._mapping, pir.CloneOptions(False, True, True)).results()
        for old, new in zip(op.results(), results, strict=True):
            if old.initialized() and (variable := self._block.variable(old)):
                self._latest[variable.storage] = new
                self.makers[variable] = new.get_defining_op(), new.index()

    def _provide(self, value: Any) -> None:
        """Maps an operand to its storage's newest value, so that Paddle keeps the ops in order."""
        variable = self._block.variable(value)
        if variable is None:  # a list of tensors
            return self._clone(value.get_defining_op())
        storage = variable.storage
        if storage not in self._latest:
            source = self._positions.get(storage, self._block.weights.get(storage))
            if source is None:  # a constant
                return self._clone(value.get_defining_op())
            self.feeds[name := f"in{len(self.feeds)}"] = source
            self._latest[storage] = self.program.global_block().add_kwarg(name, value.type())
        self._mapping.add(value, self._latest[storage])
        return None

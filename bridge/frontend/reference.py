"""Keeps a copy of the Paddle ops that a segment replaces, for `FLAGS_bridge_check` to run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import paddle
from paddle import pir
from paddle.base.framework import _dygraph_guard

from .. import flags
from ..diagnostics.case import Case, copies, self_contained
from ..diagnostics.check import ReferenceFailed, watch
from ..ir import DType, known
from ..ir.evaluate import Array
from ..ops.registry import TRANSLATORS
from ..runtime.segment import InputSpec, Segment
from .outline import source_line
from .pir import PirBlock
from .records import Block, Cluster, OpRecord, Variable, variables
from .translate import build_graph

_WITHOUT_DATA = ("xshape", "reserve_space")  # Paddle may leave these results unallocated


def compare_with_paddle(
    block: Block, segments: Mapping[Cluster, Segment], constants: Mapping[Variable, OpRecord]
) -> None:
    """Before the block is rewritten. Paddle's ops would draw other random numbers than ours."""
    for cluster, segment in segments.items():
        if isinstance(block, PirBlock) and not segment.random_keys:
            watch(segment, _PaddleOps(block, cluster, constants))


def _comparable(record: OpRecord) -> list[Variable]:
    translator = TRANSLATORS.get(record.name)
    hidden = {*_WITHOUT_DATA, *(translator.private if translator else ())}
    return variables(*(slot for name, slot in record.outputs.items() if name not in hidden))


class _PaddleOps:
    """A program of the cluster's ops, which copies each result before it can be overwritten."""

    def __init__(
        self, block: PirBlock, cluster: Cluster, constants: Mapping[Variable, OpRecord]
    ) -> None:
        self._cluster, self._constants = cluster, constants
        self._program, self._executor = pir.Program(), paddle.static.Executor(paddle.CPUPlace())
        self._scope = paddle.static.Scope()
        self._fed: dict[Variable, Any] = {}  # by storage
        self._snapshots: dict[Variable, Any] = {}
        needed = {v.storage for op in cluster.ops for v in op.reads}
        needed |= {v.storage for v in cluster.outputs + cluster.state}
        mapping, mapped = pir.IrMapping(), set()

        def clone(op: Any) -> Any:
            for value in op.operands_source():
                if value.initialized() and value.hash() not in mapped:
                    mapped.add(value.hash())
                    variable = block.variable(value)
                    if variable is None or (variable in constants and not self._weight(variable)):
                        clone(value.get_defining_op())  # a list of tensors, or a constant
                    else:
                        mapping.add(value, self._feed(variable))
            mapped.update(result.hash() for result in op.results())
            return op.clone(mapping, pir.CloneOptions(False, True, True))

        with _dygraph_guard(None), pir.core.program_guard(self._program):
            for record in cluster.ops:
                wanted = [v for v in _comparable(record) if v.storage in needed]
                for op in block.ops_of(record):
                    for old, new in zip(op.results(), clone(op).results(), strict=True):
                        if old.initialized() and (variable := block.variable(old)) in wanted:
                            assert variable
                            self._snapshots[variable] = paddle.assign(new)

    def results(self, inputs: Sequence[Array]) -> list[Array | None]:
        cluster = self._cluster
        latest = {v.storage: v for v in self._snapshots}
        last = [latest.get(v.storage) for v in cluster.outputs + cluster.state]
        arrays = self._run(inputs, [v for v in last if v])
        return [arrays[v] if v else None for v in last]

    def each_op(self, inputs: Sequence[Array]) -> Iterator[tuple[str, Case]]:
        snapshots, current = self._run(inputs, list(self._snapshots)), self._given(inputs)
        for record in self._cluster.ops:
            results = {v: snapshots[v] for v in record.writes if v in snapshots}
            read = list({v.storage: v for v in record.reads if v not in self._constants}.values())
            operands = [current.get(v.storage, _stand_in(v)) for v in read]
            current.update((v.storage, array) for v, array in results.items())
            alone = Cluster([record], inputs=read, outputs=list(results))
            try:
                graph = build_graph(alone, self._constants, list(map(_spec, operands)))
            except ValueError:  # it needs a result that only its own forward op can make
                continue
            place = f" ({line})" if (line := source_line(record)) else ""
            yield f"{record.origin}{place}", self_contained(graph, operands, list(results.values()))

    def _weight(self, variable: Variable) -> Any:
        return variable in self._constants and self._constants[variable].attrs.get("weight")

    def _feed(self, variable: Variable) -> Any:
        if variable.storage not in self._fed:
            assert isinstance(variable.spec, InputSpec)
            name, shape = f"input_{len(self._fed)}", [-1] * len(variable.spec.shape)
            self._fed[variable.storage] = paddle.static.data(name, shape, variable.spec.dtype.name)
        return self._fed[variable.storage]

    def _given(self, inputs: Sequence[Array]) -> dict[Variable, Array]:
        pairs = zip(self._cluster.inputs + self._cluster.state, inputs, strict=True)
        return {variable.storage: array for variable, array in pairs}

    def _run(self, inputs: Sequence[Array], wanted: list[Variable]) -> dict[Variable, Array]:
        given = self._given(inputs)
        arrays = [given[v] if v in given else self._weight(v).array for v in self._fed]
        feed = {f"input_{i}": array for i, array in enumerate(copies(arrays))}
        fetches = [self._snapshots[variable] for variable in wanted]
        try:
            with flags.changed(enabled=False), _dygraph_guard(None):
                fetched = self._executor.run(self._program, feed, fetches, scope=self._scope)
        except Exception as error:
            raise ReferenceFailed(type(error).__name__) from error
        return dict(zip(wanted, fetched, strict=True))


def _stand_in(variable: Variable) -> Array:
    assert isinstance(variable.spec, InputSpec)
    return np.zeros([size or 0 for size in variable.spec.shape], variable.spec.dtype.numpy)


def _spec(array: Array) -> InputSpec:
    """Any short vector of integers might be a shape."""
    is_short = array.ndim <= 1 and 0 < array.size <= known.MAX_ELEMENTS
    holds_sizes = is_short and array.dtype.name in ("int32", "int64")
    return InputSpec(DType(array.dtype.name), array.shape, () if holds_sizes else None).exactly(
        array
    )

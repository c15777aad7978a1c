"""Keeps a copy of the Paddle ops that a segment replaces, for `FLAGS_bridge_check` to run."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from paddle_bridge.diagnostics.case import Case, self_contained
from paddle_bridge.diagnostics.check import ReferenceFailed
from paddle_bridge.frontend.interop.source_lines import source_line
from paddle_bridge.ir import DType, known
from paddle_bridge.ir.evaluate import Array
from paddle_bridge.ops.registry import TRANSLATORS
from paddle_bridge.partition.records import Cluster, OpRecord, Variable, variables
from paddle_bridge.partition.translate import build_graph, constants_of
from paddle_bridge.runtime.source import InputSpec

from .reader import PirReader
from .subprogram import PirSubprogram

_WITHOUT_DATA = ("xshape", "reserve_space")  # Paddle may leave these results unallocated


def _comparable(record: OpRecord) -> list[Variable]:
    translator = TRANSLATORS.get(record.name)
    hidden = {*_WITHOUT_DATA, *(translator.private if translator else ())}
    return variables(*(slot for name, slot in record.outputs.items() if name not in hidden))


class PaddleOps:
    """Implements `Reference` with a copy of the cluster's ops.

    It fetches each result before a later op can overwrite it.
    """

    def __init__(self, block: PirReader, cluster: Cluster) -> None:
        self._cluster, self._constants = cluster, constants_of(block.records)
        needed = {v.storage for op in cluster.ops for v in op.reads}
        needed |= {v.storage for v in cluster.outputs + cluster.state}
        self._wanted = [v for op in cluster.ops for v in _comparable(op) if v.storage in needed]
        self._program = PirSubprogram(block, cluster, self._wanted)

    def results(self, inputs: Sequence[Array]) -> list[Array | None]:
        last = {variable.storage: array for variable, array in self._run(inputs).items()}
        return [last.get(v.storage) for v in self._cluster.outputs + self._cluster.state]

    def each_op(self, inputs: Sequence[Array]) -> Iterator[tuple[str, Case]]:
        snapshots, current = self._run(inputs), self._given(inputs)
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
            place = f" ({line})" if (line := source_line(record.attrs)) else ""
            yield f"{record.origin}{place}", self_contained(graph, operands, list(results.values()))

    def _given(self, inputs: Sequence[Array]) -> dict[Variable, Array]:
        pairs = zip(self._cluster.inputs + self._cluster.state, inputs, strict=True)
        return {variable.storage: array for variable, array in pairs}

    def _run(self, inputs: Sequence[Array]) -> dict[Variable, Array]:
        try:
            return dict(zip(self._wanted, self._program.run(inputs), strict=True))
        except Exception as error:
            raise ReferenceFailed(type(error).__name__) from error


def _stand_in(variable: Variable) -> Array:
    assert isinstance(variable.spec, InputSpec)
    return np.zeros([size or 0 for size in variable.spec.shape], variable.spec.dtype.numpy)


def _spec(array: Array) -> InputSpec:
    """Returns an array's exact spec, treating any short integer vector as a possible shape."""
    is_short = array.ndim <= 1 and 0 < array.size <= known.MAX_ELEMENTS
    holds_sizes = is_short and array.dtype.name in ("int32", "int64")
    return InputSpec(DType(array.dtype.name), array.shape, () if holds_sizes else None).exactly(
        array
    )

"""Decides what the engine runs of a program, compiles that, and has the program rewritten."""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Mapping, Sequence
from typing import TypeAlias

from .. import flags, ir
from ..backends.backend import OPTIONAL_PASSES, RECOMPUTATION
from ..backends.library import Library
from ..diagnostics.report import Fallback
from ..errors import BridgeError, report_fault
from ..ir import Graph, dims
from ..ir.opaque import OpaqueOp
from ..runtime.segment import InputSpec, Segment, Source
from .compiler import Compiler
from .outline import parts_of, source_line
from .partition import partition
from .private import private_results, separated
from .records import Block, Cluster, OpRecord, Role, Variable
from .reference import compare_with_paddle
from .sizes import fed_sizes
from .translate import Declined, Translation, build_graph, constants_of

# Between fallbacks, a cluster this small costs less in Paddle than a call of the engine does.
SCRAP_OPS, SCRAP_ELEMENTS = 2, 1 << 12
DENIED = "denied by FLAGS_bridge_deny"

Veto: TypeAlias = Callable[[Mapping[OpRecord, str]], str | None]


def offload(block: Block, compiler: Compiler, veto: Veto = lambda declined: None) -> list[Segment]:
    """Returns the segments, which must live for as long as the rewritten program may run.

    `veto` sees each block's declined ops, and may give a reason to leave all the rest as well.
    The program may be partly rewritten by then, or after a fault, and must be discarded.
    """
    compute = [record for record in block.records if record.role is Role.COMPUTE]
    summary, segments = compiler.record, dict[Cluster, Segment]()
    try:
        blocks = [block]
        for current in blocks:
            planner = _Planner(current.records, compiler.settings, is_body=current is not block)
            order, graphs = planner.plan(compiler.backend.library)
            if reason := veto(planner.declined):
                own = planner.declined if current is block else {}
                _leave_to_paddle(compiler, dict.fromkeys(compute, reason) | own)
                return []
            segments |= (compiled := _compile(current, order, graphs, planner, compiler))
            if compiled and current is block:
                summary.parts = parts_of(order)
            declined = {r: planner.declined[r] for r in current.records if r in planner.declined}
            entered = [r for r in declined if r.bodies]
            blocks += [read() for record in entered for read in record.bodies]
            summary.fallbacks += _fallbacks(declined, entered)
    except Exception:
        _leave_to_paddle(compiler, dict.fromkeys(compute, "the bridge failed on this program"))
        raise
    compiler.report(*(([r.name for r in c.ops], segment) for c, segment in segments.items()))
    return list(segments.values())


def _leave_to_paddle(compiler: Compiler, reasons: Mapping[OpRecord, str]) -> None:
    compiler.record.parts, compiler.record.fallbacks = [], _fallbacks(reasons)
    compiler.report()


def _compile(
    block: Block,
    order: Sequence[OpRecord | Cluster],
    graphs: Mapping[Cluster, Graph],
    planner: _Planner,
    compiler: Compiler,
) -> dict[Cluster, Segment]:
    private = private_results(block.records)
    segments = {}
    for cluster, graph in graphs.items():
        source = Source(
            build=functools.partial(build_graph, cluster, planner.constants),
            inputs=planner.specs(cluster),
            fallback=block.subprogram(cluster).fallback,
            reads_private=any(variable.storage in private for variable in cluster.inputs),
        )
        segments[cluster] = compiler.segment(source, graph)
    if planner.settings.check:
        compare_with_paddle(block, segments, planner.constants)
    if segments:
        block.rewrite(order, segments)
    return segments


def _fallbacks(
    reasons: Mapping[OpRecord, str], entered: Container[OpRecord] = ()
) -> list[Fallback]:
    """With the ops in their bodies, unless those were `entered` and so speak for themselves."""
    fallbacks = []
    for record, reason in reasons.items():
        inner = () if record in entered else record.nested
        fallbacks += [Fallback(record.name, reason, source_line(record))]
        fallbacks += [Fallback(name, f"inside {record.name}") for name in inner]
    return fallbacks


class _Planner:
    def __init__(
        self, records: Sequence[OpRecord], settings: flags.Settings, is_body: bool
    ) -> None:
        self.records, self.settings, self._is_body = records, settings, is_body
        self.constants = constants_of(records)
        self.declined: dict[OpRecord, str] = {}
        # In a body, a fed size is likely a counter, and each of its values would be planned for.
        self._learnt = {} if is_body else fed_sizes(records)

    def plan(self, library: Library) -> tuple[list[OpRecord | Cluster], dict[Cluster, Graph]]:
        self._try_every_op()
        while True:
            offloaded = {r for r in self.records if r.role is Role.COMPUTE} - set(self.declined)
            if reasons := separated(self.records, offloaded):
                self.declined.update(reasons)
                continue
            order = partition(self.records, offloaded)
            clusters = [item for item in order if isinstance(item, Cluster)]
            if scraps := [op for c in clusters if self._is_scrap(c) for op in c.ops]:
                self.declined.update(dict.fromkeys(scraps, "too little work between fallbacks"))
                continue
            try:
                return order, {cluster: self._graph(cluster, library) for cluster in clusters}
            except Declined as declined:  # it needs a kernel, or something outside its cluster
                self._decline(declined.record, declined.reason)

    def _graph(self, cluster: Cluster, library: Library) -> Graph:
        graph = build_graph(cluster, self.constants, self.specs(cluster))
        require_kernels(graph, cluster, library)
        return graph

    def specs(self, cluster: Cluster) -> list[InputSpec]:
        specs = (self._learnt.get(v, v.spec) for v in cluster.inputs + cluster.state)
        return [spec for spec in specs if isinstance(spec, InputSpec)]

    def _try_every_op(self) -> None:
        translation = Translation(self.constants)
        with ir.tracing():
            for variable, spec in self._learnt.items():
                sizes = ir.from_dims(translation.symbolic(spec.contents or ()), spec.dtype)
                translation.values[variable.storage] = sizes.reshape(
                    translation.symbolic(spec.shape)
                )
            for record in self.records:
                if record.role is not Role.COMPUTE:
                    continue
                if is_denied(record.name, self.settings):
                    self.declined[record], record.bodies = DENIED, ()
                else:
                    self._try(translation, record)
                if record in self.declined:
                    for variable in record.writes:
                        translation.values.pop(variable.storage, None)

    def _try(self, translation: Translation, record: OpRecord) -> None:
        try:
            translation.apply(record)
        except Declined as declined:
            self._decline(record, declined.reason)
        except Exception as error:
            report_fault(f"translating {record.name} failed", error, "Paddle runs that op")
            self.declined[record] = f"its translator failed: {error!r}"
        else:
            for variable in record.writes:
                self._learn(variable, translation.values[variable.storage])

    def _learn(self, variable: Variable, value: ir.Value) -> None:
        """A later cluster may read this. Tensors of sizes stay usable as sizes there."""
        elements = ir.known_elements(value) if value.dtype.is_integer and value.rank <= 1 else None

        def static(sizes: Sequence[ir.Dim]) -> tuple[int | None, ...]:
            return tuple(size if isinstance(size, int) else None for size in sizes)

        usable = elements is not None and value.dtype.is_signed and value.dtype.itemsize >= 4
        contents = static(elements) if elements and usable else None
        self._learnt[variable] = InputSpec(value.dtype, static(value.shape), contents)

    def _decline(self, record: OpRecord, reason: str) -> None:
        if self.settings.strict:
            raise BridgeError(f"{record.name} cannot be offloaded: {reason}")
        self.declined[record] = reason

    def _is_scrap(self, cluster: Cluster) -> bool:
        among_fallbacks = self.declined or self._is_body
        if not among_fallbacks or self.settings.strict or len(cluster.ops) > SCRAP_OPS:
            return False
        specs = (v.spec for record in cluster.ops for v in (*record.reads, *record.writes))
        shapes = (spec.shape for spec in specs if isinstance(spec, InputSpec))
        sizes = (dims.product(dims.TYPICAL_SIZE if n is None else n for n in s) for s in shapes)
        return all(dims.estimate(size) <= SCRAP_ELEMENTS for size in sizes)


def require_kernels(graph: Graph, cluster: Cluster, library: Library) -> None:
    """Raises Declined for an op that no loop can stand in for."""
    for node in graph.nodes:
        if isinstance(node.op, OpaqueOp) and library.request(node) is None:
            record = next(r for r in cluster.ops if r.origin in node.origins)
            dtype = node.operands[0].dtype
            raise Declined(record, f"this device has no kernel for a {dtype} {node.op}")


def is_denied(op: str, settings: flags.Settings) -> bool:
    return _plain(op) in map(_plain, settings.deny - {*OPTIONAL_PASSES, RECOMPUTATION})


def _plain(op: str) -> str:
    """Denying an op denies its in-place form, whichever way it is written."""
    return op.removeprefix("pd_op.").removesuffix("_")

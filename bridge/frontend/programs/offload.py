"""Offloads a program: partitions it, compiles its clusters, and puts engine ops in their place."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from paddle_bridge.diagnostics.entries import Fallback, Part
from paddle_bridge.flags import Settings
from paddle_bridge.frontend.interop.source_lines import source_line
from paddle_bridge.partition.aliasing import Aliases
from paddle_bridge.partition.assembler import Piece, changed_inputs
from paddle_bridge.partition.loops import Partitioned, partition_block
from paddle_bridge.partition.outline import parts_of
from paddle_bridge.partition.private_results import private_results
from paddle_bridge.partition.records import Block, Cluster, OpRecord, Role
from paddle_bridge.partition.translate import build_graph
from paddle_bridge.runtime.compiler import Compiler
from paddle_bridge.runtime.routine import InnerSegment, Routine
from paddle_bridge.runtime.segment import Segment
from paddle_bridge.runtime.source import Source

# A veto sees a block's declined ops, and may return a reason to leave the whole program to Paddle.
Veto: TypeAlias = Callable[[Mapping[OpRecord, str]], str | None]


class Offloaded(NamedTuple):
    segments: Mapping[Cluster, Segment]  # which must live as long as the program may run
    fallbacks: Sequence[Fallback]
    parts: Sequence[Part] = ()


def offload(block: Block, compiler: Compiler, veto: Veto = lambda declined: None) -> Offloaded:
    """Rewrites the block and those inside it, and enters the outcome in the report.

    After a veto or a fault the program may be partly rewritten, and must be discarded.
    """
    compute = [record for record in block.records if record.role is Role.COMPUTE]
    try:
        result = _offload(block, compute, compiler, veto)
    except Exception:
        compiler.report((), _fallbacks(dict.fromkeys(compute, "the bridge failed on this program")))
        raise
    named = (([op.name for op in c.ops], segment) for c, segment in result.segments.items())
    compiler.report(named, result.fallbacks, result.parts)
    return result


def _offload(top: Block, compute: Sequence[OpRecord], compiler: Compiler, veto: Veto) -> Offloaded:
    segments: dict[Cluster, Segment] = {}
    fallbacks: list[Fallback] = []
    parts: Sequence[Part] = ()
    for block, aliases in (blocks := [(top, Aliases(top))]):
        library = compiler.backend.options.device_library
        partitioned = partition_block(block, aliases, compiler.settings, library, block is not top)
        partitioner, order = partitioned.partitioner, partitioned.order
        declined = {r: partitioner.declined[r] for r in block.records if r in partitioner.declined}
        if reason := veto(partitioner.declined):
            own = declined if block is top else {}
            return Offloaded({}, _fallbacks(dict.fromkeys(compute, reason) | own))
        if clusters := [item for item in order if isinstance(item, Cluster)]:
            segments |= (
                compiled := {c: _compile(block, c, partitioned, compiler) for c in clusters}
            )
            block.rewrite(order, compiled)
            parts = parts_of(order) if block is top else parts
        entered = [record for record in declined if record.bodies]
        bodies = ((record, read()) for record in entered for read in record.bodies)
        blocks += [(body, aliases.inside(record, body)) for record, body in bodies]
        fallbacks += _fallbacks(declined, entered)
    return Offloaded(segments, fallbacks, parts)


def _compile(
    block: Block, cluster: Cluster, partitioned: Partitioned, compiler: Compiler
) -> Segment:
    settings, backend, partitioner = compiler.settings, compiler.backend, partitioned.partitioner
    if cluster in partitioned.routines:
        assembly = partitioned.routines[cluster]
        segments = [InnerSegment(_source(p, settings), backend, settings) for p in assembly.pieces]
        for segment, piece in zip(segments, assembly.pieces, strict=True):
            segment.compile(piece.graph)
        weights = _weights(cluster, assembly.changed_operands())
        return Routine(assembly.code, segments, backend, settings, weights)
    build = functools.partial(build_graph, cluster, partitioner.constants)
    piece = Piece(block, cluster, build, partitioner.specs(cluster), partitioned.graphs[cluster])
    return compiler.segment(_source(piece, settings), piece.graph)


def _source(piece: Piece, settings: Settings) -> Source:
    block, cluster = piece.block, piece.cluster
    private = private_results(block.records)
    # Paddle's ops would draw masks of their own, and so cannot be the reference for those.
    has_reference = settings.check and not piece.graph.draws
    return Source(
        build=piece.build,
        inputs=piece.specs,
        fallback=block.fallback(cluster),
        reads_private=any(variable.storage in private for variable in cluster.inputs),
        reference=block.reference(cluster) if has_reference else None,
        weights=_weights(cluster, changed_inputs(piece.graph)),
    )


def _weights(cluster: Cluster, changed: Collection[int]) -> list[int]:
    """Returns the positions of the cluster's parameters, unless it trains them."""
    operands = enumerate(cluster.inputs + cluster.state)
    persistent = [i for i, variable in operands if variable.storage.persistent]
    trains = any(i in changed for i in persistent) or any("_grad" in op.name for op in cluster.ops)
    return [] if trains else persistent


def _fallbacks(
    reasons: Mapping[OpRecord, str], entered: Container[OpRecord] = ()
) -> list[Fallback]:
    """Lists the ops, and those in their bodies, unless a body was `entered` and lists its own."""
    fallbacks = []
    for record, reason in reasons.items():
        inner = () if record in entered else record.nested
        fallbacks += [Fallback(record.name, reason, source_line(record.attrs))]
        fallbacks += [Fallback(name, f"inside {record.name}") for name in inner]
    return fallbacks

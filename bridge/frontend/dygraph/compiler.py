"""Compiles the segments that dygraph code calls, and enters them in the report."""

import time
from collections.abc import Callable, Sequence

from ... import flags
from ...backends.devices import backend_for
from ...diagnostics.report import PROGRAMS, ProgramRecord, SegmentRecord
from ...ir import Graph
from ...runtime.segment import InputSpec, Segment
from ...runtime.threads import thread_count
from ..startup import users_thread_count


class Compiler:
    def __init__(self, entry_point: str) -> None:
        self._started, self.settings = time.perf_counter(), flags.current()
        threads = thread_count(self.settings.threads or users_thread_count())
        self._record = ProgramRecord(entry_point, threads)
        self.backend = backend_for(self.settings, threads)

    def general(
        self,
        build: Callable[[Sequence[InputSpec]], Graph],
        specs: Sequence[InputSpec],
        graph: Graph,
    ) -> Segment:
        return Segment(build, specs, graph, self.backend, skip=self.settings.deny)

    def exact(self, graph: Graph) -> Segment:
        """For a graph that is known to fit whatever it will be given."""
        shapes = (tuple(n if isinstance(n, int) else None for n in v.shape) for v in graph.inputs)
        specs = [InputSpec(v.dtype, shape) for v, shape in zip(graph.inputs, shapes, strict=True)]
        return self.general(lambda _: graph, specs, graph)

    def report(self, *segments: tuple[Sequence[str], Segment]) -> None:
        """Each segment comes with the names of its ops."""
        self._record.segments = [SegmentRecord(ops, segment) for ops, segment in segments]
        self._record.compile_seconds = time.perf_counter() - self._started
        PROGRAMS.append(self._record)

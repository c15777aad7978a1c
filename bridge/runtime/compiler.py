"""Compiles the segments of every entry point, and enters them in the report."""

import time
from collections.abc import Iterable, Sequence

from paddle_bridge.backends.devices import backend_for
from paddle_bridge.diagnostics.entries import PROGRAMS, Fallback, Part, ProgramEntry
from paddle_bridge.flags import Settings
from paddle_bridge.ir import Graph

from .routine import Routine, SavedRoutine
from .segment import SavedSegment, Segment
from .source import Source
from .threads import thread_count, users_thread_count


class Compiler:
    """A compiler makes the segments of one program, and the program's entry in the report."""

    def __init__(self, entry_point: str, settings: Settings, threads: int | None = None) -> None:
        """Picks the backend. `threads` is the count that the entry point was given, if any."""
        self._entry_point, self._started = entry_point, time.perf_counter()
        self.settings = settings
        self.threads = thread_count(settings.threads or threads or users_thread_count())
        self.backend = backend_for(settings, self.threads)

    def segment(self, source: Source, graph: Graph | None) -> Segment:
        """Makes a segment, and compiles `graph`, which `source` builds for its declared inputs.

        Without a graph, the segment compiles on its first call.
        """
        segment = Segment(source, self.backend, self.settings)
        if graph:
            segment.compile(graph)
        return segment

    def restored(self, saved: SavedSegment | SavedRoutine) -> Segment:
        if isinstance(saved, SavedRoutine):
            return Routine.restored(saved, self.backend, self.settings)
        segment = self.segment(saved.source, None)
        segment.restore(saved)
        return segment

    def report(
        self,
        segments: Iterable[tuple[Sequence[str], Segment]] = (),
        fallbacks: Sequence[Fallback] = (),
        parts: Sequence[Part] = (),
    ) -> None:
        """Enters the program in the report. Each segment comes with the names of its ops."""
        seconds = time.perf_counter() - self._started
        entries = [segment.entry(ops) for ops, segment in segments]
        PROGRAMS.append(
            ProgramEntry(self._entry_point, self.threads, seconds, entries, fallbacks, parts)
        )

"""The one way in which every entry point compiles segments, and enters them in the report."""

import contextlib
import gc
import time
from collections.abc import Iterator, Sequence

from .. import flags
from ..backends.devices import backend_for
from ..diagnostics.report import PROGRAMS, ProgramRecord, SegmentRecord
from ..errors import containing_faults
from ..ir import Graph
from ..runtime.segment import InputSpec, SavedSegment, Segment, Source
from ..runtime.threads import thread_count
from .process_state import BUILDING
from .startup import users_thread_count

_NEVER = 2**31 - 1


@contextlib.contextmanager
def compiling(what: str) -> Iterator[None]:
    """Surrounds all reading, compiling and rewriting of a program.

    After a fault the code that follows the block runs, and is to leave `what` to Paddle.
    """
    with (
        containing_faults(f"{what} could not be compiled", "Paddle runs it"),
        BUILDING,
        _without_full_collections(),
    ):
        yield


@contextlib.contextmanager
def _without_full_collections() -> Iterator[None]:
    """Compiling makes many small objects, and each full collection walks all of Paddle's too.

    The young are still collected, or every dead graph would stay in memory until the end.
    """
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, _NEVER)
    try:
        yield
    finally:
        gc.set_threshold(young, middle, old)


class Compiler:
    """Makes the segments of one program, and the program's entry in the report."""

    def __init__(
        self, entry_point: str, settings: flags.Settings | None = None, threads: int | None = None
    ) -> None:
        self._started, self.settings = time.perf_counter(), settings or flags.current()
        threads = thread_count(self.settings.threads or threads or users_thread_count())
        self.record = ProgramRecord(entry_point, threads)
        self.backend = backend_for(self.settings, threads)

    def segment(self, source: Source, graph: Graph | None) -> Segment:
        """`graph` is what `source` builds for its declared inputs. None defers it to a call."""
        segment = Segment(source, self.backend, self.settings.deny)
        if graph:
            segment.compile(graph)
        return segment

    def restored(self, saved: SavedSegment) -> Segment:
        segment = self.segment(saved.source, None)
        segment.restore(saved)
        return segment

    def report(self, *segments: tuple[Sequence[str], Segment]) -> None:
        """Each segment comes with the names of its ops."""
        self.record.segments = [SegmentRecord(ops, segment) for ops, segment in segments]
        self.record.compile_seconds = time.perf_counter() - self._started
        PROGRAMS.append(self.record)


def source_of(graph: Graph, reads_private: bool = False) -> Source:
    """Describes a graph that is known to fit whatever it will be given."""
    shapes = (tuple(n if isinstance(n, int) else None for n in v.shape) for v in graph.inputs)
    specs = [InputSpec(v.dtype, shape) for v, shape in zip(graph.inputs, shapes, strict=True)]
    return Source(lambda _: graph, specs, reads_private=reads_private)

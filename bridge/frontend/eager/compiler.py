"""Decides how general the code for a recurring trace is to be, and compiles it."""

from __future__ import annotations

import itertools
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from paddle_bridge.diagnostics import ledger
from paddle_bridge.diagnostics.entries import DygraphEntry
from paddle_bridge.errors import BridgeError
from paddle_bridge.flags import Settings
from paddle_bridge.frontend.interop.compiling import compiling
from paddle_bridge.frontend.interop.freezing import Freezer, may_freeze
from paddle_bridge.frontend.interop.parameters import all_parameters
from paddle_bridge.ir import DType
from paddle_bridge.ir.origins import originating_from
from paddle_bridge.partition.partitioner import DENIED
from paddle_bridge.passes.pipeline import CORRECTING_PASSES
from paddle_bridge.runtime.compiler import Compiler
from paddle_bridge.runtime.segment import Segment
from paddle_bridge.runtime.source import Source
from paddle_bridge.runtime.specialise import Frozen

from .outcomes import Outcome, Sample, Translations
from .trace import Trace

MAX_STRUCTURES = 256
MAX_VARIANTS = 8  # of one structure
MAX_EXACT_VARIANTS = 2  # fully specialised ones, for an op that cannot be generalised
MAX_SAMPLES = 8


@dataclass
class _Structure:
    """Holds the compiled variants for traces with the same calls, dataflow and live results."""

    samples: list[Sample] = field(default_factory=list)
    segments: dict[int, Segment] = field(default_factory=dict)
    freezers: dict[int, Freezer] = field(default_factory=dict)  # of the segments that have weights
    domains: list[str] = field(default_factory=list)  # of the segments
    varying: list[str] = field(default_factory=list)
    exact_variants: int = 0


class TraceCompiler:
    """A trace compiler answers the recorder's requests, and keeps each structure's variants."""

    def __init__(self, recorder: Any, entry: DygraphEntry) -> None:
        self._recorder, self._entry = recorder, entry
        self._structures: dict[int, _Structure] = {}
        self._ids = itertools.count()
        self._evicted: _Structure | None = None  # another thread may still be running it

    def compile(self, request: Any, settings: Settings) -> None:
        started, is_answered = time.perf_counter(), False
        try:
            # Restoring the origins here also undoes an inner block that Ctrl-C has cut short.
            with compiling("a trace", settings), originating_from(()):
                is_answered = self._answer(request, self._structure(request.structure), settings)
        except Exception:
            request.close()
            raise
        finally:
            self._entry.compile_seconds += time.perf_counter() - started
        if not is_answered:
            request.close()

    def compare(self, comparison: Any) -> None:
        from .check import compare

        for structure in list(self._structures.values()):
            if segment := structure.segments.get(comparison.variant):
                freezer = structure.freezers.get(comparison.variant)
                compare([*(freezer.segments if freezer else ()), segment], comparison)

    def _structure(self, key: int) -> _Structure:
        if key not in self._structures and len(self._structures) >= MAX_STRUCTURES:
            self._recorder.forget(oldest := self._recorder.least_recently_used())
            self._evicted = self._structures.pop(oldest, None)
        return self._structures.setdefault(key, _Structure())

    def _answer(self, request: Any, structure: _Structure, settings: Settings) -> bool:
        """Compiles a variant, or declines the calls that prevent one.

        Returns False if traces of this structure are to stay with Paddle.
        """
        # On the CPU, Paddle's own kernels are faster than the loops that would replace a library's.
        on_gpu = settings.device != "cpu"
        if on_gpu and any(s.replace_unavailable_kernel() for s in structure.segments.values()):
            return True
        if len(structure.segments) >= MAX_VARIANTS:
            return False
        # A step's result must not change once it is compiled.
        compiler = Compiler("dygraph", replace(settings, deny=settings.deny | CORRECTING_PASSES))
        self._entry.threads = compiler.threads
        if request.is_chunk:  # which leaves a thread to Python
            compiler = Compiler("dygraph", replace(compiler.settings, threads=compiler.threads - 1))
        trace = Trace.described_by(*request.describe())
        missed: list[Sample] = request.samples
        structure.samples = [*structure.samples[: MAX_SAMPLES - len(missed)], *missed]

        translations = Translations(trace, compiler)
        result, source = translations.of(structure.samples)
        if result.domain in structure.domains:  # its guards exclude the new sizes
            result, source = translations.of(missed)
        if result.declined and result.varying and structure.exact_variants < MAX_EXACT_VARIANTS:
            structure.exact_variants += 1
            result, source = translations.of(missed[-1:])
        if result.declined:
            if not structure.segments:
                del self._structures[request.structure]
            self._decline(trace, result, compiler.settings.strict)
            return True
        if result.domain in structure.domains:
            return False

        segment, freezer = _compiled(source, _weights(request, trace, settings), compiler)
        self._entry.segments.append(segment.entry([call.kernel.op for call in trace.calls]))
        if structure.segments:
            ledger.blame(cause := _cause(structure.varying, result))
            self._entry.recompilations[cause, request.line] += 1
        structure.segments[number := next(self._ids)] = segment
        structure.domains.append(result.domain)
        structure.varying = result.varying
        if freezer:
            structure.freezers[number] = freezer
        code = segment.dispatcher.capsule()
        request.add_variant(number, code, freezer and freezer.native, *result.pattern)
        return True

    def _decline(self, trace: Trace, result: Outcome, is_strict: bool) -> None:
        """Makes the declined kinds of call run at once, so that the traces around them compile."""
        for position, reason in result.declined.items():
            self._recorder.decline(trace.calls[position].kind)
            self._entry.declined[trace.calls[position].name] = reason
        for position, reason in result.declined.items():
            if is_strict and reason != DENIED and not reason.startswith("Paddle's own result"):
                raise BridgeError(f"{trace.calls[position].name} cannot be offloaded: {reason}")


def _weights(request: Any, trace: Trace, settings: Settings) -> dict[int, Frozen | None]:
    """Returns the parameters among an inference trace's inputs, by position."""
    has_layer = any(call.kernel.applies_weight for call in trace.calls)
    if not (has_layer and request.may_have_weights and may_freeze(settings)):
        return {}
    # A kernel cannot tell a parameter from an input that happens to be fed again.
    weights: dict[int, Frozen | None] = request.freeze(all_parameters())
    # A model that widens its own 8-bit weights does so to save memory, which folding would undo.
    casts = (call.views[0] for call in trace.calls if call.name == "cast")
    widened = {view.buffer for view in casts if view and DType(view.dtype).itemsize == 1}
    inputs = [number for number, buffer in enumerate(trace.buffers) if buffer.is_input]
    return {at: weight for at, weight in weights.items() if inputs[at] not in widened}


def _compiled(
    source: Source, weights: Mapping[int, Frozen | None], compiler: Compiler
) -> tuple[Segment, Freezer | None]:
    """Compiles for the present weights if it can, so that most inference is compiled only once."""
    if not weights:
        return compiler.compiled(source), None
    segment = compiler.segment(source._replace(weights=list(weights)))
    freezer = Freezer(segment)
    freezer.start_with(list(weights.values()))
    return segment, freezer


def _cause(before: Sequence[str], result: Outcome) -> str:
    pairs = itertools.zip_longest(before, result.varying)
    kernel = next((new for old, new in pairs if new and old != new), None)
    return f"a size or a number varies in {kernel}" if kernel else "the sizes are of a new kind"

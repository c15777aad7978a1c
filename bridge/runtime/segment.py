"""A segment is a part of a program that the engine runs."""

from __future__ import annotations

import contextlib
import functools
import re
import threading
import weakref
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from paddle_bridge.backends.backend import Backend, Variant
from paddle_bridge.diagnostics import ledger
from paddle_bridge.diagnostics.case import copies, results_of
from paddle_bridge.diagnostics.check import Checker
from paddle_bridge.diagnostics.entries import SegmentEntry
from paddle_bridge.diagnostics.usage import Usage
from paddle_bridge.errors import BridgeError, Declined, report_fault
from paddle_bridge.flags import Settings
from paddle_bridge.ir import Graph, Origin
from paddle_bridge.ir.evaluate import Array, evaluate

from .building import BUILDING
from .plan_cache import PlanCache
from .source import InputSpec, Source

MAX_VARIANTS, MAX_DECLINED = 16, 256
FAULTY = "the bridge failed to compile for these inputs"
OP_BY_OP = "FLAGS_check_nan_inf has to see each op's result"

DrawMask: TypeAlias = Callable[..., Array]  # takes a shape, a probability and a seed


@contextlib.contextmanager
def deferring_to_paddle(reason: str, strict: bool) -> Iterator[None]:
    """Wraps Paddle's run of a declined call, which decides whether the call is an error.

    If Paddle raises too, the error gains `reason`. If it succeeds, strict mode raises BridgeError.
    """
    # The ledger keeps each reason for good, and a server may see ever new sizes.
    in_general = re.sub(r"\b\d+\b", "N", reason)
    span = ledger.span(ledger.Share.PADDLE, "interpreter", f"the call was declined: {in_general}")
    if reason == OP_BY_OP:
        with span:
            yield
        return
    try:
        with span:
            yield
    except MemoryError:
        raise
    except Exception as error:
        raise ValueError(f"{reason}. Paddle's own ops refuse it too: {error}") from error
    if strict:
        raise BridgeError(f"a call cannot be offloaded: {reason}")


class _Recipe:
    """A recipe names the graph for some inputs, and builds it only if a plan is not on disk."""

    def __init__(
        self, source: Source, specs: Sequence[InputSpec], graph: Graph | None = None
    ) -> None:
        self.question = source.identify(specs), specs
        self.graph = functools.cache(lambda: graph or source.build(specs))
        self.masks: Sequence[tuple[Any, ...]] = ()  # the arguments that draw each


class Segment:
    """A segment is the compiled code for some ops. One plan normally serves all sizes, in C++.

    Python is called only for inputs that fail the plan's guards, and compiles a variant for
    them. A call that gets none goes to Paddle's own ops, which also decide whether it is an error.
    A check that fails on the data is final, though: Paddle might index out of range.
    """

    def __init__(
        self, source: Source, backend: Backend, settings: Settings, usage: Usage | None = None
    ) -> None:
        """Makes a segment that has no plan until one is added, or a call needs one."""
        self.source, self.backend, self.settings = source, backend, settings
        self.cache = PlanCache(backend, settings)
        self._checker = Checker(backend, source.reference) if settings.check else None
        self._lock = threading.Lock()
        self._declined: dict[tuple[InputSpec, ...], str] = {}
        self.variants: list[Variant] = []
        self.usage = usage or Usage()
        self.usage.watch(self, self.variants)
        self._masks: dict[tuple[InputSpec, ...], Sequence[tuple[Any, ...]]] = {}
        self._as_loops: set[Origin] = set()  # in the plan for the declared inputs
        self.draws = False  # whether it has random masks
        self.faulty = False  # compiling has failed, and is not tried again
        backend.native.set_cache_bytes(settings.cache_mb << 20)
        # The reference is weak, because the garbage collector cannot see a cycle through C++.
        on_miss = functools.partial(Segment._on_miss, weakref.proxy(self))
        self.dispatcher = backend.native.Dispatcher(on_miss)

    def compile(self, graph: Graph | None = None) -> None:
        """Adds the plan for the declared inputs. `graph` is their translation, if it is at hand."""
        self._add(self._compiled(_Recipe(self.source, self.source.inputs, graph)))

    def replace_unavailable_kernel(self) -> bool:
        """Compiles again without a kernel that a run has lacked, if any. Says whether it did.

        This is for the recorder, whose misses do not reach `_on_miss`.
        """
        if not (failure := self.variants[0].executable.statistics().unavailable):
            return False
        self._avoid(self.variants[0], failure, self._as_loops)
        variant = self._try_to_compile(_Recipe(self.source, self.source.inputs), self._as_loops)
        if variant:
            self._add(variant)
        return variant is not None

    def entry(self, ops: Sequence[str]) -> SegmentEntry:
        """Returns the report's entry, given the names of the ops that the segment stands for."""
        return SegmentEntry(ops, self.usage)

    def shrink(self) -> None:
        self.backend.shrink()

    def _on_miss(self, arrays: Sequence[Array], draw: DrawMask, op_by_op: bool) -> list[Array]:
        """Handles a call that the C++ dispatcher did not run itself."""
        if op_by_op and not self.source.reads_private:
            return self._decline(arrays, OP_BY_OP)
        arrays = self.with_masks(arrays, draw)
        inputs = copies(arrays) if self._checker else ()
        outputs, graph = self.run(arrays)
        if self._checker and graph:
            self._checker.check(graph, inputs, results_of(graph, outputs, arrays))
        return outputs

    def _decline(self, arrays: Sequence[Array], reason: str) -> list[Array]:
        if not self.source.fallback:
            raise Declined(reason)
        with deferring_to_paddle(reason, self.settings.strict):
            return self.source.fallback(arrays)

    def with_masks(self, arrays: Sequence[Array], draw: DrawMask) -> Sequence[Array]:
        """Returns the inputs followed by the random masks. A call sure to be declined gets none."""
        if not self.draws or (self.faulty and not self.source.reads_private):
            return arrays
        actual = tuple(map(InputSpec.exactly, self.source.inputs, arrays))
        known = self._masks  # cached, as under FLAGS_bridge_check every call comes here
        if actual not in known and (recipe := self._translated(actual)):
            known = self._masks = {actual: recipe.masks}
        return [*arrays, *(draw(*mask) for mask in known.get(actual, ()))]

    def run(self, arrays: Sequence[Array]) -> tuple[list[Array], Graph | None]:
        """Returns the outputs, and the graph of the variant that gave them, if it is kept."""
        if len(arrays) < len(self.source.inputs):
            raise ValueError("an input holds no data")
        for variant in list(self.variants):
            with contextlib.suppress(self.backend.native.KernelUnavailable):
                if (outputs := variant.run(arrays)) is not None:
                    return outputs, variant.graph
        return self.run_new_variant(arrays)

    def run_new_variant(self, arrays: Sequence[Array]) -> tuple[list[Array], Graph | None]:
        """Compiles and runs a variant for these inputs, as general as possible, or falls back."""
        actual = tuple(map(InputSpec.exactly, self.source.inputs, arrays))
        if self.faulty and not self.source.reads_private:
            return self._decline(arrays, FAULTY), None
        if (exact := self._translated(actual)) is None:
            return self._decline(arrays, self._declined.get(actual, FAULTY)), None
        as_loops: set[Origin] = set()
        widened = list(map(InputSpec.widened_to, self.source.inputs, arrays))
        general = None
        if widened != list(self.source.inputs):
            general = self._translated(tuple(widened))
        while variant := self._try_to_compile(general or exact, as_loops):
            try:
                outputs = variant.run(arrays)
            except self.backend.native.KernelUnavailable as error:
                self._avoid(variant, error.args, as_loops)
                continue
            if outputs is not None:
                self._add(variant)
                return outputs, variant.graph
            if not general:
                self._give_up(RuntimeError("a plan refused the sizes that it was made for"))
            general = None
        if self.source.reads_private:
            return evaluate(exact.graph(), arrays), None
        return self._decline(arrays, FAULTY), None

    def _translated(self, specs: tuple[InputSpec, ...]) -> _Recipe | None:
        """Returns the recipe for these inputs, or None if a translator declines or fails.

        The reason for declining is remembered.
        """
        if specs in self._declined:
            return None
        try:
            with ledger.span(ledger.Share.COMPILING, "a graph"), BUILDING:
                recipe = _Recipe(self.source, specs)
                question = "masks", recipe.question
                recipe.masks = self.cache.recall(question, lambda: _masks_of(recipe.graph()))
            return recipe
        except ValueError as error:
            if len(self._declined) >= MAX_DECLINED:
                self._declined.clear()
            self._declined[specs] = _with_cause(str(error), self.source.inputs, specs)
        except Exception as error:
            self._give_up(error)
        return None

    def _compiled(self, recipe: _Recipe, *as_loops: Origin) -> Variant:
        entry = self.cache.entry("plan", recipe.question, sorted(as_loops))
        with BUILDING:
            if stored := entry.read():
                variant = self.backend.load(*stored)
            else:
                variant = self.backend.compile(recipe.graph(), *as_loops)
                entry.write((variant.plan, variant.kernels))
        variant.executable.time_steps(self.settings.times_kernels)
        return replace(variant, graph=recipe.graph()) if self._checker else variant

    def _try_to_compile(self, recipe: _Recipe, as_loops: Collection[Origin]) -> Variant | None:
        try:
            cause = "the inputs have a new shape" if self.variants else ""
            with ledger.span(ledger.Share.COMPILING, "a plan", cause):
                return None if self.faulty else self._compiled(recipe, *as_loops)
        except Exception as error:
            self._give_up(error)
            return None

    def _avoid(self, variant: Variant, failure: tuple[int, str], as_loops: set[Origin]) -> None:
        """Adds an unavailable kernel's ops to `as_loops`, or gives up if they are there already."""
        step, reason = failure
        kernel, origins = variant.kernels[step]
        if as_loops.issuperset(origins):
            return self._give_up(RuntimeError(f"{kernel}: {reason}"))
        as_loops.update(origins)
        what, strict = f"{kernel} is unavailable", self.settings.strict
        return report_fault(what, RuntimeError(reason), "loops replace it", strict=strict)

    def _give_up(self, error: Exception) -> None:
        what = "a program could not be compiled for new inputs"
        report_fault(what, error, "Paddle takes over", strict=self.settings.strict)
        self.faulty = True

    def _add(self, variant: Variant) -> None:
        with self._lock:
            self.draws = bool(variant.plan.draws)
            self.variants[:] = [variant, *self.variants[: MAX_VARIANTS - 1]]
            if not self._checker:  # a checker has to see every call, so C++ gets no plans
                self.dispatcher.set_executables([v.executable for v in self.variants])


def _masks_of(graph: Graph) -> list[tuple[Any, ...]]:
    masks = graph.inputs[len(graph.inputs) - len(graph.draws) :]
    return [(mask.shape, *draw) for mask, draw in zip(masks, graph.draws, strict=True)]


def _with_cause(complaint: str, declared: Sequence[InputSpec], actual: Sequence[InputSpec]) -> str:
    """Prefixes an op's error with its likely cause, if an input has the wrong type or rank."""
    for wanted, got in zip(declared, actual, strict=True):
        if wanted.dtype is not got.dtype or len(wanted.shape) != len(got.shape):
            wrong = "rank" if wanted.dtype is got.dtype else "type"
            return f"an input has the wrong {wrong}: expected {wanted}, got {got} ({complaint})"
    return complaint

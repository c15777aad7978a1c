"""A part of a program that the engine runs."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple, TypeAlias

from .. import flags
from ..backends.backend import Backend, Compiled, Kernels
from ..backends.plan import Plan
from ..errors import report_fault
from ..ir import DType, Graph, Origin
from ..ir.evaluate import Array, evaluate

MAX_VARIANTS, MAX_REFUSALS = 16, 256
FAULTY = "the bridge failed to compile for these inputs"

Sizes: TypeAlias = tuple[int | None, ...]


class InputSpec(NamedTuple):
    """What is known of an input while compiling. None stands for any size."""

    dtype: DType
    shape: Sizes
    contents: Sizes | None = None  # of an input that itself holds sizes

    def __str__(self) -> str:
        return f"{self.dtype}{[-1 if size is None else size for size in self.shape]}"

    def exactly(self, array: Array) -> InputSpec:
        contents = None if self.contents is None else tuple(map(int, array.flat))
        return InputSpec(DType(array.dtype.name), array.shape, contents)

    def widened_to(self, array: Array) -> InputSpec:
        """Accepts `array`. Sizes of 0 and 1 are fixed, as they change what ops mean."""

        def widened(expected: Sizes, actual: Sizes) -> Sizes:
            return tuple(
                n if n is not None and (n <= 1 or expected[i : i + 1] == (n,)) else None
                for i, n in enumerate(actual)
            )

        dtype, shape, contents = self.exactly(array)
        return InputSpec(
            dtype, widened(self.shape, shape), contents and widened(self.contents or (), contents)
        )


Build: TypeAlias = Callable[[Sequence[InputSpec]], Graph]
Runner: TypeAlias = Callable[["Segment", Sequence[Array]], list[Array]]
DrawMask: TypeAlias = Callable[..., Array]  # of a shape, a probability and a seed
# Runs Paddle's own ops on a call's arrays. It is told why, unless nothing is amiss.
Fallback: TypeAlias = Callable[[Sequence[Array], str | None], list[Array]]


class CallDeclined(ValueError):
    """The engine did not take a call, and has changed nothing. The caller is to ask Paddle."""

    def __init__(self, reason: str | None) -> None:
        super().__init__(reason or "Paddle is to check each op's result")
        self.reason = reason


def to_caller(arrays: Sequence[Array], reason: str | None) -> list[Array]:
    """The fallback of a segment that stands for a whole call, which its caller can repeat."""
    raise CallDeclined(reason)


class Source(NamedTuple):
    """What a segment computes. It can be pickled if its functions can."""

    build: Build  # raises ValueError for inputs that it cannot translate
    inputs: Sequence[InputSpec]
    fallback: Fallback = to_caller
    # Whether an input is in a form of the engine's own, which Paddle's ops could not read.
    reads_private: bool = False


class SavedSegment(NamedTuple):
    """A segment without its device."""

    source: Source
    plan: Plan
    kernels: Kernels


class Segment:
    """Compiled code for some ops. One plan normally serves all sizes, and involves no Python.

    Python is called only for inputs that break the plan's assumptions, and compiles a variant for
    them. A call that gets none goes to Paddle's own ops, which also decide whether it is an error.
    A check that fails on the data is final, though: Paddle may index out of range unawares.
    """

    _timed = False
    _runner: Runner | None = None

    def __init__(self, source: Source, backend: Backend, skip: Collection[str] = ()) -> None:
        """It has no plan until one is added, or a call needs one."""
        self.source, self._backend, self._skip = source, backend, skip
        self._lock = threading.Lock()
        self._refusals: dict[tuple[InputSpec, ...], str] = {}
        self.variants: list[Compiled] = []
        self._masks: dict[tuple[InputSpec, ...], list[tuple[Any, ...]]] = {}
        self.draws = False  # whether it has random masks
        self.faulty = False  # compiling has failed, and is not tried again
        backend.native.set_cache_bytes(flags.current().cache_mb << 20)
        this = weakref.proxy(self)  # the collector cannot see a cycle that passes through C++
        self.dispatcher = backend.native.Dispatcher(lambda *call: this._on_miss(*call))

    def compile(self, graph: Graph) -> None:
        """Adds the plan for the declared inputs, of which `graph` is the translation."""
        self._add(self._backend.compile(graph, self._skip))

    def restore(self, saved: SavedSegment) -> None:
        self._add(self._backend.load(saved.plan, saved.kernels))

    def saved(self) -> SavedSegment:
        first = self.variants[-1]
        return SavedSegment(self.source, first.plan, first.kernels)

    def shrink(self) -> None:
        self._backend.shrink()

    def time_kernels(self) -> None:
        self._timed = True
        for variant in self.variants:
            variant.executable.time_steps(True)

    def divert(self, runner: Runner) -> None:
        """Hands every later call to `runner`, which can go on to `run`."""
        self._runner = runner
        self.dispatcher.set_executables([])

    def _on_miss(self, arrays: Sequence[Array], draw: DrawMask, op_by_op: bool) -> list[Array]:
        if op_by_op and not self.source.reads_private:
            return self.source.fallback(arrays, None)
        arrays = self.with_masks(arrays, draw)
        return self._runner(self, arrays) if self._runner else self.run(arrays)[0]

    def with_masks(self, arrays: Sequence[Array], draw: DrawMask) -> Sequence[Array]:
        """Returns all the inputs of its graph. A call that is sure to be declined gets no masks."""
        if not self.draws or (self.faulty and not self.source.reads_private):
            return arrays
        actual = tuple(map(InputSpec.exactly, self.source.inputs, arrays))
        known = self._masks  # of the latest call, as a check sends every call this way
        if actual not in known and (graph := self._translated(actual)):
            masks = zip(graph.inputs[len(actual) :], graph.draws, strict=True)
            known = self._masks = {actual: [(mask.shape, *what) for mask, what in masks]}
        return [*arrays, *(draw(*mask) for mask in known.get(actual, ()))]

    def run(self, arrays: Sequence[Array]) -> tuple[list[Array], Graph | None]:
        """Returns the outputs, and the source of the variant that gave them, if it was kept."""
        if len(arrays) < len(self.source.inputs):
            raise ValueError("an input holds no data")
        for variant in list(self.variants):
            with contextlib.suppress(self._backend.native.KernelUnavailable):
                if (outputs := variant.run(arrays)) is not None:
                    return outputs, variant.source
        return self.run_new_variant(arrays)

    def run_new_variant(self, arrays: Sequence[Array]) -> tuple[list[Array], Graph | None]:
        actual = tuple(map(InputSpec.exactly, self.source.inputs, arrays))
        if self.faulty and not self.source.reads_private:
            return self.source.fallback(arrays, FAULTY), None
        if (graph := self._translated(actual)) is None:
            return self.source.fallback(arrays, self._refusals.get(actual, FAULTY)), None
        skip: set[str | Origin] = set(self._skip)
        widened = list(map(InputSpec.widened_to, self.source.inputs, arrays))
        general = None
        if widened != list(self.source.inputs):
            general = self._translated(tuple(widened))
        while variant := self._variant(general or graph, skip):
            try:
                outputs = variant.run(arrays)
            except self._backend.native.KernelUnavailable as error:
                self._avoid(variant, error, skip)
                continue
            if outputs is not None:
                self._add(variant)
                return outputs, variant.source
            if not general:
                self._give_up(RuntimeError("a plan refused the sizes that it was made for"))
            general = None
        if self.source.reads_private:
            return evaluate(graph, arrays), None
        return self.source.fallback(arrays, FAULTY), None

    def _translated(self, specs: tuple[InputSpec, ...]) -> Graph | None:
        """Returns None if the ops are refused, which is remembered, or if a translator fails."""
        if specs in self._refusals:
            return None
        try:
            return self.source.build(specs)
        except ValueError as error:
            if len(self._refusals) >= MAX_REFUSALS:
                self._refusals.clear()
            self._refusals[specs] = _with_cause(str(error), self.source.inputs, specs)
        except Exception as error:
            self._give_up(error)
        return None

    def _variant(self, graph: Graph, skip: Collection[str | Origin]) -> Compiled | None:
        if self.faulty:
            return None
        try:
            variant = self._backend.compile(graph, skip)
        except Exception as error:
            self._give_up(error)
            return None
        variant.executable.time_steps(self._timed)
        return variant

    def _avoid(self, variant: Compiled, error: Any, skip: set[str | Origin]) -> None:
        step, reason = error.args
        kernel, origins = variant.kernels[step]
        if skip.issuperset(origins):
            return self._give_up(RuntimeError(f"{kernel}: {reason}"))
        skip.update(origins)
        return report_fault(f"{kernel} is unavailable", RuntimeError(reason), "loops replace it")

    def _give_up(self, error: Exception) -> None:
        report_fault("a program could not be compiled for new inputs", error, "Paddle takes over")
        self.faulty = True

    def _add(self, variant: Compiled) -> None:
        with self._lock:
            self.draws = bool(variant.plan.draws)
            self.variants[:] = [variant, *self.variants[: MAX_VARIANTS - 1]]
            if not self._runner:
                self.dispatcher.set_executables([v.executable for v in self.variants])


def _with_cause(complaint: str, declared: Sequence[InputSpec], actual: Sequence[InputSpec]) -> str:
    """An op's complaint can be obscure where the cause is an input's type or rank."""
    for wanted, got in zip(declared, actual, strict=True):
        if wanted.dtype is not got.dtype or len(wanted.shape) != len(got.shape):
            wrong = "rank" if wanted.dtype is got.dtype else "type"
            return f"an input has the wrong {wrong}: expected {wanted}, got {got} ({complaint})"
    return complaint

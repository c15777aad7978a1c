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

MAX_VARIANTS = 16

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


class SavedSegment(NamedTuple):
    """A segment without its device. It can be pickled if `build` can."""

    build: Build
    inputs: Sequence[InputSpec]
    skip: Collection[str]
    plan: Plan
    kernels: Kernels


class Segment:
    """One plan normally serves all sizes, and running it involves no Python.

    Python is called only for inputs that break the plan's assumptions. Then either the user is
    told what is wrong with them, or another variant is compiled.
    """

    _timed = False
    _runner: Runner | None = None

    def __init__(
        self,
        build: Build,
        inputs: Sequence[InputSpec],
        graph: Graph,
        backend: Backend,
        skip: Collection[str] = (),
    ) -> None:
        """`graph` is `build(inputs)`. `build` raises ValueError for inputs that make no sense."""
        self._start(build, inputs, backend, skip, backend.compile(graph, skip))

    @classmethod
    def restored(cls, saved: SavedSegment, backend: Backend) -> Segment:
        build, inputs, skip, plan, kernels = saved
        segment = cls.__new__(cls)
        segment._start(build, inputs, backend, skip, backend.load(plan, kernels))
        return segment

    def saved(self) -> SavedSegment:
        first = self.variants[-1]
        return SavedSegment(self._build, self._inputs, self._skip, first.plan, first.kernels)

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

    def _start(
        self,
        build: Build,
        inputs: Sequence[InputSpec],
        backend: Backend,
        skip: Collection[str],
        first: Compiled,
    ) -> None:
        self._build, self._inputs, self._backend, self._skip = build, inputs, backend, skip
        self._lock = threading.Lock()
        self.random_keys = len(first.plan.inputs) - len(inputs)
        self.variants: list[Compiled] = []
        self.faulty = False  # it still runs, but in NumPy
        backend.native.set_cache_bytes(flags.current().cache_mb << 20)
        this = weakref.proxy(self)  # the collector cannot see a cycle that passes through C++
        self.dispatcher = backend.native.Dispatcher(lambda arrays: this._on_miss(arrays))
        self._add(first)

    def _on_miss(self, arrays: Sequence[Array]) -> list[Array]:
        return self._runner(self, arrays) if self._runner else self.run_new_variant(arrays)

    def run(self, arrays: Sequence[Array]) -> tuple[list[Array], Graph | None]:
        """The outputs, and the source of the variant that gave them."""
        for variant in list(self.variants):
            with contextlib.suppress(self._backend.native.KernelUnavailable):
                if (outputs := variant.run(arrays)) is not None:
                    return outputs, variant.source
        return self.run_new_variant(arrays), None if self.faulty else self.variants[0].source

    def run_new_variant(self, arrays: Sequence[Array]) -> list[Array]:
        pairs = list(zip(self._inputs, arrays, strict=False))
        exact = self._build_for([spec.exactly(array) for spec, array in pairs])
        widened = [spec.widened_to(array) for spec, array in pairs]
        skip: set[str | Origin] = set(self._skip)
        general = widened != list(self._inputs)
        while not self.faulty:
            try:
                variant = self._backend.compile(self._build(widened) if general else exact, skip)
            except Exception as error:
                self._give_up(error)
                break
            variant.executable.time_steps(self._timed)
            try:
                outputs = variant.run(arrays)
            except self._backend.native.KernelUnavailable as error:
                self._avoid(variant, error, skip)
            else:
                if outputs is not None:
                    self._add(variant)
                    return outputs
                if not general:
                    self._give_up(RuntimeError("a plan refused the sizes that it was made for"))
            general = False
        return evaluate(exact, arrays)

    def _build_for(self, actual: Sequence[InputSpec]) -> Graph:
        """An op's complaint can be obscure where the cause is an input's type or rank."""
        if len(actual) < len(self._inputs):
            raise ValueError("an input holds no data")
        try:
            return self._build(actual)
        except ValueError as error:
            for wanted, got in zip(self._inputs, actual, strict=True):
                if wanted.dtype is not got.dtype or len(wanted.shape) != len(got.shape):
                    wrong = "rank" if wanted.dtype is got.dtype else "type"
                    problem = f"an input has the wrong {wrong}: expected {wanted}, got {got}"
                    raise ValueError(f"{problem} ({error})") from error
            raise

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
            self.variants[:] = [variant, *self.variants[: MAX_VARIANTS - 1]]
            if not self._runner:
                self.dispatcher.set_executables([v.executable for v in self.variants])

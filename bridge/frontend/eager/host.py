"""Switches the recorder on and off, and answers its calls. The compiler is loaded on demand."""

from __future__ import annotations

import atexit
import contextlib
import dataclasses
import functools
import importlib
import inspect
import itertools
import os
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import paddle

from paddle_bridge import flags
from paddle_bridge.diagnostics.entries import PROGRAMS, DygraphEntry
from paddle_bridge.errors import BridgeError, containing_faults, warn_once
from paddle_bridge.frontend.interop.compiling import without_full_collections
from paddle_bridge.frontend.interop.parameters import all_parameters
from paddle_bridge.frontend.interop.sot import hidden_from_sot
from paddle_bridge.frontend.interop.source_lines import FRAMEWORK_FOLDERS
from paddle_bridge.frontend.interop.step_ends import end_step
from paddle_bridge.runtime.threads import thread_count, users_thread_count

recorder: Any = None  # the extension's module, once it is installed

_is_unavailable = False
_settings_ids = defaultdict[flags.Settings, int](itertools.count().__next__)


def extension() -> Any:
    return importlib.import_module("paddle_bridge._engine_op").recorder


def follow(settings: flags.Settings) -> None:
    """Makes the recorder obey new settings, after it has run all that is pending."""
    is_wanted = settings.enabled and settings.eager
    # Tensors stay on a GPU only behind the barrier, which is installed with the recorder.
    needs_barrier = is_wanted or (settings.enabled and settings.device != "cpu")
    if needs_barrier and not recorder and not _is_unavailable:
        _install()
    if recorder:
        relevant = dataclasses.replace(settings, report=settings.times_kernels, profile=None)
        number = _settings_ids[relevant]
        on_cpu = settings.device == "cpu"
        in_background = on_cpu and "background" not in settings.deny
        others = thread_count(settings.threads or users_thread_count()) - 1 if in_background else 0
        appends = on_cpu and settings.deny.isdisjoint(("append", "concat"))
        recorder.configure(
            is_wanted, number, settings.check, settings.strict, others, appends, not on_cpu
        )
    _callbacks.settings = settings


def _install() -> None:
    global recorder, _is_unavailable
    try:
        module = extension()
        missing = module.install(_callbacks, FRAMEWORK_FOLDERS)
    except ImportError as error:
        missing = str(error)
    if missing:
        _is_unavailable = True
        warn_once(f"dygraph stays with Paddle, because {missing}")
        return
    recorder = module
    # Some kernels share a parameter's memory before the recorder sees it, which is then too late.
    module.adopt(all_parameters())
    os.register_at_fork(
        before=module.before_fork,
        after_in_parent=module.after_fork_in_parent,
        after_in_child=module.after_fork_in_child,
    )
    atexit.register(_finish)


def _finish() -> None:
    """Runs the pending trace at exit, so that an error in an unread result is still shown."""
    recorder.configure(is_on=False)
    recorder.flush("the process ends")


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    """Suspends recording on this thread, so that its kernels run at once."""
    if not (module := recorder):
        yield
        return
    module.suspend(1)
    try:
        yield
    finally:
        module.suspend(-1)


class _Callbacks:
    """Implements the callbacks that `csrc/eager/host.h` declares."""

    settings = flags.Settings()

    @functools.cached_property
    def _entry(self) -> DygraphEntry:
        PROGRAMS.append(entry := DygraphEntry("dygraph", read_counts=recorder.statistics))
        return entry

    @functools.cached_property
    def _traces(self) -> Any:
        with without_full_collections():
            from .compiler import TraceCompiler

        return TraceCompiler(recorder, self._entry)

    @hidden_from_sot
    def classify(self, *kernel: Any) -> Any:
        from .kernels import Kernel, Kind, classify

        self._entry  # noqa: B018  (the report has its entry from the first kernel on)
        problem = f"the kernel {kernel[0]} could not be read"
        with containing_faults(problem, "Paddle runs it", strict=self.settings.strict):
            return classify(recorder.schema_of, *kernel)
        return Kernel(Kind.OPAQUE)

    @hidden_from_sot
    def compile(self, request: Any) -> None:
        self._traces.compile(request, self.settings)

    @hidden_from_sot
    def compare(self, comparison: Any) -> None:
        self._traces.compare(comparison)

    def note_iteration(self) -> None:
        end_step("loop")

    def object_to(self, kernel: str) -> None:
        """Raises strict mode's error for an untranslated kernel, if a layer called it.

        Code outside layers, such as a metric or a log, may use any op.
        """
        frame: Any = inspect.currentframe()
        while frame and frame.f_code is not paddle.nn.Layer.__call__.__code__:
            frame = frame.f_back
        if frame:
            raise BridgeError(f"{kernel} cannot be offloaded: there is no translator for it")


_callbacks = _Callbacks()

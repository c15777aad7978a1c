"""A backend compiles graphs for one device, by the steps that all devices share."""

from __future__ import annotations

import abc
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

from paddle_bridge.codegen.kernel import LoopKernel
from paddle_bridge.ir import Graph, Origin
from paddle_bridge.ir.evaluate import Array
from paddle_bridge.lowering.denormals import Flush
from paddle_bridge.lowering.library import Call
from paddle_bridge.lowering.plan import Kernels, Plan, listing, make_plan
from paddle_bridge.lowering.schedule import schedule
from paddle_bridge.lowering.steps import Step, lower
from paddle_bridge.passes.pipeline import Options, optimize
from paddle_bridge.progress import Progress, track


@dataclass(frozen=True)
class Variant:
    """A variant is one plan, loaded into the executor."""

    executable: Any
    kernels: Kernels
    plan: Plan
    graph: Graph | None = None  # before the passes, and kept only for FLAGS_bridge_check

    def run(self, inputs: Sequence[Array]) -> list[Array] | None:
        """Returns the outputs, or None if the plan does not fit the inputs.

        Updates are in place.
        """
        outputs: list[Array] | None = self.executable.try_run(inputs)
        return outputs


class Backend(abc.ABC):
    native: ModuleType  # the extension that holds the executor and this device's kernels
    device: Any
    options: Options
    identity: object  # plain data, with all that plans depend on besides the settings

    @abc.abstractmethod
    def compile_loop(self, kernel: LoopKernel) -> Call: ...

    def prepare_loops(self, kernels: Sequence[LoopKernel]) -> None:  # noqa: B027
        """Does whatever work of `compile_loop` is faster for all kernels at once."""

    def heeds_checks(self, step: Step) -> bool:
        """Says whether a failed check keeps this step from running."""
        return True

    def compile(self, graph: Graph, *skip: str | Origin) -> Variant:
        """Optimises, lowers and loads the graph. `skip` adds to what the options skip."""
        options = self.options.skipping(*skip)
        with Progress():
            graph = optimize(graph, options)
            lowered = lower(graph, options.library)
            ordered = schedule(lowered, self.heeds_checks)
            self.prepare_loops([step for step in ordered.steps if isinstance(step, LoopKernel)])
            steps = track(ordered.steps, "loading kernels")
            calls = [self._call(step, lowered.flushing.get(step)) for step in steps]
        kernels = [(c.kernel, sorted(c.origins, key=lambda o: o.position)) for c in calls]
        plan = make_plan(graph, lowered, ordered, calls)
        if options.dump:
            print(f"== the plan\n{listing(ordered, kernels)}", file=sys.stderr)
        return self.load(plan, kernels)

    def _call(self, step: Step, flush: Flush | None) -> Call:
        call = step if isinstance(step, Call) else self.compile_loop(step)
        settings = {"flush": flush.name.lower()} if flush else {}
        return replace(call, settings={**call.settings, **settings})

    def load(self, plan: Plan, kernels: Kernels) -> Variant:
        executable = self.native.Executable(plan.to_native(self.native), self.device)
        return Variant(executable, kernels, plan)

    def shrink(self) -> None:  # noqa: B027
        """Frees the working memory of recent runs, if there is much of it."""

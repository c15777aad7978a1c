"""The compiler's pipeline, which all devices share."""

from __future__ import annotations

import abc
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any, TypeAlias

from .. import flags
from ..codegen.kernel import LoopKernel
from ..ir import Graph, Node, Origin
from ..ir.evaluate import Array
from ..ir.verify import verify
from ..ir.weights import has_weights
from ..passes.constants import fold_constants
from ..passes.cross_entropy import fuse_cross_entropy
from ..passes.decompose import decompose
from ..passes.denormals import Flush
from ..passes.epilogues import EPILOGUES
from ..passes.layers import LAYERS, MATCHED_OPS
from ..passes.pooling import simplify_pooling
from ..passes.precision import narrow_attention, narrow_products
from ..passes.simplify import simplify
from .builtin import BUILTIN
from .library import Call, Library
from .lowering import Step, lower
from .plan import Plan, make_plan
from .recomputation import recompute
from .schedule import schedule

# Passes that only make a graph faster or more exact, by the names under which they can be skipped.
OPTIONAL_PASSES: dict[str, Callable[[Graph], Graph]] = {
    "hand_written_loss": fuse_cross_entropy,
    "pooling": simplify_pooling,
    "simplify": simplify,
    "constants": fold_constants,
    "layers": LAYERS,
    "epilogues": EPILOGUES,
}
RECOMPUTATION = "recomputation"  # skipped by name too, but it needs the backend's library


Kernels: TypeAlias = Sequence[tuple[str, Sequence[Origin]]]  # for each step


@dataclass(frozen=True)
class Compiled:
    executable: Any
    kernels: Kernels
    plan: Plan
    source: Graph | None = None  # kept only for FLAGS_bridge_check

    def run(self, inputs: Sequence[Array]) -> list[Array] | None:
        """The outputs, or None if it was not compiled for these inputs. Updates are in place."""
        outputs: list[Array] | None = self.executable.try_run(inputs)
        return outputs


class Backend(abc.ABC):
    native: ModuleType  # the extension that holds the executor and this device's kernels
    device: Any
    library: Library
    bfloat16 = False  # whether products are to run in it

    @abc.abstractmethod
    def compile_loop(self, kernel: LoopKernel) -> Call: ...

    def optimize(self, graph: Graph, skip: Collection[str | Origin] = ()) -> Graph:
        """`skip` has optional passes, kernels to do without, and source ops to run as loops."""
        library = self.library.without(skip)

        def has_kernel(node: Node) -> bool:
            return library.request(node) is not None and set(node.origins).isdisjoint(skip)

        def run(name: str, graph: Graph) -> Graph:
            return graph if name in skip else OPTIONAL_PASSES[name](graph)

        graph = run("pooling", run("hand_written_loss", graph))
        if has_weights(graph):
            graph = decompose(graph, keep=lambda node: node.op in MATCHED_OPS or has_kernel(node))
            for name in ("simplify", "constants", "layers", "constants"):
                graph = run(name, graph)
        graph = narrow_attention(graph, has_kernel) if self.bfloat16 else graph
        graph = run("simplify", decompose(graph, keep=has_kernel))
        graph = decompose(run("epilogues", graph), keep=has_kernel)
        if self.bfloat16:
            graph = narrow_products(graph, has_kernel)
            graph = run("constants", graph) if has_weights(graph) else graph
        verify(graph)
        return graph

    def library_for_lowering(self, skip: Collection[str | Origin]) -> Library:
        return Library(self.library.without(skip), BUILTIN)

    def compile(self, graph: Graph, skip: Collection[str | Origin] = ()) -> Compiled:
        source = graph if flags.current().check else None
        graph = self.optimize(graph, skip)
        library = self.library_for_lowering(skip)
        graph = graph if RECOMPUTATION in skip else recompute(graph, library)
        lowered = lower(graph, library)
        ordered = schedule(lowered)
        calls = [self._call(step, lowered.flushing.get(step)) for step in ordered.steps]
        kernels = [(c.kernel, sorted(c.origins, key=lambda o: o.position)) for c in calls]
        return replace(self.load(make_plan(graph, lowered, ordered, calls), kernels), source=source)

    def _call(self, step: Step, flush: Flush | None) -> Call:
        call = step if isinstance(step, Call) else self.compile_loop(step)
        settings = {"flush": flush.name.lower()} if flush else {}
        return replace(call, settings={**call.settings, **settings})

    def load(self, plan: Plan, kernels: Kernels) -> Compiled:
        executable = self.native.Executable(plan.to_native(self.native), self.device)
        return Compiled(executable, kernels, plan)

    def shrink(self) -> None:  # noqa: B027
        """Frees the working memory of recent runs, if there is much of it."""

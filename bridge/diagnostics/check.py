"""Implements `FLAGS_bridge_check`, which compares each call with a reference and locates faults."""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NoReturn, Protocol

from paddle_bridge.backends.backend import Backend, Variant
from paddle_bridge.errors import BridgeError, warn_once
from paddle_bridge.ir import Graph, Node, Value, dims, serial, sources
from paddle_bridge.ir.evaluate import Array

from .agreement import mismatch
from .case import Case, copies, defined_results, results_of, self_contained, substituted

MAX_DEPTH = 16  # of a reduced failing graph; deeper than any pattern or useful fusion


class ReferenceFailed(Exception):
    """Signals that Paddle's ops raised on inputs that the engine accepts."""


class Reference(Protocol):
    """A reference runs a segment's original ops with Paddle's own kernels."""

    def results(self, inputs: Sequence[Array]) -> Sequence[Array | None]:
        """Returns the outputs and then the state, with None for any that cannot be compared."""

    def each_op(self, inputs: Sequence[Array]) -> Iterator[tuple[str, Case]]:
        """Yields a label and a case for each op, with the operands and results it had in Paddle."""


_one_at_a_time = threading.RLock()


def replay(path: Path, backend: Backend) -> str | None:
    """Runs a stored case, and returns what is wrong with its results, if anything."""
    case = Case.read(path)
    with serial.refusing_damage():
        defined_results(case.graph, case.inputs)  # NumPy checks the indices that kernels trust
    return case.diagnose(backend)


class Checker:
    """A checker compares one segment's calls with a reference, or else with its graph in NumPy."""

    def __init__(self, backend: Backend, reference: Reference | None) -> None:
        self._backend, self._reference, self._narrowed_in_vain = backend, reference, False

    def check(self, graph: Graph, inputs: Sequence[Array], actual: Sequence[Array]) -> None:
        """Raises BridgeError if the results are wrong. `inputs` are from before the call."""
        with _one_at_a_time:
            try:
                self._compare(graph, inputs, actual)
            except ReferenceFailed as error:
                warn_once(f"Paddle cannot repeat a segment's ops ({error}), so NumPy checks it")
                self._reference = None
                self._compare(graph, inputs, actual)

    def run_and_check(self, variant: Variant, inputs: Sequence[Array]) -> None:
        """Checks a call whose results are not needed, unless the variant refuses its sizes."""
        try:
            outputs = variant.run(arrays := copies(inputs))
        except ValueError:  # a check has failed on the data, which leaves the call to Paddle
            return
        if outputs is not None and (graph := variant.graph):
            self.check(graph, inputs, results_of(graph, outputs, arrays))

    def _compare(self, graph: Graph, inputs: Sequence[Array], actual: Sequence[Array]) -> None:
        reference = self._reference
        expected = reference.results(inputs) if reference else defined_results(graph, inputs)
        if (how := mismatch(actual, expected)) and not self._narrowed_in_vain:
            self._narrow(graph, inputs)
            self._narrowed_in_vain = True
            warn_once(
                f"a segment's {how}, but no op or pass goes wrong on equal operands. "
                "Rounding may have been amplified, as by a comparison or by Adam"
            )

    def _narrow(self, graph: Graph, inputs: Sequence[Array]) -> None:
        """Looks for one op or a small subgraph that goes wrong, and raises BridgeError if found."""
        backend = self._backend
        for op, case in self._reference.each_op(inputs) if self._reference else ():
            if case.engine_mismatch(backend):
                _fail(f"{op} disagrees with Paddle", case, backend)
        for case in _faulty_excerpts(self_contained(graph, inputs, []), backend):
            ops = dict.fromkeys(str(o) for node in case.graph.nodes for o in node.origins)
            _fail(f"{', '.join(ops) or 'a copy'} went wrong", case, backend)


def _faulty_excerpts(whole: Case, backend: Backend) -> Iterator[Case]:
    """Yields, for each op result that the engine gets wrong, the smallest graph that shows it."""
    graph = whole.graph
    values = [v for n in graph.nodes if n.operands for v in n.outputs.values() if graph.uses[v]]
    everything = Graph(graph.inputs, (*graph.inputs, *values), contents=graph.contents)
    arrays = dict(zip(everything.outputs, defined_results(everything, whole.inputs), strict=True))
    passed_on = {v for n in graph.nodes for v in n.operands if v.node.origins != n.origins}
    for value in filter({*passed_on, *graph.results}.__contains__, values):
        if _excerpt(whole, arrays, value, MAX_DEPTH).engine_mismatch(backend):
            cases = (_excerpt(whole, arrays, value, d) for d in range(1, MAX_DEPTH + 1))
            case = next(case for case in cases if case.engine_mismatch(backend))
            if not case.is_unstable():
                yield case


def _excerpt(whole: Case, arrays: dict[Value, Array], value: Value, depth: int) -> Case:
    """Builds a case of the last `depth` nodes on each path to `value`, fed with NumPy's values."""
    inside: set[Node] = set()
    edge = [value]
    for _ in range(depth):
        inside |= (reached := {v.node for v in edge} - inside)
        edge = [operand for node in reached for operand in node.operands]
    read = {v: None for node in sorted(inside, key=lambda n: n.serial) for v in node.operands}
    cut = [v for v in read if v in arrays and (v.node not in inside or not v.node.operands)]
    inputs = whole.graph.inputs
    contents = {inputs[position]: sizes for position, sizes in whole.graph.contents.items()}
    giving_sizes = [v for v in inputs if v in contents or any(map(dims.symbols, v.shape))]
    fed = {v: sources.placeholder("x", *v.type) for v in (*giving_sizes, *cut)}
    graph = Graph(
        inputs=tuple(fed.values()),
        outputs=substituted(Graph((), (value,)), fed).outputs,
        guards=whole.graph.guards,
        contents={i: contents[v] for i, v in enumerate(fed) if v in contents},
    )
    weights = {inputs[position] for position in whole.weights}
    positions = [i for i, v in enumerate(fed) if v in weights]
    return Case(graph, [arrays[v] for v in fed], [arrays[value]], positions)


def _fail(what: str, case: Case, backend: Backend) -> NoReturn:
    path = Path(f"bridge-mismatch-{os.getpid()}.json").absolute()
    try:
        path.write_text(case.dumps(), encoding="utf-8")
        sequel = f"To see it again: paddle-bridge replay {path}"
    except OSError as error:
        sequel = f"The case could not be saved: {error}"
    problem = case.diagnose(backend)
    raise BridgeError(f"FLAGS_bridge_check: {what}: {problem}. {sequel}")

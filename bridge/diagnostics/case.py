"""A case is a graph with inputs and expected results. docs/formats.md describes its file."""

from __future__ import annotations

import base64
import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

import numpy as np

from paddle_bridge.backends.backend import Backend
from paddle_bridge.ir import DType, Graph, Value, dims, expect, serial, sources
from paddle_bridge.ir.conformance import conform
from paddle_bridge.ir.evaluate import Array, bind_sizes, evaluate
from paddle_bridge.ir.weights import Contents, Weight
from paddle_bridge.passes.pipeline import OPTIONAL_PASSES

from .agreement import mismatch

FORMAT, VERSION = "paddle-bridge-case", 1
MAX_ELEMENTS = 1 << 28  # in any one value
JITTER = 1e-6


class _StoredArray(TypedDict):
    dtype: str
    shape: list[int]
    data: str


class _StoredCase(TypedDict):
    version: int
    graph: dict[str, Any]
    inputs: list[_StoredArray]
    expected: list[_StoredArray]
    weights: list[int]


class Case(NamedTuple):
    graph: Graph
    inputs: Sequence[Array]
    expected: Sequence[Array]  # the outputs, then the updated inputs
    weights: Sequence[int] = ()  # the inputs that the compiler is to see as constants

    def engine_mismatch(self, backend: Backend, *skip: str) -> str | None:
        """Runs the case without the passes in `skip`, and describes any wrong result."""
        frozen = {
            self.graph.inputs[i]: Weight(f"w{i}", self.inputs[i]).as_value() for i in self.weights
        }
        graph, arrays = substituted(self.graph, frozen), copies(self.inputs)
        if (outputs := backend.compile(graph, *skip).run(arrays)) is None:
            raise ValueError("the graph does not accept these inputs")
        return mismatch(results_of(graph, outputs, arrays), self.expected)

    def is_unstable(self) -> bool:
        """Says whether rounding-sized errors in the inputs are enough to change the results."""
        if any(value.dtype.is_half for value in self.graph.uses):  # each rounding amplifies them
            return True
        # A value next to a quantiser's tie tips only one way, so the same errors get both signs.
        jittered = (_jittered(self.inputs, size) for size in (JITTER, -JITTER))
        return any(mismatch(defined_results(self.graph, x), self.expected) for x in jittered)

    def diagnose(self, backend: Backend) -> str | None:
        """Returns what is wrong and which stage is to blame, or None if the engine is right."""
        if not (how := self.engine_mismatch(backend)):
            return None
        if mismatch(defined_results(self.graph, self.inputs), self.expected):
            return f"{how}. The translation is at fault: it gives a wrong result in NumPy too"
        for name in OPTIONAL_PASSES:
            if not self.engine_mismatch(backend, name):
                return f"{how}. The pass {name} is at fault: FLAGS_bridge_deny={name} avoids it"
        return f"{how}. A kernel is at fault: the graph is right in NumPy"

    def dumps(self) -> str:
        graph = json.loads(serial.dumps(self.graph))
        document = {"format": FORMAT, "version": VERSION, "graph": graph, "weights": self.weights}
        arrays = {"inputs": self.inputs, "expected": self.expected}
        return json.dumps(document | {key: list(map(_encode, a)) for key, a in arrays.items()})

    @staticmethod
    def read(path: Path) -> Case:
        """Reads a case's file. Raises ValueError if it is damaged, too new or too large."""
        with path.open("rb") as file:
            document = serial.parse(file.read(serial.MAX_BYTES + 1), FORMAT, VERSION)
        with serial.refusing_damage():
            conform(document, _StoredCase)
            graph = serial.loads(json.dumps(document["graph"]))
            inputs, expected = (list(map(_decode, document[k])) for k in ("inputs", "expected"))
            sizes = bind_sizes(graph, inputs)
            for value in (value for node in graph.nodes for value in node.outputs.values()):
                elements = dims.estimate(dims.substitute(value.size, sizes))
                expect(elements <= MAX_ELEMENTS, f"{value.type} is too large to replay")
            results = len(graph.outputs) + len(graph.updates)
            expect(len(expected) == results, "the expected results do not fit the graph")
            weights = [range(len(inputs))[position] for position in document["weights"]]
            return Case(graph, inputs, expected, weights)


def _jittered(arrays: Sequence[Array], size: float) -> list[Array]:
    noise = np.random.default_rng(0).standard_normal
    return [
        np.asarray(a * (1 + size * noise(a.shape)), a.dtype) if a.dtype.kind == "f" else a
        for a in arrays
    ]


def _encode(array: Array) -> dict[str, Any]:
    data = base64.b64encode(array.tobytes()).decode()
    return {"dtype": array.dtype.name, "shape": array.shape, "data": data}


def _decode(entry: _StoredArray) -> Array:
    data = base64.b64decode(entry["data"], validate=True)
    return np.frombuffer(data, DType(entry["dtype"]).numpy).reshape(entry["shape"])


def copies(arrays: Sequence[Array]) -> list[Array]:
    return [array.copy() for array in arrays]


def results_of(graph: Graph, outputs: Sequence[Array], inputs: Sequence[Array]) -> list[Array]:
    """Returns a run's outputs, followed by the inputs that it updated."""
    return [*outputs, *(inputs[position] for position in graph.updates)]


def defined_results(graph: Graph, inputs: Sequence[Array]) -> list[Array]:
    """Returns the results that the NumPy evaluator gives, leaving `inputs` unchanged."""
    arrays = copies(inputs)
    return results_of(graph, evaluate(graph, arrays), arrays)


def substituted(graph: Graph, replacements: dict[Value, Value]) -> Graph:
    """Returns the graph with some values replaced. It keeps all inputs, even unused ones."""
    new: dict[Value | None, Value] = {value: value for value in graph.inputs}
    for node in graph.nodes:
        if node.op is not sources.INPUT:
            copy = node.with_inputs([new.get(value) for value in node.inputs])
            new.update(zip(node.outputs.values(), copy.outputs.values(), strict=True))
        new.update((v, replacements[v]) for v in node.outputs.values() if v in replacements)
    return replace(
        graph,
        outputs=tuple(new[value] for value in graph.outputs),
        updates={position: new[value] for position, value in graph.updates.items()},
        checks=tuple(new[value] for value in graph.checks),
    )


def self_contained(graph: Graph, inputs: Sequence[Array], expected: Sequence[Array]) -> Case:
    """Builds a case in which a served model's weights are inputs, as a graph's file has none."""
    weights = {node.out: node.attrs["values"] for node in graph.nodes if _is_weight(node.attrs)}
    added = {value: sources.placeholder("weight", *value.type) for value in weights}
    arrays = [
        *inputs,
        *(np.reshape(c, list(map(dims.estimate, v.shape))) for v, c in weights.items()),
    ]
    whole = replace(substituted(graph, added), inputs=(*graph.inputs, *added.values()))
    return Case(whole, arrays, expected, list(range(len(inputs), len(arrays))))


def _is_weight(attrs: Any) -> bool:
    return isinstance(attrs.get("values"), Contents)

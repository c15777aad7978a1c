"""Graphs as JSON text. docs/formats.md describes the format."""

import json
import math
from typing import Any

from . import dims, trace
from .dims import Atom, Call, Poly, Symbol
from .dtypes import DType
from .graph import OPS, Graph, Value
from .trace import InvalidGraph, Origin
from .verify import verify
from .windows import Sliding

FORMAT, VERSION = "paddle-bridge-graph", 1


def dumps(graph: Graph) -> str:
    position = {node: i for i, node in enumerate(graph.nodes)}

    def reference(value: Value | None) -> list[Any] | None:
        return value and [position[value.node], value.name]

    nodes = [
        {
            "op": node.op.name,
            "inputs": list(map(reference, node.inputs)),
            "attrs": {name: _encode(attribute) for name, attribute in node.attrs.items()},
            "origins": node.origins,
        }
        for node in graph.nodes
    ]
    document = {
        "format": FORMAT,
        "version": VERSION,
        "nodes": nodes,
        "inputs": list(map(reference, graph.inputs)),
        "outputs": list(map(reference, graph.outputs)),
        "updates": [[i, reference(value)] for i, value in graph.updates.items()],
        "checks": list(map(reference, graph.checks)),
        "guards": _encode(graph.guards),
        "contents": _encode(tuple(graph.contents.items())),
    }
    return json.dumps(document, allow_nan=False)


def loads(text: str | bytes) -> Graph:
    """Raises ValueError if the text is not a valid graph."""
    document = json.loads(text)
    if not isinstance(document, dict) or document.get("format") != FORMAT:
        raise InvalidGraph("this is not a Paddle Bridge graph")
    if document.get("version") != VERSION:
        raise InvalidGraph(f"this release cannot read graph version {document.get('version')}")
    try:
        graph = _build(document)
    except (LookupError, TypeError) as error:
        raise InvalidGraph(f"the graph is damaged: {error!r}") from error
    verify(graph)
    return graph


def _build(document: dict[str, Any]) -> Graph:
    outputs: list[dict[str, Value]] = []

    def value(reference: list[Any]) -> Value:
        position: int = reference[0]
        return outputs[position][str(reference[1])]

    with trace.tracing():
        for entry in document["nodes"]:
            inputs = [reference and value(reference) for reference in entry["inputs"]]
            attrs = {name: _decode(attribute) for name, attribute in entry["attrs"].items()}
            with trace.originating_from(tuple(Origin(*origin) for origin in entry["origins"])):
                outputs.append(OPS[entry["op"]].node(*inputs, **attrs).outputs)
    return Graph(
        inputs=tuple(map(value, document["inputs"])),
        outputs=tuple(map(value, document["outputs"])),
        updates={i: value(reference) for i, reference in document["updates"]},
        checks=tuple(map(value, document["checks"])),
        guards=_decode(document["guards"]),
        contents=dict(_decode(document["contents"])),
    )


def _encode(item: object) -> Any:
    """What JSON lacks becomes an object with a single key that names its kind."""
    match item:
        case Poly():
            return {"sum": [[n, *map(_encode, atoms)] for atoms, n in sorted(item.terms.items())]}
        case Symbol():
            return {"symbol": [item.name, _encode(item.extent)]}
        case Call():
            return {"call": [item.function, *map(_encode, item.args)]}
        case DType():
            return {"dtype": [item.name]}
        case Sliding():
            return {"sliding": list(map(_encode, item))}
        case tuple():
            return list(map(_encode, item))
        case float() if not math.isfinite(item):
            return {"float": [str(item)]}
    return item


def _sum(*summands: tuple[int, Atom]) -> dims.Dim:
    return dims.from_terms({tuple(sorted(atoms)): factor for factor, *atoms in summands})


_KINDS: dict[str, Any] = {
    "sum": _sum,
    "symbol": Symbol,
    "call": Call,
    "dtype": DType,
    "sliding": Sliding,
    "float": float,
}


def _decode(item: Any) -> Any:
    if isinstance(item, dict):
        [(kind, fields)] = item.items()
        return _KINDS[kind](*map(_decode, fields))
    return tuple(map(_decode, item)) if isinstance(item, list) else item

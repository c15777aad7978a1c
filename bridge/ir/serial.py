"""Reads and writes graphs as JSON text. docs/formats.md describes the format."""

import contextlib
import importlib
import json
import math
import pkgutil
from collections.abc import Iterator
from types import NoneType
from typing import Any, TypeAlias, TypedDict

from . import builder, dims, fused
from .conformance import conform, damaged, hints_of
from .dims import Atom, Call, Dim, Poly, Shape, Symbol
from .dtypes import DType
from .elementwise import BITCAST
from .graph import OPS, Graph, InvalidGraph, Op, Value, expect
from .origins import Origin, originating_from
from .verify import verify
from .windows import WindowGeometry

FORMAT, VERSION = "paddle-bridge-graph", 1
MAX_BYTES, MAX_NODES, MAX_RANK, MAX_DEPTH, MAX_TERMS = 128 << 20, 100_000, 32, 64, 10_000

# These attributes have another name in the format than in the IR.
_STORED_AS = {"geometry": "sliding"}
_READ_AS = {stored: name for name, stored in _STORED_AS.items()}
# In the format, these ops read an operand of uint16 as the bits of a bfloat16.
_PRODUCTS = {"matmul", "linear", "linear_layer", "attention"}
_PRODUCTS |= {"conv", "conv_layer", "conv_input_grad", "conv_weight_grad"}
# These attributes are elements of their node's result.
_ELEMENTS = ("value", "values", "fill")

_Reference: TypeAlias = tuple[int, str]


class _StoredNode(TypedDict):
    op: str
    inputs: list[_Reference | None]
    attrs: dict[str, Any]
    origins: list[tuple[str, int]]


class _StoredGraph(TypedDict):
    version: int
    nodes: list[_StoredNode]
    inputs: list[_Reference]
    outputs: list[_Reference]
    updates: list[tuple[int, _Reference]]
    checks: list[_Reference]
    guards: list[Any]
    contents: list[Any]


def dumps(graph: Graph) -> str:
    position = {node: i for i, node in enumerate(graph.nodes)}

    def reference(value: Value | None) -> list[Any] | None:
        return value and [position[value.node], value.name]

    nodes = [
        {
            "op": node.op.name,
            "inputs": list(map(reference, node.inputs)),
            "attrs": {_STORED_AS.get(k, k): encode(a) for k, a in node.attrs.items()},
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
        "guards": encode(graph.guards),
        "contents": encode(tuple(graph.contents.items())),
    }
    return json.dumps(document, allow_nan=False)


def loads(text: str | bytes) -> Graph:
    """Returns the graph in `text`. Raises ValueError if it is not a valid graph."""
    document = parse(text, FORMAT, VERSION)
    for module in pkgutil.iter_modules(fused.__path__):  # some are otherwise imported on demand
        importlib.import_module(f"{fused.__name__}.{module.name}")
    with refusing_damage():
        nodes = document.get("nodes") or ()
        expect(len(nodes) <= MAX_NODES, f"it has more than {MAX_NODES} nodes")
        conform(document, _StoredGraph)
        graph = _build(document)
        verify(graph)
    return graph


def parse(text: str | bytes, format_name: str, version: int) -> dict[str, Any]:
    """Parses a JSON document and checks its size, format and version, but not its contents."""
    kind = format_name.removeprefix("paddle-bridge-")
    expect(len(text) <= MAX_BYTES, f"the {kind} is larger than {MAX_BYTES >> 20} MiB")
    with refusing_damage():
        document: dict[str, Any] = json.loads(text)
    is_ours = isinstance(document, dict) and document.get("format") == format_name
    expect(is_ours, f"this is not a Paddle Bridge {kind}")
    found = document.get("version")
    expect(found == version, f"this release cannot read {kind} version {found!s:.20}")
    return document


@contextlib.contextmanager
def refusing_damage() -> Iterator[None]:
    """Turns any exception in the block into InvalidGraph.

    Type rules expect sensible attributes, and may fail in any way on damaged ones.
    """
    try:
        yield
    except InvalidGraph:
        raise
    except Exception as error:
        problem = f"{type(error).__name__}: {error!s:.200}"
        raise InvalidGraph(f"the data is damaged ({problem})") from error


def _check_attributes(op: Op, attrs: dict[str, Any], where: str) -> None:
    for hints in map(hints_of, op.declarations):
        for name, attribute in attrs.items():
            conform(attribute, hints.get(name, Any), f"{where}.{_STORED_AS.get(name, name)}")


def _check_elements(dtype: DType, attrs: dict[str, Any], where: str) -> None:
    """Refuses a number that is not of the result's type, such as a fraction for an integer."""
    for name in filter(attrs.__contains__, _ELEMENTS):
        for x in attrs[name] if isinstance(attrs[name], tuple) else [attrs[name]]:
            if not isinstance(x, Poly) and not _is_element(x, dtype):
                raise damaged(f"{where}.{name}", f"has {json.dumps(x)}, which is no {dtype}")


def _is_element(x: float, dtype: DType) -> bool:
    if dtype.is_float:
        return type(x) is not bool and math.isfinite(dtype.round(x)) == math.isfinite(x)
    return type(x) is (int if dtype.is_integer else bool) and dtype.lowest <= x <= dtype.highest


def _check_type(value: Value) -> None:
    expect(value.rank <= MAX_RANK, f"a value has more than {MAX_RANK} axes")
    sizes_are_sane = (isinstance(n, Poly) or (type(n) is int and n >= 0) for n in value.shape)
    expect(all(sizes_are_sane), "a shape is damaged")
    _check_complexity(value.shape)


def _check_complexity(items: tuple[Any, ...]) -> None:
    """Rejects sizes whose product would have too many terms, as type rules multiply sizes."""
    terms = math.prod(len(item.terms) for item in items if isinstance(item, Poly))
    expect(terms <= MAX_TERMS, f"a product of sizes has more than {MAX_TERMS} terms")


def _build(document: dict[str, Any]) -> Graph:
    outputs: list[dict[str, Value]] = []

    def value(reference: list[Any]) -> Value:
        position: int = reference[0]
        expect(position >= 0, "a reference is damaged")
        return outputs[position][str(reference[1])]

    with builder.building():
        for i, entry in enumerate(document["nodes"]):
            op, where = OPS[entry["op"]], f"nodes[{i}].attrs"
            inputs = [reference and value(reference) for reference in entry["inputs"]]
            attrs = {_READ_AS.get(k, k): _decode(a) for k, a in entry["attrs"].items()}
            _check_attributes(op, attrs, where)
            with originating_from(tuple(Origin(*origin) for origin in entry["origins"])):
                outputs.append(_outputs_of(op, inputs, attrs))
            for output in outputs[-1].values():
                _check_type(output)
                _check_elements(output.dtype, attrs, where)
    # Guards are decoded one by one, because nothing multiplies them as it would a shape's sizes.
    guards, contents = tuple(map(_decode, document["guards"])), _decode(document["contents"])
    conform(guards, tuple[Dim, ...], "guards")
    conform(contents, tuple[tuple[int, Shape], ...], "contents")
    return Graph(
        inputs=tuple(map(value, document["inputs"])),
        outputs=tuple(map(value, document["outputs"])),
        updates={i: value(reference) for i, reference in document["updates"]},
        checks=tuple(map(value, document["checks"])),
        guards=guards,
        contents=dict(contents),
    )


def _outputs_of(op: Op, inputs: list[Any], attrs: dict[str, Any]) -> dict[str, Value]:
    if op.name not in _PRODUCTS or inputs[0].dtype is not DType.uint16:
        return op.node(*inputs, **attrs).outputs
    operands = (x and _reread(x, DType.uint16, DType.bfloat16) for x in inputs)
    return {"out": _reread(op.node(*operands, **attrs).out, DType.bfloat16, DType.uint16)}


def _reread(x: Value, old: DType, new: DType) -> Value:
    return BITCAST(x, dtype=new) if x.dtype is old else x


def encode(item: object) -> Any:
    """Encodes an attribute. A type that JSON lacks becomes an object whose one key names it."""
    match item:
        case Poly():
            return {"sum": [[n, *map(encode, atoms)] for atoms, n in sorted(item.terms.items())]}
        case Symbol():
            return {"symbol": [item.name, encode(item.extent)]}
        case Call():
            return {"call": [item.function, *map(encode, item.args)]}
        case DType():
            return {"dtype": [item.name]}
        case WindowGeometry():
            return {"sliding": list(map(encode, item))}
        case tuple():
            return list(map(encode, item))
        case float() if not math.isfinite(item):
            return {"float": [str(item)]}
    return item


def _sum(*summands: tuple[int, Atom]) -> dims.Dim:
    for factor, *atoms in summands:
        expect(type(factor) is int and all(isinstance(a, Atom) for a in atoms), "a sum is damaged")
    return dims.from_terms({tuple(sorted(atoms)): factor for factor, *atoms in summands})


def _symbol(name: str, extent: dims.Dim | None) -> Symbol:
    expect(isinstance(name, str) and type(extent) in (int, Poly, NoneType), "a symbol is damaged")
    return Symbol(name, extent)


def _call(function: str, a: dims.Dim, b: dims.Dim) -> Call:
    are_sizes = {type(a), type(b)} <= {int, Poly}
    expect(function in dims.FUNCTIONS and are_sizes, "a function of sizes is damaged")
    return Call(function, a, b)


KINDS: dict[str, Any] = {
    "sum": _sum,
    "symbol": _symbol,
    "call": _call,
    "dtype": DType,
    "sliding": WindowGeometry,
    "float": float,
}


def _decode(item: Any, depth: int = 0) -> Any:
    expect(depth <= MAX_DEPTH, f"an attribute is nested more than {MAX_DEPTH} deep")
    if isinstance(item, dict):
        [(kind, fields)] = item.items()
        conform(fields, tuple[str] if kind == "float" else list[Any], f"a {kind}")
        return KINDS[kind](*_decode(fields, depth))
    if isinstance(item, list):
        items = tuple(_decode(element, depth + 1) for element in item)
        _check_complexity(items)
        return items
    if isinstance(item, int) and item.bit_length() > 64:
        raise InvalidGraph("an integer has more than 64 bits")
    return item

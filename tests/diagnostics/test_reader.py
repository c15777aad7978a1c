"""Damaged and oversized files are refused with a ValueError, and never in another way."""

import contextlib
import inspect
import json
import random
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from paddle_bridge import cli, ir
from paddle_bridge.diagnostics.case import Case, defined_results
from paddle_bridge.ir import WindowGeometry, fused, serial, views
from paddle_bridge.ir.conformance import hints_of
from paddle_bridge.ir.graph import OPS
from paddle_bridge.ir.origins import originating_from
from support.graphs import trace, type_of
from support.random_graphs import random_graph

SIZE = {"sum": [[1, {"symbol": ["a", None]}], [1, {"symbol": ["b", None]}]]}
JUNK = [None, True, -1, 0, 3, 10**9, 2**63, 1.5, "", "out", [], [[]], [0, "out"], {}, SIZE]


def places_in(document):
    places, pending = [], [document]
    while pending:
        parent = pending.pop()
        for key in parent if isinstance(parent, dict) else range(len(parent)):
            places.append((parent, key))
            pending += [parent[key]] if isinstance(parent[key], dict | list) else []
    return places


def mutated(document, rng):
    """With one entry, at any depth, removed or replaced."""
    document = json.loads(json.dumps(document))
    places = places_in(document)
    (parent, key), (other, other_key) = rng.choices(places, k=2)
    if rng.random() < 0.2:
        del parent[key]
    else:
        parent[key] = rng.choice([rng.choice(JUNK), json.loads(json.dumps(other[other_key]))])
    return json.dumps(document)


def convolution_case():
    arrays = [np.ones((1, 2, 5, 5), "float32"), np.ones((3, 2, 3, 3), "float32")]
    geometry = WindowGeometry((1, 1), (1, 1), (0, 0), (1, 1))
    graph = trace(lambda x, w: fused.conv(x, w, geometry=geometry, groups=1), *map(type_of, arrays))
    return Case(graph, arrays, defined_results(graph, arrays))


def fuzz(read, text, seed, rounds=150):
    rng, refused = random.Random(seed), 0
    for _ in range(rounds):
        cut = rng.randrange(len(text))
        garbled = text[:cut] + rng.choice(["", rng.choice('019-",[{\0é') + text[cut + 1 :]])
        for damaged in (garbled, mutated(json.loads(text), rng)):
            refused += 1
            with contextlib.suppress(ValueError):
                read(damaged)
                refused -= 1
    assert refused > rounds


@pytest.mark.parametrize("seed", range(8))
def test_fuzzed_graphs(seed):
    def read(text):
        serial.dumps(serial.loads(text))

    fuzz(read, serial.dumps(random_graph(seed)[0]), seed)


def test_fuzzed_cases(tmp_path):
    def read(text):
        (path := tmp_path / "case.json").write_text(text, "utf-8")
        Case.read(path)

    fuzz(read, convolution_case().dumps(), seed=0, rounds=250)


def with_shape(shape):
    document = json.loads(serial.dumps(convolution_case().graph))
    document["nodes"][0]["attrs"]["shape"] = shape
    return json.dumps(document)


@pytest.mark.parametrize(
    ("make", "problem"),
    [
        (lambda: b" " * (serial.MAX_BYTES + 1), "larger than 128 MiB"),
        (lambda: "[" * 100_000, "damaged"),
        (lambda: b"\x80\x04N.", "damaged"),
        (lambda: with_shape([1] * 33), "more than 32 axes"),
        (lambda: with_shape([-1]), "shape is damaged"),
        (lambda: with_shape([2**70]), "64 bits"),
        (lambda: with_shape([SIZE] * 30), "terms"),
        (lambda: with_shape(json.loads("[" * 70 + "]" * 70)), "nested"),
        (
            lambda: with_shape([]).replace('"nodes": [', '"nodes": [' + "0," * 100_000),
            "100000 nodes",
        ),
    ],
)
def test_limits(make, problem):
    with pytest.raises(ValueError, match=problem):
        serial.loads(make())


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ('"version": 1', '"version": 2', "cannot read case version 2"),
        ("paddle-bridge-case", "other", "not a Paddle Bridge case"),
        ('"data": "', '"data": "AAAA', "damaged"),
        ("[0, 0], [1, 1]]", "[0, 0], [99999, 99999]]", "too large"),
    ],
)
def test_replay_refuses_in_one_line(tmp_path, old, new, problem):
    (path := tmp_path / "case.json").write_text(convolution_case().dumps().replace(old, new, 1))
    [line] = CliRunner().invoke(cli.main, ["replay", str(path)]).output.splitlines()
    assert line.startswith("Error: ") and problem in line


def stored_case():
    """Has a symbol, a guard, a check and an update."""
    graph = serial.loads((Path(__file__).parents[1] / "formats/graph_version_1.json").read_bytes())
    arrays = [np.arange(6, dtype="float32").reshape(1, 1, 6), np.zeros((), "float32")]
    return Case(graph, arrays, defined_results(graph, arrays), [1])


def varied_case():
    """Has origins, and attributes of the other types."""

    def function(x):
        with originating_from((ir.Origin("cumsum", 0),)):
            sums = fused.cumsum(x, axis=0, exclusive=False, reverse=True)
        padded = views.pad(sums, [1], [0], -np.inf)
        return fused.log_softmax(padded, axis=0, floor_below=64.5), ir.constant(
            [2, 3], ir.DType.int32
        )

    graph = trace(function, type_of(x := np.ones(3, "float32")))
    return Case(graph, [x], defined_results(graph, [x]))


@pytest.mark.parametrize("make", [stored_case, varied_case])
def test_a_null_or_another_type_is_refused_in_every_place(make, tmp_path):
    def is_read():
        path.write_text(json.dumps(document))
        with contextlib.suppress(ValueError):
            return Case.read(path)

    path, document = tmp_path / "case.json", json.loads(make().dumps())
    assert is_read()
    accepted = set()
    for parent, key in places_in(document):
        right = parent[key]
        for parent[key] in (None, True, 1.5, "1", [], {}):
            if type(parent[key]) is not type(right) and is_read():
                accepted.add((key, json.dumps(right), json.dumps(parent[key])))
        parent[key] = right
    assert accepted <= {("fill", '{"float": ["-inf"]}', "1.5")}


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ('"value": 0.0', '"value": null', "nodes[3].attrs.value must be an integer or a symbolic"),
        ('"value": -9223372036854775808', '"value": 0.5', "has 0.5, which is no int64"),
        ('"value": -9223372036854775808', '"value": 2.0', "has 2.0, which is no int64"),
        ('"value": 0.0', '"value": 1e300', "has 1e+300, which is no float32"),
        ('"shape": [1, 1, 6]', '"shape": null', "inputs[0].shape must be a list, not null"),
        ('"origins": []', '"origin": []', "nodes[0].origins is missing"),
    ],
)
def test_replay_names_the_place(tmp_path, old, new, problem):
    (path := tmp_path / "case.json").write_text(stored_case().dumps().replace(old, new, 1))
    [line] = CliRunner().invoke(cli.main, ["replay", str(path)]).output.splitlines()
    assert line.startswith("Error: the data is damaged") and problem in line


def test_every_attribute_declares_its_type():
    stored_case()  # loading imports every op
    for op in OPS.values():
        for declaration in op.declarations:
            parameters = inspect.signature(declaration).parameters.values()
            attributes = {p.name for p in parameters if p.kind is p.KEYWORD_ONLY}
            assert attributes <= hints_of(declaration).keys(), op

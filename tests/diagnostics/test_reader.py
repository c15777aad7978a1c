"""Damaged and oversized files are refused with a ValueError, and never in another way."""

import contextlib
import json
import random

import numpy as np
import pytest
from click.testing import CliRunner

from paddle_bridge import cli
from paddle_bridge.diagnostics.case import Case, defined_results
from paddle_bridge.ir import WindowGeometry, fused, serial
from support.graphs import trace, type_of
from support.random_graphs import random_graph

SIZE = {"sum": [[1, {"symbol": ["a", None]}], [1, {"symbol": ["b", None]}]]}
JUNK = [None, True, -1, 0, 3, 10**9, 2**63, 1.5, "", "out", [], [[]], [0, "out"], {}, SIZE]


def mutated(document, rng):
    """With one entry, at any depth, removed or replaced."""
    document = json.loads(json.dumps(document))
    places, pending = [], [document]
    while pending:
        parent = pending.pop()
        for key in parent if isinstance(parent, dict) else range(len(parent)):
            places.append((parent, key))
            pending += [parent[key]] if isinstance(parent[key], dict | list) else []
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

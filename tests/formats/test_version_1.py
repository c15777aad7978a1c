"""An earlier release wrote the JSON files in this folder. They must never be written again."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

from paddle_bridge import ir
from paddle_bridge.diagnostics import page, summary, terminal
from paddle_bridge.diagnostics.case import Case
from paddle_bridge.ir import serial
from paddle_bridge.ir.evaluate import evaluate
from support.graphs import assert_close, compile_graph, trace

HERE = Path(__file__).parent
CASE = HERE / "case_version_1.json"
REPORT = json.loads((HERE / "report_version_1.json").read_bytes())


def keys_of(item, path=""):
    """Returns the path of every key in a JSON document, such as `.programs[].segments`."""
    if isinstance(item, list):
        return {key for element in item for key in keys_of(element, f"{path}[]")}
    children = item.items() if isinstance(item, dict) else ()
    return {
        key for name, x in children for key in (f"{path}.{name}", *keys_of(x, f"{path}.{name}"))
    }


def test_a_graph_stored_as_version_1_still_runs():
    graph = serial.loads((HERE / "graph_version_1.json").read_bytes())
    image, total = np.arange(6, dtype="float32").reshape(1, 1, 6), np.zeros((), "float32")
    [pooled] = evaluate(graph, [image, total])
    assert (pooled.tolist(), total) == ([[[0, 2, 4]]], 6)


def test_a_stored_convolution_its_gradients_and_a_max_pool_give_paddles_values():
    graph = serial.loads((HERE / "convolution_version_1.json").read_bytes())
    compiled, rng = compile_graph(graph), np.random.default_rng(0)
    for image in [(2, 2, 9, 8), (1, 2, 6, 13)]:
        arrays = [rng.standard_normal(shape, "float32") for shape in (image, (3, 2, 3, 2))]
        x, weight = (paddle.to_tensor(array, stop_gradient=False) for array in arrays)
        y = F.conv2d(x, weight, stride=[1, 2], dilation=[2, 1], padding=[1, 2, 0, 1])
        expected = y, *paddle.grad(y, [x, weight], y), F.max_pool2d(y, 2)
        for results in (evaluate(graph, arrays), compiled.run(arrays)):
            for actual, wanted in zip(results, expected, strict=True):
                assert_close(actual, wanted.numpy())


@pytest.mark.parametrize("name", ["graph", "convolution"])
def test_a_stored_graph_is_written_as_it_was(name):
    text = (HERE / f"{name}_version_1.json").read_bytes()
    stored, written = json.loads(text), json.loads(serial.dumps(serial.loads(text)))
    assert {key: written[key] for key in stored} == stored


def test_a_stored_case_is_written_as_it_was():
    case = Case.read(CASE)
    assert case.weights == [1]
    assert json.loads(case.dumps()) == json.loads(CASE.read_bytes())


def test_a_stored_case_is_replayed(command):
    done = command("replay", CASE)
    assert (done.returncode, done.stdout) == (0, "The engine gives the expected results\n")


def test_a_stored_report_is_shown_in_every_form(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    terminal.show(REPORT["programs"])
    lines, tables, html = summary.summary(REPORT), capsys.readouterr().out, page.render(REPORT)
    for text in (lines, tables, html):
        for fact in ("Executor.run", "dygraph", "onednn.matmul", "denied by FLAGS_bridge_deny"):
            assert fact in text
    assert "9 of 11 ops offloaded" in lines
    assert "reported_script.py:12" in tables and "GFLOP/s" in html


def test_todays_report_has_every_key_of_the_stored_one(tmp_path):
    inherited = {name: v for name, v in os.environ.items() if not name.startswith("FLAGS_")}
    flags = {
        "FLAGS_use_bridge": "1",
        "FLAGS_bridge_deny": "tanh",
        "FLAGS_bridge_profile": "profile.json",
        "FLAGS_bridge_report": "report.json",
    }
    line = [sys.executable, HERE / "reported_script.py"]
    subprocess.run(line, env=inherited | flags, cwd=tmp_path, check=True, timeout=120)
    today = json.loads((tmp_path / "report.json").read_bytes())
    assert (today["format"], today["version"]) == (REPORT["format"], REPORT["version"])
    assert today.keys() >= REPORT.keys()
    for new, old in zip(today["programs"], REPORT["programs"], strict=True):
        assert new["entry_point"] == old["entry_point"] and new["segments"][0]["runs"]
        assert not keys_of(old) - keys_of(new)


def test_a_product_reads_uint16_as_bfloat16():
    graph = trace(lambda x: ir.fused.matmul(x, x), (ir.DType.bfloat16, (2, 2)))
    loaded = serial.loads(serial.dumps(graph).replace("bfloat16", "uint16"))
    x = np.float32([[1.5, -2], [0.25, 3]])
    assert_close(*evaluate(loaded, [ir.DType.bfloat16.array(x).view("uint16")]), x @ x)

"""Machine code on disk, and the executor's own linking of it."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from paddle_bridge import native
from paddle_bridge.codegen.llvm import compiler
from paddle_bridge.codegen.llvm.jit import Target

# The kernel has constants in sections of their own, and calls the C library.
SCRIPT = """
import sys
import numpy as np
from paddle_bridge import ir
from support.graphs import check_compiled, compile_graph, trace, type_of

x = np.linspace(-3, 3, 37, dtype="float32")
graph = trace(lambda x: ir.sin(x) * 0.3 + ir.exp(x), type_of(x))
check_compiled(compile_graph(graph), graph, [x])
print("llvmlite.binding" in sys.modules)
"""


@pytest.fixture
def loads_llvm(tmp_path):
    def in_new_process():
        path = [*os.environ.get("PYTHONPATH", "").split(os.pathsep), str(Path(__file__).parents[1])]
        variables = {"XDG_CACHE_HOME": str(tmp_path), "PYTHONPATH": os.pathsep.join(path)}
        command = [sys.executable, "-c", SCRIPT]
        return subprocess.check_output(command, env=os.environ | variables).strip() == b"True"

    return in_new_process


def test_cached_kernels_run_without_llvm(loads_llvm):
    assert [loads_llvm(), loads_llvm()] == [True, False]


def test_damaged_entries_are_made_again(loads_llvm, tmp_path):
    assert loads_llvm()
    for entry in (tmp_path / "paddle-bridge").iterdir():
        entry.write_bytes(entry.read_bytes()[:-9])
    assert [loads_llvm(), loads_llvm()] == [True, False]


def test_the_host_is_the_one_that_llvm_finds(monkeypatch):
    monkeypatch.setattr(native.load_executor(), "vector_lanes", lambda: 16)  # no limit
    host = Target.host.__wrapped__()
    assert (host.cpu, host.features) == compiler.host()


@pytest.mark.parametrize("lanes", [4, 8])
def test_onednns_limit_holds_for_loops_too(monkeypatch, lanes):
    monkeypatch.setattr(native.load_executor(), "vector_lanes", lambda: lanes)
    assert Target.host.__wrapped__().lanes == lanes


@pytest.mark.parametrize(
    ("entry", "callee", "message"),
    [("f", "nowhere", "calls the unknown nowhere"), ("g", "abort", "does not define g")],
)
def test_code_that_cannot_be_linked(entry, callee, message):
    text = (
        f"declare void @{callee}() define void @f() nounwind {{ call void @{callee}() ret void }}"
    )
    code = compiler.object_file(text, "x86-64", "")
    with pytest.raises(RuntimeError, match=message):
        native.load_executor().load_machine_code(code, entry)

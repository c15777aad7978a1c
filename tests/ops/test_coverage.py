import runpy
from pathlib import Path

import paddle
import pytest

from paddle_bridge.ops.registry import TRANSLATORS
from support.coverage import covering, ops_covered_by
from support.optest import Case, normal
from support.programs import Program, bridged
from support.recordings import load

TESTS = Path(__file__).parents[1]
TABLE = runpy.run_path(str(TESTS.parent / "scripts" / "op_table.py"))


def test_the_table_of_ops_is_current():
    assert TABLE["PAGE"].read_text() == TABLE["page"](), "run scripts/op_table.py"


def test_every_translator_has_a_test_in_which_the_engine_runs_it():
    """Each row of a table has a `covers` mark too. The marked tests check their own marks."""
    marked = (path for path in TESTS.rglob("test_*.py") if "mark.covers" in path.read_text())
    paths = {*marked, *TESTS.glob("ops/test_*.py")}
    covered = set().union(*(ops_covered_by(load(path)) for path in sorted(paths)))
    assert not (untested := set(TRANSLATORS) - covered), " ".join(sorted(untested))


@pytest.mark.parametrize("op", ["sin", "tanh_grad", "full_int_array"])
def test_a_mark_fails_if_the_engine_does_not_run_its_op(op):
    program = Program(paddle.tanh, {"x": Case("tanh", None, normal(3)).arrays[0]})
    with pytest.raises(AssertionError), covering(["tanh", op]), bridged():
        program.start().run()


def test_a_row_fails_if_its_gradient_op_does_not_run():
    with pytest.raises(AssertionError, match=r"did not run \['tanh_grad'\]"):
        Case("tanh", lambda x: x.detach().tanh() * x, normal(3)).check()

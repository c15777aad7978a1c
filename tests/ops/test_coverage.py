import re
import runpy
from pathlib import Path

from paddle_bridge.ops.registry import TRANSLATORS

TESTS = Path(__file__).parents[1]
TABLE = runpy.run_path(str(TESTS.parent / "scripts" / "op_table.py"))
# No user calls these: Paddle emits them for constants, weights and the layers of an RNN.
IMPLICIT = ("full", "full_int_array", "builtin.parameter", "coalesce_tensor")
OLD_NAMES = {"matmul_with_flatten": "mul", "topk_v1": "top_k"}


def test_the_table_of_ops_is_current():
    assert TABLE["PAGE"].read_text() == TABLE["page"](), "run scripts/op_table.py"


def test_every_translator_is_named_by_a_test():
    """A row's label starts with its op's name, and the harness asserts that the engine ran it."""
    text = "".join(path.read_text() for path in TESTS.glob("*/test_*.py"))
    named = {*re.findall(r'"(\w+)[" ]', text), *IMPLICIT}
    named |= {f"{mode}_interp" for mode in named}
    named |= {op for op, old_name in OLD_NAMES.items() if old_name in named}
    untested = {TABLE["forward_of"](op).removesuffix("_") for op in TRANSLATORS} - named
    assert not untested, " ".join(sorted(untested))

"""Ties each translator to a test: `@pytest.mark.covers("op")` fails unless the engine runs it."""

import contextlib
import functools
from unittest import mock

from paddle_bridge.ops.registry import TRANSLATORS

from .programs import Activity

# These become constants in the segments that read them, so the report does not list them.
CONSTANTS = {"full", "full_int_array", "builtin.parameter"}


def assert_engine_ran(activity, ops):
    """Checks that each op was in a segment that ran. `sgd_` counts as `sgd`, whose entry it has."""
    ran = {op if op in TRANSLATORS else op.removesuffix("_") for op in activity.ran}
    assert not (missing := set(ops) - ran), f"the engine did not run {sorted(missing)}"


@contextlib.contextmanager
def covering(ops):
    """Fails unless the engine runs these ops meanwhile. It is enough to translate a constant."""
    activity, untranslated = Activity(), CONSTANTS.intersection(ops)

    def spy_on(op):
        @functools.wraps(function := TRANSLATORS[op].function)
        def spy(**arguments):
            untranslated.discard(op)
            return function(**arguments)

        return mock.patch.object(TRANSLATORS[op], "function", spy)

    with contextlib.ExitStack() as spies:
        for op in sorted(untranslated):
            spies.enter_context(spy_on(op))
        yield
    assert activity.engine_runs and not untranslated
    assert_engine_ran(activity, set(ops) - CONSTANTS)


def ops_covered_by(module):
    """Returns the ops in the `covers` marks of a module's tests, and of their parameters."""
    tests = (test for name, test in vars(module).items() if name.startswith("test_"))
    marks = [mark for test in tests for mark in getattr(test, "pytestmark", ())]
    rows = [row for mark in marks if mark.name == "parametrize" for row in mark.args[1]]
    marks += [mark for row in rows for mark in getattr(row, "marks", ())]
    return {op for mark in marks if mark.name == "covers" for op in mark.args}

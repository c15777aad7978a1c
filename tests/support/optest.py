"""To test ops, a module lists `CASES` and says `test_op = optest.table(CASES)`."""

import contextlib
import fnmatch
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import paddle
import pytest

import paddle_bridge
from paddle_bridge.frontend.eager.host import suspended
from paddle_bridge.ops.registry import TRANSLATORS

from .coverage import assert_engine_ran
from .dygraph import ignoring_costs, refusals
from .graphs import TOLERANCE, assert_close, check_graph
from .programs import Activity, Program, bridged, recorded_calls

NOT_RECURRED = "its trace had not recurred yet"
EXPECTED_REFUSALS = {
    "an operand's type or layout is not supported",
    "its result is not what Paddle's own inference says",
    "its tensors are tiny or empty",
    "there is no translator for it",
}


@dataclass(frozen=True)
class Input:
    make: Callable
    grad: bool = True

    def without_grad(self):
        return Input(self.make, grad=False)


def normal(*shape, dtype="float32", mean=0.0):
    return Input(lambda rng: np.asarray(rng.standard_normal(shape) + mean, dtype))


def uniform(low, high, *shape, dtype="float32"):
    return Input(lambda rng: np.asarray(rng.uniform(low, high, shape), dtype))


def integers(low, high, *shape, dtype="int64"):
    """Draws integers from `low` to `high - 1`. As floats, they make ties likely."""
    return Input(lambda rng: np.asarray(rng.integers(low, high, shape)).astype(dtype))


def whole(*shape):
    """Draws whole floats from -3 to 3, which tie and sit on the kinks of activations."""
    return integers(-3, 4, *shape, dtype="float32")


def booleans(*shape):
    return integers(0, 2, *shape, dtype="bool")


def given(values, dtype="float32"):
    return Input(lambda rng: np.array(values, dtype))


class Case:
    """A case is one row: `function` of the inputs, forward and backward, must match stock Paddle.

    label:     Paddle's name for the op, which the engine must run; then, after a space, any words.
               If the row has gradients and there is a translator for `<op>_grad`, that too.
    also:      more ops that the engine must run.
    reference: a float64 NumPy function, for where stock Paddle is wrong. Its gradients are taken
               numerically, so keep the inputs small and away from kinks.
    kernel:    a kernel that the plan must contain, maybe with wildcards.
    grad:      whether to check gradients. `Input.without_grad` leaves out just one.
    dynamic:   whether to run again with each input's first size left open.
    eager:     whether to run it in dygraph too.
    """

    def __init__(
        self, label, function, *inputs, also=(),
        reference=None, kernel=None, grad=True, dynamic=True, eager=True, tolerance=TOLERANCE,
    ):  # fmt: skip
        self.label, self.function, self.reference, self.kernel = label, function, reference, kernel
        self.dynamic, self.eager, self.tolerance = dynamic, eager, tolerance
        self.seed = zlib.crc32(label.encode())
        rng = np.random.default_rng(self.seed)
        self.arrays = [each.make(rng) for each in inputs]
        self.wanted = [
            i for i, x in enumerate(inputs) if grad and x.grad and self.arrays[i].dtype.kind == "f"
        ]
        op = label.split()[0]
        has_gradient = self.wanted and f"{op}_grad" in TRANSLATORS
        self.ops = [op, *also, f"{op}_grad"] if has_gradient else [op, *also]

    def program(self, dynamic=False):
        """Fetches the outputs, then the gradients for random weights on the outputs."""
        feed = {f"x{i}": array for i, array in enumerate(self.arrays)}
        if self.wanted:
            shapes = Program(self._forward, feed).start()
            outputs = self._expected_outputs() if self.reference else shapes.run()
            rng = np.random.default_rng(self.seed + 1)
            for i, (output, value) in enumerate(zip(outputs, shapes.program.fetches, strict=True)):
                if not value.stop_gradient and "float" in (dtype := value.dtype.name.lower()):
                    feed[f"dy{i}"] = np.asarray(rng.standard_normal(output.shape), dtype)

        def build(*values):
            inputs, weights = values[: len(self.arrays)], list(values[len(self.arrays) :])
            outputs = self._forward(*inputs)
            if not self.wanted:
                return outputs
            weighted = [out for i, out in enumerate(outputs) if f"dy{i}" in feed]
            for weight, output in zip(weights, weighted, strict=True):
                weight.set_type(output.type())
                weight.stop_gradient = True
            return outputs + paddle.static.gradients(
                weighted, [inputs[i] for i in self.wanted], weights
            )

        return Program(build, feed, dynamic)

    def _forward(self, *inputs):
        for i in self.wanted:
            inputs[i].stop_gradient = False
        return _listed(self.function(*inputs))

    def _expected_outputs(self, arrays=None):
        wide = [a.astype("float64") if a.dtype.kind == "f" else a for a in arrays or self.arrays]
        return [np.asarray(output) for output in _listed(self.reference(*wide))]

    def expected(self, program):
        if not self.reference:
            return program.start().run()
        weights = {int(name[2:]): w for name, w in program.feed.items() if name.startswith("dy")}
        results = self._expected_outputs() + [
            self._numeric_gradient(i, weights) for i in self.wanted
        ]
        types = (value.dtype.name.lower() for value in program.fetches)
        return [result.astype(dtype) for result, dtype in zip(results, types, strict=True)]

    def _numeric_gradient(self, position, weights, step=1e-5):
        arrays = list(self.arrays)
        x = arrays[position] = arrays[position].astype("float64")

        def objective(index, value):
            x[index] = value
            outputs = self._expected_outputs(arrays)
            return sum((outputs[i] * weight).sum() for i, weight in weights.items())

        gradient = np.zeros(x.shape)
        for index, at in np.ndenumerate(x.copy()):
            gradient[index] = (objective(index, at + step) - objective(index, at - step)) / (
                2 * step
            )
            x[index] = at
        return gradient

    def graphs(self, dynamic=False):
        """Returns the `(graph, input arrays)` that the engine is given for this row."""
        session = self.program(dynamic).start()
        with recorded_calls() as calls, bridged():
            session.run()
        return calls

    def check(self):
        fixed = self.program()
        expected = self.expected(fixed)
        for program in [fixed, self.program(dynamic=True)] if self.dynamic else [fixed]:
            with bridged() as activity:
                actual = program.start().run()
            for i, pair in enumerate(zip(actual, expected, strict=True)):
                assert_close(*pair, self.tolerance, f"fetch {i}")
            assert_engine_ran(activity, self.ops)
            assert not self.kernel or fnmatch.filter(activity.kernels, self.kernel)
        with recorded_calls() as calls, bridged():
            program.start().run()
        for graph, arrays in calls:
            check_graph(graph, arrays, self.tolerance)

    def _run_eagerly(self, arrays, forward=contextlib.nullcontext, backward=contextlib.nullcontext):
        paddle.seed(0)
        inputs = [paddle.to_tensor(array) for array in arrays]
        with forward():
            outputs = self._forward(*inputs)
        rng = np.random.default_rng(self.seed + 1)
        if weighted := [out for out in outputs if self.wanted and not out.stop_gradient]:
            weights = [paddle.to_tensor(rng.standard_normal(y.shape), y.dtype) for y in weighted]
            # From several results, Paddle would start in the order of their addresses.
            total = sum(
                (y * w).sum().astype("float64") for y, w in zip(weighted, weights, strict=True)
            )
            with backward():
                outputs += paddle.grad(total, [inputs[i] for i in self.wanted], allow_unused=True)
        return [output.numpy() for output in outputs if output is not None]

    def check_eagerly(self):
        """Runs the row in dygraph until it is compiled, and then with its first size grown.

        There the oracle is stock Paddle even where it is wrong, as it runs the first calls.
        """
        variants = [self.arrays]
        for extra in (
            (1, 2, 3) if self.dynamic and self.arrays[0].ndim and self.arrays[0].size else ()
        ):
            grows = (a.shape[:1] == self.arrays[0].shape[:1] != (1,) for a in self.arrays)
            variants.append(
                [
                    np.resize(a, (len(a) + extra, *a.shape[1:])) if g else a
                    for a, g in zip(self.arrays, grows, strict=True)
                ]
            )
        calls = []
        for arrays in variants:
            with contextlib.suppress(Exception):  # only a program can have it, or only at its size
                calls.append((arrays, self._run_eagerly(arrays)))
        activity = Activity()
        with ignoring_costs(), paddle_bridge.enable():
            runs = [(*call, {}) for call in calls[:1] * 4 + calls[1:] * 2]
            # What a forward kernel saves must mean the same to Paddle and to the engine.
            for half in ("forward", "backward") if self.wanted else ():
                runs += [(*call, {half: suspended}) for call in calls[:1] * 2]
            for arrays, expected, halves in runs:
                actual = self._run_eagerly(arrays, **halves)
                for i, pair in enumerate(zip(actual, expected, strict=True)):
                    assert_close(*pair, self.tolerance, f"eager result {i} {[*halves]}")
        reasons = {why for why in refusals(activity).values() if "must not change" not in why}
        assert reasons <= EXPECTED_REFUSALS
        is_recorded = activity.counted("fallbacks", "reason")[NOT_RECURRED]
        assert activity.engine_runs or not is_recorded or self.reference
        return activity


def _listed(results):
    return list(results) if isinstance(results, tuple | list) else [results]


def _for_each(cases):
    rows = [pytest.param(c, id=c.label, marks=pytest.mark.covers(*c.ops)) for c in cases]
    return pytest.mark.parametrize("case", rows)


def table(cases):
    """Returns a test of each row, in a program and in dygraph."""

    @_for_each(cases)
    def test_op(case):
        case.check()
        if case.eager:
            case.check_eagerly()

    return test_op


def eager_table(cases):
    """Returns a test of each row in dygraph alone, for the kernels that only dygraph calls."""

    @_for_each(cases)
    def test_op(case):
        assert_engine_ran(case.check_eagerly(), case.ops)

    return test_op

"""Builds programs in the old IR, much of which Paddle's Python API no longer emits."""

import numpy as np
import paddle

from .graphs import TOLERANCE, assert_close
from .programs import Program, bridged


def op(kind, inputs, outputs="Out", **attrs):
    """Appends an op. `outputs` names its slots, or maps them to existing variables."""
    block = paddle.static.default_main_program().current_block()
    if isinstance(outputs, str):
        outputs = {slot: block.create_var(dtype="float32") for slot in outputs.split()}
    block.append_op(type=kind, inputs=inputs, outputs=outputs, attrs=attrs)
    return next(iter(outputs.values()))


def mean(x):
    return op("mean", {"X": x})


def with_gradients(function, feed, wanted=None, dynamic=False):
    """Fetches the results, then the gradients of the first one's sine for the wanted feeds."""

    def build(*inputs):
        floats = [x for x in inputs if feed[x.name].dtype.kind == "f"]
        sources = [x for x in floats if wanted is None or x.name in wanted]
        for source in sources:
            source.stop_gradient = False
        results = function(*inputs)
        results = list(results) if isinstance(results, tuple | list) else [results]
        if not sources:
            return results
        return results + paddle.static.gradients(op("sin", {"X": results[0]}), sources)

    return Program(build, feed, dynamic)


def history(program, feeds):
    """Returns all that a new session fetches for these feeds, then the state that it ends with."""
    session = program.start()
    fetched = [result for feed in feeds for result in session.run(**feed)]
    stored = (session.scope.find_var(v.name) for v in program.main.list_vars() if v.persistable)
    return fetched + [np.array(variable.get_tensor()) for variable in stored if variable]


def check(program, feeds=({},), tolerance=TOLERANCE, **options):
    """Checks a program against stock Paddle, and returns what the bridge did."""
    expected = history(program, feeds)
    with bridged(**options) as activity:
        actual = history(program, feeds)
    for i, pair in enumerate(zip(actual, expected, strict=True)):
        assert_close(*pair, tolerance, f"result {i}")
    return activity

"""Compiles a model and runs a copy of it once, so that the user's own state does not change."""

import copy
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import paddle

from paddle_bridge import flags
from paddle_bridge.diagnostics.report import reporting
from paddle_bridge.frontend.interop.internals import pir
from paddle_bridge.frontend.programs.pir.notices import spend_out_warning

from .sample import Sample


def dry_run(model: Any, *inputs: Any, **details: Any) -> dict[str, Any]:
    random_state = paddle.get_rng_state("cpu")
    try:
        with flags.changed(enabled=True, strict=False), reporting() as report:
            if isinstance(model, str | os.PathLike):
                _run_saved(Path(model), *inputs, **details)
            elif isinstance(model, paddle.nn.Layer):
                _run_layer(model, *inputs, **details)
            elif isinstance(model, pir.Program):
                _run_program(model, *inputs, **details)
            else:
                kind = type(model).__name__
                raise TypeError(f"explain takes a model's path, a Layer or a Program, not a {kind}")
    finally:
        paddle.set_rng_state(random_state, "cpu")
    return report


def _run_saved(path: Path, shapes: Mapping[str, Sequence[int]] | None = None) -> None:
    Sample(path, shapes or {}).runner()()


def _run_layer(layer: Any, *inputs: Any, **details: Any) -> None:
    """Traces the layer, without the false alarms that Paddle's own code then raises."""
    spend_out_warning()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Tensor do not have 'place' interface")
        paddle.jit.to_static(copy.deepcopy(layer), full_graph=True)(*inputs, **details)


def _run_program(program: Any, feed: Mapping[str, Any], fetch_list: Sequence[Any]) -> None:
    scope, place = paddle.static.Scope(), paddle.CPUPlace()
    for value in program.list_vars():
        name = value.name if value.persistable and value.has_name else None
        if name and (variable := paddle.static.global_scope().find_var(name)):
            scope.var(name).get_tensor().set(np.array(variable.get_tensor()), place)
    with paddle.static.scope_guard(scope):
        paddle.static.Executor(place).run(program, feed, fetch_list)

"""Hooks `paddle.jit.to_static`, in both its modes, and `paddle.jit.load`.

Paddle's own programs are never changed, so `paddle.jit.save` writes what it always did.
"""

from pathlib import Path
from typing import Any

import paddle

from paddle_bridge import flags
from paddle_bridge.diagnostics import ledger
from paddle_bridge.frontend.interop import internals
from paddle_bridge.frontend.interop.internals import autograd, program_layer, sot
from paddle_bridge.frontend.interop.step_ends import end_step
from paddle_bridge.frontend.to_static.backward_errors import raising_the_original

NEEDS = (
    *internals.PIR,
    *(autograd, program_layer, sot, internals.program_layer_caches, internals.runnable_program),
)
LOSS = "to_static stays with Paddle"


def install() -> None:
    sot.eval_frame_skip_file_prefix((str(Path(flags.__file__).parent),))
    for name in autograd.names:
        autograd.wrap(name, raising_the_original)
    program_layer.override(run_impl)


def run_impl(layer: Any, inputs: list[Any], parameters: list[Any], attributes: Any) -> Any:
    """Replaces `PartialProgramLayer.run_impl`, with a cached runner for each mode and settings."""
    settings, stock = flags.current(), program_layer.run_impl
    if not settings.enabled:
        return stock(layer, inputs, parameters, attributes)
    differentiate = (
        layer.training
        and paddle.is_grad_enabled()
        and not all(tensor.stop_gradient for tensor in (*parameters, *inputs))
    )
    key = (settings, layer.training, differentiate)
    runners = vars(layer).setdefault("_bridge_runners", {})
    if key not in runners:
        from paddle_bridge.frontend.to_static.runners import runner_for

        runners[key] = runner_for(layer, differentiate, stock, settings)
    if not ledger.is_on:
        return runners[key](layer, inputs, parameters, attributes)
    with ledger.span(ledger.Share.PYTHON):  # which gives its line to ops that have none
        outputs = runners[key](layer, inputs, parameters, attributes)
    end_step("to_static")
    return outputs

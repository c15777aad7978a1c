"""Uses up, unseen, messages that Paddle logs once in a process and that the bridge would set off.

The log is quiet only while a dummy program provokes them, so no message of the user's is lost.
"""

import functools

import paddle

from paddle_bridge.frontend.interop import glog
from paddle_bridge.frontend.interop.internals import core, pir, pir_control, pir_executor, pir_ops
from paddle_bridge.frontend.interop.process_state import AS_PIR, IN_ORDER, holding_flags

from .program import editing


@functools.cache
def spend_interpreter_notices() -> None:
    """Spends "running by trace mode", which programs with and without feeds each log once."""
    place, scope = core.Place(), core.Scope()
    place.set_place(paddle.CPUPlace())
    with glog.logging_from(glog.WARNING), holding_flags(AS_PIR | IN_ORDER):
        with editing(program := pir.Program()):
            choice = pir_control.build_if_op(pir_ops.full([1], 1, core.DataType.BOOL, place))
            for branch in (choice.true_block(), choice.false_block()):  # these have no feeds
                with branch:
                    pir_control.cf_yield([])
        plan = pir_executor.Plan([pir_executor.Job("default")], {"default": program})
        pir_executor.StandaloneExecutor(place, plan, scope).run([], False)


@functools.cache
def spend_out_warning() -> None:
    """Spends "not support input out tensor", which Paddle's own functions log when traced."""
    with glog.logging_from(glog.ERROR), editing(pir.Program()):
        pir_ops.sqrt(pir_ops.full([1], 1, core.DataType.FLOAT32, core.Place()), out=None)

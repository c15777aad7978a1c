"""The hook on `paddle.jit.to_static`, in both its modes, and on `paddle.jit.load`.

Paddle's own programs are never changed, so `paddle.jit.save` writes what it always did.
"""

import functools
from pathlib import Path
from typing import Any

import paddle
from paddle.base import core
from paddle.jit.dy2static.pir_partial_program import PartialProgramLayer

from ... import flags
from ..to_static import tape


def install() -> None:
    core.eval_frame_skip_file_prefix((str(Path(flags.__file__).parent),))  # for SOT
    tape.install()
    stock = PartialProgramLayer.run_impl

    @functools.wraps(stock)
    def run_impl(layer: Any, inputs: list[Any], parameters: list[Any], attributes: Any) -> Any:
        settings = flags.current()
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
            from ..to_static.runners import runner_for  # loads the compiler, which takes a moment

            in_sot = any(in_sot for *_, in_sot in layer._prog_attrs_map_cache)
            runners[key] = runner_for(layer, differentiate, in_sot, stock)
        return runners[key](layer, inputs, parameters, attributes)

    PartialProgramLayer.run_impl = staticmethod(run_impl)

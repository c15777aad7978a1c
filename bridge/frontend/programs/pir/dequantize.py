"""Stands in for PIR's `dequantize_linear`, which Paddle wrongly runs with the quantising kernel."""

from __future__ import annotations

from typing import Any

from paddle_bridge.frontend.interop.internals import core, pir_ops

OP = "pd_op.dequantize_linear"


def build_stand_in(op: Any, mapping: Any) -> list[Any]:
    """Appends ops that compute the results of `op` from the copies of its operands."""
    sources = op.operands_source()
    operands: list[Any] = [mapping.look_up(v) if v.initialized() else None for v in sources]
    (x, scale, _, accum, state), attrs = operands, op.attrs()
    if attrs["only_observer"]:
        y = pir_ops.assign(x)
    else:
        x, factor = pir_ops.cast(x, scale.dtype), scale
        if (axis := attrs["quant_axis"]) >= 0:  # two bits have a range of 1, so this only scales
            x = pir_ops.fake_channel_wise_dequantize_max_abs(x, [scale], [2], axis, 1)
            factor = pir_ops.full([1], 1, scale.dtype, core.Place())
        y = pir_ops.fake_dequantize_max_abs(x, factor, attrs["qmax"])
    return [y, *(pir_ops.assign(scale if v is None else v) for v in (state, accum, scale))]

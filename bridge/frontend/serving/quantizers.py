"""Finds what is constant in a quantised model, whose ops still declare all that calibration did."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from paddle_bridge.frontend.interop.internals import core, pir, pir_analysis, pir_ops
from paddle_bridge.frontend.programs.pir.program import editing
from paddle_bridge.ir.weights import Weight

_QUANTIZER = re.compile(r"(pd_op\.)?(fake_|(de)?quantize_(linear|abs_max)|moving_average_abs_max)")


def with_default_attributes(description: Any) -> Any:
    """Gives the quantisers of a ProgramDesc the attributes that their release did not have yet.

    Paddle's translation to PIR refuses some that lack them, and gives others a zero.
    """
    for block in map(description.block, range(description.num_blocks())):
        for op in map(block.op, range(block.op_size())):
            if _QUANTIZER.match(op.type()):
                op.check_attrs()
    return description


def is_fixed_quantizer(op: Any) -> bool:
    """Says whether this is a quantiser in test mode, which writes only its first result."""
    return bool(_QUANTIZER.match(op.name()) and op.attrs().get("is_test"))


def drop_calibration(block: Any) -> None:
    """Disconnects the results in which quantisers keep their statistics.

    The readers of a scale that is not written get the parameter itself. A scale that is saved
    for nobody to read is not saved.
    """
    parameters = (op for op in block.ops if op.name() == "builtin.parameter")
    read = {op.str_attr("parameter_name") for op in parameters if not op.result(0).use_empty()}
    for op in [op for op in block.ops if _QUANTIZER.match(op.name())]:
        is_fixed = is_fixed_quantizer(op)
        for result in op.results()[1:]:
            for user in result.all_used_ops() if result.initialized() else ():
                is_sink = user.name() == "builtin.set_parameter"
                if is_sink and (is_fixed or user.str_attr("parameter_name") not in read):
                    user.get_parent_block().remove_op(user)
        for result, operand in pir_analysis.get_op_inplace_info(op).items() if is_fixed else ():
            if op.result(result).initialized() and op.operand_source(operand).initialized():
                op.result(result).replace_all_uses_with(op.operand_source(operand))


def declare_as_stored(program: Any, weights: Mapping[str, Weight]) -> None:
    """Gives each parameter that only quantisers read the type that it was stored with.

    Paddle saves int8 weights that it declares as float32, and scales of [1, n] declared as [n].
    """
    block = program.global_block()
    for op in [op for op in block.ops if op.name() == "builtin.parameter"]:
        parameter, weight = op.result(0), weights.get(op.str_attr("parameter_name"))
        if weight is None or parameter.use_empty() or not _is_only_quantized(parameter):
            continue
        dtype = getattr(core.DataType, weight.array.dtype.name.upper())
        with editing(program):
            pir.set_insertion_point(op)
            example = pir_ops.data(weight.name, list(weight.array.shape), dtype, core.Place())
        parameter.set_type(example.type())
        block.remove_op(example.get_defining_op())


def _is_only_quantized(value: Any) -> bool:
    return all(
        _is_only_quantized(user.result(0))
        if user.name() == "builtin.combine"
        else _QUANTIZER.match(user.name())
        for user in value.all_used_ops()
    )

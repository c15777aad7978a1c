"""Chooses how a program is run: whole by the engine, in parts, or by Paddle."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import paddle
from paddle.base.framework import _dygraph_guard
from paddle.pir import is_fake_value

from ...runtime.segment import CallDeclined
from ..compiler import Compiler, compiling
from ..engine_op import Tensor
from ..offload import offload
from ..pir import PirBlock
from ..process_state import IN_ORDER, hold_flags
from ..records import Block
from ..subprogram import judging
from ..translate import Declined, constants_of
from .function import Function
from .joint import Differentiated, reads_private_result
from .refusal import Refusal, report_once, require_plain_tensors

ENTRY_POINT = "to_static"

# Takes Paddle's `PartialProgramLayer`, inputs, parameters and attributes, like its `run_impl`.
Runner: TypeAlias = Callable[[Any, list[Tensor], list[Tensor], Any], list[Tensor]]


def runner_for(layer: Any, differentiate: bool, in_sot: bool, stock: Runner) -> Runner:
    """Forward and backward are planned together, unless some op has to stay with Paddle."""
    with compiling("a program"):
        try:
            require_plain_tensors()
            with contextlib.suppress(Declined, Refusal):
                return _Whole(layer.train_program if differentiate else layer.infer_program, stock)
            return _Rewritten(layer, in_sot, stock)
        except Refusal as reason:
            report_once(ENTRY_POINT, "the whole program", str(reason))
    return stock


class _Whole:
    """Does without Paddle's interpreter."""

    def __init__(self, runnable: Any, stock: Runner) -> None:
        inputs, outputs = runnable.x_values + runnable.param_values, runnable.out_values
        if any(map(is_fake_value, inputs + outputs)):
            raise Refusal("an input or a result is not a tensor")
        source = Differentiated(
            runnable.program,
            inputs,
            outputs,
            seeds=_real(runnable.out_grad_values),
            gradients=_real(runnable.x_grad_values + runnable.param_grad_values),
            parameters=range(len(runnable.x_values), len(inputs)),
        )
        self._function, self._stock = Function(source, ENTRY_POINT), stock
        self._stop_gradients = runnable.out_stop_gradients

    def __call__(
        self, layer: Any, inputs: list[Tensor], parameters: list[Tensor], attributes: Any
    ) -> list[Tensor]:
        try:
            outputs = self._function([*inputs, *parameters])
        except CallDeclined as declined:
            with judging(declined.reason):
                return self._stock(layer, inputs, parameters, attributes)
        if not layer.training and paddle.is_grad_enabled():  # Paddle's are leaves of the tape
            for output, stop_gradient in zip(outputs, self._stop_gradients, strict=True):
                output.stop_gradient = stop_gradient
        return outputs


def _real(values: Sequence[Any]) -> list[Any | None]:
    return [None if is_fake_value(value) else value for value in values]


class _Rewritten:
    """Paddle's interpreter runs private copies of the two programs, with engine ops in them."""

    def __init__(self, layer: Any, in_sot: bool, stock: Runner) -> None:
        self._stock, self._twin = stock, copy.copy(layer)
        for name, member in vars(type(layer)).items():
            if isinstance(member, functools.cached_property) and name != "origin_runnable_program":
                vars(self._twin).pop(name, None)
        vars(self._twin).update(_scope_cache={}, _prog_attrs_map_cache={}, _bridge_runners={})
        runnable = self._twin.program
        forward = PirBlock(runnable.forward_program, with_bodies=True)
        blocks: list[Block] = [forward]
        if layer.training:
            _repeat_constants(runnable, forward)
            backward = PirBlock(runnable.backward_program, with_bodies=True)
            blocks.append(_sparing_private_readers(backward))
        self._segments = [s for block in blocks for s in offload(block, Compiler(ENTRY_POINT))]
        hold_flags(IN_ORDER)  # for good, as backward runs later and out of our sight
        self._attributes = self._twin._prepare_attributes(in_sot)

    def __call__(
        self, layer: Any, inputs: list[Tensor], parameters: list[Tensor], attributes: Any
    ) -> list[Tensor]:
        if not self._segments:
            return self._stock(layer, inputs, parameters, attributes)
        return self._stock(self._twin, inputs, parameters, self._attributes)


def _repeat_constants(runnable: Any, forward: PirBlock) -> None:
    """Paddle saves even axes and window sizes as tensors, which translators could not read."""
    constants = constants_of(record for record in forward.records if not record.obstacle)
    backward = runnable.backward_program
    named = runnable._get_name_value_map_from_program(runnable.forward_program)
    with _dygraph_guard(None), paddle.pir.core.program_guard(backward):
        for name, saved in backward.global_block().kwargs().items():
            if (
                name in named
                and forward.variable(named[name]) in constants
                and not saved.use_empty()
            ):
                paddle.pir.set_insertion_point(backward.global_block().ops[0])
                maker = named[name].get_defining_op()
                attrs = maker.attrs()
                arguments = [attrs[n] for n in ("shape", "value", "dtype", "place") if n in attrs]
                make = getattr(paddle._C_ops, maker.name().removeprefix("pd_op."))
                saved.replace_all_uses_with(make(*arguments))


def _sparing_private_readers(block: Block) -> Block:
    """Paddle runs an op whose private result leaves the forward program, and so its reader."""

    def spared(read: Callable[[], Block]) -> Callable[[], Block]:
        return lambda: _sparing_private_readers(read())

    for record in block.records:
        record.bodies = list(map(spared, record.bodies))
        if reads_private_result(record):
            record.obstacle = "it reads what Paddle's own forward op has saved"
    return block

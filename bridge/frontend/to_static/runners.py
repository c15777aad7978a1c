"""Chooses how a program is run: whole by the engine, in parts, or by Paddle."""

from __future__ import annotations

import contextlib
import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import paddle

from paddle_bridge.diagnostics.entries import PROGRAMS, Fallback, ProgramEntry
from paddle_bridge.errors import Declined
from paddle_bridge.flags import Settings
from paddle_bridge.frontend.interop import freezing
from paddle_bridge.frontend.interop.compiling import compiling
from paddle_bridge.frontend.interop.engine_op import Tensor
from paddle_bridge.frontend.interop.internals import (
    c_ops,
    flag_table,
    pir,
    program_layer,
    program_layer_caches,
    runnable_program,
)
from paddle_bridge.frontend.interop.process_state import IN_ORDER, hold_flags
from paddle_bridge.frontend.programs.offload import offload
from paddle_bridge.frontend.programs.pir.block import PirBlock
from paddle_bridge.frontend.programs.pir.notices import spend_interpreter_notices
from paddle_bridge.frontend.programs.pir.program import editing
from paddle_bridge.partition.translate import constants_of
from paddle_bridge.runtime.compiler import Compiler
from paddle_bridge.runtime.segment import deferring_to_paddle

from .function import Function
from .joint import Differentiated, reads_private_result

ENTRY_POINT = "to_static"

# A runner has the signature of Paddle's `PartialProgramLayer.run_impl`.
Runner: TypeAlias = Callable[[Any, list[Tensor], list[Tensor], Any], list[Tensor]]


def runner_for(layer: Any, differentiate: bool, stock: Runner, settings: Settings) -> Runner:
    """Compiles forward and backward together, unless some op has to stay with Paddle."""
    if flag_table.global_flags()["FLAGS_use_onednn"]:
        _report_once("FLAGS_use_onednn gives tensors a private layout")
        return stock
    with compiling("a program", settings):
        with contextlib.suppress(Declined):
            runnable = layer.train_program if differentiate else layer.infer_program
            return _Whole(runnable, stock, settings)
        return _Rewritten(layer, stock, settings)
    return stock


@functools.cache
def _report_once(reason: str) -> None:
    PROGRAMS.append(ProgramEntry(ENTRY_POINT, fallbacks=[Fallback("the whole program", reason)]))


class _Whole:
    """Runs the whole program in the engine, without Paddle's interpreter."""

    def __init__(self, runnable: Any, stock: Runner, settings: Settings) -> None:
        inputs, outputs = runnable.x_values + runnable.param_values, runnable.out_values
        if any(map(pir.is_fake_value, inputs + outputs)):
            raise Declined("an input or a result is not a tensor")
        source = Differentiated(
            runnable.program,
            inputs,
            outputs,
            cotangents=_real(runnable.out_grad_values),
            gradients=_real(runnable.x_grad_values + runnable.param_grad_values),
            parameters=range(len(runnable.x_values), len(inputs)),
        )
        self._function = Function(source, Compiler(ENTRY_POINT, settings))
        self._stock, self._is_strict = stock, settings.strict
        self._stop_gradients = runnable.out_stop_gradients

    def __call__(
        self, layer: Any, inputs: list[Tensor], parameters: list[Tensor], attributes: Any
    ) -> list[Tensor]:
        try:
            outputs = self._function([*inputs, *parameters])
        except Declined as declined:
            with deferring_to_paddle(declined.reason, self._is_strict):
                return self._stock(layer, inputs, parameters, attributes)
        if not layer.training and paddle.is_grad_enabled():  # Paddle's outputs are tape leaves
            for output, stop_gradient in zip(outputs, self._stop_gradients, strict=True):
                output.stop_gradient = stop_gradient
        return outputs


def _real(values: Sequence[Any]) -> list[Any | None]:
    return [None if pir.is_fake_value(value) else value for value in values]


class _Rewritten:
    """Runs private copies of the forward and backward programs, with engine ops, in Paddle."""

    def __init__(self, layer: Any, stock: Runner, settings: Settings) -> None:
        self._stock, self._twin, self._settings = stock, copy.copy(layer), settings
        for name, member in vars(type(layer)).items():
            if isinstance(member, functools.cached_property) and name != "origin_runnable_program":
                vars(self._twin).pop(name, None)
        vars(self._twin).update({name: {} for name in program_layer_caches.names.values()})
        vars(self._twin).pop("_bridge_runners", None)  # which would make a cycle
        runnable = self._twin.program
        forward = PirBlock(runnable.forward_program)
        blocks = [forward]
        if layer.training:
            _repeat_constants(runnable, forward)
            blocks.append(_BackwardBlock(runnable.backward_program))
        offloaded = (offload(block, Compiler(ENTRY_POINT, settings)) for block in blocks)
        self._segments = [segment for each in offloaded for segment in each.segments.values()]
        spend_interpreter_notices()
        hold_flags(IN_ORDER)  # for good, as backward runs later and out of our sight
        in_sot = any(in_sot for *_, in_sot in program_layer_caches.prog_attrs_map_cache(layer))
        self._attributes = program_layer.prepare_attributes(self._twin, in_sot)

    def __call__(
        self, layer: Any, inputs: list[Tensor], parameters: list[Tensor], attributes: Any
    ) -> list[Tensor]:
        if not self._segments:
            return self._stock(layer, inputs, parameters, attributes)
        freezing.watch(parameters, self._settings)
        return self._stock(self._twin, inputs, parameters, self._attributes)


def _repeat_constants(runnable: Any, forward: PirBlock) -> None:
    """Copies the forward program's constants into the backward program.

    Paddle saves even axes and window sizes as tensors, which translators could not read.
    """
    constants = constants_of(record for record in forward.records if not record.unsupported_reason)
    backward = runnable.backward_program
    named = runnable_program.get_name_value_map_from_program(runnable.forward_program)
    with editing(backward):
        for name, saved in backward.global_block().kwargs().items():
            if (
                name in named
                and forward.variable(named[name]) in constants
                and not saved.use_empty()
            ):
                pir.set_insertion_point(backward.global_block().ops[0])
                maker = named[name].get_defining_op()
                attrs = maker.attrs()
                arguments = [attrs[n] for n in ("shape", "value", "dtype", "place") if n in attrs]
                make = getattr(c_ops, maker.name().removeprefix("pd_op."))
                saved.replace_all_uses_with(make(*arguments))


class _BackwardBlock(PirBlock):
    """A backward block leaves the ops that read private results to Paddle.

    Paddle runs any op whose private result leaves the forward program, so it has to run the reader
    too.
    """

    def __init__(self, program: Any, body: Any = None, outer: PirBlock | None = None) -> None:
        super().__init__(program, body, outer)
        for record in filter(reads_private_result, self.records):
            record.unsupported_reason = "it reads what Paddle's own forward op has saved"

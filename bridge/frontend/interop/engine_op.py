"""Registers the bridge's custom ops with Paddle, and runs segments on Paddle's tensors."""

import functools
import importlib
import weakref
from collections.abc import Callable, Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple, TypeAlias

from paddle_bridge.runtime.segment import Segment
from paddle_bridge.runtime.source import InputSpec

from .freezing import Freezer
from .internals import c_ops, core

Tensor: TypeAlias = Any
Gradients: TypeAlias = list[Tensor | None]


class Attributes(NamedTuple):
    segment: int
    shapes: list[int]
    dtypes: list[int]


_ENGINE_OP = "bridge_engine"

_callers: weakref.WeakKeyDictionary[Segment, tuple[Any, Freezer | None]] = (
    weakref.WeakKeyDictionary()
)
_handles: weakref.WeakKeyDictionary[Segment, int] = weakref.WeakKeyDictionary()


@functools.cache
def _extension() -> ModuleType:
    return importlib.import_module("paddle_bridge._engine_op")


def snapshot(program: Any) -> bytes:
    """Returns a fingerprint that changes whenever the program does."""
    state: bytes = _extension().snapshot(program)
    return state


def clear_gradient(gradient: Tensor, clear: Callable[[], None]) -> None:
    """Has the effect of `clear`, which zeroes the gradient, but frees its memory if it can."""
    _extension().clear_gradient(gradient, clear)


def _caller(segment: Segment) -> Any:
    if segment not in _callers:
        freezer = Freezer.of(segment)
        caller = _extension().Caller(segment.dispatcher.capsule(), freezer and freezer.native)
        _callers[segment] = caller, freezer
    return _callers[segment][0]


def handle(segment: Segment) -> int:
    """Returns the number by which an engine op names the segment, in this process."""
    if segment not in _handles:
        _handles[segment] = _caller(segment).attach()
    return _handles[segment]


def relink(op: Any, handles: Mapping[int, int]) -> None:
    """Gives a PIR op the new handle of its segment, if it is an engine op."""
    if op.name().startswith(f"custom_op.{_ENGINE_OP}"):
        op.set_int_attr("segment", handles[op.int_attr("segment")])


def _register(define: Callable[..., None], name: str, *details: object) -> str:
    define(name, *details)
    core.load_op_meta_info_and_register_op(str(_extension().__file__))
    _extension().mark_registered(name)
    return name


@functools.cache
def op_type(outputs: int, has_state: bool) -> str:
    """Returns the name of the engine op with this signature, registering it on first use."""
    name = f"{_ENGINE_OP}_{outputs}{'_stateful' if has_state else ''}"
    return _register(_extension().define_engine_op, name, outputs, has_state)


@functools.cache
def _autograd_op_type(outputs: int) -> str:
    return _register(_extension().define_autograd_op, f"bridge_autograd_{outputs}", outputs)


def attributes(segment: Segment, outputs: Sequence[InputSpec]) -> Attributes:
    """Returns an engine op's attributes. Each shape is flattened as its rank, then its sizes."""
    shapes = [[-1 if size is None else size for size in spec.shape] for spec in outputs]
    return Attributes(
        segment=handle(segment),
        shapes=[number for shape in shapes for number in (len(shape), *shape)],
        dtypes=[int(getattr(core.DataType, spec.dtype.name.upper())) for spec in outputs],
    )


def run(segment: Segment, inputs: list[Tensor], state: Sequence[Tensor] = ()) -> list[Tensor]:
    """Runs a segment on dygraph tensors.

    If they are at fault, this raises ValueError and overwrites no state.
    """
    outputs: list[Tensor] = _caller(segment).run([*inputs, *state], len(inputs))
    return outputs


def on_tape(
    sources: list[Tensor], results: list[Tensor], backward: Callable[[Gradients], Gradients]
) -> list[Tensor]:
    """Returns the results, recorded on the autograd tape as functions of the sources.

    `backward` maps their cotangents to the sources' gradients.
    """
    name, held = _autograd_op_type(len(results)), _extension().holding(backward)
    outputs: list[Tensor] = c_ops.run_custom_op(name, sources, results, held)
    return outputs

"""Automatic capture: decides for each call of a layer whether the engine runs it, and how.

A layer that is not captured runs its own Python, and each sublayer it calls is offered in turn.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import paddle
from paddle.base import core, framework
from paddle.base.dygraph.base import in_to_static_mode
from paddle.jit.dy2static.program_translator import StaticFunction
from paddle.profiler.utils import in_profiler_mode

from ... import flags
from ...errors import BridgeError
from ...runtime.segment import Sizes
from ..compiler import compiling
from ..engine_op import Tensor
from ..translate import Declined
from . import tape
from .function import Function
from .generality import require_general
from .guards import Guards
from .nests import filled, hollowed
from .refusal import Refusal, report_once, require_plain_tensors
from .repeat import repeater
from .trace import Trace

ENTRY_POINT = "dygraph"

# Going through the engine costs about as much as this many ops or elements do in Paddle.
WORTHWHILE_OPS, WORTHWHILE_ELEMENTS = 12, 1 << 16
MAX_CAPTURES = 8  # kept for a layer; beyond that many traces, each must have earned its cost
CALLS_TO_EARN_A_TRACE = 20
# A layer that stays refused is not even looked at for some calls, twice as many each time.
SHORTEST_PAUSE, LONGEST_PAUSE = 16, 4096

_whole_call_is_eager = ContextVar("whole_call_is_eager", default=False)


class Call:
    """Calls with equal keys can share a trace, if their shapes fit it and its guards hold."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.hollow, self.tensors = hollowed((args, kwargs), paddle.Tensor)
        self.shapes = [tensor.shape for tensor in self.tensors]
        self.differentiated = paddle.is_grad_enabled()
        self.key: Hashable = (
            repr(self.hollow),
            tuple([(t.dtype, t.stop_gradient, t.ndim) for t in self.tensors]),
            (self.differentiated, paddle.get_default_dtype(), flags.current()),
        )


def _described(tensors: Sequence[Tensor]) -> list[tuple[Any, ...]]:
    return [(tensor.stop_gradient, tensor.dtype, tensor.shape) for tensor in tensors]


@dataclass
class Capture:
    """The outcome of a trace. It has no function if the layer was refused."""

    key: Hashable
    shapes: Sequence[Sizes]
    guards: Guards
    function: Function | None = None
    parameters: Sequence[Tensor] = ()
    hollow_result: Any = None

    def __post_init__(self) -> None:
        self._parameters_then = _described(self.parameters)

    def serves(self, call: Call) -> bool:
        return (
            self.key == call.key
            and all(map(_fits, call.shapes, self.shapes))
            and self.guards.hold()
            and _described(self.parameters) == self._parameters_then
        )


def _fits(shape: Sequence[int], pattern: Sizes) -> bool:
    """A size of 0 or 1 changes what ops mean, so it is never taken for just any size."""
    pairs = zip(shape, pattern, strict=True)
    return all(size > 1 if wanted is None else size == wanted for size, wanted in pairs)


def _widened(earlier: Sizes, shape: Sequence[int]) -> Sizes:
    pairs = zip(earlier, shape, strict=True)
    return tuple(size if size <= 1 or size == before else None for before, size in pairs)


class History:
    """Of one layer."""

    def __init__(self, layer: Any) -> None:
        self._name = f"{type(layer).__name__}.forward"
        self._captures: list[Capture] = []  # the newest first
        self._shapes: dict[Hashable, list[Sizes]] = {}  # all that each key has been seen with
        self._traces = self._hits = 0
        self._next_pause = SHORTEST_PAUSE
        self.pause: float = 0

    def run(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any], eager: Any) -> Any:
        try:
            _require_ordinary_mode()
            call = Call(args, kwargs)
            capture = self._find(call)
            if capture is None and not self._is_due(layer, call):
                return _without_capture(eager, args, kwargs)
            capture = capture or self._add(layer, call)
        except Refusal as refusal:
            self._report(refusal)
            self._rest()
            capture = None
        if not capture or not (function := capture.function):
            return eager(*args, **kwargs)
        inputs = [*call.tensors, *capture.parameters]
        repeat = repeater(layer, call.hollow, call.tensors, inputs, function, capture.guards)
        try:
            return filled(capture.hollow_result, function(inputs, repeat))
        except ValueError as error:
            objection = str(error)
        result = _without_capture(eager, args, kwargs)  # most likely raises, at the user's own line
        self._report(Refusal(f"the engine declined some inputs: {objection}"))
        return result

    def _find(self, call: Call) -> Capture | None:
        for capture in self._captures:
            if capture.serves(call):
                self._hits += 1
                if not capture.function:
                    self._rest()
                return capture
        return None

    def _is_due(self, layer: Any, call: Call) -> bool:
        """Training is sure to go on. Any other call may be the only one of its kind."""
        if len(self._shapes) > MAX_CAPTURES * CALLS_TO_EARN_A_TRACE:
            self._give_up("its arguments keep changing")
        if call.key in self._shapes:
            self._shapes[call.key] = list(map(_widened, self._shapes[call.key], call.shapes))
            return True
        self._shapes[call.key] = list(map(tuple, call.shapes))
        is_forward = call.differentiated and tape.current_pass.get() is None
        return not self._traces and is_forward and bool(layer.training)

    def _add(self, layer: Any, call: Call) -> Capture:
        if self._traces >= MAX_CAPTURES and self._hits < self._traces * CALLS_TO_EARN_A_TRACE:
            self._give_up("it kept invalidating its capture")
        self._traces += 1
        general, exact = self._shapes[call.key], list(map(tuple, call.shapes))
        capture = self._trace(layer, call, general)
        if capture.function is None and general != exact:
            capture = self._trace(layer, call, exact)
        self._captures[:] = [capture, *self._captures[: MAX_CAPTURES - 1]]
        return capture

    def _trace(self, layer: Any, call: Call, shapes: Sequence[Sizes]) -> Capture:
        guards = Guards()
        with compiling(self._name):
            try:
                trace = Trace(layer, call.hollow, call.tensors, shapes, guards)
                _require_worthwhile(trace, call)
                require_general(layer, call.hollow, call.tensors, shapes)
                function = Function(trace.source, ENTRY_POINT)
                return Capture(
                    call.key, shapes, guards, function, trace.parameters, trace.hollow_result
                )
            except Refusal as refusal:
                self._report(refusal)
            except Declined as declined:
                if flags.current().strict:
                    raise BridgeError(f"{self._name} cannot be offloaded: {declined}") from None
                reason = f"{declined.reason}, in {self._name}"
                report_once(ENTRY_POINT, declined.record.name, reason)
        return Capture(call.key, shapes, guards)

    def _rest(self) -> None:
        if not any(capture.function for capture in self._captures):
            self.pause = max(self.pause, self._next_pause)
            self._next_pause = min(2 * self._next_pause, LONGEST_PAUSE)

    def _give_up(self, reason: str) -> None:
        self.pause, self._captures, self._shapes = float("inf"), [], {}
        raise Refusal(reason)

    def _report(self, refusal: Refusal) -> None:
        report_once(ENTRY_POINT, self._name, str(refusal))


def _require_ordinary_mode() -> None:
    if tape.higher_order and paddle.is_grad_enabled():
        raise Refusal("the process differentiates gradients")
    if tape.packing:
        raise Refusal("saved_tensors_hooks are in force")
    if framework._dygraph_tracer()._amp_level != core.AmpLevel.O0:
        raise Refusal("auto_cast is in force")
    require_plain_tensors()


def _require_worthwhile(trace: Trace, call: Call) -> None:
    ops, elements = trace.work
    if ops / WORTHWHILE_OPS + elements / WORTHWHILE_ELEMENTS < 1 or any(
        0 in s for s in call.shapes
    ):
        raise Refusal("too little work to gain from the engine")


def _without_capture(eager: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The layer is captured whole at other times, so compiling its parts would be wasted."""
    token = _whole_call_is_eager.set(True)
    try:
        return eager(*args, **kwargs)
    finally:
        _whole_call_is_eager.reset(token)


def callable_for(
    layer: Any, eager: Callable[..., Any], histories: dict[int, History]
) -> Callable[..., Any]:
    """`eager` is Paddle's own `__call__`, bound to the layer."""
    if _whole_call_is_eager.get() or not _is_plain_call(layer):
        return eager
    if id(layer) not in histories:
        histories[id(layer)] = History(layer)
        weakref.finalize(layer, histories.pop, id(layer)).atexit = False
    return functools.partial(_call, histories[id(layer)], layer, eager)


def _call(history: History, layer: Any, eager: Any, /, *args: Any, **kwargs: Any) -> Any:
    return history.run(layer, args, kwargs, eager)


def _is_plain_call(layer: Any) -> bool:
    """Whether Paddle would only call `forward`, and that would only run its ops one by one."""
    return (
        framework.in_dygraph_mode()
        and not (in_to_static_mode() or in_profiler_mode() or _is_in_sot())
        and not (layer._forward_pre_hooks or layer._forward_post_hooks)
        and (layer._built or type(layer)._build_once is paddle.nn.Layer._build_once)
        and not isinstance(vars(layer).get("forward"), StaticFunction)
        and not isinstance(layer, paddle.jit.TranslatedLayer)
    )


def _is_in_sot() -> bool:
    callback = core.set_eval_frame(None)
    if callback is not None:
        core.set_eval_frame(callback)
    return callback is not None

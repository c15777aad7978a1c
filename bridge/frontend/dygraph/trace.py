"""Turns one call of a layer into a PIR program with its gradients."""

from __future__ import annotations

import contextlib
import math
import sys
import threading
import traceback
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import paddle
from paddle.autograd import ir_backward
from paddle.base.framework import _dygraph_guard
from paddle.pir import Value

from ...ir.dims import TYPICAL_SIZE
from ...runtime.segment import Sizes
from ..engine_op import Tensor
from ..process_state import BUILDING
from .guards import Guards
from .joint import Differentiated
from .nests import filled, hollowed
from .refusal import Refusal
from .sandbox import Sandbox

# In dygraph mode, their results share memory with their first operand. `assign` may be `detach`.
_VIEWS = {
    f"pd_op.{name}"
    for name in (
        *(
            "assign",
            "as_strided",
            "diagonal",
            "flatten",
            "index_select_strided",
            "reshape",
            "slice",
        ),
        *("squeeze", "strided_slice", "transpose", "unbind", "unsqueeze", "view_shape"),
    )
}


class Trace:
    """Raises Refusal. The program's inputs are the arguments' tensors, then `parameters`."""

    def __init__(
        self,
        layer: Any,
        hollow_arguments: Any,
        tensors: Sequence[Tensor],
        shapes: Sequence[Sizes],
        guards: Guards,
    ) -> None:
        self.parameters: list[Tensor] = []
        self._inputs: list[Any] = []
        self._differentiate = paddle.is_grad_enabled()
        program = paddle.static.Program()
        with _building_of(program):
            arguments = filled(hollow_arguments, list(map(self._input, tensors, shapes)))
            try:
                result = Sandbox(guards, self._parameter).call(layer, *arguments)
            except Exception as error:  # if the user is at fault, the eager call will say so
                raise Refusal(f"tracing it raised {type(error).__name__}") from error
            self.hollow_result, outputs = hollowed(result, Value)
            for output in outputs:
                output.stop_gradient |= not paddle.is_floating_point(output)
            if any(op.attrs().get("sparse") for op in program.global_block().ops):
                raise Refusal("it has a sparse gradient")
            self.work = _work(program)
            _check_separate(outputs, self._inputs, len(tensors))
            seeds, gradients = self._append_backward(outputs)
        parameters = range(len(tensors), len(self._inputs))
        self.source = Differentiated(program, self._inputs, outputs, seeds, gradients, parameters)

    def _input(self, tensor: Tensor, shape: Sizes) -> Any:
        if not tensor.is_dense():
            raise Refusal("it uses a tensor that is not dense")
        sizes = [-1 if size is None else size for size in shape]
        value = paddle.static.data(f"input{len(self._inputs)}", sizes, tensor.dtype)
        value.stop_gradient = tensor.stop_gradient or not self._differentiate
        self._inputs.append(value)
        return value

    def _parameter(self, tensor: Tensor) -> Any:
        self.parameters.append(tensor)
        return self._input(tensor, tuple(tensor.shape))

    def _append_backward(self, outputs: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        seeds = [None if out.stop_gradient else paddle.full_like(out, 1.0) for out in outputs]
        targets = [out for out in outputs if not out.stop_gradient]
        sources = [value for value in self._inputs if not value.stop_gradient]
        if not targets:
            return seeds, []
        found = iter(
            ir_backward.grad(
                targets, sources, [s for s in seeds if s is not None], allow_unused=True
            )
        )
        return seeds, [None if value.stop_gradient else next(found) for value in self._inputs]


@contextlib.contextmanager
def _building_of(program: Any) -> Iterator[None]:
    with (
        BUILDING,
        _without_call_stacks(),
        warnings.catch_warnings(),
        paddle.enable_grad(),
        _dygraph_guard(None),
        paddle.utils.unique_name.guard(),  # or parameters made later would get other names
        paddle.static.program_guard(program, paddle.static.Program()),
    ):
        warnings.filterwarnings("ignore", ".* pir graph mode")
        yield


@contextlib.contextmanager
def _without_call_stacks() -> Iterator[None]:
    """For each op Paddle extracts the stack, which keeps megabytes of its own source in memory."""
    stock, tracer = traceback.extract_stack, threading.get_ident()

    def extract_stack(f: Any = None, limit: int | None = None) -> traceback.StackSummary:
        return stock(f or sys._getframe(1), 0 if threading.get_ident() == tracer else limit)

    traceback.extract_stack = extract_stack
    try:
        yield
    finally:
        traceback.extract_stack = stock


def _work(program: Any) -> tuple[int, int]:
    """How many ops it has, and about how many elements its tensors have."""
    ops = program.global_block().ops
    values = (value for op in ops for value in op.results() if value.initialized())
    shapes = (value.shape for value in values if value.is_dense_tensor_type())
    return len(ops), sum(math.prod(TYPICAL_SIZE if n < 0 else n for n in s) for s in shapes)


def _check_separate(outputs: Sequence[Any], inputs: Sequence[Any], arguments: int) -> None:
    """The engine gives new tensors, and the tape sees each as a function of all the inputs."""
    storages = [_storage(value).hash() for value in (*outputs, *inputs)]
    if len(set(storages)) < len(storages):
        raise Refusal("a result shares its memory with an input or with another result")
    differentiable = [value for value in outputs if not value.stop_gradient]
    for output in differentiable if len(differentiable) > 1 else ():
        ancestors = _ancestors(output)
        if any(other.hash() in ancestors for other in differentiable):
            raise Refusal("one result is computed from another")
        if any(not x.stop_gradient and x.hash() not in ancestors for x in inputs[:arguments]):
            raise Refusal("its results come from different arguments")


def _storage(value: Any) -> Any:
    while (op := value.get_defining_op()).name() in _VIEWS:
        value = op.operand_source(0)
    return value


def _ancestors(value: Any) -> set[int]:
    found, pending = set(), [value]
    while pending:
        for operand in pending.pop().get_defining_op().operands_source():
            if operand.initialized() and operand.hash() not in found:
                found.add(operand.hash())
                pending.append(operand)
    return found

"""Finds a script's steps and losses, by wrapping the calls that all training makes."""

import atexit
import functools
import math
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .log import Log
from .programs import Programs

Function = Callable[..., Any]


def watch(paddle: Any, log: Log) -> None:
    _Watcher(paddle, log).install()
    log.write(omp_threads=int(os.environ.get("OMP_NUM_THREADS", "1")))
    atexit.register(log.finish)


class _Running(threading.local):
    def __init__(self) -> None:
        self.observers: set[Function] = set()


class _Watcher:
    """A loss is what a backward pass starts from, and a step ends with an optimizer's update.

    In a script that has no optimizer, each backward pass is a step.
    """

    def __init__(self, paddle: Any, log: Log) -> None:
        self._paddle, self._log = paddle, log
        self._optimizers: set[type] = set()
        self._unscaled: Any = None  # a static loss whose scaled form is about to be minimised
        self._programs, self._running = Programs(paddle, log), _Running()

    def install(self) -> None:
        paddle, static = self._paddle, self._paddle.static
        self._follow(paddle.Tensor, "backward", self._after_backward)
        self._follow(paddle.autograd, "backward", self._after_backward)
        self._follow(paddle, "grad", self._after_grad)
        self._follow(paddle.autograd, "grad", self._after_grad)
        self._follow(static, "append_backward", self._after_append_backward)
        self._follow(paddle.optimizer.Optimizer, "backward", self._after_optimizers_backward)
        self._follow(
            static.amp.decorator.OptimizerWithMixedPrecision,
            "backward",
            self._after_optimizers_backward,
        )
        self._follow(paddle.amp.AmpScaler, "scale", self._after_scale)
        # Several of Paddle's optimizers do not call the base class's `__init__`.
        paddle.optimizer.Optimizer.__new__ = staticmethod(self._new_optimizer)
        static.Executor.run = self._programs.watching(static.Executor.run)
        # SOT would try to translate the wrappers, if a `to_static` function calls one.
        paddle.core.eval_frame_skip_file_prefix((str(Path(__file__).parent),))

    def _follow(self, owner: Any, name: str, observer: Function) -> None:
        """Wraps a function so that the observer gets its arguments once it has returned.

        Only the outermost call counts: `recompute` nests backward passes, and optimizers nest too.
        """
        stock, set_eval_frame = getattr(owner, name), self._paddle.core.set_eval_frame

        @functools.wraps(stock)
        def call(*args: Any, **kwargs: Any) -> Any:
            if observer in (running := self._running.observers):
                return stock(*args, **kwargs)
            running.add(observer)
            try:
                result = stock(*args, **kwargs)
            finally:
                running.remove(observer)
            translator = set_eval_frame(None)  # SOT is not to see what the observer calls either
            try:
                observer(*args, **kwargs)
            finally:
                set_eval_frame(translator)
            return result

        setattr(owner, name, call)

    def _new_optimizer(self, kind: Any, /, *_: Any, **__: Any) -> Any:
        """Makes an optimizer. Its class is wrapped now, and so outside the bridge's own flush."""
        if kind not in self._optimizers:
            self._optimizers.add(kind)
            self._follow(kind, "step", self._after_update)
            self._follow(kind, "minimize", self._after_update)
        return object.__new__(kind)

    def _after_backward(self, tensors: Any, *_: Any, **__: Any) -> None:
        if not self._paddle.in_dynamic_mode():
            return
        for tensor in _listed(tensors):
            loss = tensor.detach()  # shares the memory, and not the graph
            if math.prod(loss.shape) != 1:
                loss = loss.astype("float32").mean()
            self._log.add_loss(functools.partial(_number, loss))
        if not self._optimizers:
            self._log.end_step(is_computed=False)

    def _after_grad(
        self,
        outputs: Any,
        inputs: Any,
        grad_outputs: Any = None,
        retain_graph: bool | None = None,
        create_graph: bool = False,
        *_: Any,
        **__: Any,
    ) -> None:
        """Takes a scalar for a loss, unless its gradient is only a term of another loss."""
        if not create_graph and all(math.prod(each.shape) == 1 for each in _listed(outputs)):
            self._after_backward(outputs)

    def _after_scale(self, _scaler: Any, var: Any) -> None:
        """Notes the loss itself, as its scale may change. On a CPU, dygraph scales nothing."""
        if not self._paddle.in_dynamic_mode():
            self._unscaled = var

    def _after_append_backward(self, loss: Any, *_: Any, **__: Any) -> None:
        if not self._paddle.in_dynamic_mode():
            self._programs.add_loss(loss if self._unscaled is None else self._unscaled)
            self._unscaled = None

    def _after_optimizers_backward(self, _optimizer: Any, loss: Any, *_: Any, **__: Any) -> None:
        self._after_append_backward(loss)

    def _after_update(self, optimizer: Any, *_: Any, **__: Any) -> None:
        if not self._paddle.in_dynamic_mode():
            return
        if not self._log.steps:
            groups = getattr(optimizer, "_parameter_list", None) or ()
            tensors = (x for g in groups for x in (g["params"] if isinstance(g, dict) else [g]))
            self._log.write(has_halves=any("float16" in str(x.dtype) for x in tensors))
        self._log.end_step(is_computed=True)


def _listed(tensors: Any) -> list[Any]:
    return list(tensors) if isinstance(tensors, list | tuple) else [tensors]


def _number(scalar: Any) -> float:
    return float(scalar.item().real)

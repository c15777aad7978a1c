"""What Paddle's tape does not tell a backward function: what kind of pass is running."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from paddle.base import core

from ... import flags

Tensor: TypeAlias = Any
Seeded: TypeAlias = list[tuple[Tensor, Tensor]]  # tensors, each with its gradient


@dataclass
class Pass:
    create_graph: bool = False
    # The engine's gradients cannot be differentiated. When they have to be, a call gives zeros, and
    # leaves here a way to repeat it with Paddle's ops, from whose results another pass starts.
    deferred: list[Callable[[], Seeded]] = field(default_factory=list)
    error: BaseException | None = None  # Paddle would turn it into an OSError


current_pass: ContextVar[Pass | None] = ContextVar("current_pass", default=None)
higher_order = False  # whether this process has asked for gradients that it can differentiate
packing = False  # whether `saved_tensors_hooks` expect to see each tensor that an op saves


@contextlib.contextmanager
def _running(this: Pass) -> Iterator[Pass]:
    token = current_pass.set(this)
    try:
        yield this
    except Exception:
        if this.error:
            raise this.error from None
        raise
    finally:
        current_pass.reset(token)


@functools.cache
def install() -> None:
    eager = core.eager
    stock_backward, stock_grad = eager.run_backward, eager.run_partial_grad

    def run_backward(*args: Any) -> None:
        with _running(Pass()):
            stock_backward(*args)

    def run_partial_grad(
        outputs: Any,
        inputs: Any,
        seeds: Any,
        retain_graph: bool,
        create_graph: bool,
        only_inputs: bool,
        allow_unused: bool,
        *rest: Any,
    ) -> Any:
        global higher_order
        higher_order |= create_graph and flags.current().enabled
        options = (retain_graph, create_graph, only_inputs)
        with _running(Pass(create_graph)) as this:
            gradients = stock_grad(outputs, inputs, seeds, *options, allow_unused, *rest)
        if not (seeded := [pair for repeat in this.deferred for pair in repeat()]):
            return gradients
        outputs, seeds = map(list, zip(*seeded, strict=True))
        more = run_partial_grad(outputs, inputs, seeds, *options, True, *rest)
        return [a if b is None else a + b for a, b in zip(gradients, more, strict=True)]

    eager.run_backward, eager.run_partial_grad = run_backward, run_partial_grad
    eager.register_saved_tensors_hooks = _noting_packing(eager.register_saved_tensors_hooks, True)
    eager.reset_saved_tensors_hooks = _noting_packing(eager.reset_saved_tensors_hooks, False)


def _noting_packing(stock: Callable[..., None], afterwards: bool) -> Callable[..., None]:
    def noted(*hooks: Any) -> None:
        global packing
        stock(*hooks)
        packing = afterwards

    return noted

"""The hook on `paddle.static.Executor` for programs in the old IR."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import paddle
from paddle.base import executor as stock

from ...errors import warn_once
from .executor import hook_cache, offload_clone

if TYPE_CHECKING:
    from ..records import Block

_TRANSLATING = "FLAGS_enable_pir_in_executor"


def install() -> None:
    hook_cache("get_program_and_executor", "_get_cached_program_and_executor", _is_for_us)
    stock_add_ops = stock._add_feed_fetch_ops

    @functools.wraps(stock_add_ops)
    def add_feed_fetch_ops(*args: Any, **kwargs: Any) -> Any:
        clone = stock_add_ops(*args, **kwargs)
        offload_clone(clone, _read)
        return clone

    stock._add_feed_fetch_ops = add_feed_fetch_ops


def _is_for_us(request: Any) -> bool:
    from ..old_ir.block import is_startup

    program = getattr(request.program, "_program", request.program)  # of a CompiledProgram
    if is_startup(program):
        return False
    if program._pipeline_opt or paddle.get_flags(_TRANSLATING)[_TRANSLATING]:
        warn_once(f"Paddle runs old-IR programs that are pipelined, or under {_TRANSLATING}")
        return False
    return True


def _read(program: Any) -> Block:
    from ..old_ir.block import OldBlock

    return OldBlock(program)

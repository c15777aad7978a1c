"""Hooks `paddle.static.Executor` for programs in PIR."""

from __future__ import annotations

import hashlib
import weakref
from typing import TYPE_CHECKING, Any

from paddle_bridge import flags
from paddle_bridge.frontend.interop import internals
from paddle_bridge.frontend.interop.internals import executor, pir, pir_cache, pir_cache_fields

from .executor_cache import hook_cache, offload_clone

if TYPE_CHECKING:
    from paddle_bridge.partition.records import Block

NEEDS = (*internals.PIR, executor, pir_cache, pir_cache_fields, internals.cache_request)
LOSS = "static programs stay with Paddle"

_digests: weakref.WeakKeyDictionary[Any, tuple[bytes, str]] = weakref.WeakKeyDictionary()


def install() -> None:
    hook_cache(pir_cache, pir_cache_fields, _is_for_us, _persistent_tensors)

    @executor.override
    def add_pir_fetch_ops(program: Any, *args: Any, **kwargs: Any) -> None:
        executor.add_pir_fetch_ops(program, *args, **kwargs)
        offload_clone(program, _read)

    @executor.override
    def cache_key(program: Any, scope: Any, feed: Any, fetches: Any) -> Any:
        if not flags.current().enabled or type(program) is not pir.Program:
            return executor.cache_key(program, scope, feed, fetches)
        call = executor.get_program_cache_key(feed, fetches)
        return f"{_digest(program)}{scope.raw_address()}{call}"


def _digest(program: Any) -> str:
    """Returns a hash of the program's text, cached until the program changes.

    Paddle prints the program on every run, which takes a sixth of a small model's step.
    """
    from paddle_bridge.frontend.interop.engine_op import snapshot

    state, known = snapshot(program), _digests.get(program)
    if known is None or known[0] != state:
        text = str(program).encode()
        known = _digests[program] = state, hashlib.sha256(text).hexdigest()
    return known[1]


def _is_for_us(program: Any) -> bool:
    # Startup programs stay with Paddle, so that seeded weights do not change.
    return not any(op.name() == "builtin.set_parameter" for op in program.global_block().ops)


def _persistent_tensors(program: Any) -> list[str]:
    values = (v for v in program.list_vars() if v.persistable and v.is_dense_tensor_type())
    return [value.name for value in values if value.has_name]


def _read(program: Any) -> Block:
    from paddle_bridge.frontend.programs.pir.block import PirBlock
    from paddle_bridge.frontend.programs.pir.notices import spend_interpreter_notices

    spend_interpreter_notices()
    return PirBlock(program)

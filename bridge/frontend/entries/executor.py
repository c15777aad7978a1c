"""The hook on `paddle.static.Executor`.

Paddle runs a private clone of the user's program, and caches it. The bridge rewrites that clone.
"""

from __future__ import annotations

import functools
import hashlib
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import paddle
from paddle.base import executor as stock

from ... import flags
from ..process_state import BUILDING, IN_ORDER, PLAIN_LAYOUTS, holding_flags

if TYPE_CHECKING:
    from ...runtime.segment import Segment
    from ..records import Block

_WHILE_OFFLOADED = PLAIN_LAYOUTS | IN_ORDER

_compiled: ContextVar[list[Segment] | None] = ContextVar("compiled", default=None)
_digests: weakref.WeakKeyDictionary[Any, tuple[bytes, str]] = weakref.WeakKeyDictionary()


class _RewriteFailed(Exception):
    """The clone may be half rewritten. The fault has been reported."""


class _Offloaded:
    """Stands in for Paddle's `_StandaloneExecutor`, and keeps the segments alive beside it."""

    def __init__(self, executor: Any, segments: list[Segment]) -> None:
        self.executor, self.segments = executor, segments

    def run(self, *args: Any, **kwargs: Any) -> Any:
        with holding_flags(_WHILE_OFFLOADED):
            return self.executor.run(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.executor, name)


def install() -> None:
    hook_cache(
        "get_pir_program_and_executor", "_get_cached_program_and_executor_pir_mode", _is_for_us
    )
    stock_add_fetch_ops = stock._add_pir_fetch_ops

    @functools.wraps(stock_add_fetch_ops)
    def add_fetch_ops(program: Any, *args: Any, **kwargs: Any) -> None:
        stock_add_fetch_ops(program, *args, **kwargs)
        offload_clone(program, _read)

    stock._add_pir_fetch_ops = add_fetch_ops
    stock_cache_key = stock._get_strong_program_cache_key_for_new_exe

    @functools.wraps(stock_cache_key)
    def cache_key(program: Any, scope: Any, feed: Any, fetches: Any) -> Any:
        if not flags.current().enabled or type(program) is not paddle.pir.Program:
            return stock_cache_key(program, scope, feed, fetches)
        return (
            f"{_digest(program)}{scope.raw_address()}{stock._get_program_cache_key(feed, fetches)}"
        )

    stock._get_strong_program_cache_key_for_new_exe = cache_key


def _digest(program: Any) -> str:
    """Of its text. Paddle prints that on every run, which is a sixth of a small model's step."""
    from ..engine_op import snapshot

    state, known = snapshot(program), _digests.get(program)
    if known is None or known[0] != state:
        text = str(program).encode()
        known = _digests[program] = state, hashlib.sha256(text).hexdigest()
    return known[1]


def hook_cache(method: str, cached_method: str, is_for_us: Callable[[Any], bool]) -> None:
    """Paddle's cache has, for each IR, a `method` that looks up and a `_method` that builds."""
    cache = stock._ExecutorCache
    stock_lookup, stock_build = getattr(cache, method), getattr(cache, f"_{method}")

    @functools.wraps(stock_lookup)
    def lookup(self: Any, *args: Any, **kwargs: Any) -> Any:
        settings = flags.current()
        if not settings.enabled:
            return stock_lookup(self, *args, **kwargs)
        request = cache._CachedData(*args, **kwargs)
        request.key, request.offload = hash((request.key, settings)), True
        return getattr(self, cached_method)(request)

    @functools.wraps(stock_build)
    def build(self: Any, request: Any) -> Any:
        with BUILDING:  # Paddle's own steps move the insertion point too
            return build_for_us(self, request)

    def build_for_us(self: Any, request: Any) -> Any:
        if not hasattr(request, "offload") or not _is_local(request) or not is_for_us(request):
            return stock_build(self, request)
        segments: list[Segment] = []
        token = _compiled.set(segments)
        try:
            with holding_flags(_WHILE_OFFLOADED):
                program, executor, *rest = stock_build(self, request)
            if segments:
                return program, _Offloaded(executor, segments), *rest
        except _RewriteFailed:
            pass
        finally:
            _compiled.reset(token)
        return stock_build(self, request)

    setattr(cache, method, lookup)
    setattr(cache, f"_{method}", build)


def _is_local(request: Any) -> bool:
    place = paddle.base.core.Place()
    place.set_place(request.place)
    return request.plan is None and bool(place.is_cpu_place())


def _is_for_us(request: Any) -> bool:
    """Startup programs stay with Paddle, so that seeded weights do not change."""
    ops = request.program.global_block().ops
    return not any(op.name() == "builtin.set_parameter" for op in ops)


def _read(program: Any) -> Block:
    from ..pir import PirBlock

    return PirBlock(program, with_bodies=True)


def offload_clone(program: Any, read: Callable[[Any], Block]) -> None:
    """Rewrites `program`, if Paddle has made it for a request that is for us."""
    if (segments := _compiled.get()) is None:
        return
    from ..compiler import Compiler, compiling  # these load the compiler, which takes a moment
    from ..offload import offload

    with compiling("a program"):
        segments += offload(read(program), Compiler("Executor.run"))
        return
    raise _RewriteFailed

"""Dropout outside any capture, with the masks that a capture would draw.

Whether a call is captured must not decide its masks: `recompute`, and any code that restores the
generator, counts on drawing the same ones twice.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import paddle
from paddle import _C_ops

from ... import flags, ir
from ...ir import DType, Graph
from ...ir.dims import Symbol
from ...ops.dropout import random_bits
from ...runtime.segment import InputSpec, Segment, Source
from .. import engine_op
from ..compiler import Compiler
from ..engine_op import Tensor
from ..offload import is_denied

_DTYPES = (paddle.float32, paddle.float64)
_MAX_RANK = 7  # Paddle's limit, less the two sizes that go before the shape
_given_keys: ContextVar[list[Tensor] | None] = ContextVar("given_keys", default=None)


@functools.cache
def _mask_maker(settings: flags.Settings, rank: int, dtype: Any, takes_key: bool) -> Segment:
    """Gives the mask, and zeros. Its input is empty: the threshold and the shape are its sizes."""
    threshold, *shape = (Symbol(f"s{axis}").dim for axis in range(1 + rank))
    with ir.tracing():
        sizes = ir.placeholder("sizes", DType.uint8, (0, threshold, *shape))
        key = ir.random_key()
        kept = random_bits(key, tuple(shape)).astype(DType.int64) >= threshold
        graph = Graph((sizes, key), (kept, ir.full(shape, 0, DType(dtype.name.lower()))))
    specs = [InputSpec(DType.uint8, (0, *[None] * (1 + rank)))]
    specs += [InputSpec(DType.int64, ())] * takes_key
    compiler = Compiler("dygraph")
    segment = compiler.segment(Source(lambda _: graph, specs, reads_private=True), graph)
    compiler.report((["dropout"], segment))
    return segment


def try_dropout(x: Tensor, p: float, mode: str) -> Tensor | None:
    """Paddle's ops apply the mask, so the result can be differentiated any number of times."""
    settings, keys, shape, dtype = flags.current(), _given_keys.get(), x.shape, x.dtype
    if dtype not in _DTYPES or not x.is_dense() or 0 in shape or len(shape) > _MAX_RANK:
        return None
    if settings.deny and is_denied("dropout", settings):
        return None
    sizes, gain = _sizes_and_gain(p, mode, *shape)
    inputs = [sizes, keys.pop(0)] if keys else [sizes]
    kept, zeros = engine_op.run(_mask_maker(settings, len(shape), dtype, len(inputs) > 1), inputs)
    return _C_ops.where(kept, x if gain == 1 else _C_ops.scale(x, gain, 0.0, True), zeros)


@functools.lru_cache
def _sizes_and_gain(p: float, mode: str, *shape: int) -> tuple[Tensor, float]:
    p = DType.float32.round(p)  # as a program holds it
    sizes = paddle.empty([0, round(p * 2**32), *shape], paddle.uint8)
    return sizes, 1 / (1 - p) if mode == "upscale_in_train" and p < 1 else 1


@contextlib.contextmanager
def drawing_from(keys: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """In place of Paddle's generator. Gives the list of keys that have not been used."""
    token = _given_keys.set(unused := list(keys))
    try:
        yield unused
    finally:
        _given_keys.reset(token)

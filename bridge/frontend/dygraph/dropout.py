"""Dropout outside any capture, with the masks that a capture would draw.

Whether a call is captured must not decide its masks: `recompute`, and any code that restores the
generator, counts on drawing the same ones twice.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator, Sequence
from contextvars import ContextVar

import paddle
from paddle import _C_ops

from ... import flags, ir
from ...ir import DType, Graph
from ...ir.dims import Symbol
from ...ops.dropout import random_bits
from ...runtime.segment import InputSpec, Segment
from .. import engine_op
from ..engine_op import Tensor
from ..offload import is_denied
from .compiler import Compiler

_given_keys: ContextVar[list[Tensor] | None] = ContextVar("given_keys", default=None)


@functools.cache
def _mask_maker(settings: flags.Settings, takes_key: bool) -> Segment:
    """Its input is empty. The count of elements and the threshold arrive as its sizes."""
    count, threshold = Symbol("count").dim, Symbol("threshold").dim
    with ir.tracing():
        sizes = ir.placeholder("sizes", DType.uint8, (0, count, threshold))
        key = ir.random_key()
        kept = random_bits(key, (count,)).astype(DType.int64) >= threshold
    graph, compiler = Graph((sizes, key), (kept,)), Compiler("dygraph")
    specs = [InputSpec(DType.uint8, (0, None, None)), InputSpec(DType.int64, ())][: 1 + takes_key]
    segment = compiler.general(lambda _: graph, specs, graph)
    compiler.report((["dropout"], segment))
    return segment


def try_dropout(x: Tensor, p: float, mode: str) -> Tensor | None:
    """Paddle's ops apply the mask, so the result can be differentiated any number of times."""
    settings, keys = flags.current(), _given_keys.get()
    if x.dtype not in (paddle.float32, paddle.float64) or not x.is_dense() or 0 in x.shape:
        return None
    if settings.deny and is_denied("dropout", settings):
        return None
    sizes = paddle.empty([0, math.prod(x.shape), round(p * 2**32)], paddle.uint8)
    inputs = [sizes, keys.pop(0)] if keys else [sizes]
    [kept] = engine_op.run(_mask_maker(settings, len(inputs) > 1), inputs)
    scaled = x * (1 / (1 - p)) if mode == "upscale_in_train" and p < 1 else x
    return _C_ops.where(_C_ops.reshape(kept, x.shape), scaled, paddle.zeros_like(x))


@contextlib.contextmanager
def drawing_from(keys: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    """In place of Paddle's generator. Gives the list of keys that have not been used."""
    token = _given_keys.set(unused := list(keys))
    try:
        yield unused
    finally:
        _given_keys.reset(token)

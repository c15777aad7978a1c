"""Registers the engine op's types with Paddle, and ties ops to their segments."""

import functools
import importlib
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

from paddle.base import core

from ..runtime.segment import InputSpec, Segment


class Attributes(NamedTuple):
    segment: int
    shapes: list[int]
    dtypes: list[int]


@functools.cache
def _extension() -> ModuleType:
    return importlib.import_module("paddle_bridge._engine_op")


@functools.cache
def op_type(outputs: int, has_state: bool) -> str:
    name = f"bridge_engine_{outputs}{'_stateful' if has_state else ''}"
    _extension().define(name, outputs, has_state)
    core.load_op_meta_info_and_register_op(str(_extension().__file__))
    return name


def attributes(segment: Segment, outputs: Sequence[InputSpec]) -> Attributes:
    shapes = [[-1 if size is None else size for size in spec.shape] for spec in outputs]
    return Attributes(
        segment=_extension().attach(segment.dispatcher.capsule(), segment.random_keys),
        shapes=[number for shape in shapes for number in (len(shape), *shape)],
        dtypes=[int(getattr(core.DataType, spec.dtype.name.upper())) for spec in outputs],
    )

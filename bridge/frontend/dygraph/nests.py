"""Nests of tuples, lists and dicts, such as a layer's arguments and results."""

from __future__ import annotations

import enum
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle.base import core

from .refusal import Refusal

_LISTS, _DICTS = (list, paddle.Size), (dict, OrderedDict)
_CONSTANTS = {
    *(type(None), type(...), bool, int, float, complex, str, bytes, range),
    *(core.DataType, core.VarDesc.VarType, np.bool_, np.int32, np.int64, np.float32, np.float64),
}


def is_constant(value: object) -> bool:
    """Whether it cannot change, and holds nothing that can."""
    kind = type(value)
    return kind in _CONSTANTS or issubclass(kind, enum.Enum | np.dtype)


def mapped(
    nest: Any, convert: Callable[[Any], Any], on_copy: Callable[[Any], None] = lambda _: None
) -> Any:
    """With `convert` applied to all that is neither a container nor a constant.

    `on_copy` is shown each new list and dict.
    """
    kind = type(nest)
    if kind is slice:
        return slice(*mapped((nest.start, nest.stop, nest.step), convert))
    if kind is tuple:
        return tuple([mapped(item, convert, on_copy) for item in nest])
    if kind in _LISTS:
        copy = kind([mapped(item, convert, on_copy) for item in nest])
    elif kind in _DICTS and all(map(is_constant, nest)):
        copy = kind({key: mapped(item, convert, on_copy) for key, item in nest.items()})
    else:
        return nest if is_constant(nest) else convert(nest)
    on_copy(copy)
    return copy


def mutable_containers(nest: Any) -> Iterator[Any]:
    kind = type(nest)
    if kind in (tuple, *_LISTS, *_DICTS):
        yield from [nest] * (kind is not tuple)
        for item in nest.values() if kind in _DICTS else nest:
            yield from mutable_containers(item)


class Slot(NamedTuple):
    """Marks the place of a tensor."""

    number: int


def hollowed(nest: Any, kind: type) -> tuple[Any, list[Any]]:
    """With slots in place of its tensors, and those tensors, each only once."""
    tensors: dict[int, tuple[Slot, Any]] = {}

    def slot_of(leaf: Any) -> Slot:
        if not issubclass(type(leaf), kind):
            raise Refusal(f"it takes or returns a {leaf.__class__.__name__}")
        return tensors.setdefault(id(leaf), (Slot(len(tensors)), leaf))[0]

    return mapped(nest, slot_of), [tensor for _, tensor in tensors.values()]


def filled(hollow: Any, tensors: Sequence[Any]) -> Any:
    return mapped(hollow, lambda slot: tensors[slot.number])

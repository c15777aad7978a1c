"""Describes a recorded trace as plain data.

Its numbers (sizes, offsets and scalars) are in a separate list, and each item's `start` is the
index of its first.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from paddle_bridge.ir import DType

from .kernels import RECORDABLE, Kernel

SHAPE_ONLY = -1  # the `buffer` of a view that has a shape but no data

Item = TypeVar("Item")


class Buffer(NamedTuple):
    """A buffer is a tensor's memory. Its numbers are its shape, and then any capacity."""

    dtype: DType
    rank: int
    start: int
    is_input: bool
    is_updated: bool
    is_output: bool
    is_channels_last: bool
    growing_axis: int | None  # along which it is stored with room, as in `csrc/eager/appends.h`


class View(NamedTuple):
    """A view is an operand or a result. Its numbers are its shape, its offset, and any strides."""

    buffer: int
    dtype: str
    rank: int
    start: int
    is_contiguous: bool


class Attribute(NamedTuple):
    value: Any
    start: int
    is_type: bool  # its value names a type, which a string such as "int8" need not


class Call(NamedTuple):
    name: str
    kind: int  # the recorder's name for all calls like this one
    views: Sequence[View | None]  # the operands, then the results
    counts: Sequence[int]  # how many views each parameter has
    extras: Sequence[View]  # operands that the recorder has made, such as a random mask
    attributes: Sequence[Attribute]

    @property
    def kernel(self) -> Kernel:
        return RECORDABLE[self.name]

    @property
    def operand_count(self) -> int:
        return sum(self.counts[: len(self.kernel.operands)])

    def by_name(self, items: Sequence[Item]) -> tuple[dict[str, Any], dict[str, Any]]:
        """Groups an item for each view into the kernel's operands and its results."""
        kernel, remaining = self.kernel, iter(items)
        groups = (list(itertools.islice(remaining, count)) for count in self.counts)
        slots = [
            (group or None) if is_list else group[0]
            for group, is_list in zip(groups, kernel.is_list, strict=True)
        ]
        operands, results = slots[: len(kernel.operands)], slots[len(kernel.operands) :]
        return (
            dict(zip(kernel.operands, operands, strict=True)),
            dict(zip(kernel.results, results, strict=True)),
        )


class Trace(NamedTuple):
    buffers: Sequence[Buffer]
    calls: Sequence[Call]

    @staticmethod
    def described_by(buffers: Sequence[Any], calls: Sequence[Any]) -> Trace:
        """Reads the tuples of `csrc/eager/descriptions.cc`."""
        return Trace(
            [Buffer(DType(dtype), *rest) for dtype, *rest in buffers],
            [
                Call(
                    name,
                    kind,
                    [view and View(*view) for view in views],
                    counts,
                    [View(*view) for view in extras],
                    [Attribute(*attribute) for attribute in attributes],
                )
                for name, kind, views, counts, extras, attributes in calls
            ],
        )

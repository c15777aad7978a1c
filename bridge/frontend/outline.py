"""What the report says of a program's ops: where they came from, and how its parts connect."""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path

import paddle

from ..diagnostics.report import Part
from .records import Cluster, OpRecord, Role, Variable

_FRAME = re.compile(r'\s*File "(.*)", line (\d+)')
_FRAMEWORK = (f"{Path(paddle.__file__).parent}/", f"{Path(__file__).parents[1]}/")


def source_line(record: OpRecord) -> str | None:
    """The innermost frame that is the user's. Paddle lists each frame's place, then its code."""
    stack = record.attrs.get("op_callstack") or ()
    for place, code in reversed(list(itertools.pairwise([*stack, ""]))):
        if (frame := _FRAME.match(place)) and not frame[1].startswith(_FRAMEWORK):
            return f"{frame[1]}:{frame[2]}: {code.strip()}"
    return None


def parts_of(order: Sequence[OpRecord | Cluster]) -> list[Part]:
    parts: list[Part] = []
    writers: dict[Variable, int] = {}
    numbers = itertools.count()
    for item in order:
        ops = item.ops if isinstance(item, Cluster) else [item]
        if ops[0].role is not Role.COMPUTE:
            continue
        read = (variable.storage for op in ops for variable in op.reads)
        after = sorted({writers[storage] for storage in read if storage in writers})
        writers.update((variable.storage, len(parts)) for op in ops for variable in op.writes)
        if isinstance(item, Cluster):
            parts.append(Part(next(numbers), None, after))
        else:
            parts.append(Part(None, item.name, after))
    return parts

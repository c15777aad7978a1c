"""Checks data that was read from a file against type annotations."""

import json
from collections.abc import Sequence
from functools import cache
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints, is_typeddict

from .dims import Poly
from .dtypes import DType
from .graph import InvalidGraph

_LISTS = (tuple, list, Sequence)  # JSON has one form for them all
_WORDS: dict[object, str] = {
    **dict.fromkeys(_LISTS, "a list"),
    dict: "an object",
    bool: "a boolean",
    int: "an integer",
    float: "a number",
    str: "a string",
    NoneType: "null",
    Poly: "a symbolic size",
    DType: "an element type",
}

hints_of = cache(get_type_hints)


def damaged(where: str, problem: str) -> InvalidGraph:
    return InvalidGraph(f"the data is damaged ({where.lstrip('.'):.200} {problem})")


def conform(item: Any, hint: Any, where: str = "") -> None:
    """Raises InvalidGraph, naming the place, unless the item has the type throughout."""
    options = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
    if (hint := next((option for option in options if _is_a(item, option)), None)) is None:
        wanted = " or ".join(map(_described, options))
        raise damaged(where, f"must be {wanted}, not {json.dumps(item, default=repr):.40}")
    if is_typeddict(hint):
        for key, inner in hints_of(hint).items():
            if key not in item:
                raise damaged(f"{where}.{key}", "is missing")
            conform(item[key], inner, f"{where}.{key}")
    elif isinstance(item, tuple | list) and hint is not Any:
        entries = get_args(hint) or tuple(hints_of(hint).values())  # the latter: a named tuple's
        if get_origin(hint) in (list, Sequence) or entries[-1] is ...:
            entries = entries[:1] * len(item)
        if len(item) != len(entries):
            raise damaged(where, f"must have {len(entries)} entries, not {len(item)}")
        for i, entry in enumerate(item):
            conform(entry, entries[i], f"{where}[{i}]")


@cache
def _kind(hint: Any) -> Any:
    return dict if is_typeddict(hint) else get_origin(hint) or hint


def _is_a(item: object, hint: Any) -> bool:
    """Tests the outermost type only. Unlike in Python, a boolean is no number."""
    kind = _kind(hint)
    if kind is Any or kind is Literal:
        return kind is Any or item in get_args(hint)
    if kind is bool:  # Paddle gives some as 0 and 1
        return isinstance(item, int) and item in (0, 1)
    accepted = (int, float) if kind is float else (tuple, list) if kind in _LISTS else kind
    return isinstance(item, accepted) and not isinstance(item, bool)


def _described(hint: Any) -> str:
    return _WORDS.get(_kind(hint)) or f"a {hint.__name__}"

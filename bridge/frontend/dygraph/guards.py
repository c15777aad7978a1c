"""Everything that a trace has read of Python's state. The trace is valid while none has changed."""

from __future__ import annotations

import functools
import operator
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from .nests import is_constant

MISSING: Any = object()


def same(a: object, b: object) -> bool:
    if a is b or type(a) is not type(b):
        return a is b
    return is_constant(a) and repr(a) == repr(b)  # unlike `==`, this tells 0.0 from -0.0


class Contents:
    """Of a list or a dict, as they are now."""

    def __init__(self, container: list[Any] | dict[Any, Any]) -> None:
        self._container = container
        self._items = self._current()

    def _current(self) -> list[Any]:
        container = self._container
        return [*container, *container.values()] if isinstance(container, dict) else [*container]

    def unchanged(self) -> bool:
        now, then = self._current(), self._items
        return len(now) == len(then) and (
            all(map(operator.is_, now, then)) or all(map(same, now, then))
        )


class Guards:
    def __init__(self) -> None:
        self._reads: dict[tuple[int, str, str], tuple[Callable[[str, Any], Any], str, Any]] = {}
        self._contents: dict[int, Contents] = {}
        self._empty: list[Any] = []

    def item(self, mapping: Mapping[str, Any], key: str) -> Any:
        """The value, or MISSING."""
        return self._watch(mapping, "item", mapping.get, key)

    def assign(self, mapping: dict[str, Any], key: str, value: Any) -> None:
        mapping[key] = value
        self._reads[id(mapping), "item", key] = (mapping.get, key, value)

    def attribute(self, owner: object, name: str) -> Any:
        return self._watch(owner, "attribute", functools.partial(getattr, owner), name)

    def member(self, kind: type, name: str) -> Any:
        """As the class itself defines it."""
        return self._watch(kind, "member", vars(kind).get, name)

    def class_of(self, owner: object) -> Any:
        reference = weakref.ref(owner)  # a layer's guards must not keep it alive
        kind = type(owner)

        def current_class(*_: object) -> type:
            return kind if (alive := reference()) is None else type(alive)

        return self._watch(vars(owner), "class", current_class, "")

    def contents(self, container: list[Any] | dict[Any, Any]) -> None:
        if container:
            self._contents.setdefault(id(container), Contents(container))
        else:
            self._empty.append(container)

    def _watch(self, owner: object, how: str, get: Callable[[str, Any], Any], name: str) -> Any:
        return self._reads.setdefault((id(owner), how, name), (get, name, get(name, MISSING)))[2]

    def hold(self) -> bool:
        for get, name, then in self._reads.values():
            if (now := get(name, MISSING)) is not then and not same(now, then):
                return False
        return not any(self._empty) and all(map(Contents.unchanged, self._contents.values()))

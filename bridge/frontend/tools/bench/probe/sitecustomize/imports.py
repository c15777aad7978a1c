"""Waits for the script to import a module, as importing it sooner could change what it does."""

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any


def when_imported(
    name: str, after: Callable[[Any], object], before: Callable[[], object] = lambda: None
) -> None:
    """Calls `after` with the module as soon as it has been imported, which may be now."""
    if name in sys.modules:
        after(sys.modules[name])
    else:
        sys.meta_path.insert(0, _Finder(name, before, after))


def go_first() -> None:
    """Puts the waiting finders ahead of any that were added since, which would bypass them."""
    sys.meta_path.sort(key=lambda finder: not isinstance(finder, _Finder))


class _Finder:
    """Lets the other finders find one module, and wraps the running of its code."""

    def __init__(
        self, name: str, before: Callable[[], object], after: Callable[[Any], object]
    ) -> None:
        self._name, self._before, self._after, self._is_waiting = name, before, after, True

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name != self._name or not self._is_waiting:
            return None
        self._is_waiting = False
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_waiting = True
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_call_back(module: Any) -> None:
            self._before()
            execute(module)
            if self._is_waiting:
                self._is_waiting = False
                self._after(module)

        spec.loader.exec_module = execute_and_call_back  # type: ignore[method-assign]
        return spec

"""Reads FLAGS_use_bridge when Paddle is imported, and only then loads the bridge.

paddle_bridge.pth leads here. This runs with the flag off too, so it imports nothing new.
"""

import os
import sys

TYPE_CHECKING = False  # as in `typing`, which is slow to import
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.abc import Loader
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

# Paddle's own OMP_NUM_THREADS=1 is respelt so, which lets a child process tell it from a user's.
PADDLES_ONE = "01"
_LAUNCHERS = ("paddle.distributed.launch", "paddle.distributed.fleet.launch", "/fleetrun")


class Switch:
    """Lets the other finders find Paddle, and wraps the running of its `__init__`."""

    is_searching = is_hooking = False
    threads: "str | None" = None  # OMP_NUM_THREADS, before Paddle overwrote it

    def find_spec(
        self, name: str, path: "Sequence[str] | None" = None, target: object = None
    ) -> "ModuleSpec | None":
        if name != "paddle" or name in sys.modules or self.is_searching:
            return None
        self.is_searching = True  # the other finders may ask this one in their turn
        try:
            finders = (finder for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, (finder.find_spec(name, path) for finder in finders)), None)
        finally:
            self.is_searching = False
        if spec and spec.loader and spec.submodule_search_locations:
            spec.loader = _SwitchingLoader(spec.loader)  # type: ignore[assignment]
        return spec

    def run(self, loader: "Loader", paddle: "ModuleType") -> None:
        """Runs Paddle's `__init__`, with the bridge if that is wanted."""
        self.threads = os.getenv("OMP_NUM_THREADS")
        if _flag_is_on() or "paddle_bridge" in sys.modules:
            self.is_hooking = True
            from paddle_bridge.frontend.hooks.startup import hook_around

            hook_around(lambda: loader.exec_module(paddle))
            return
        loader.exec_module(paddle)
        is_launcher = any(word.endswith(_LAUNCHERS) for word in sys.orig_argv)
        if is_launcher and self.threads in (None, PADDLES_ONE):
            os.environ["OMP_NUM_THREADS"] = PADDLES_ONE  # a rank's script may set the flag


class _SwitchingLoader:
    """Stands in for Paddle's loader until it runs. That one may serve other modules too."""

    def __init__(self, loader: "Loader") -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> "Any":
        return getattr(self._loader, name)

    def exec_module(self, paddle: "ModuleType") -> None:
        if paddle.__spec__ and paddle.__spec__.loader is self:  # type: ignore[comparison-overlap]
            paddle.__loader__ = paddle.__spec__.loader = self._loader
        SWITCH.run(self._loader, paddle)


def _flag_is_on() -> bool:
    """Counts a bad value as on, so that the bridge reports it."""
    values = (os.getenv(name, "").strip() for name in ("FLAGS_use_bridge", "FLAGS_use_ngraph"))
    return next(filter(None, values), "0").lower() not in ("0", "false", "off")


SWITCH = Switch()

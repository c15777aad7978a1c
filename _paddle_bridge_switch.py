"""Reads FLAGS_use_bridge when Paddle is imported, and only then loads the bridge.

paddle_bridge.pth leads here. This runs with the flag off too, so it imports nothing new.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.abc import Loader
    from importlib.machinery import ModuleSpec
    from types import ModuleType

# Paddle's own OMP_NUM_THREADS=1 is respelt so, which lets a child process tell it from a user's.
PADDLES_ONE = "01"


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
            loader = spec.loader
            vars(loader)["exec_module"] = lambda module: self.run(loader, module)
        return spec

    def run(self, loader: "Loader", paddle: "ModuleType") -> None:
        del vars(loader)["exec_module"]
        self.threads = os.getenv("OMP_NUM_THREADS")
        values = (os.getenv(f"FLAGS_use_{name}", "").strip() for name in ("bridge", "ngraph"))
        is_off = next(filter(None, values), "0").lower() in ("0", "false", "off")
        if not is_off or "paddle_bridge" in sys.modules:
            self.is_hooking = True
            from paddle_bridge.frontend.hooks.startup import hook_around

            hook_around(lambda: loader.exec_module(paddle))
            return
        loader.exec_module(paddle)
        launchers = ("paddle.distributed.launch", "paddle.distributed.fleet.launch", "/fleetrun")
        is_launcher = any(word.endswith(launchers) for word in sys.orig_argv)
        if is_launcher and self.threads in (None, PADDLES_ONE):
            os.environ["OMP_NUM_THREADS"] = PADDLES_ONE  # a rank's script may set the flag


SWITCH = Switch()

"""Installs each hook that this Paddle allows. No failure here breaks `import paddle`."""

import atexit
import importlib

import paddle

from paddle_bridge import flags, native
from paddle_bridge.diagnostics.delivery import deliver
from paddle_bridge.errors import containing_faults, warn_once
from paddle_bridge.frontend.interop import internals

HOOKS = (
    *("kernels", "executor", "old_executor", "assignments"),
    *("predictor", "to_static", "eager", "gradients", "weight_only", "timing"),
)


def install() -> None:
    flags.current()  # a bad flag is the user's error, and is not to be contained
    _install("paddle_flags")
    atexit.register(lambda: deliver(flags.current()))
    if problem := native.incompatibility(paddle.version):
        warn_once(f"stock Paddle runs, because {problem}")
        return
    for name in HOOKS:
        _install(name)


def _install(name: str) -> None:
    with containing_faults(f"the {name} hook failed", "Paddle runs without it", strict=False):
        hook = importlib.import_module(f"{__package__}.{name}")
        if missing := internals.missing(hook.NEEDS):
            warn_once(f"{hook.LOSS}, because this Paddle lacks {', '.join(missing)}")
        else:
            hook.install()

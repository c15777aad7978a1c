"""Gives every run of a script the same random numbers. A seed that the script sets still wins."""

import functools
import os
import random
import sys
import traceback
from typing import Any

from .imports import when_imported


def fix(seed: int) -> None:
    """Seeds the global generators, and any that the script makes without a seed."""
    entropy = random.Random(seed)  # stands in for the operating system's
    stock_seed = random.Random.seed

    @functools.wraps(stock_seed)
    def seed_python(self: random.Random, a: Any = None, version: int = 2) -> None:
        is_ours = a is None and not _is_for_the_standard_library()
        stock_seed(self, entropy.getrandbits(64) if is_ours else a, version)

    def seed_numpy(module: Any) -> None:
        module.bit_generator.randbits = entropy.getrandbits
        module.seed(seed)

    def seed_forked_child() -> None:
        entropy.seed(entropy.getrandbits(64))
        random.seed(entropy.getrandbits(64))  # Python has just seeded it afresh

    random.Random.seed = seed_python  # type: ignore[method-assign]
    random.seed = seed_python.__get__(random.seed.__self__)  # type: ignore[attr-defined]
    random.seed(seed)
    when_imported("numpy.random", seed_numpy)
    when_imported("paddle", lambda paddle: paddle.seed(seed))
    os.register_at_fork(
        after_in_parent=lambda: entropy.getrandbits(1), after_in_child=seed_forked_child
    )


def _is_for_the_standard_library() -> bool:
    """Says whether the caller is a module such as `tempfile`, whose names must not be guessable."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    caller = next((name for name in modules if name not in (__name__, "random")), "")
    return caller.partition(".")[0] in sys.stdlib_module_names

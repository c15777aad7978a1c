"""Guards the state that Paddle keeps for the whole process, and that the bridge has to change."""

import contextlib
import os
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from paddle_bridge.runtime.building import BUILDING as BUILDING

from .internals import flag_table

# Paddle's own oneDNN ops would hand the engine tensors in a private layout.
PLAIN_LAYOUTS = {"FLAGS_use_onednn": False}
# A Predictor has PIR even in an old-IR process.
AS_PIR = {"FLAGS_enable_pir_in_executor": True}
# Running ops on the calling thread keeps one team of OpenMP threads, where each of the
# interpreter's workers would start its own. Running them in the program's order keeps the engine's
# random draws in their place among Paddle's.
IN_ORDER = {
    "FLAGS_enable_pir_in_executor_trace_run": True,
    "FLAGS_new_executor_sequential_run": True,
}

_flags_lock = threading.Lock()
_holders: Counter[str] = Counter()
_users_values: dict[str, Any] = {}  # of the flags that are overridden


def hold_flags(values: Mapping[str, Any]) -> None:
    """Sets Paddle's flags until they are released. All who hold a flag want the same value."""
    registry = flag_table.global_flags()
    with _flags_lock:
        for name, value in values.items():
            _holders[name] += 1
            if (current := registry[name]) != value:
                _users_values[name], registry[name] = current, value


@contextlib.contextmanager
def holding_flags(values: Mapping[str, Any]) -> Iterator[None]:
    """Sets Paddle's flags for a `with` block.

    Blocks may overlap in any order, and the last to end restores the user's value.
    """
    hold_flags(values)
    try:
        yield
    finally:
        with _flags_lock:
            for name in values:
                _holders[name] -= 1
                if not _holders[name] and name in _users_values:
                    flag_table.global_flags()[name] = _users_values.pop(name)


# A forked child must not inherit a lock that another thread holds. `before` hooks run in reverse.
for _lock in (_flags_lock, BUILDING):
    os.register_at_fork(
        before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
    )

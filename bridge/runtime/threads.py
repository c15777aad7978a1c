"""Decides how many threads the engine uses."""

import os

from _paddle_bridge_switch import PADDLES_ONE

from .limits import allowed_cores

# While OMP_NUM_THREADS is PADDLES_ONE, this variable has the user's value that it replaced.
_REPLACED = "PADDLE_BRIDGE_USERS_OMP_NUM_THREADS"

_users_count: int | None = None


def note_users_variable(value: str | None) -> None:
    """Takes `OMP_NUM_THREADS` as it was before Paddle, whose import may since have made it 1.

    A 1 that is Paddle's is respelt. Child processes then run Paddle's kernels on one thread as
    ever, and the engine on as many as here.
    """
    global _users_count
    value = (os.environ.get(_REPLACED) if value == PADDLES_ONE else value) or ""
    outermost = value.split(",")[0].strip()
    _users_count = int(outermost) if outermost.isdecimal() else None
    if _users_count != 1 and os.environ.get("OMP_NUM_THREADS") == "1":
        os.environ.update({"OMP_NUM_THREADS": PADDLES_ONE, _REPLACED: value})


def users_thread_count() -> int | None:
    """Returns the count that the user's own `OMP_NUM_THREADS` asks for, if any."""
    return _users_count


def thread_count(requested: int | None) -> int:
    """Returns the requested count, or else this process's share of the allowed cores.

    The result never exceeds the allowed cores.
    """
    cores = allowed_cores()
    return min(requested or max(1, cores // ranks_on_this_host()), cores)


def ranks_on_this_host() -> int:
    """Returns how many workers `paddle.distributed.launch` or `spawn` started on this host."""
    endpoints = os.environ.get("PADDLE_TRAINER_ENDPOINTS", "").split(",")
    own_host = os.environ.get("PADDLE_CURRENT_ENDPOINT", "").rpartition(":")[0]
    neighbours = sum(endpoint.rpartition(":")[0] == own_host for endpoint in endpoints)
    return max(1, int(os.environ.get("PADDLE_LOCAL_SIZE") or neighbours))

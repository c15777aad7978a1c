"""Decides how many threads the engine uses."""

import os

from .limits import allowed_cores

# This tells `paddle.distributed` workers that Paddle, not the user, set the count they inherit.
_COUNT_IS_PADDLES = "PADDLE_BRIDGE_OMP_NUM_THREADS_WAS_UNSET"

_users_variable: str | None = None


def note_users_variable(value: str | None) -> None:
    """Keeps `OMP_NUM_THREADS` as it was before Paddle, whose import sets it to 1."""
    global _users_variable
    _users_variable = value
    if value is None:
        os.environ[_COUNT_IS_PADDLES] = "1"


def users_thread_count() -> int | None:
    """Returns the count that the user's own `OMP_NUM_THREADS` asks for, if any."""
    is_worker = "PADDLE_TRAINER_ID" in os.environ
    if is_worker and _COUNT_IS_PADDLES in os.environ and _users_variable == "1":
        return None
    outermost = (_users_variable or "").split(",")[0].strip()
    return int(outermost) if outermost.isdecimal() else None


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

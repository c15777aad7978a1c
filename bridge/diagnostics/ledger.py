"""Gives access to the ledger of `csrc/eager/ledger.h`, which says where each thread's time goes."""

import contextlib
import enum
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

native: Any = None  # the extension's module, once a report has been asked for
is_on = False
# This names a flag under which dygraph's kernels pass the recorder by, and so count as Python.
unrecorded_by: Callable[[], str | None]

_UNTIMED = contextlib.nullcontext()


class Share(enum.IntEnum):
    ENGINE = 0
    PADDLE = 1
    PYTHON = 2
    COMPILING = 3
    DATA = 4


class Label(NamedTuple):
    share: Share
    op: str  # or else what the time was spent on, such as "flush"
    reason: str
    flush: str  # the cause of the flush that the time belongs to
    line: str


class Charge(NamedTuple):
    label: Label
    calls: float
    seconds: float


def span(share: Share, op: str = "", reason: str = "") -> contextlib.AbstractContextManager[None]:
    """Returns a context that charges its time, less that of inner spans, to the user's line.

    A span of Python's charges nothing, and only passes its reason and line on to those inside it.
    """
    return native.Span(share, op, reason) if is_on else _UNTIMED


def blame(reason: str) -> None:
    """Says why the compilation that is under way repeats an earlier one."""
    if is_on:
        native.blame(reason)


def totals(since: Sequence[Charge] = ()) -> list[Charge]:
    """Returns what all threads have charged since earlier totals, by the accounts' numbers."""
    charges = [
        Charge(Label(Share(share), *words), calls, nanoseconds / 1e9)
        for share, *words, calls, nanoseconds in native.accounts()
    ]
    for number, (label, calls, seconds) in enumerate(since):
        now = charges[number]
        charges[number] = Charge(label, now.calls - calls, now.seconds - seconds)
    return charges

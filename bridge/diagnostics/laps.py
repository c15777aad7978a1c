"""Takes laps of the ledger at each place where a step of the script may end.

Which of those sites marks the script's real step is decided only when the report is made.
"""

import struct
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from . import ledger

MAX_SITES = 64
EARLY_LAPS, LATEST_LAPS = 16, 100  # the first ones are kept to tell how long the warm-up took

_HEAD, CHANGE = struct.Struct("2q"), struct.Struct("4q")


class Lap(NamedTuple):
    nanoseconds: int
    in_python: int
    changes: bytes  # see `LapTimer` in `csrc/eager/ledger.h`
    before: int = 0  # the time since the previous call, if this is one

    @staticmethod
    def on(timer: Any, before: int = 0) -> "Lap":
        packed = timer.lap()
        nanoseconds, in_python = _HEAD.unpack_from(packed)
        return Lap(nanoseconds, in_python, packed[_HEAD.size :], before)

    def plus(self, later: "Lap") -> "Lap":
        """Sums two laps. The sum has each account once, so it does not grow with their number."""
        changes = self.changes
        if later.changes:
            sums: dict[tuple[int, int], tuple[int, int]] = {}
            for number, is_background, calls, spent in CHANGE.iter_unpack(changes + later.changes):
                earlier_calls, earlier_spent = sums.get((number, is_background), (0, 0))
                sums[number, is_background] = earlier_calls + calls, earlier_spent + spent
            changes = b"".join(CHANGE.pack(*account, *amount) for account, amount in sums.items())
        return Lap(self.nanoseconds + later.nanoseconds, self.in_python + later.in_python, changes)


class Site:
    """A site is a line of the user's code, with what happens there: its `kind`, and any `model`."""

    def __init__(self, kind: str, line: str = "", model: str = "") -> None:
        self.kind, self.line, self.model = kind, line, model
        self.reached = time.monotonic()
        self.count = 0  # of all laps, kept or not
        self.early: list[Lap] = []
        self.latest: deque[Lap] = deque(maxlen=LATEST_LAPS)
        self._local = threading.local()

    @property
    def worth(self) -> tuple[bool, int]:
        """Ranks the sites for keeping. A script has many reads, and few of them end its steps."""
        return self.kind != "read", self.count

    def lap(self, before: int = 0) -> Lap | None:
        """Returns what this thread has done since it was last here, if it has been here before."""
        if timer := getattr(self._local, "timer", None):
            return Lap.on(timer, before)
        self._local.timer = ledger.native.LapTimer()
        return None

    def add(self, lap: Lap) -> None:
        self.count += 1
        (self.early if len(self.early) < EARLY_LAPS else self.latest).append(lap)

    def extend_last(self, lap: Lap) -> None:
        if laps := self.latest or self.early:
            laps[-1] = laps[-1].plus(lap)


class WholeRun:
    """Stands in for a step where nothing repeats. It follows the thread that turned timing on."""

    def __init__(self) -> None:
        self._site, self._sum = Site("run"), Lap(0, 0, b"")
        self._site.lap()
        self.started, self._thread = self._site.reached, threading.current_thread()
        self.charged_before = ledger.totals()

    def so_far(self) -> Site:
        if threading.current_thread() is self._thread and (lap := self._site.lap()):
            self._sum = self._sum.plus(lap)
        self._site.early, self._site.count = [self._sum], 1
        return self._site


SITES: dict[tuple[str, ...], Site] = {}
whole_run: WholeRun | None = None


def start() -> None:
    """Forgets all laps, and starts again from now."""
    global whole_run
    SITES.clear()
    whole_run = WholeRun()


def end_step(kind: str, method: str = "") -> None:
    """Notes that the script has come to a point that may end each of its steps."""
    site = _site(kind, method=method)
    if lap := site.lap():
        # Reads with no work between them, as of a model's several results, end the same step.
        (site.add if lap.changes or kind != "read" else site.extend_last)(lap)


def time_call(kind: str, model: str, reason: str, call: Callable[[], Any]) -> Any:
    """Makes a call that is a step in itself. `reason` is why Paddle runs all of it, if it does."""
    site = _site(kind, model)
    between = site.lap()
    with ledger.span(ledger.Share.PYTHON, reason=reason):
        result = call()
    if lap := site.lap(between.nanoseconds if between else 0):
        site.add(lap)
    return result


def _site(kind: str, model: str = "", method: str = "") -> Site:
    key = kind, ledger.native.users_line(), model, method
    if (site := SITES.get(key)) is None:
        if len(SITES) >= MAX_SITES:
            SITES.pop(min(list(SITES.items()), key=lambda item: item[1].worth)[0], None)
        site = SITES[key] = Site(*key[:3])
    return site

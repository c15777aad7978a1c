"""Writes down a script's steps and losses as they come, and stops the script at its limit.

The log has a JSON object on each line, so a run that crashes leaves all that it has done.
"""

import contextlib
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

RECORDS, STOPPED = "records.jsonl", "stopped"  # the files in a run's folder
MIN_STEPS = 8  # are taken whatever the time limit, so that some come after compiling

# A loop without an optimizer has no known flush, but its traces are far shorter than this.
_MAX_UNREAD = 4096


class Log:
    """A log counts one process's steps, on a clock that stands still while the probe works."""

    def __init__(self, folder: Path, steps: int | None, seconds: float | None) -> None:
        self._folder, self._max_steps, self._max_seconds = folder, steps, seconds
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def _reset(self) -> None:
        self.steps, self._paused, self._first_step_at = 0, 0.0, 0.0
        self._unread: list[tuple[int, Callable[[], float]]] = []
        self._is_stopped = False

    def write(self, **record: Any) -> None:
        line = json.dumps({"pid": os.getpid(), "step": self.steps, **record})
        # The script may have left a process behind that outlives the folder.
        with contextlib.suppress(FileNotFoundError), (self._folder / RECORDS).open("ab") as file:
            file.write(f"{line}\n".encode())

    def add_loss(self, read: Callable[[], float]) -> None:
        """Adds a loss to the current step. It is read only when that cannot flush a trace."""
        self._unread.append((self.steps + 1, read))

    def end_step(self, *, is_computed: bool) -> None:
        """Ends a step. `is_computed` says that none of its work can still be pending."""
        if self._is_stopped:  # the script has caught the exit
            raise SystemExit
        losses = self._read(keep=0 if is_computed else _MAX_UNREAD)
        with self._pausing() as now:
            self.steps += 1
            self._first_step_at = self._first_step_at or now
            record = {"ended": now, "is_computed": is_computed, "losses": losses}
            if self.steps <= MIN_STEPS or self.steps.bit_count() == 1:
                record["engine"] = _engine_counts()
            self.write(**record)
        is_late = self._max_seconds is not None and now - self._first_step_at >= self._max_seconds
        if self.steps == self._max_steps or (is_late and self.steps >= MIN_STEPS):
            self.finish()
            self._is_stopped = True
            (self._folder / STOPPED).touch()
            raise SystemExit

    def finish(self) -> None:
        """Writes the last record, unless the script was stopped and so has one."""
        if not self._is_stopped:
            losses = self._read(keep=0)
            with self._pausing() as now:
                self.write(finished=now, paused=self._paused, losses=losses, total=_engine_counts())

    def _read(self, keep: int) -> list[tuple[int, float]]:
        """Reads all but the latest losses. The clock runs, as a read may wait for a step's work."""
        due, losses = self._unread[: max(len(self._unread) - keep, 0)], []
        del self._unread[: len(due)]
        for step, read in due:
            # A step that failed has no loss, and a script may free the memory of one.
            with contextlib.suppress(RuntimeError, ValueError):
                losses.append((step, read()))
        return losses

    @contextlib.contextmanager
    def _pausing(self) -> Iterator[float]:
        started = time.monotonic()
        yield started - self._paused
        self._paused += time.monotonic() - started


def _engine_counts() -> dict[str, float]:
    if not (bridge := sys.modules.get("paddle_bridge")):
        return {}
    report = bridge.report()
    programs = report["programs"]
    reasons = (fallback["reason"] for program in programs for fallback in program["fallbacks"])
    return {
        **{key: report[key] for key in ("engine_runs", "ops_offloaded", "ops_total")},
        "compile_seconds": sum(program["compile_seconds"] for program in programs),
        "threads": max((program["threads"] for program in programs), default=0),
        "keeps_paddles_results": any("FLAGS_bridge_check" in reason for reason in reasons),
    }

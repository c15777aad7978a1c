"""Runs Python in a child process, keeps its output, and leaves none of its processes behind."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

_MARK = "PADDLE_BRIDGE_BENCH_CHILD"  # a variable that every descendant inherits
_LAST_LINES, _LINE_LENGTH = 15, 500
_POLL_SECONDS, _GRACE_SECONDS = 0.25, 2.0


class Failure(NamedTuple):
    cause: str  # completes a sentence whose subject is the run
    output: str  # the end of what it printed


class Child:
    """A child runs for the length of a `with` block. Its output goes to a file in `folder`."""

    def __init__(
        self, arguments: Sequence[str], environment: Mapping[str, str], folder: Path
    ) -> None:
        self._output, self._shown = folder / "output", 0
        self._mark = os.fsencode(f"{_MARK}={folder}")
        variables = {**environment, _MARK: str(folder), "PYTHONUNBUFFERED": "1"}
        with self._output.open("ab") as output:
            self.started = time.monotonic()
            self._process = subprocess.Popen(
                [sys.executable, *arguments],
                env=variables,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )

    def __enter__(self) -> "Child":
        return self

    def __exit__(self, *_: Any) -> None:
        """Ends what still runs. SIGTERM comes first, so that loaders free their shared memory."""
        for ending in (signal.SIGTERM, signal.SIGKILL):
            self._process.send_signal(ending)
            for pid in self._descendants():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, ending)
            deadline = time.monotonic() + _GRACE_SECONDS
            while self._process.poll() is None or self._descendants():
                if time.monotonic() > deadline:
                    break
                time.sleep(0.02)

    def has_ended(self) -> bool:
        """Waits a moment for the child to end, and says whether it has."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_POLL_SECONDS)
        return self._process.returncode is not None

    def failure(self, cause: str | None = None) -> Failure | None:
        """Describes how the child failed, if it did or if a cause is given."""
        status = self._process.returncode
        if not cause and not status:
            return None
        if not cause and status < 0:
            cause = f"was killed by signal {-status} ({signal.strsignal(-status)})"
        last = deque(filter(None, self._lines()), _LAST_LINES)
        output = "\n".join(line[:_LINE_LENGTH] for line in last)
        return Failure(cause or f"ended with status {status}", output)

    def warnings(self) -> list[str]:
        """Returns the bridge's warnings, which explain a run that the engine had no part in."""
        found = (re.search(r"BridgeWarning: (.*)", line) for line in self._lines())
        return list(dict.fromkeys(match[1] for match in found if match))

    def show_output(self) -> None:
        """Copies to stderr what the child has printed since the last call."""
        with self._output.open("rb") as file:
            file.seek(self._shown)
            self._shown += sys.stderr.buffer.write(file.read())
        sys.stderr.flush()

    def _lines(self) -> Iterator[str]:
        # The child writes in this process's encoding, which may have no replacement character.
        with self._output.open(encoding=sys.stdout.encoding, errors="backslashreplace") as file:
            yield from (re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", line).rstrip() for line in file)

    def _descendants(self) -> list[int]:
        """Finds them by their environment, as a launcher's workers leave the process group."""
        found = []
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if self._mark in (process / "environ").read_bytes().split(b"\0"):
                    found.append(int(process.name))
        return found

"""Maps a model's large parameters, so that memory holds only those that kernels read in place.

A mapping of the model's own file would change when that is overwritten, and crash when it is
truncated. So the parameters are copied to a temporary file that has no name, and that is mapped.
"""

from __future__ import annotations

import contextlib
import io
import os
import tempfile
from typing import BinaryIO

from paddle_bridge import native

SMALLEST_FILE, SMALLEST_PARAMETER = 16 << 20, 64 << 10  # any smaller is simply read
ALIGNMENT = 64  # which the model's file lacks
FOLDER = "/var/tmp"  # unlike /tmp, it is on a disk by convention


class Snapshot(contextlib.ExitStack):
    """A snapshot reads on in a file, and returns bytes that later writes to it cannot change."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__()
        self._file, self._end = file, 0
        self._copy: int | None = None
        with contextlib.suppress(OSError, RuntimeError):  # a buffer, or no folder to write to
            if (size := os.fstat(file.fileno()).st_size) >= SMALLEST_FILE:
                folder = os.environ.get("TMPDIR") or FOLDER
                copy = self.enter_context(tempfile.TemporaryFile(dir=folder)).fileno()  # noqa: SIM115
                room = size + size // SMALLEST_PARAMETER * ALIGNMENT
                self._mapped = memoryview(native.load_executor().MappedFile(copy, room))
                self._copy = copy

    def read(self, size: int) -> bytes | memoryview:
        """Returns the next bytes, which are fewer than `size` if the file ends."""
        if self._copy is not None and size >= SMALLEST_PARAMETER:
            try:
                return self._copied(self._copy, size)
            except OSError:  # the disk is full
                self._copy = None
        # NumPy's own arrays ask for huge pages, which can take twice as long to fill.
        return self._file.read(size)

    def _copied(self, copy: int, size: int) -> memoryview:
        source, position = self._file.fileno(), self._file.tell()
        start = os.lseek(copy, self._end + -self._end % ALIGNMENT, io.SEEK_SET)
        done = 0
        while done < size and (count := os.sendfile(copy, source, position + done, size - done)):
            done += count
        self._file.seek(position + done)
        self._end = start + done
        return self._mapped[start : self._end]

"""Keeps compiled kernels and models between runs. A lost or damaged entry costs only time."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

MAX_BYTES = 128 << 20
SMALL_ENTRY = 1 << 13
_DIGEST_BYTES = hashlib.sha256().digest_size


def read(key: str) -> bytes | None:
    """Returns the entry's content, or None if it is missing or damaged."""
    try:
        entry = (folder() / key).read_bytes()
    except OSError:
        return None
    digest, content = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    return content if digest == _checksum(key, content) else None


def write(key: str, content: bytes) -> None:
    with contextlib.suppress(OSError):
        handle, temporary = tempfile.mkstemp(dir=(cache := folder()))
        try:
            with os.fdopen(handle, "wb") as file:
                file.write(_checksum(key, content) + content)
            Path(temporary).replace(cache / key)  # atomic, so other processes never see a part
        finally:
            Path(temporary).unlink(missing_ok=True)
        if len(content) > SMALL_ENTRY or key.endswith("00"):  # 1 in 256 small writes evicts
            _drop_oldest(cache)


def _checksum(key: str, content: bytes) -> bytes:
    """Hashes the content with its key, so that an intact entry under a wrong name is rejected."""
    return hashlib.sha256(key.encode() + b"\0" + content).digest()


def _drop_oldest(cache: Path) -> None:
    room = MAX_BYTES
    for entry in sorted(os.scandir(cache), key=lambda entry: -entry.stat().st_mtime):
        if (room := room - entry.stat().st_size) < 0:
            Path(entry).unlink(missing_ok=True)


def folder() -> Path:
    """Returns the cache's folder, creating it if needed.

    Entries are machine code, so this raises PermissionError if anyone else can write to the folder.
    """
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    path = Path(base, "paddle-bridge")
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = path.stat()
    if status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise PermissionError(f"{path} is not private")
    return path

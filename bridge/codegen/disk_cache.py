"""Compiled kernels, kept between runs. Losing or damaging an entry costs only time."""

import contextlib
import hashlib
import os
import tempfile
from pathlib import Path

MAX_ENTRIES = 20_000  # of a few kilobytes each
_DIGEST_BYTES = hashlib.sha256().digest_size


def read(key: str) -> bytes | None:
    try:
        entry = (_folder() / key).read_bytes()
    except OSError:
        return None
    digest, content = entry[:_DIGEST_BYTES], entry[_DIGEST_BYTES:]
    return content if digest == hashlib.sha256(content).digest() else None


def write(key: str, content: bytes) -> None:
    with contextlib.suppress(OSError):
        folder = _folder()
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as file:
            file.write(hashlib.sha256(content).digest() + content)
        Path(file.name).replace(folder / key)  # atomic, so other processes never see a part
        if key.endswith("00"):  # now and then
            for old in sorted(folder.iterdir(), key=os.path.getmtime)[:-MAX_ENTRIES]:
                old.unlink()


def _folder() -> Path:
    """Entries are machine code, so a folder that anyone else can write to is not used."""
    base = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    folder = Path(base, "paddle-bridge")
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.stat()
    if status.st_uid != os.getuid() or status.st_mode & 0o022:
        raise PermissionError(f"{folder} is not private")
    return folder

"""Keeps compiled models on disk, so that the next process skips the compiler.

An entry names the weights that it needs, and holds none but the few that its code has absorbed.
"""

from __future__ import annotations

import dataclasses
import functools
import hashlib
import io
import pickle
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .. import flags
from ..codegen import disk_cache
from ..ir import known
from ..ir.graph import OPS, Op
from ..ir.weights import Weight


class Entry:
    def __init__(self, program: bytes, weights: Mapping[str, Weight]) -> None:
        self._weights = weights
        settings = flags.current()
        self._key = _key(program, weights, settings) if settings.device == "cpu" else None

    def read(self) -> Any:
        """None if there is no such entry. A pickle is as safe here as the code beside it."""
        content = self._key and disk_cache.read(self._key)
        return _Reader(content, {"op": OPS, "weight": self._weights}).load() if content else None

    def write(self, compiled: object) -> None:
        if self._key:
            _Writer(buffer := io.BytesIO()).dump(compiled)
            disk_cache.write(self._key, buffer.getvalue())


class _Writer(pickle.Pickler):
    def persistent_id(self, item: object) -> tuple[str, str] | None:
        if type(item) is Weight:
            return "weight", item.name
        return ("op", item.name) if isinstance(item, Op) else None


class _Reader(pickle.Unpickler):
    def __init__(self, content: bytes, named: Mapping[str, Mapping[str, object]]) -> None:
        super().__init__(io.BytesIO(content))
        self._named = named

    def persistent_load(self, reference: tuple[str, str]) -> object:
        kind, name = reference
        return self._named[kind][name]


def _key(program: bytes, weights: Mapping[str, Weight], settings: flags.Settings) -> str:
    from ..codegen.llvm.jit import Target

    relevant = dataclasses.replace(
        settings, threads=None, cache_mb=0, report=False, deny=frozenset()
    )
    context = _installation(), sys.version, Target.host(), relevant, sorted(settings.deny)
    digest = hashlib.sha256(repr(context).encode() + program)
    for array in (weight.array for weight in weights.values()):
        digest.update(f"{array.dtype.str}{array.shape}".encode())
        digest.update(array.tobytes() if array.size <= known.MAX_ELEMENTS else b"")
    return digest.hexdigest()


@functools.cache
def _installation() -> list[tuple[str, int, int]]:
    """Changes with every release, and with every edit of a checkout."""
    folders = (Path(sys.modules[f"paddle_bridge{part}"].__path__[0]) for part in ("", ".ops"))
    files = (file for folder in folders for file in folder.rglob("*.[ps][yo]"))
    return sorted((f.name, (status := f.stat()).st_size, status.st_mtime_ns) for f in files)

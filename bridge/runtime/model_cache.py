"""Keeps compiled models on disk, so that the next process skips the compiler.

An entry refers to weights by name. It holds only the few that were folded into its code.
"""

from __future__ import annotations

import functools
import hashlib
import importlib.util
import io
import pickle
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from paddle_bridge import disk_cache, flags
from paddle_bridge.ir.graph import OPS, Op
from paddle_bridge.ir.weights import Weight

_HARMLESS_SETTINGS = ("enabled", "eager", "threads", "cache_mb", "deny", "strict", "report")


class Entry:
    """An entry is the cache's slot for one model under given settings."""

    def __init__(
        self, program: bytes, weights: Mapping[str, Weight], settings: flags.Settings
    ) -> None:
        self._weights = weights
        self._key = _key(program, weights, settings)

    def read(self) -> Any:
        """Returns the cached model, or None if there is none.

        Unpickling adds no risk, because the same folder holds machine code.
        """
        content = self._key and disk_cache.read(self._key)
        return _Reader(content, {"op": OPS, "weight": self._weights}).load() if content else None

    def write(self, compiled: object) -> None:
        if self._key:
            disk_cache.write(self._key, _dump(compiled))


def _dump(root: object) -> bytes:
    """Pickles `root`, with weights and ops stored by name.

    A partial function is unpickled only when it is called, as it may import the whole compiler.
    """

    class Writer(pickle.Pickler):
        def persistent_id(self, item: object) -> tuple[str, str | bytes] | None:
            if type(item) is functools.partial and item is not root:
                return "partial", _dump(item)
            if type(item) is Weight:
                return "weight", item.name
            return ("op", item.name) if isinstance(item, Op) else None

    Writer(buffer := io.BytesIO()).dump(root)
    return buffer.getvalue()


class _Reader(pickle.Unpickler):
    def __init__(self, content: bytes, named: Mapping[str, Mapping[str, object]]) -> None:
        super().__init__(io.BytesIO(content))
        self._named = named

    def persistent_load(self, reference: tuple[str, Any]) -> object:
        (kind, name), named = reference, self._named
        if kind == "partial":
            return lambda *arguments: _Reader(name, named).load()(*arguments)
        return named[kind][name]


def _key(program: bytes, weights: Mapping[str, Weight], settings: flags.Settings) -> str | None:
    """Returns the cache key, or None if the settings rule out caching.

    Any non-default device, precision or diagnostic setting needs the compiler. The exception is
    int8, whose kernels quantise the weights that they find.
    """
    harmless = {name: getattr(settings, name) for name in _HARMLESS_SETTINGS}
    harmless["precision"] = "int8" if settings.precision == "int8" else "fp32"
    if settings != flags.Settings(**harmless) or str(settings.report).lower().endswith(".html"):
        return None
    from paddle_bridge.codegen.llvm.jit import Target

    chosen = settings.precision, settings.strict, sorted(settings.deny)
    context = _installation(), sys.version, Target.host(), chosen
    digest = hashlib.sha256(repr(context).encode() + program)
    for weight in weights.values():
        digest.update(f"{weight.array.dtype.name}{weight.array.shape}".encode())
        digest.update(weight.array.tobytes() if weight.is_readable else b"")
    return digest.hexdigest()


@functools.cache
def _installation() -> list[tuple[str, int, int]]:
    """Returns a fingerprint of the bridge's files, which changes with every release or edit."""
    specs = map(importlib.util.find_spec, ("paddle_bridge", "paddle_bridge.ops"))
    folders = (Path(spec.origin).parent for spec in specs if spec and spec.origin)
    files = (file for folder in folders for file in folder.rglob("*.[ps][yo]"))
    return sorted((f.name, (status := f.stat()).st_size, status.st_mtime_ns) for f in files)

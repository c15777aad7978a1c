"""Edits, walks and serialises whole PIR programs."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from paddle_bridge.frontend.interop.internals import mode_guard, pir, pir_guard, pir_serial


@contextlib.contextmanager
def editing(program: Any) -> Iterator[None]:
    """Makes Paddle's functions add their ops to `program`, even in dygraph mode."""
    with mode_guard.dygraph_guard(None), pir_guard.program_guard(program):
        yield


def nested_ops(op: Any) -> Iterator[Any]:
    """Yields the ops in the op's blocks, at any depth."""
    for block in op.blocks() if op.num_regions() else ():
        for inner in block.ops:
            yield inner
            yield from nested_ops(inner)


def serialized(program: Any) -> bytes:
    with memory_file() as path:
        pir_serial.serialize_pir_program(program, str(path))
        return path.read_bytes()


def deserialized(text: bytes) -> Any:
    pir.register_paddle_dialect()  # which FLAGS_enable_pir_api=0 leaves undone
    program = pir.Program()
    with memory_file(text) as path:
        pir_serial.deserialize_pir_program(str(path), program)
    return program


@contextlib.contextmanager
def memory_file(*parts: bytes | memoryview) -> Iterator[Path]:
    """Yields the path of an in-memory file, for Paddle's functions that take only a path."""
    with open(os.memfd_create("paddle-bridge"), "wb") as file:  # noqa: PTH123
        file.writelines(parts)
        file.flush()
        yield Path(f"/proc/self/fd/{file.fileno()}")

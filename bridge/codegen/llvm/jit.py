"""Turns LLVM text into machine code in this process, by way of the disk cache."""

import functools
import hashlib
import threading
from collections.abc import Callable
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import llvmlite

from ... import native
from .. import disk_cache
from .function import SYMBOL_NAME

_RECIPE = 3  # raise it when the same text is to give other code
_lock = threading.Lock()


@dataclass(frozen=True)
class Target:
    cpu: str
    features: str

    @staticmethod
    @functools.cache
    def host() -> "Target":
        executor = native.load_executor()
        signature = executor.cpu_signature()
        described = _cached(_key(signature), lambda llvm: " ".join(llvm.host()).encode())
        found = Target(*described.decode().split(" "))
        is_limited = found.lanes == 16 > executor.vector_lanes()  # by ONEDNN_MAX_CPU_ISA
        return Target("skylake", "") if is_limited else found

    @property
    def lanes(self) -> int:
        """How many float32 fill a vector register."""
        return 16 if "+avx512vl" in self.features else 8


class Address(int):
    """Of a kernel in this process. Pickled, it is the machine code, which unpickling loads."""

    source: tuple[str, bytes]

    def __reduce__(self) -> tuple[Any, ...]:
        return _loaded, self.source


_addresses: dict[str, Address] = {}  # code stays loaded, once for each distinct text and target


def address_of(text: str, target: Target) -> Address:
    key = _key(target, text)
    if key in _addresses:
        return _addresses[key]
    code = _cached(key, lambda llvm: llvm.object_file(text, target.cpu, target.features))
    return _loaded(key, code)


def _loaded(key: str, code: bytes) -> Address:
    if key not in _addresses:
        address = Address(native.load_executor().load_machine_code(code, SYMBOL_NAME))
        address.source = key, code
        _addresses[key] = address
    return _addresses[key]


def _key(*question: object) -> str:
    return hashlib.sha256(repr((_RECIPE, llvmlite.__version__, question)).encode()).hexdigest()


def _cached(key: str, ask: Callable[[ModuleType], bytes]) -> bytes:
    with _lock:  # a thread that waited finds the other's answer on disk
        if (answer := disk_cache.read(key)) is None:
            from . import compiler

            disk_cache.write(key, answer := ask(compiler))
    return answer

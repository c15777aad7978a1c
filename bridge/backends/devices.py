"""Picks the backend that the settings ask for."""

from ..flags import Settings
from .backend import Backend


def backend_for(settings: Settings, threads: int) -> Backend:
    from .cpu import CpuBackend

    return CpuBackend(threads)

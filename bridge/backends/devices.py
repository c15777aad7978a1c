"""Picks the backend that the settings ask for."""

from ..flags import Settings
from .backend import Backend


def backend_for(settings: Settings, threads: int) -> Backend:
    """Imports only what that device needs. Raises BridgeError if it cannot be used."""
    kind, _, ordinal = settings.device.partition(":")
    if kind == "gpu":
        from .gpu import GpuBackend

        return GpuBackend(int(ordinal or 0), settings.precision, threads)
    from .cpu import CpuBackend

    return CpuBackend(threads)

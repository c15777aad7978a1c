"""Picks the backend that the settings ask for."""

from ..errors import warn_once
from ..flags import Settings
from .backend import Backend


def backend_for(settings: Settings, threads: int) -> Backend:
    """Imports only what that device needs. Raises BridgeError if it cannot be used."""
    kind, _, ordinal = settings.device.partition(":")
    precision = settings.precision
    if precision == "bf16" and settings.check:
        warn_once("FLAGS_bridge_check compares with Paddle's fp32, so bf16 is not used")
        precision = "fp32"
    if kind == "gpu":
        from .gpu import GpuBackend

        return GpuBackend(int(ordinal or 0), precision, threads)
    from .cpu import CpuBackend

    return CpuBackend(threads, precision=precision)

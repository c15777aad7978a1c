"""Picks the backend that the settings ask for."""

from dataclasses import replace

from paddle_bridge.errors import warn_once
from paddle_bridge.flags import Settings

from .backend import Backend


def backend_for(settings: Settings, threads: int) -> Backend:
    """Returns the device's backend, importing only what it needs.

    Raises BridgeError if the device cannot be used.
    """
    if settings.precision == "bf16" and settings.check:
        warn_once("FLAGS_bridge_check compares with Paddle's fp32, so bf16 is not used")
        settings = replace(settings, precision="fp32")
    if settings.device.startswith("gpu"):
        from .cuda.backend import GpuBackend

        return GpuBackend(settings, threads)
    from .cpu.backend import CpuBackend

    return CpuBackend(settings, threads)

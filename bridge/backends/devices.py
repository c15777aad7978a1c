"""Picks the backend that the settings ask for."""

from dataclasses import replace

from paddle_bridge.errors import warn_once
from paddle_bridge.flags import Settings

from .backend import Backend


def backend_for(settings: Settings, threads: int) -> Backend:
    """Returns the device's backend, importing only what it needs.

    Raises BridgeError if the device cannot be used.
    """
    if (precision := settings.precision) in ("bf16", "int8") and settings.check:
        warn_once(f"FLAGS_bridge_check compares with Paddle's fp32, so {precision} is not used")
        settings = replace(settings, precision="fp32")
    if settings.precision == "int8" and settings.device != "cpu":
        warn_once("only the CPU has int8 weights, so the GPU stays in fp32")
        settings = replace(settings, precision="fp32")
    if settings.device.startswith("gpu"):
        from .cuda.backend import GpuBackend

        return GpuBackend(settings, threads)
    from .cpu.backend import CpuBackend

    return CpuBackend(settings, threads)

"""Adds the CPU kernels that Paddle lacks to its table, for as long as the bridge is on."""

from typing import Any

from paddle_bridge import flags
from paddle_bridge.errors import containing_faults
from paddle_bridge.frontend.eager import host

NEEDS = ()
LOSS = "half types have only Paddle's own kernels"

_supplier: Any = None  # the extension's module, which is not loaded until the bridge is first on


def install() -> None:
    flags.observe(_follow)


def _follow(settings: flags.Settings) -> None:
    global _supplier
    if settings.enabled and not _supplier:
        with containing_faults("kernels could not be added", LOSS, strict=False):
            host.extension().supply_half_kernels()
            _supplier = host.extension()
    if _supplier:
        _supplier.offer_supplied_kernels(settings.enabled)

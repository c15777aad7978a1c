"""How the bridge tells the user that it could not do its job."""

import warnings

from . import flags


class BridgeError(RuntimeError):
    """In strict mode: an unsupported op, or a fault in the bridge."""


class BridgeWarning(UserWarning):
    """The bridge stepped aside, or took a slow path. Results are not affected."""


_given: set[str] = set()


def warn_once(message: str) -> None:
    if message not in _given:
        _given.add(message)
        warnings.warn(f"Paddle Bridge: {message}", BridgeWarning, stacklevel=2)


def report_fault(what: str, error: BaseException, remedy: str) -> None:
    """Our own failure: an error in strict mode, and otherwise a warning."""
    problem = f"{what} ({type(error).__name__}: {error})"
    if flags.current().strict:
        raise BridgeError(problem) from error
    warn_once(f"{problem}; {remedy}")

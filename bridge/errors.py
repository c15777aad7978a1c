"""How the bridge tells the user that it could not do its job."""

import contextlib
import warnings
from collections.abc import Iterator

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
    """Reports our own failure: as an error in strict mode, and otherwise as one warning."""
    problem = f"{what} ({type(error).__name__}: {error})"
    if flags.current().strict:
        raise BridgeError(problem) from error
    warn_once(f"{problem}; {remedy}")


@contextlib.contextmanager
def containing_faults(what: str, remedy: str) -> Iterator[None]:
    """Reports any failure of the block as a fault, and goes on with the code after the block."""
    try:
        yield
    except BridgeError:
        raise
    except Exception as error:
        report_fault(what, error, remedy)

"""Carries an exception from a backward function past Paddle, which would make it an OSError."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

_errors: ContextVar[list[BaseException] | None] = ContextVar("errors", default=None)


def keep(error: BaseException) -> None:
    """Makes the running backward pass raise `error` instead of Paddle's version of it."""
    if (errors := _errors.get()) is not None:
        errors.append(error)


def raising_the_original(stock: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps one of Paddle's backward functions, so that it raises the error given to `keep`."""

    def run(*args: Any) -> Any:
        errors: list[BaseException] = []
        token = _errors.set(errors)
        try:
            return stock(*args)
        except Exception:
            if errors:
                raise errors[0] from None
            raise
        finally:
            _errors.reset(token)

    return run

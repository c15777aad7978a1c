"""Why a program stays with Paddle."""

import functools

from paddle.base.framework import _global_flags

from ...diagnostics.report import PROGRAMS, Fallback, ProgramRecord


class Refusal(Exception):
    """The program has a form that the engine cannot run. The message is the report's reason."""


def require_plain_tensors() -> None:
    if _global_flags()["FLAGS_use_onednn"]:  # `get_flags` would take a tenth of a millisecond
        raise Refusal("FLAGS_use_onednn gives tensors a private layout")


@functools.cache
def report_once(entry_point: str, what: str, reason: str) -> None:
    PROGRAMS.append(ProgramRecord(entry_point, fallbacks=[Fallback(what, reason)]))

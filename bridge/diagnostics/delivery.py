"""Writes the report and the profile at exit, where the settings ask for them."""

import json
import os
import sys
from pathlib import Path

from paddle_bridge.errors import warn_once
from paddle_bridge.flags import Settings

from .report import chrome_trace, report


def deliver(settings: Settings) -> None:
    if _only_starts_workers():
        return
    if settings.profile:
        _write("profile", settings.profile, json.dumps(chrome_trace()))
    if settings.report_page:
        from .page import render

        _write("report", settings.report_page, render(report()))
    elif isinstance(settings.report, Path):
        _write("report", settings.report, json.dumps(report(), indent=1))
    elif settings.report:
        from .summary import summary

        print(summary(report()), file=sys.stderr)


def _write(what: str, path: Path, text: str) -> None:
    """Writes a file, or warns if it cannot. Each rank but the first adds its number to the path."""
    if (rank := os.environ.get("PADDLE_TRAINER_ID", "0")) != "0":
        path = path.with_stem(f"{path.stem}.rank{rank}")
    try:
        path.write_text(text, encoding="utf-8", errors="replace")
    except OSError as error:
        warn_once(f"the {what} could not be written: {error}")


def _only_starts_workers() -> bool:
    main = getattr(sys.modules["__main__"].__spec__, "name", "")
    return main.startswith("paddle.distributed.launch") or Path(sys.argv[0]).name == "fleetrun"

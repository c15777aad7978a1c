"""Defines the `paddle-bridge` command.

Each subcommand imports only what it needs, so that `run` starts quickly.
"""

import contextlib
import json
import os
import re
import signal
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click

from . import explain as explain_model
from . import flags
from .errors import BridgeError

_SCRIPT_SECONDS, _MODEL_SECONDS = 30.0, 2.0


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError, BridgeError) as error:
        raise click.ClickException(str(error)) from error


@contextlib.contextmanager
def _exiting_on_sigterm() -> Iterator[None]:
    """Makes SIGTERM unwind the stack as Ctrl-C does, so that child processes are ended too."""
    earlier = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, earlier)


def _parse_shapes(_context: Any, _option: Any, texts: Sequence[str]) -> dict[str, list[int]]:
    shapes = {}
    for text in texts:
        if not (match := re.fullmatch(r"(.+)=(\d+(?:[x,]\d+)*)", text)):
            raise click.BadParameter(f"write it like image=1x3x224x224, not {text}")
        shapes[match[1]] = [int(size) for size in re.split("[x,]", match[2])]
    return shapes


_shapes_option = click.option(
    "--shape",
    "shapes",
    multiple=True,
    callback=_parse_shapes,
    metavar="NAME=1x3x224x224",
    help="The shape of a model's input. Needed where more than its first size is open.",
)
_json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON, for tools.")


@click.group()
@click.version_option(package_name="paddle-bridge")
def main() -> None:
    """Runs PaddlePaddle programs faster, and shows how. FLAGS_bridge_* variables apply."""
    if click.get_current_context().invoked_subcommand != "run":
        os.environ.setdefault("GLOG_minloglevel", "2")
    with _plain_errors():
        flags.current()


@main.command(context_settings={"ignore_unknown_options": True, "allow_interspersed_args": False})
@click.argument("arguments", nargs=-1, required=True, metavar="SCRIPT [ARGUMENTS]...")
def run(arguments: Sequence[str]) -> None:
    """Run a Python script, or `-m MODULE`, with the bridge on."""
    os.execve(sys.executable, [sys.executable, *arguments], os.environ | {flags.SWITCHES[0]: "1"})


@main.command()
@click.argument("model", type=click.Path(path_type=Path))
@_shapes_option
@_json_option
def explain(model: Path, shapes: dict[str, list[int]], as_json: bool) -> None:
    """Show what the bridge makes of a saved inference MODEL."""
    with _plain_errors():
        explanation = explain_model(model, shapes=shapes, show=not as_json)
    if as_json:
        click.echo(json.dumps(explanation, indent=1))


def _is_script(name: str) -> bool:
    return name.lower().endswith(".py")


class _Bench(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Leaves all that follows a script to the script. A model's options may follow it."""
        ctx.allow_interspersed_args = not any(word == "-m" or _is_script(word) for word in args)
        return super().parse_args(ctx, args)


@main.command(cls=_Bench)
@click.argument("target", metavar="SCRIPT.py|MODEL")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED, metavar="[ARGUMENTS]...")
@click.option("-m", "is_module", is_flag=True, help="The script is a module, as in `python -m`.")
@click.option("--steps", type=click.IntRange(1), help="Stop a script after this many steps.")
@click.option(
    "--seconds",
    type=click.FloatRange(0),
    help=f"How long a script trains without the bridge ({_SCRIPT_SECONDS:g}, unless --steps is "
    f"given), or how long each side of a model is timed ({_MODEL_SECONDS:g}).",
)
@click.option(
    "--timeout",
    default=300.0,
    type=click.FloatRange(0, min_open=True),
    show_default=True,
    help="End a script that takes no step for this many seconds.",
)
@click.option("--show-output", is_flag=True, help="Copy what a script prints to stderr.")
@_shapes_option
@_json_option
def bench(
    target: str,
    arguments: Sequence[str],
    is_module: bool,
    steps: int | None,
    seconds: float | None,
    timeout: float,
    show_output: bool,
    shapes: dict[str, list[int]],
    as_json: bool,
) -> None:
    """Time a training SCRIPT, or a saved inference MODEL, without and with the bridge.

    A script runs twice, with its side effects. Options go before it, as all that follows is its
    own. The exit status is 0 if its losses agree, 1 if they differ, 3 if a run fails, and 4 if
    the comparison is inconclusive.
    """
    from .frontend.tools.bench import display, model, runs, script

    if is_module or _is_script(target):
        if not (is_module or Path(target).is_file()):
            raise click.UsageError(f"there is no script {target}")
        if shapes:
            raise click.UsageError("--shape is for a model, and not for a script")
        if own := sorted({"--json", "--seconds", "--steps"}.intersection(arguments)):
            click.echo(f"The script gets {own[0]}. If it is for bench, put it first.", err=True)
        line = ["-m", target, *arguments] if is_module else [target, *arguments]
        is_bounded = steps is not None or seconds is not None
        limits = runs.Limits(steps, seconds if is_bounded else _SCRIPT_SECONDS, timeout)
        with _plain_errors(), _exiting_on_sigterm():
            result = script.compare(line, limits, echo=show_output)
        show, status = display.show_script, int(result["status"])
    else:
        if arguments or steps:
            raise click.UsageError(f"{target} is no .py script, so it takes no arguments or steps")
        seconds = _MODEL_SECONDS if seconds is None else seconds
        with _plain_errors(), _exiting_on_sigterm():
            result = model.compare(Path(target), shapes, seconds)
        show, status = display.show_model, int(result["bridge_ms"] is None)
    if as_json:
        click.echo(json.dumps(result, indent=1))
    else:
        show(result)
    sys.exit(status)


@main.command()
@click.argument("case", type=click.Path(exists=True, dir_okay=False, path_type=Path))
def replay(case: Path) -> None:
    """Run a CASE that FLAGS_bridge_check wrote. The exit status is 1 if it still goes wrong."""
    from .backends.devices import backend_for
    from .diagnostics.check import replay
    from .runtime.threads import thread_count

    settings = flags.current()
    with _plain_errors():
        problem = replay(case, backend_for(settings, thread_count(settings.threads)))
    click.echo(f"Mismatch: {problem}" if problem else "The engine gives the expected results")
    sys.exit(1 if problem else 0)


@main.command()
@_json_option
def doctor(as_json: bool) -> None:
    """Check the installation. The exit status is 1 if the bridge cannot work."""
    from .diagnostics import terminal
    from .frontend.tools.doctor import examine

    facts, healthy = examine(flags.current())
    if as_json:
        click.echo(json.dumps(facts | {"healthy": healthy}, indent=1))
    else:
        terminal.show_facts(facts)
    sys.exit(0 if healthy else 1)

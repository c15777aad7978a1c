"""Defines the `paddle-bridge` command.

Each subcommand imports only what it needs, so that `run` starts quickly.
"""

import contextlib
import json
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import click

from . import explain as explain_model
from . import flags
from .errors import BridgeError


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError, BridgeError) as error:
        raise click.ClickException(str(error)) from error


def _parse_shapes(_context: Any, _option: Any, texts: Sequence[str]) -> dict[str, list[int]]:
    shapes = {}
    for text in texts:
        if not (match := re.fullmatch(r"(.+)=(\d+(?:[x,]\d+)*)", text)):
            raise click.BadParameter(f"write it like image=1x3x224x224, not {text}")
        shapes[match[1]] = [int(size) for size in re.split("[x,]", match[2])]
    return shapes


def _takes_a_model(command: Callable[..., None]) -> Callable[..., None]:
    shapes = click.option(
        "--shape",
        "shapes",
        multiple=True,
        callback=_parse_shapes,
        metavar="NAME=1x3x224x224",
        help="An input's shape. Needed where more than its first size is open.",
    )
    return click.argument("model", type=click.Path(path_type=Path))(shapes(command))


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
@_takes_a_model
@_json_option
def explain(model: Path, shapes: dict[str, list[int]], as_json: bool) -> None:
    """Show what the bridge makes of a saved inference MODEL."""
    with _plain_errors():
        explanation = explain_model(model, shapes=shapes, show=not as_json)
    if as_json:
        click.echo(json.dumps(explanation, indent=1))


@main.command()
@_takes_a_model
@click.option(
    "--seconds",
    default=2.0,
    type=click.FloatRange(0),
    show_default=True,
    help="How long to time each side.",
)
@_json_option
def bench(model: Path, shapes: dict[str, list[int]], seconds: float, as_json: bool) -> None:
    """Time a saved inference MODEL with and without the bridge."""
    from .diagnostics import terminal
    from .frontend.tools.bench import compare

    with _plain_errors():
        result = compare(model, shapes, seconds)
    if as_json:
        return click.echo(json.dumps(result, indent=1))
    rows = {
        "Stock Paddle": "{stock_ms:.3f} ms",
        "With the bridge": "{bridge_ms:.3f} ms",
        "Speed-up": "{speedup:.2f}x on {threads} thread(s)",
        "Ops offloaded": "{ops_offloaded} of {ops_total}",
        "Outputs": "agree" if result["mismatch"] is None else "DIFFER: {mismatch}",
    }
    return terminal.show_facts({name: text.format(**result) for name, text in rows.items()})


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

"""Compares a saved model's two Predictors, and finds a baseline that stock Paddle survives."""

import json
import os
import re
import tempfile
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from paddle_bridge import flags

from .child import Child, Failure

BASELINES = ("default", "without oneDNN", "none")
_NO_RESULT = dict.fromkeys(
    [
        *("stock_ms", "bridge_ms", "speedup", "threads", "mismatch", "has_nan"),
        *("values_compared", "ops_offloaded", "ops_total", "handed_back"),
    ]
)


def compare(model: Path, shapes: Mapping[str, Sequence[int]], seconds: float) -> dict[str, Any]:
    """Returns the comparison, for JSON. Raises ValueError if the model or a shape is wrong."""
    failures = []
    for baseline in BASELINES:
        outcome = _attempt(model=str(model), shapes=shapes, seconds=seconds, baseline=baseline)
        if "mistake" in outcome:
            raise ValueError(outcome["mistake"])
        if "failure" in outcome:
            failures.append({"side": outcome["side"], "baseline": baseline, **outcome["failure"]})
        if outcome.get("side") != "stock":
            break
    return {**outcome.get("result", _NO_RESULT), "baseline": baseline, "failures": failures}


def _attempt(**job: Any) -> dict[str, Any]:
    with tempfile.TemporaryDirectory(prefix="paddle-bridge-") as name:
        (path := Path(name, "outcome.json")).write_text('{"side": "loading"}')
        arguments = ["-m", f"{__package__}.predictors", json.dumps(job | {"outcome": str(path)})]
        environment = os.environ | dict.fromkeys(flags.SWITCHES, "0")
        if job["baseline"] != "default":
            environment["FLAGS_use_onednn"] = "0"  # it would overrule the config
        with Child(arguments, environment, path.parent) as child:
            while not child.has_ended():
                pass
        outcome: dict[str, Any] = json.loads(path.read_text())
        if "side" not in outcome:
            child.show_output()  # such as a warning, or the summary that a flag asks for
        elif error := outcome.get("error"):
            outcome["failure"] = Failure("raised an error", _gist(error))._asdict()
        else:
            outcome["failure"] = (child.failure() or Failure("ended early", ""))._asdict()
    return outcome


def _gist(error: str) -> str:
    """Drops the call stacks, which Paddle puts in the middle of a message."""
    stacks = r'In user code:|File ".*", line \d+.*\n.*|(?s:-+\s+C\+\+ Traceback.*Summary:\s+-+)'
    return textwrap.shorten(re.sub(stacks, "", error), 600)

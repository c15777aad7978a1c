"""Finds the line of the user's code that made an op."""

import contextlib
import itertools
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import paddle

# A file whose path contains one of these is not the user's.
FRAMEWORK_FOLDERS = (
    f"{Path(paddle.__file__).parent}/",
    f"{Path(__file__).parents[2]}/",
    contextlib.__file__,  # through which both call their own code
    "/paddlenlp/utils/paddle_patch.py",  # which wraps every read of a tensor
)
_FRAME = re.compile(r'\s*File "(.*)", line (\d+)')


def source_line(attrs: Mapping[str, Any]) -> str | None:
    """Returns the innermost frame that is the user's, from an op's attributes."""
    stack = attrs.get("op_callstack") or ()  # has each frame's place, and then its code
    for place, code in reversed(list(itertools.pairwise([*stack, ""]))):
        if (frame := _FRAME.match(place)) and not any(f in frame[1] for f in FRAMEWORK_FOLDERS):
            return f"{frame[1]}:{frame[2]}: {code.strip()}"
    return None

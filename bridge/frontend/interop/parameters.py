"""Finds dygraph's parameters."""

import gc
from typing import Any

from .internals import framework


def all_parameters() -> list[Any]:
    """Returns every living parameter. Paddle has no list of them, but each refers to its class."""
    kind = framework.EagerParamBase
    return [x for x in gc.get_referrers(kind) if type(x) is kind]

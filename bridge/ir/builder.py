"""Collects the side effects of building a graph: guards, checks and random masks."""

from contextvars import ContextVar
from dataclasses import dataclass, field

from . import dims
from .dims import Dim
from .graph import Draw, Value, expect
from .scoped import Scoped


@dataclass
class Builder:
    """A builder holds the guards, checks and random masks of the graph that is being built."""

    guards: dict[Dim, None] = field(default_factory=dict)  # each is assumed not to be negative
    checks: list[Value] = field(default_factory=list)
    masks: dict[Value, Draw] = field(default_factory=dict)  # inputs that are new on every run
    is_bug_compatible: bool = False  # see `ops.registry.is_bug_compatible`
    drawn: list[Value] = field(default_factory=list)  # masks for the next draws, if made already


_builder: ContextVar[Builder] = ContextVar("builder")
current_builder = _builder.get


def building() -> Scoped[Builder]:
    """Makes a new builder the current one for the block."""
    return Scoped(_builder, Builder())


def assume_nonnegative(dim: Dim, problem: str) -> None:
    """Requires `dim >= 0`.

    Raises if it is a negative int, and adds a guard if it is not provable.
    """
    if isinstance(dim, int):
        expect(dim >= 0, problem)
    elif not dims.is_nonnegative(dim):
        current_builder().guards[dim] = None


def assume_equal(a: Dim, b: Dim, problem: str) -> None:
    """Requires `a == b`, with guards if that is known only at run time."""
    if a != b:
        assume_nonnegative(a - b, problem)
        assume_nonnegative(b - a, problem)


def bit_length(size: Dim, limit: int) -> int:
    """Returns the number of bits in `size`. A symbolic size is guarded to fit in `limit` bits."""
    if isinstance(size, int):
        return max(size, 0).bit_length()
    assume_nonnegative(2**limit - 1 - size, f"a size needs more than {limit} bits")
    return limit

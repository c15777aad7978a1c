"""What building a graph records on the side: provenance, assumptions about sizes, and checks."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from . import dims
from .dims import Dim

if TYPE_CHECKING:
    from .graph import Value


class InvalidGraph(ValueError):
    """The operands' shapes or types do not fit the op."""


_OPTIMIZERS = {
    "adadelta",
    "adagrad",
    "adam",
    "adamax",
    "adamw",
    "lamb",
    "momentum",
    "rmsprop",
    "sgd",
}


class Origin(NamedTuple):
    """The framework op that a node came from, and its position in its block."""

    op: str
    position: int

    @property
    def is_training(self) -> bool:
        """Whether the op computes a gradient, or is an optimizer's update."""
        return "_grad" in self.op or self.op.removesuffix("_") in _OPTIMIZERS

    def __str__(self) -> str:
        return f"{self.op}#{self.position}"


class Draw(NamedTuple):
    """A random mask, whose elements are false with this probability. A seed of 0 is none."""

    probability: float
    seed: int = 0


@dataclass
class Trace:
    guards: dict[Dim, None] = field(default_factory=dict)  # each is assumed not to be negative
    checks: list[Value] = field(default_factory=list)
    masks: dict[Value, Draw] = field(default_factory=dict)  # inputs that are new on every run
    keeps_mistakes: bool = False  # see `ops.registry.keeps_mistakes`
    drawn: list[Value] = field(default_factory=list)  # masks for the next draws, if made already


_trace: ContextVar[Trace] = ContextVar("trace")
_origins: ContextVar[tuple[Origin, ...]] = ContextVar("origins", default=())
current_trace, current_origins = _trace.get, _origins.get


@contextmanager
def tracing() -> Iterator[Trace]:
    token = _trace.set(Trace())
    try:
        yield _trace.get()
    finally:
        _trace.reset(token)


@contextmanager
def originating_from(origins: tuple[Origin, ...]) -> Iterator[None]:
    token = _origins.set(origins)
    try:
        yield
    finally:
        _origins.reset(token)


def expect(condition: object, problem: str) -> None:
    if not condition:
        raise InvalidGraph(problem)


def assume_nonnegative(dim: Dim, problem: str) -> None:
    """Raises if that is false, and leaves a guard for the executor if it is not yet known."""
    if isinstance(dim, int):
        expect(dim >= 0, problem)
    elif not dims.is_nonnegative(dim):
        current_trace().guards[dim] = None


def assume_equal(a: Dim, b: Dim, problem: str) -> None:
    if a != b:
        assume_nonnegative(a - b, problem)
        assume_nonnegative(b - a, problem)

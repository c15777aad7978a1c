"""Describes a Paddle program as plain data, which is all that partitioning and translation see."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

from paddle_bridge.diagnostics.check import Reference
from paddle_bridge.ir import DType, Origin
from paddle_bridge.ops.registry import Translator
from paddle_bridge.runtime.segment import Segment
from paddle_bridge.runtime.source import InputSpec, RunInPaddle

# uint16 and uint32 are internal to the engine.
PADDLE_TYPES = {dtype.name: dtype for dtype in DType if dtype not in (DType.uint16, DType.uint32)}


@dataclass(eq=False)
class Variable:
    """A variable is a tensor as the program declares it.

    An in-place op's result shares its operand's storage.
    """

    spec: InputSpec | str  # or a description, if the engine cannot hold it
    persistent: bool = False  # it outlives the run, so someone else may read it
    alias_of: Variable | None = None

    @property
    def storage(self) -> Variable:
        return self.alias_of or self


# Paddle aborts on an engine op without operands, so such an op gets this dummy.
NO_INPUT = Variable(InputSpec(DType.float32, (0,)))

Slot: TypeAlias = Variable | list[Variable | None] | None


class Role(enum.Enum):
    COMPUTE = enum.auto()
    CONSTANT = enum.auto()  # repeated inside every segment that reads it
    SOURCE = enum.auto()  # a feed or a parameter
    STRUCTURE = enum.auto()  # a fetch or the like, which computes nothing and stays with Paddle


@dataclass(eq=False)
class OpRecord:
    """An op record describes one Paddle op, whichever IR or trace it came from."""

    name: str
    position: int
    role: Role
    inputs: Mapping[str, Slot] = field(default_factory=dict)
    outputs: Mapping[str, Slot] = field(default_factory=dict)
    attrs: Mapping[str, Any] = field(default_factory=dict)
    unsupported_reason: str | None = None  # why it must not be translated
    nested: Sequence[str] = ()  # the compute ops in its blocks
    bodies: Sequence[Callable[[], Block]] = ()  # readers, to call once its own block is rewritten
    translator: Translator | None = None  # in place of the one that its name selects

    @property
    def origin(self) -> Origin:
        return Origin(self.name, self.position)

    @property
    def reads(self) -> list[Variable]:
        return variables(*self.inputs.values())

    @property
    def writes(self) -> list[Variable]:
        return variables(*self.outputs.values())


def variables(*slots: Slot) -> list[Variable]:
    listed = (slot if isinstance(slot, list) else [slot] for slot in slots)
    return [variable for slot in listed for variable in slot if variable]


@dataclass(eq=False)
class Cluster:
    """A cluster is a group of ops that becomes one engine op."""

    ops: list[OpRecord]
    inputs: list[Variable] = field(default_factory=list)  # only read
    state: list[Variable] = field(default_factory=list)  # made elsewhere, and written here
    outputs: list[Variable] = field(default_factory=list)  # made here, and read elsewhere


class Block(Protocol):
    """A block is a list of ops that the bridge can read and rewrite, in either of Paddle's IRs."""

    @property
    def records(self) -> Sequence[OpRecord]: ...

    def fallback(self, cluster: Cluster) -> RunInPaddle:
        """Returns a function that runs a copy of the cluster's ops. Call it before `rewrite`."""

    def reference(self, cluster: Cluster) -> Reference | None:
        """Returns a copy of those ops for `FLAGS_bridge_check`, if this IR can make one."""

    def rewrite(
        self, order: Sequence[OpRecord | Cluster], segments: Mapping[Cluster, Segment]
    ) -> None:
        """Puts the ops in this order, with an engine op for each cluster."""


def spec_of(dtype: str, shape: Sequence[int]) -> InputSpec | str:
    """Returns a declared tensor's spec, or a description if the engine lacks its type."""
    if dtype not in PADDLE_TYPES:
        return f"a {dtype} tensor"
    return InputSpec(DType(dtype), tuple(None if size < 0 else size for size in shape))

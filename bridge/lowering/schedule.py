"""Orders the steps, and decides which buffers share memory.

An input is overwritten only after every check has passed and every other reader has run. Its new
contents are computed in place where the order allows it, and are otherwise copied in at the end.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from paddle_bridge.codegen.memory import Buffer

from .library import Call
from .steps import Lowered, Step, copy_kernel


@dataclass(frozen=True)
class Schedule:
    steps: Sequence[Step]
    aliases: Mapping[Buffer, Buffer]  # to the buffer whose memory it really uses


def schedule(lowered: Lowered, heeds_checks: Callable[[Step], bool] = lambda _: True) -> Schedule:
    """Orders the steps, copies in the updates that cannot be in place, and reuses buffers.

    A step that does not heed the checks runs even after one has failed, and so may write no input.
    """
    steps, in_place = _Ordering(lowered, heeds_checks).run()
    staged = [(new, old) for new, old in lowered.updates.items() if new not in in_place]
    steps += [copy_kernel(new, old) for new, old in staged if new.size != 0]
    return Schedule(steps, _with_reuse(steps, in_place))


class _Ordering:
    def __init__(self, lowered: Lowered, heeds_checks: Callable[[Step], bool]) -> None:
        self.steps = lowered.steps
        self.writers, self.readers = defaultdict(list), defaultdict(list)
        for i, step in enumerate(self.steps):
            for buffer in step.writes:
                self.writers[buffer].append(i)
            for buffer in dict.fromkeys(step.reads):
                self.readers[buffer].append(i)
        checks = [
            i for i, s in enumerate(self.steps) if isinstance(s, Call) and s.kernel == "check"
        ]
        self.checks = checks if lowered.updates_await_checks else []
        self._may_write_inputs = heeds_checks if checks else lambda _: True
        self.in_place = {n: old for n, old in lowered.updates.items() if self._can_update(n, old)}

    def _can_update(self, new: Buffer, old: Buffer) -> bool:
        if len(self.writers[new]) != 1 or new.in_pieces:
            return False
        step = self.steps[self.writers[new][0]]
        is_safe = old not in step.reads or step.may_overwrite(new, old)
        return is_safe and self._may_write_inputs(step)

    def run(self) -> tuple[list[Step], dict[Buffer, Buffer]]:
        """List-schedules the steps in program order, but updates first, as they free gradients."""
        needs, protects = self._waits_for_operands(), self._waits_to_overwrite()
        ready: list[tuple[bool, int]] = []
        held: set[int] = set()  # would be ready, if they did not overwrite an input
        by_urgency: list[tuple[int, int]] = []  # those that were held, with the first that waits

        def offer(i: int) -> None:
            if needs.pending[i]:
                return
            if protects.pending[i] > 0:
                held.add(i)
                heapq.heappush(by_urgency, (needs.first_waiting_for(i), i))
            else:
                held.discard(i)
                heapq.heappush(
                    ready, (any(b not in self.in_place for b in self.steps[i].writes), i)
                )

        for i in range(len(self.steps)):
            offer(i)
        order: list[Step] = []
        while ready or held:
            # Delaying a held step that others need would lengthen their operands' live ranges, and
            # it may even be waiting for one of them. So it gives up updating in place.
            while by_urgency and by_urgency[0][1] not in held:
                heapq.heappop(by_urgency)
            if held and (not ready or (True, by_urgency[0][0]) < ready[0]):
                _, i = by_urgency[0]
                for buffer in self.steps[i].writes:
                    self.in_place.pop(buffer, None)
                protects.pending[i] = 0
                offer(i)
            _, i = heapq.heappop(ready)
            order.append(self.steps[i])
            for waiting in needs.release(i) | protects.release(i):
                offer(waiting)
        return order, self.in_place

    def _waits_for_operands(self) -> _Waits:
        waits = _Waits(len(self.steps))
        for buffer, writers in self.writers.items():
            waits.add([i for i in self.readers[buffer] if i != writers[0]], writers)
        return waits

    def _waits_to_overwrite(self) -> _Waits:
        waits = _Waits(len(self.steps))
        for new, old in self.in_place.items():
            [writer] = self.writers[new]
            waits.add([writer], [i for i in self.readers[old] if i != writer])
        waits.add([self.writers[new][0] for new in self.in_place], self.checks)
        return waits


@dataclass
class _Gate:
    """A gate holds back the `waiting` steps until a number of others have run."""

    waiting: Sequence[int]
    left: int


class _Waits:
    """Counts, for each step, the gates that it still waits at.

    Gates keep this linear where many steps wait for many, as a concat's readers do for its pieces.
    """

    def __init__(self, steps: int) -> None:
        self.pending = [0] * steps
        self._gates: defaultdict[int, list[_Gate]] = defaultdict(list)  # by the step they await

    def add(self, waiting: Sequence[int], awaited: Sequence[int]) -> None:
        if waiting and awaited:
            gate = _Gate(sorted(waiting), len(awaited))
            for step in awaited:
                self._gates[step].append(gate)
            for step in waiting:
                self.pending[step] += 1

    def first_waiting_for(self, step: int) -> int:
        return min((gate.waiting[0] for gate in self._gates[step]), default=len(self.pending))

    def release(self, done: int) -> set[int]:
        """Returns the steps that had nothing left to wait for but this one."""
        released = set()
        for gate in self._gates[done]:
            gate.left -= 1
            for step in () if gate.left else gate.waiting:
                self.pending[step] -= 1
                if self.pending[step] == 0:
                    released.add(step)
        return released


def _with_reuse(steps: Sequence[Step], in_place: Mapping[Buffer, Buffer]) -> dict[Buffer, Buffer]:
    """Returns aliases that let a step write over an operand whose live range ends in it.

    That memory is in the cache already.
    """
    last_read = {buffer: step for step in steps for buffer in step.reads}
    aliases = dict(in_place)
    guests: defaultdict[Buffer, list[Buffer]] = defaultdict(list)  # those that use its memory
    for step in steps:
        dying = [
            buffer
            for buffer in step.reads
            if last_read[buffer] is step and aliases.get(buffer, buffer).home == "arena"
        ]
        for new in step.writes:
            if new.home not in ("arena", "output") or new in aliases:
                continue
            old = next((b for b in dying if b is not new and step.may_overwrite(new, b)), None)
            if old is None:
                continue
            dying.remove(old)
            owner = aliases.get(old, old)
            if new.home == "arena":
                aliases[new] = owner
                guests[owner].append(new)
            else:  # as when a gradient is clipped: it is then computed in the output to begin with
                aliases.update(dict.fromkeys([owner, *guests[owner]], new))
    return aliases

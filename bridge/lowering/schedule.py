"""Orders the steps, and decides which buffers share memory.

An input is overwritten only after every check has passed and every other reader has run. Its new
contents are computed in place where the order allows it, and are otherwise copied in at the end.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from paddle_bridge.codegen.memory import Buffer

from .library import Call
from .steps import Lowered, Step, copy_kernel


@dataclass(frozen=True)
class Schedule:
    steps: Sequence[Step]
    aliases: Mapping[Buffer, Buffer]  # to the buffer whose memory it really uses


def schedule(lowered: Lowered) -> Schedule:
    """Orders the steps, copies in the updates that cannot be in place, and reuses buffers."""
    steps, in_place = _Ordering(lowered).run()
    staged = [(new, old) for new, old in lowered.updates.items() if new not in in_place]
    steps += [copy_kernel(new, old) for new, old in staged if new.size != 0]
    return Schedule(steps, _with_reuse(steps, in_place))


class _Ordering:
    def __init__(self, lowered: Lowered) -> None:
        self.steps = lowered.steps
        self.writers, self.readers = defaultdict(list), defaultdict(list)
        for i, step in enumerate(self.steps):
            for buffer in step.writes:
                self.writers[buffer].append(i)
            for buffer in step.reads:
                self.readers[buffer].append(i)
        awaited = enumerate(self.steps if lowered.updates_await_checks else ())
        self.checks = [i for i, s in awaited if isinstance(s, Call) and s.kernel == "check"]
        self.in_place = {n: old for n, old in lowered.updates.items() if self._can_update(n, old)}

    def _can_update(self, new: Buffer, old: Buffer) -> bool:
        if len(self.writers[new]) != 1 or new.in_pieces:
            return False
        step = self.steps[self.writers[new][0]]
        return old not in step.reads or step.may_overwrite(new, old)

    def run(self) -> tuple[list[Step], dict[Buffer, Buffer]]:
        """List-schedules the steps in program order, but updates first, as they free gradients."""
        needs = _Waits(self._producers(i) for i in range(len(self.steps)))
        protects = _Waits(self._to_protect(i) for i in range(len(self.steps)))
        ready: list[tuple[bool, int]] = []
        held: set[int] = set()  # would be ready, if they did not overwrite an input

        def offer(i: int) -> None:
            if needs.pending[i]:
                return
            if protects.pending[i]:
                held.add(i)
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
            i = min(held, key=lambda i: (needs.first_waiting_for(i), i), default=-1)
            if held and (not ready or (True, needs.first_waiting_for(i)) < ready[0]):
                for buffer in self.steps[i].writes:
                    self.in_place.pop(buffer, None)
                protects.pending[i].clear()
                offer(i)
            _, i = heapq.heappop(ready)
            order.append(self.steps[i])
            for waiting in needs.release(i) | protects.release(i):
                offer(waiting)
        return order, self.in_place

    def _producers(self, i: int) -> set[int]:
        return {writer for buffer in self.steps[i].reads for writer in self.writers[buffer]} - {i}

    def _to_protect(self, i: int) -> set[int]:
        overwritten = [self.in_place[b] for b in self.steps[i].writes if b in self.in_place]
        readers = {reader for buffer in overwritten for reader in self.readers[buffer]}
        return {*readers, *self.checks} - {i} if overwritten else set()


class _Waits:
    """Tracks, for each step, the steps that it still waits for."""

    def __init__(self, pending: Iterable[set[int]]) -> None:
        self.pending = list(pending)
        self._waiting = defaultdict(list)
        for step, others in enumerate(self.pending):
            for other in others:
                self._waiting[other].append(step)

    def first_waiting_for(self, step: int) -> int:
        return next(iter(self._waiting[step]), len(self.pending))

    def release(self, done: int) -> set[int]:
        released = {step for step in self._waiting[done] if done in self.pending[step]}
        for step in released:
            self.pending[step].remove(done)
        return released


def _with_reuse(steps: Sequence[Step], in_place: Mapping[Buffer, Buffer]) -> dict[Buffer, Buffer]:
    """Returns aliases that let a step write over an operand whose live range ends in it.

    That memory is in the cache already.
    """
    last_read = {buffer: step for step in steps for buffer in step.reads}
    aliases = dict(in_place)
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
            else:  # as when a gradient is clipped: it is then computed in the output to begin with
                moved = [owner, *(buffer for buffer, its in aliases.items() if its is owner)]
                aliases.update(dict.fromkeys(moved, new))
    return aliases

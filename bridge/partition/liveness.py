"""Finds where a routine's registers die.

That frees memory early, and leaves a loop variable with one owner, who can write it in place.
"""

from collections.abc import Sequence

from paddle_bridge.runtime.routine import Instruction


def with_dying(instructions: Sequence[Instruction], results: set[int]) -> list[Instruction]:
    """Returns the instructions, each with the registers that are dead once it has run."""
    live_before: list[set[int]] = [*(set() for _ in instructions), results]

    def live_after(i: int) -> set[int]:
        successors = instructions[i].numbers if instructions[i].op == "jump" else [i + 1]
        return set().union(*(live_before[successor] for successor in successors))

    is_changing = True
    while is_changing:
        is_changing = False
        for i, instruction in reversed(list(enumerate(instructions))):
            live = live_after(i).difference(instruction.writes).union(instruction.reads)
            is_changing |= live != live_before[i]
            live_before[i] = live

    # A register that only one way of a jump needs dies with the first instruction on the other.
    held = [set(live) for live in live_before]
    for i, instruction in enumerate(instructions):
        for successor in instruction.numbers if instruction.op == "jump" else ():
            held[successor] |= live_after(i)
    return [
        instruction._replace(dying=sorted(held[i].union(instruction.writes) - live_after(i)))
        for i, instruction in enumerate(instructions)
    ]
